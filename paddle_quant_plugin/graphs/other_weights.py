"""Weights that get no integer kernel, and can still be stored as integers: those of loops, tables and recurrences."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, numpy_helper

from .layers import WEIGHT, layers_of, source_name
from .network import Network, attribute, subgraphs_of

_RECURRENT = ("LSTM", "GRU", "RNN")
_RECURRENCE = 2  # the position of the weight that multiplies the state


class OtherWeight(NamedTuple):
    """`constant` is its name in the graph. It gets a scale for each index along `axis`."""

    name: str
    constant: str
    operator: str
    axis: int


def _all_graphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for graph in subgraphs_of(node):
            yield graph
            yield from _all_graphs(graph.node)


def hoist_weights(network: Network) -> None:
    """Makes the matrices that sub-graphs hold constants of the network, which they can read as well."""
    graphs = list(_all_graphs(network.nodes))
    uses = Counter([*network.constants, *network.producers, *(each.name for each in network.inputs)])
    for graph in graphs:
        uses.update(each.name for each in (*graph.initializer, *graph.input, *graph.output))
        uses.update(name for node in graph.node for name in node.output)
    for graph in graphs:
        for tensor in list(graph.initializer):
            if len(tensor.dims) > 1 and uses[tensor.name] == 1:
                network.constants[tensor.name] = numpy_helper.to_array(tensor)
                graph.initializer.remove(tensor)


def _weight_axes(node: NodeProto) -> dict[int, int]:
    """For the position of each weight among the node's inputs, the axis of its outputs."""
    if node.op_type in _RECURRENT:
        return {WEIGHT: 1, _RECURRENCE: 1}
    if node.op_type == "Gather":
        return {0: attribute(node, "axis", 0)}
    if node.op_type == "Gemm":
        return {WEIGHT: 0 if attribute(node, "transB", 0) else 1}
    axes = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1}
    return {WEIGHT: axes[node.op_type]} if node.op_type in axes else {}


def other_weights(network: Network) -> list[OtherWeight]:
    """Those of the nodes that `layers_of` leaves out."""
    layers = list(layers_of(network))
    layer_outputs = {layer.output for layer in layers}
    names = {layer.name for layer in layers}
    inner_nodes = [node for graph in _all_graphs(network.nodes) for node in graph.node]
    found: dict[str, OtherWeight] = {}
    for node in (*network.nodes, *inner_nodes):
        for position, axis in _weight_axes(node).items():
            constant = node.input[position]
            values = network.constants.get(constant)
            if values is None or values.ndim < 2 or node.output[0] in layer_outputs or constant in found:
                continue
            if not np.issubdtype(values.dtype, np.floating):
                continue
            name = source_name(constant)
            if name in names:
                name = f"{name}#{len(names)}"
            names.add(name)
            found[constant] = OtherWeight(name, constant, node.op_type, axis % values.ndim)
    return list(found.values())
