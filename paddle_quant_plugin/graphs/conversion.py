"""From a static model to a float ONNX graph."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..errors import QuantizationError
from .files import GraphFiles
from .storage import open_program, save_program

_log = logging.getLogger(__name__)
UNKNOWN = "Operators without a converter:"
_MOST_SECONDS = 1800
_PER_AXIS_OPSET = 13
_INSTEAD = "Weight-only quantization needs no conversion: use --scheme w8a16."
_INTEGER_OPS = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def _cause(output: str, status: int) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", output)
    if "unsupported operators" in text and (listed := re.search(rf"{UNKNOWN} (.+)", text)):
        return f"it has no converter for the operator {', '.join(listed[1].split())}"
    errors = [line.strip() for line in text.splitlines() if re.search(r"ERROR|Error:", line)]
    return " ".join(errors[:2])[-400:].rstrip(".") or f"the converter ended with status {status}"


def convert(files: GraphFiles, scratch: Path, instead: str = _INSTEAD) -> Path:
    copy, output = save_program(open_program(files), scratch, "source"), scratch / "converted.onnx"
    command = [sys.executable, "-m", f"{__package__}.converter", copy.program, copy.parameters, output]
    try:
        ended = subprocess.run(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=_MOST_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise QuantizationError(f"paddle2onnx ran for {_MOST_SECONDS} s on {files.program}. {instead}") from None
    _log.info(ended.stdout)
    if ended.returncode or not (output.exists() and output.stat().st_size):
        raise QuantizationError(
            f"paddle2onnx cannot convert {files.program}: {_cause(ended.stdout, ended.returncode)}. {instead}"
        )
    return output


def open_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path)
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        if opset < _PER_AXIS_OPSET:
            model = onnx.version_converter.convert_version(model, _PER_AXIS_OPSET)
    except (OSError, ValueError, RuntimeError, StopIteration, DecodeError, onnx.checker.ValidationError) as error:
        raise QuantizationError(f"Cannot read {path} ({error!r}). Export it again, with opset 13 or later.") from None
    if found := next((node.op_type for node in model.graph.node if node.op_type in _INTEGER_OPS), None):
        raise QuantizationError(f"The model is already quantized: it holds {found}. Start from its float original.")
    return model
