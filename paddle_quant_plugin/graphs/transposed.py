"""Rewrites a transposed convolution whose taps do not overlap, since ONNX Runtime has no integer kernel for one.

Each input position then fills a square of the output alone. That is a pointwise convolution with a set of channels for
each place in the square, and a DepthToSpace that lays them out.
"""

import numpy as np
from onnx import NodeProto, helper

from .layers import BIAS, WEIGHT, WeightedNode, layers_of
from .network import Network, attribute
from .steps import affine_terms, is_fixed_batch_norm

_MOST_NARROW_OUTPUTS = 4  # before the DepthToSpace, a layer multiplies by mostly zeros, so it must be small


def _block_size(network: Network, node: NodeProto) -> int | None:
    """The side of the square that each position fills, if the node is such a convolution."""
    parameters = [network.constants.get(name) for name in node.input[WEIGHT:] if name]
    if node.op_type != "ConvTranspose" or any(each is None or each.dtype != np.float32 for each in parameters):
        return None
    kernel = list(network.constants[node.input[WEIGHT]].shape[2:])
    is_square = len(kernel) == 2 and kernel[0] == kernel[1]
    is_padded = any(attribute(node, "pads", ())) or any(attribute(node, "output_padding", ()))
    is_dilated = set(attribute(node, "dilations", [1])) != {1}
    is_plain = attribute(node, "group", 1) == 1 and not attribute(node, "output_shape", ())
    if is_square and is_plain and not (is_padded or is_dilated) and attribute(node, "strides", [1, 1]) == kernel:
        return kernel[0]
    return None


def _following_terms(network: Network, node: NodeProto, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the offset that the node gives each channel, if that is all it does."""
    if is_fixed_batch_norm(network, node):
        return affine_terms(network, node)
    operands = network.constant_operand(node) if node.op_type == "Add" else None
    if operands and operands.constant.shape in ((1, channels, 1, 1), (channels, 1, 1)):
        return np.ones(channels), operands.constant.ravel()
    return None


def _rewrite(network: Network, node: NodeProto, block: int) -> NodeProto:
    """Takes in the bias and the batch norm that follow. Returns the DepthToSpace."""
    weight = network.constants[node.input[WEIGHT]]  # [inputs, outputs, rows, columns]
    inputs, outputs = weight.shape[:2]
    has_bias = len(node.input) > BIAS and node.input[BIAS]
    bias = network.constants[node.input[BIAS]] if has_bias else np.zeros(outputs)
    while reader := network.only_reader(node.output[0]):
        terms = _following_terms(network, reader, outputs)
        if terms is None:
            break
        factors, offsets = terms
        weight = weight * factors[:, None, None]
        bias = bias * factors + offsets
        node.output[0] = reader.output[0]
        network.remove(reader)

    squares = f"{node.output[0]}@squares"
    pointwise = helper.make_node("Conv", node.input, [squares], name=node.name)
    network.set_operand(pointwise, WEIGHT, weight.transpose(2, 3, 1, 0).reshape(-1, inputs, 1, 1))
    network.set_operand(pointwise, BIAS, np.tile(bias, block**2))
    node.CopyFrom(helper.make_node("DepthToSpace", [squares], list(node.output), name=squares, blocksize=block))
    network.insert_before(node, pointwise)
    return node


def _narrowing_pointwise(network: Network, node: NodeProto) -> WeightedNode | None:
    layer = next((each for each in layers_of(network) if each.node is node and each.is_convolution), None)
    if layer is None or layer.taps > 1 or layer.groups > 1 or layer.is_padded or set(layer.window.strides) != {1}:
        return None
    inputs, outputs = layer.matrix.shape
    return layer if outputs < inputs and outputs <= _MOST_NARROW_OUTPUTS else None


def _postpone(network: Network, layout: NodeProto) -> bool:
    """Moves a DepthToSpace past a ReLU or a narrowing layer, so that it has less to move. Returns whether it did."""
    reader = network.only_reader(layout.output[0])
    if reader is None:
        return False
    layer = _narrowing_pointwise(network, reader)
    if layer:
        places = attribute(layout, "blocksize", 1) ** 2
        for_each_place = np.kron(np.eye(places), layer.matrix)
        bias = np.tile(layer.bias, places)
        network.set_operand(reader, WEIGHT, for_each_place.T[:, :, None, None])
        network.set_operand(reader, BIAS, bias)
    elif reader.op_type != "Relu":
        return False
    result = reader.output[0]
    between = f"{result}@places"
    reader.input[0] = layout.input[0]
    reader.output[0] = between
    layout.input[0] = between
    layout.output[0] = result
    network.remove(reader)
    network.insert_before(layout, reader)
    return True


def rewrite_transposed_convolutions(network: Network) -> None:
    layouts = []
    for node in list(network.nodes):
        block = _block_size(network, node)
        if block:
            layouts.append(_rewrite(network, node, block))
    for layout in layouts:
        while _postpone(network, layout):
            pass
