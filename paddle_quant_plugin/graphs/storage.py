"""Opens, checks and saves a static-graph Paddle program with its parameters, in the PIR or the legacy format."""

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
from .pir import PirProgram
from .program import SCALES, Program, read_parameters, write_parameters

# Operators that read or write files, call Python, or use the network.
_REACHES_OUTSIDE = re.compile(
    r"(load|save)(_combine)?_?|read_file|py_func_?|run_program|listen_and_serv|.*gen_\w+_id|\w+_engine|dump_\w+"
)
# A quantized graph has these, or operators with "quantize" in their names. PaddleSlim's exports keep float weights.
_INTEGER_OPERATORS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "MatMulNBits")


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


def parse_program(files: GraphFiles) -> Program:
    """Reads a program without its parameters. It refuses one that would touch anything outside the model."""
    with _explaining_damage(files):
        program: Program = PirProgram(files.program) if files.format == "pir" else LegacyProgram(files.program)
        operators = sorted(program.operators())
    for name in filter(_REACHES_OUTSIDE.fullmatch, operators):
        raise QuantizationError(
            f"{files.program} has the operator {name}, which reaches outside the model. Export it for inference again."
        )
    return program


def _read_all_parameters(files: GraphFiles, names: Collection[str]) -> dict[str, np.ndarray]:
    """Reads the parameters from their combined file, or else from one file for each parameter."""
    if files.parameters:
        return read_parameters(files.parameters, names)
    folder = files.folder
    for name in names:
        if Path(name).name != name or not is_own_file(folder / name, folder):
            raise QuantizationError(
                f"{folder} has no {files.program.stem}{PARAMETERS_SUFFIX}, nor a file for the parameter {name}. "
                "Copy the whole model."
            )
    return {name: read_parameters(folder / name, [name])[name] for name in names}


def open_program(files: GraphFiles) -> Program:
    """Reads a program with its parameters."""
    program = parse_program(files)
    with _explaining_damage(files):
        shapes = program.parameter_shapes()
        program.parameters = _read_all_parameters(files, shapes)
        for name, tensor in program.parameters.items():
            if tensor.ndim > 1 and list(tensor.shape) != shapes[name]:
                raise ValueError(f"{name} has another shape in the parameters")
        # These parse the rest of the program, so that damage shows here and not in some later step.
        program.inputs()
        list(program.weight_uses())
    return program


def check_float_source(parameters: dict[str, np.ndarray], operators: Collection[str] = ()) -> None:
    """Refuses a model that is already quantized, or whose training diverged."""
    weights = {name: tensor for name, tensor in parameters.items() if tensor.ndim > 1}
    quantized = [name for name in operators if "quantize" in name.lower() or name in _INTEGER_OPERATORS]
    quantized += [name for name in parameters if name.endswith(SCALES)]
    quantized += [name for name, weight in weights.items() if weight.dtype == np.int8]
    if quantized:
        raise QuantizationError(
            f"The model is already quantized: it holds {quantized[0]}. Start from its float original."
        )
    for name, weight in weights.items():
        if np.issubdtype(weight.dtype, np.floating) and np.isnan(weight).any():
            raise QuantizationError(f"The tensor {name} holds NaN. Export a checkpoint from before it diverged.")


def save_program(program: Program, folder: Path, stem: str = STEM) -> GraphFiles:
    """Writes the program and one file of parameters into `folder`, both named `stem`."""
    program_path = folder / (stem + program.suffix)
    parameters_path = folder / (stem + PARAMETERS_SUFFIX)
    program.write(program_path)
    write_parameters(parameters_path, program.parameters)
    return GraphFiles(program_path, parameters_path)
