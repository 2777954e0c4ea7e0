"""From a static model to a float ONNX graph."""

import itertools
import logging
import re
import subprocess
import sys
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ..errors import QuantizationError
from ..runtime.extras import why_no_converter
from ..runtime.model_folders import own_file
from ..runtime.shell import PACKAGE_PARENT
from .files import GraphFiles, NotConvertible
from .network import attribute, copy_description, subgraphs_of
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
_RESIZE_MODES_OPSET = 11
_OPTIONAL_INPUTS_IR = 4
_INTEGER_OPS = (
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "QLinearConv",
    "QLinearMatMul",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
    "DynamicQuantizeMatMul",
)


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
            cwd=PACKAGE_PARENT,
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
    """Returns those that a model keeps tensors in. Each must lie in its folder."""
    try:
        model = onnx.load(path, load_external_data=False)
    except (OSError, DecodeError) as error:
        raise _unreadable(path, error) from None
    tensors = [*external_data_helper._get_all_tensors(model), *(each.values for each in model.graph.sparse_initializer)]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [own_file(path.parent / location, path.parent) for location in sorted(locations)]


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = _standard_opset(model)
    if opset >= _PER_AXIS_OPSET:
        return model
    upgraded = onnx.version_converter.convert_version(model, _PER_AXIS_OPSET)
    copy_description(model, upgraded)
    if opset < _RESIZE_MODES_OPSET:
        _keep_old_resizing(upgraded.graph)
    return upgraded


def _keep_old_resizing(graph: onnx.GraphProto) -> None:
    """The converter leaves a Resize with the defaults of later opsets, which sample half a pixel away."""
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            _keep_old_resizing(subgraph)
        if node.op_type == "Resize":
            scales = constants.get(node.input[-1])
            shrinks = scales is not None and (numpy_helper.to_array(scales) < 1).any()
            mode = attribute(node, "mode", b"nearest").replace(b"bilinear", b"linear")
            rounding = "ceil" if shrinks else "floor"
            settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            node.ClearField("attribute")
            node.attribute.extend(itertools.starmap(helper.make_attribute, settings.items()))


def _drop_weights_from_inputs(model: onnx.ModelProto) -> None:
    """Older exporters list every constant as an input. Only in a model that lists no weight is one meant as such."""
    ranks = {each.name: len(each.dims) for each in model.graph.initializer}
    if model.ir_version < _OPTIONAL_INPUTS_IR or any(ranks.get(each.name, 0) > 1 for each in model.graph.input):
        inputs = [each for each in model.graph.input if each.name not in ranks]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, _OPTIONAL_INPUTS_IR)


def open_onnx(path: Path) -> onnx.ModelProto:
    """A float model, upgraded if its opset is too old for scales per channel."""
    external_files(path)
    try:
        model = _upgraded(onnx.load(path))
        _drop_weights_from_inputs(model)
    except (OSError, ValueError, RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise _unreadable(path, error) from None
    for node in model.graph.node:
        if node.op_type in _INTEGER_OPS:
            raise QuantizationError(
                f"The model is already quantized: it holds {node.op_type}. Start from its float original."
            )
    return model
