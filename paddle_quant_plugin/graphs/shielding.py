"""Keeps float layers in float.

As it loads a graph, ONNX Runtime rounds the weights of any layer between a DequantizeLinear and a QuantizeLinear, to
one scale for the whole tensor. A layer is left in float because that would harm it.
"""

from onnx import NodeProto, helper

from .layers import WEIGHT
from .network import Network, subgraphs_of

_AT_RISK = ("Conv", "ConvTranspose", "Gemm")
# ONNX Runtime removes these beside a rounding, or carries the rounding across them.
_TRANSPARENT = ("Identity", "Relu", "Clip", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def _is_dequantized(network: Network, tensor: str) -> bool:
    producer = network.producers.get(tensor)
    if producer and producer.op_type in _TRANSPARENT:
        return _is_dequantized(network, producer.input[0])
    return producer is not None and producer.op_type == "DequantizeLinear"


def _is_quantized_next(network: Network, node: NodeProto) -> bool:
    return any(
        reader.op_type == "QuantizeLinear" or (reader.op_type in _TRANSPARENT and _is_quantized_next(network, reader))
        for reader in network.readers[node.output[0]]
    )


def shield_float_layers(network: Network) -> Network:
    """Gives each such layer a copy of its input, by a sum of one term, which no pass removes. Returns the network."""
    for node in list(network.nodes):
        if node.op_type not in _AT_RISK or _is_dequantized(network, node.input[WEIGHT]):
            continue
        if _is_dequantized(network, node.input[0]) and _is_quantized_next(network, node):
            name = f"{node.output[0]}@float input"
            copy = helper.make_node("Sum", [node.input[0]], [name], name=name)
            node.input[0] = name
            network.insert_before(node, copy)
    _shield_subgraphs(network)
    return network


def _shield_subgraphs(network: Network) -> None:
    """ONNX Runtime aborts if it carries a rounding up to a tensor that a loop or a branch takes from outside."""
    for tensor, producer in list(network.producers.items()):
        is_taken = any(any(subgraphs_of(reader)) for reader in network.readers[tensor])
        if is_taken and producer.op_type in _TRANSPARENT and _is_dequantized(network, tensor):
            name = f"{tensor}@float input"
            copy = helper.make_node("Sum", [producer.input[0]], [name], name=name)
            producer.input[0] = name
            network.insert_before(producer, copy)
