"""Opens and saves a static Paddle program with its parameters, in either format."""

from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import QuantizationError
from .files import STEM, GraphFiles
from .legacy import LegacyProgram
from .parameters import read_parameters, write_parameters
from .pir import PirProgram
from .program import SCALES, Program


def _separate(folder: Path, names: list[str], program: Path) -> dict[str, np.ndarray]:
    if missing := next((name for name in names if Path(name).name != name or not (folder / name).is_file()), None):
        raise QuantizationError(
            f"{folder} has no {program.stem}.pdiparams, nor a file for the parameter {missing}. Copy the whole model."
        )
    return {name: read_parameters(folder / name, [name])[name] for name in names}


def open_program(files: GraphFiles) -> Program:
    try:
        program = PirProgram(files.program) if files.program.suffix == ".json" else LegacyProgram(files.program)
        shapes = program.parameter_shapes()
        program.parameters = (
            read_parameters(files.parameters, shapes)
            if files.parameters
            else _separate(files.folder, list(shapes), files.program)
        )
        for name, tensor in program.parameters.items():
            if tensor.ndim > 1 and list(tensor.shape) != shapes[name]:
                raise ValueError(f"{name} has another shape in the parameters")
        program.inputs(), list(program.uses())
    except QuantizationError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError, DecodeError) as error:
        raise QuantizationError(
            f"{files.program} is damaged, or no Paddle program ({error!r}). Download or export the model again."
        ) from None
    return program


def check_source(parameters: dict[str, np.ndarray]) -> None:
    for name, tensor in parameters.items():
        if name.endswith(SCALES) or (tensor.dtype == np.int8 and tensor.ndim > 1):
            raise QuantizationError(f"The model is already quantized: it holds {name}. Start from its float original.")
        if tensor.dtype.kind == "f" and tensor.ndim > 1 and np.isnan(tensor).any():
            raise QuantizationError(f"The tensor {name} holds NaN. Export a checkpoint from before it diverged.")


def save_program(program: Program, folder: Path, stem: str = STEM) -> GraphFiles:
    files = GraphFiles(folder / f"{stem}{program.suffix}", folder / f"{stem}.pdiparams")
    program.write(files.program)
    write_parameters(folder / f"{stem}.pdiparams", program.parameters)
    return files
