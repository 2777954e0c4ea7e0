"""Opens and saves a static Paddle program with its parameters, in either format."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import QuantizationError
from ..runtime.model_folders import is_own_file
from .files import PARAMETERS_SUFFIX, STEM, GraphFiles
from .legacy import LegacyProgram
from .parameters import read_parameters, write_parameters
from .pir import PirProgram
from .program import SCALES, Program

# Operators that read or write files, call Python, or use the network.
_REACHES_OUTSIDE = re.compile(
    r"(load|save)(_combine)?_?|read_file|py_func_?|run_program|listen_and_serv|.*gen_\w+_id|\w+_engine|dump_\w+"
)


def _read_separate_files(files: GraphFiles, names: Collection[str]) -> dict[str, np.ndarray]:
    folder = files.folder
    for name in names:
        if Path(name).name != name or not is_own_file(folder / name, folder):
            raise QuantizationError(
                f"{folder} has no {files.program.stem}{PARAMETERS_SUFFIX}, nor a file for the parameter {name}. "
                "Copy the whole model."
            )
    parameters = {}
    for name in names:
        parameters.update(read_parameters(folder / name, [name]))
    return parameters


def _parse(files: GraphFiles) -> Program:
    program: Program = PirProgram(files.program) if files.format == "pir" else LegacyProgram(files.program)
    for name in filter(_REACHES_OUTSIDE.fullmatch, sorted(program.operators())):
        raise QuantizationError(
            f"{files.program} has the operator {name}, which reaches outside the model. Export it for inference again."
        )
    return program


def _read_program(files: GraphFiles) -> Program:
    program = _parse(files)
    shapes = program.parameter_shapes()
    if files.parameters:
        program.parameters = read_parameters(files.parameters, shapes)
    else:
        program.parameters = _read_separate_files(files, shapes)
    for name, tensor in program.parameters.items():
        if tensor.ndim > 1 and list(tensor.shape) != shapes[name]:
            raise ValueError(f"{name} has another shape in the parameters")
    # These parse the rest of the program, so that damage shows here and not in some later step.
    program.inputs()
    list(program.uses())
    return program


def open_program(files: GraphFiles) -> Program:
    with _explaining_damage(files):
        return _read_program(files)


def read_operators(files: GraphFiles) -> set[str]:
    """Returns the names of a program's operators, without reading its parameters."""
    with _explaining_damage(files):
        return _parse(files).operators()


@contextlib.contextmanager
def _explaining_damage(files: GraphFiles) -> Iterator[None]:
    try:
        yield
    except QuantizationError:
        raise
    except (OSError, LookupError, TypeError, ValueError, AttributeError, RecursionError, DecodeError) as error:
        raise QuantizationError(
            f"{files.program} is damaged, or no Paddle program ({error!r}). Download or export the model again."
        ) from None


def check_source(parameters: dict[str, np.ndarray], operators: Collection[str] = ()) -> None:
    """Refuses a model that is already quantized, or whose training diverged."""
    for name in sorted(operators):
        if "quantize" in name:  # as in a "slim" export, whose weights are still floats
            raise QuantizationError(f"The model is already quantized: it holds {name}. Start from its float original.")
    for name, tensor in parameters.items():
        is_weight = tensor.ndim > 1
        if name.endswith(SCALES) or (is_weight and tensor.dtype == np.int8):
            raise QuantizationError(f"The model is already quantized: it holds {name}. Start from its float original.")
        if is_weight and np.issubdtype(tensor.dtype, np.floating) and np.isnan(tensor).any():
            raise QuantizationError(f"The tensor {name} holds NaN. Export a checkpoint from before it diverged.")


def save_program(program: Program, folder: Path, stem: str = STEM) -> GraphFiles:
    """Writes the program and one file of parameters into `folder`, both named `stem`."""
    program_path = folder / (stem + program.suffix)
    parameters_path = folder / (stem + PARAMETERS_SUFFIX)
    program.write(program_path)
    write_parameters(parameters_path, program.parameters)
    return GraphFiles(program_path, parameters_path)
