"""Runs paddle2onnx, and works around its faults.

paddle2onnx can abort, so this module runs as a process of its own, with the arguments PROGRAM PARAMETERS OUTPUT.
"""

import sys
from pathlib import Path

import onnx
import paddle
from onnx import NodeProto, TensorProto, helper

from .conversion import UNSUPPORTED_HEADING
from .files import PARAMETERS_SUFFIX, PIR_SUFFIX, GraphFiles
from .network import Network, attribute, tensors_read_by
from .pir import PirProgram

OPSET = 17
_NEED_NO_CONVERTER = {"data", "feed", "fetch", "if", "while"}
_NMS_ROW_WIDTH = 6  # a class, a score and a box


def _translate_to_pir(legacy: GraphFiles, prefix: Path) -> GraphFiles:
    """Saves a legacy program as PIR. paddle2onnx would do so itself, but we must patch the PIR before it is read."""
    from paddle2onnx.convert import load_parameter, save_program

    paddle.enable_static()
    with paddle.pir_utils.OldIrGuard():
        legacy_prefix = str(legacy.program.with_suffix(""))
        program, _, _ = paddle.static.load_inference_model(legacy_prefix, paddle.static.Executor("cpu"))
    translated = paddle.pir.translate_to_pir(program.desc)
    load_parameter(translated)
    save_program(translated, str(prefix))
    paddle.disable_static()
    return GraphFiles(prefix.with_suffix(PIR_SUFFIX), prefix.with_suffix(PARAMETERS_SUFFIX))


def _unsupported_operators(program: PirProgram) -> list[str]:
    """Lists the operators that paddle2onnx cannot convert. It aborts on such an operator without naming it."""
    from paddle2onnx.paddle2onnx_cpp2py_export import get_all_supported_operators_pir

    supported = set(_NEED_NO_CONVERTER)
    for legacy_name in get_all_supported_operators_pir():
        supported.add(legacy_name)
        supported.add(paddle.base.core._get_phi_kernel_name(legacy_name))
    used = {name.removesuffix("_") for name in program.operators()}  # the suffix marks the in-place form
    return sorted(used - supported)


def _find_nms_end(nodes: list[NodeProto], start: int) -> int | None:
    """Returns the index of a multiclass NMS's last node, which casts its row count to int32. Its nodes are adjacent."""
    for end in range(start + 1, len(nodes)):
        if nodes[end].op_type == "NonMaxSuppression":
            return None
        is_count = nodes[end].op_type == "Cast" and attribute(nodes[end], "to", 0) == TensorProto.INT32
        if is_count and nodes[end - 1].op_type == "Slice":
            return end
    return None


def _constant(name: str, element_type: int, shape: list[int], values: list[int]) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=helper.make_tensor(name, element_type, shape, values))


def _loop_over_images(block: list[NodeProto], results: dict[str, tuple[int, list[int]]]) -> list[NodeProto]:
    """Returns a Loop, with its setup, that runs an NMS's nodes (`block`) on each image and concatenates `results`.

    `results` maps each output tensor of the NMS to its element type and the shape of one row.
    """
    nms = block[0]
    boxes, scores = nms.input[:2]
    prefix = nms.output[0]
    image, going_on, index = f"{prefix}.image", f"{prefix}.going_on", f"{prefix}.index"
    own = {name: f"{name}.of_image" for name in (boxes, scores, *results)}
    nodes = [
        _constant(f"{prefix}.axis", TensorProto.INT64, [1], [0]),
        helper.make_node("Unsqueeze", [image, f"{prefix}.axis"], [index]),
        helper.make_node("Gather", [boxes, index], [own[boxes]]),
        helper.make_node("Gather", [scores, index], [own[scores]]),
        helper.make_node("Identity", [going_on], [f"{going_on}.next"]),
    ]
    for node in block:
        node.input[:] = [own.get(name, name) for name in node.input]
        node.output[:] = [own.get(name, name) for name in node.output]
        nodes.append(node)
    inputs = [helper.make_tensor_value_info(image, TensorProto.INT64, [])]
    inputs.append(helper.make_tensor_value_info(going_on, TensorProto.BOOL, []))
    outputs = [helper.make_tensor_value_info(f"{going_on}.next", TensorProto.BOOL, [])]
    before = []
    for name, (element_type, row) in results.items():
        before.append(_constant(f"{name}.empty", element_type, [0, *row], []))
        nodes.append(helper.make_node("Concat", [f"{name}.so_far", own[name]], [f"{name}.joined"], axis=0))
        inputs.append(helper.make_tensor_value_info(f"{name}.so_far", element_type, [None, *row]))
        outputs.append(helper.make_tensor_value_info(f"{name}.joined", element_type, [None, *row]))
    body = helper.make_graph(nodes, f"{prefix}.each_image", inputs, outputs)
    starts = [f"{prefix}.images", "", *(f"{name}.empty" for name in results)]
    return [
        *before,
        helper.make_node("Shape", [boxes], [f"{prefix}.batch"], end=1),
        helper.make_node("Squeeze", [f"{prefix}.batch"], [f"{prefix}.images"]),
        helper.make_node("Loop", starts, list(results), body=body),
    ]


def _batch_nms(model: onnx.ModelProto) -> None:
    """Lets each multiclass NMS take a batch, as Paddle's operator does. paddle2onnx writes it for a single image."""
    network = Network(model)
    nodes = network.nodes
    starts = [index for index, node in enumerate(nodes) if node.op_type == "NonMaxSuppression"]
    for start in reversed(starts):
        end = _find_nms_end(nodes, start)
        if end is None:
            continue
        block = nodes[start : end + 1]
        read_later = {*network.outputs, *(name for node in nodes[end + 1 :] for name in tensors_read_by(node))}
        used = [name for node in block for name in node.output if name in read_later]
        rows = next((node.output[0] for node in reversed(block) if node.op_type == "Squeeze"), None)
        results = {rows: (TensorProto.FLOAT, [_NMS_ROW_WIDTH]), block[-1].output[0]: (TensorProto.INT32, [])}
        if used and results.keys() >= set(used):  # the boxes' indices, which few models read, would need offsets
            nodes[start : end + 1] = _loop_over_images(block, {name: results[name] for name in used})
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def main(program: Path, parameters: Path, output: Path) -> None:
    """Converts a Paddle program to the ONNX file `output`, and prints the operators that have no converter."""
    import paddle2onnx

    files = GraphFiles(program, parameters)
    if files.format != "pir":
        files = _translate_to_pir(files, output.with_name("translated"))
    mended = PirProgram(files.program)
    mended.retag_doubles()
    print(UNSUPPORTED_HEADING, *_unsupported_operators(mended), flush=True)
    mended_path = output.with_name("mended.json")
    mended.write(mended_path)
    # paddle2onnx's default optimizer installs packages as it runs.
    paddle2onnx.export(str(mended_path), str(files.parameters), str(output), opset_version=OPSET, optimize_tool="None")
    if any(name.startswith("multiclass_nms") for name in mended.operators()):
        model = onnx.load(output)
        _batch_nms(model)
        onnx.save(model, output)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
