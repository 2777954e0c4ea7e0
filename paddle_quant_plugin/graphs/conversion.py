"""Provides a static-graph model as a float ONNX graph, by converting a Paddle program or upgrading an ONNX file."""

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
from ..runtime.model_folders import require_own_file
from ..runtime.shell import PACKAGE_PARENT
from .files import ConversionError, DeclaredInputs, GraphFiles
from .network import STANDARD_DOMAIN, attribute, copy_description, subgraphs
from .program import FREE_SIZE
from .storage import check_float_source, open_program, save_program

_log = logging.getLogger(__name__)

UNSUPPORTED_HEADING = "Operators without a converter:"  # the converter's process prints their names after it
MAX_WEIGHT_BYTES = 2_000_000_000  # a graph is one protobuf message, which holds 2 GiB
_TIMEOUT_SECONDS = 1800
_MAX_CAUSE_LENGTH = 400
_TERMINAL_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_USE_WEIGHT_ONLY = "Weight-only quantization needs no conversion: use --scheme w8a16."
_PER_AXIS_OPSET = 13  # the first whose DequantizeLinear takes a scale for each channel
_RESIZE_MODES_OPSET = 11
_OPTIONAL_INPUTS_IR = 4


def _describe_failure(process: subprocess.CompletedProcess[str]) -> str:
    """Extracts the cause of a failed conversion from the converter's log."""
    log = _TERMINAL_COLOURS.sub("", process.stdout)
    unsupported = re.search(rf"{UNSUPPORTED_HEADING} (.+)", log)
    if unsupported and "unsupported operators" in log:
        return f"it has no converter for the operator {', '.join(unsupported[1].split())}"
    errors = [line.strip() for line in log.splitlines() if "ERROR" in line or "Error:" in line]
    first_errors = " ".join(errors[:2])[-_MAX_CAUSE_LENGTH:].rstrip(".")
    return first_errors or f"the converter ended with status {process.returncode}"


def convert_to_onnx(files: GraphFiles, scratch: Path, remedy: str = _USE_WEIGHT_ONLY) -> Path:
    """Converts a Paddle program to an ONNX file in the folder `scratch`. `remedy` ends the message of a failure."""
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
        )
    except subprocess.TimeoutExpired:
        raise ConversionError(f"paddle2onnx ran for {_TIMEOUT_SECONDS} s on {files.program}", remedy) from None
    _log.info(process.stdout)
    if process.returncode != 0 or not output.exists() or output.stat().st_size == 0:
        raise ConversionError(f"paddle2onnx cannot convert {files.program}: {_describe_failure(process)}", remedy)
    return output


def _unreadable_error(path: Path, error: Exception) -> QuantizationError:
    return QuantizationError(f"Cannot read {path} ({error!r}). Export it again, with opset {_PER_AXIS_OPSET} or later.")


def find_external_files(path: Path) -> list[Path]:
    """Returns the files that an ONNX model keeps tensors in. It refuses any that lies outside the model's folder."""
    try:
        model = onnx.load(path, load_external_data=False)
    except (OSError, DecodeError) as error:
        raise _unreadable_error(path, error) from None
    tensors = [*external_data_helper._get_all_tensors(model), *(each.values for each in model.graph.sparse_initializer)]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [require_own_file(path.parent / location, path.parent) for location in sorted(locations)]


def _upgrade_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = next((each.version for each in model.opset_import if each.domain in (STANDARD_DOMAIN, "ai.onnx")), None)
    if opset is None:
        raise ValueError("it names no opset")
    if opset >= _PER_AXIS_OPSET:
        return model
    upgraded = onnx.version_converter.convert_version(model, _PER_AXIS_OPSET)
    copy_description(model, upgraded)
    if opset < _RESIZE_MODES_OPSET:
        for graph in (upgraded.graph, *subgraphs(upgraded.graph.node)):
            _restore_resize_modes(graph)
    return upgraded


def _restore_resize_modes(graph: onnx.GraphProto) -> None:
    """Gives each Resize its behaviour from before opset 11. The newer defaults would sample half a pixel away."""
    constants = {each.name: each for each in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.op_type == "Resize":
            scales = constants.get(node.input[-1])
            shrinks = scales is not None and (numpy_helper.to_array(scales) < 1).any()
            mode = attribute(node, "mode", b"nearest").replace(b"bilinear", b"linear")
            rounding = "ceil" if shrinks else "floor"
            settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            node.ClearField("attribute")
            node.attribute.extend(itertools.starmap(helper.make_attribute, settings.items()))


def _drop_weights_from_inputs(model: onnx.ModelProto) -> None:
    """Removes the initializers that older exporters also list as graph inputs.

    From IR version 4 on, if no weight is among the listed initializers, they are real inputs with defaults, and stay.
    """
    ranks = {each.name: len(each.dims) for each in model.graph.initializer}
    if model.ir_version < _OPTIONAL_INPUTS_IR or any(ranks.get(each.name, 0) > 1 for each in model.graph.input):
        inputs = [each for each in model.graph.input if each.name not in ranks]
        model.graph.ClearField("input")
        model.graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, _OPTIONAL_INPUTS_IR)


def open_onnx(path: Path) -> onnx.ModelProto:
    """Loads a float model, and upgrades it if its opset is too old for scales per channel."""
    find_external_files(path)
    try:
        model = _upgrade_opset(onnx.load(path))
        _drop_weights_from_inputs(model)
    except (OSError, ValueError, RuntimeError, DecodeError, onnx.checker.ValidationError) as error:
        raise _unreadable_error(path, error) from None
    check_float_source({}, [node.op_type for node in model.graph.node])
    return model


def read_onnx_inputs(model: onnx.ModelProto) -> DeclaredInputs:
    """Returns the inputs that a caller must feed, which leaves out any that has a default."""
    defaults = {each.name for each in model.graph.initializer}
    inputs = {}
    for each in model.graph.input:
        if each.name not in defaults:
            tensor = each.type.tensor_type
            shape = [size.dim_value or FREE_SIZE for size in tensor.shape.dim]
            inputs[each.name] = shape, helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return inputs
