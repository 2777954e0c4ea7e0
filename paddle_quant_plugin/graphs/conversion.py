"""From a static model to a float ONNX graph."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..errors import QuantizationError
from ..runtime.extras import why_no_converter
from .files import GraphFiles, NotConvertible
from .storage import open_program, save_program

_log = logging.getLogger(__name__)

UNSUPPORTED_HEADING = "Operators without a converter:"  # the converter's process prints their names after it
LARGEST_BYTES = 2_000_000_000  # of weights. A graph is one protobuf message, which holds 2 GiB.
_TIMEOUT_SECONDS = 1800
_LONGEST_CAUSE = 400
_TERMINAL_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_USE_WEIGHT_ONLY = "Weight-only quantization needs no conversion: use --scheme w8a16."
_STANDARD_DOMAINS = ("", "ai.onnx")
_PER_AXIS_OPSET = 13  # the first whose DequantizeLinear takes a scale for each channel
_INTEGER_OPS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def _cause_of_failure(process: subprocess.CompletedProcess[str]) -> str:
    log = _TERMINAL_COLOURS.sub("", process.stdout)
    unsupported = re.search(rf"{UNSUPPORTED_HEADING} (.+)", log)
    if unsupported and "unsupported operators" in log:
        return f"it has no converter for the operator {', '.join(unsupported[1].split())}"
    errors = [line.strip() for line in log.splitlines() if "ERROR" in line or "Error:" in line]
    if not errors:
        return f"the converter ended with status {process.returncode}"
    first_errors = " ".join(errors[:2])
    return first_errors[-_LONGEST_CAUSE:].rstrip(".")


def require_converter(instead: str) -> None:
    absent = why_no_converter()
    if absent:
        raise QuantizationError(f"Converting a Paddle model to ONNX needs {absent}. {instead}")


def convert(files: GraphFiles, scratch: Path, instead: str = _USE_WEIGHT_ONLY) -> Path:
    """Returns an ONNX file in the folder `scratch`. `instead` is the remedy that ends the message of a failure."""
    source = save_program(open_program(files), scratch, "source")
    output = scratch / "converted.onnx"
    try:
        process = subprocess.run(
            [sys.executable, "-m", f"{__package__}.converter", str(source.program), str(source.parameters), output],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NotConvertible(f"paddle2onnx ran for {_TIMEOUT_SECONDS} s on {files.program}", instead) from None
    _log.info(process.stdout)
    wrote_output = output.exists() and output.stat().st_size > 0
    if process.returncode != 0 or not wrote_output:
        raise NotConvertible(f"paddle2onnx cannot convert {files.program}: {_cause_of_failure(process)}", instead)
    return output


def _standard_opset(model: onnx.ModelProto) -> int:
    for opset in model.opset_import:
        if opset.domain in _STANDARD_DOMAINS:
            return opset.version
    raise ValueError("it names no opset")


def _unreadable(path: Path, error: Exception) -> QuantizationError:
    return QuantizationError(f"Cannot read {path} ({error!r}). Export it again, with opset {_PER_AXIS_OPSET} or later.")


def external_files(path: Path) -> list[Path]:
    """Those that a model keeps tensors in, as far as they exist."""
    try:
        model = onnx.load(path, load_external_data=False)
    except (OSError, DecodeError) as error:
        raise _unreadable(path, error) from None
    entries = [entry for tensor in model.graph.initializer for entry in tensor.external_data]
    paths = {path.parent / entry.value for entry in entries if entry.key == "location"}
    return sorted(filter(Path.is_file, paths))


def open_onnx(path: Path) -> onnx.ModelProto:
    """A float model, upgraded if its opset is too old for scales per channel."""
    try:
        model = onnx.load(path)
        if _standard_opset(model) < _PER_AXIS_OPSET:
            model = onnx.version_converter.convert_version(model, _PER_AXIS_OPSET)
    except (OSError, ValueError, RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise _unreadable(path, error) from None
    for node in model.graph.node:
        if node.op_type in _INTEGER_OPS:
            raise QuantizationError(
                f"The model is already quantized: it holds {node.op_type}. Start from its float original."
            )
    return model
