"""Lets a converted detector take batches. paddle2onnx writes multiclass NMS for a single image."""

import onnx
from onnx import NodeProto, TensorProto, helper

from .network import Network, attribute

_ROW_WIDTH = 6  # a class, a score and a box


def _end_of_block(nodes: list[NodeProto], start: int) -> int | None:
    """The operator's nodes lie together, and the last of them casts the count of its rows to int32."""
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
    """`results` has the element type and the shape of a row, for each tensor that the images' rows are joined in."""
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


def batch_nms(model: onnx.ModelProto) -> None:
    """Runs each NMS once for each image, and joins the rows and the counts, as Paddle's operator gives them."""
    network = Network(model)
    nodes = network.nodes
    starts = [index for index, node in enumerate(nodes) if node.op_type == "NonMaxSuppression"]
    for start in reversed(starts):
        end = _end_of_block(nodes, start)
        if end is None:
            continue
        block = nodes[start : end + 1]
        inside = set(map(id, block))
        used = [
            name
            for node in block
            for name in node.output
            if name in network.outputs or any(id(reader) not in inside for reader in network.readers[name])
        ]
        rows = next((node.output[0] for node in reversed(block) if node.op_type == "Squeeze"), None)
        results = {rows: (TensorProto.FLOAT, [_ROW_WIDTH]), block[-1].output[0]: (TensorProto.INT32, [])}
        if used and results.keys() >= set(used):  # the boxes' indices, which few models read, would need offsets
            nodes[start : end + 1] = _loop_over_images(block, {name: results[name] for name in used})
    if starts:
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
