"""Which parts of a graph run faster in int8. It counts work instead of timing it, so that a result is reproducible.

A step gains or loses in integers, and each tensor between an integer step and a float one must be converted. So the
fastest choice is a minimum cut between the two kinds.
"""

from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from .gates import Gate
from .layers import WeightedNode
from .network import Network
from .steps import IntegerOp, OpKind, Shapes, size_of

# Costs are in float multiply-adds, as ONNX Runtime behaves with AVX2. VNNI only widens the gain.
_SAVED_SHARE = 0.45  # of a dense layer's multiply-adds, when it runs in int8
_DEPTHWISE_LOSS = 1.5  # for each multiply-add
_REQUANTIZING_COST = 8  # for each output of a convolution
_CONVERSION_COST = 40  # of one element between float and uint8, with its change of layout
_MATMUL_CONVERSION_COST = 18  # of one element, which keeps its layout
# What each element of a step's output gains, mostly by being a quarter of the size.
_GAINS = {
    OpKind.AFFINE: -10,
    OpKind.SUM: 25,
    OpKind.PRODUCT: 15,
    OpKind.CONCATENATION: 20,
    OpKind.AVERAGE: 0,
    OpKind.SELECTION: 10,
}
# A float convolution applies a hard swish for nothing.
_GATE_GAINS = {Gate.NORMAL: 50, Gate.SIGMOID: 25, Gate.HARD_SIGMOID: -30}
_SMALLEST_MODEL_TO_JUDGE = 5e6

_INTEGER = 0  # the two ends of the cut
_FLOAT = 1
_WHOLE_CAPACITY = 2**27  # of all finite edges, since SciPy counts flow in int32
_UNCUTTABLE = 2**29


def multiply_adds(layer: WeightedNode, shapes: Shapes) -> int:
    return size_of(layer.output, shapes) * len(layer.matrix)


def is_too_small_to_judge(layers: Collection[WeightedNode], shapes: Shapes) -> bool:
    return sum(multiply_adds(layer, shapes) for layer in layers) < _SMALLEST_MODEL_TO_JUDGE


def saved_multiply_adds(layer: WeightedNode, shapes: Shapes) -> float:
    return _SAVED_SHARE * multiply_adds(layer, shapes)


def matmul_pays(layer: WeightedNode, shapes: Shapes) -> bool:
    """Its output stays float, which costs it nothing, so it does not depend on its neighbours."""
    return saved_multiply_adds(layer, shapes) > _MATMUL_CONVERSION_COST * size_of(layer.input, shapes)


def _gain(step: IntegerOp, shapes: Shapes) -> float:
    elements = size_of(step.output, shapes)
    if step.activation:
        return _GATE_GAINS[step.activation.gate] * elements
    if step.layer is None:
        return _GAINS[step.kind] * elements
    if step.layer.is_depthwise:
        return -_DEPTHWISE_LOSS * multiply_adds(step.layer, shapes)
    return saved_multiply_adds(step.layer, shapes) - _REQUANTIZING_COST * elements


def _users(network: Network, steps: Sequence[IntegerOp]) -> dict[str, set[IntegerOp | None]]:
    """For each tensor of these steps, those that write or read it. None stands for all the rest of the graph."""
    by_node = {node.output[0]: step for step in steps for node in step.nodes}
    users = {}
    for tensor in dict.fromkeys(name for step in steps for name in (*step.inputs, step.output)):
        users[tensor] = {by_node.get(tensor), *(by_node.get(reader.output[0]) for reader in network.readers[tensor])}
        if tensor in network.outputs:
            users[tensor].add(None)
    return users


def gain_of_steps(network: Network, steps: Sequence[IntegerOp], shapes: Shapes) -> float:
    """The work that is saved if just these run in integers."""
    converted = sum(size_of(tensor, shapes) for tensor, users in _users(network, steps).items() if None in users)
    return sum(_gain(step, shapes) for step in steps) - _CONVERSION_COST * converted


class _FlowNetwork:
    """Its vertices are numbers."""

    def __init__(self) -> None:
        self._count = 2
        self._capacities: dict[tuple[int, int], float] = {}

    def add_vertex(self) -> int:
        self._count += 1
        return self._count - 1

    def connect(self, start: int, end: int, capacity: float = np.inf) -> None:
        self._capacities[start, end] = capacity

    def charge_if_apart(self, vertices: Collection[int], cost: float) -> None:
        entrance = self.add_vertex()
        way_out = self.add_vertex()
        self.connect(entrance, way_out, cost)
        for vertex in vertices:
            self.connect(vertex, entrance)
            self.connect(way_out, vertex)

    def integer_side(self) -> set[int]:
        """Of a minimum cut. A tie goes to float."""
        capacities = np.array(list(self._capacities.values()), float)
        unit = max(1, capacities[np.isfinite(capacities)].sum() / _WHOLE_CAPACITY)
        counted = np.minimum(capacities / unit, _UNCUTTABLE).astype(np.int32)
        starts, ends = np.array(list(self._capacities), np.int32).T
        graph = sparse.csr_matrix((counted, (starts, ends)), shape=(self._count, self._count))
        unused = graph - csgraph.maximum_flow(graph, _INTEGER, _FLOAT).flow
        return set(csgraph.breadth_first_order(unused > 0, _INTEGER, return_predecessors=False))


def fastest_steps(
    network: Network, steps: Sequence[IntegerOp], shapes: Shapes, required: Collection[IntegerOp]
) -> list[IntegerOp]:
    """Those of `steps` to run in integers, the `required` ones among them."""
    if not steps:
        return []
    flow = _FlowNetwork()
    vertices = {step: flow.add_vertex() for step in steps}
    for step, vertex in vertices.items():
        gain = np.inf if step in required else _gain(step, shapes)
        if gain > 0:
            flow.connect(_INTEGER, vertex, gain)
        else:
            flow.connect(vertex, _FLOAT, -gain)

    for tensor, users in _users(network, steps).items():
        ends = sorted(vertices[step] if step else _FLOAT for step in users)
        flow.charge_if_apart(ends, _CONVERSION_COST * size_of(tensor, shapes))

    integer_side = flow.integer_side()
    return _following_convolutions([step for step in steps if vertices[step] in integer_side])


def _following_convolutions(steps: Sequence[IntegerOp]) -> list[IntegerOp]:
    """Without the steps that no integer convolution leads to, so that promoting every layer leaves the float graph."""
    kept = []
    produced: set[str] = set()
    for step in steps:
        if step.layer or not produced.isdisjoint(step.inputs):
            kept.append(step)
            produced.add(step.output)
    return kept
