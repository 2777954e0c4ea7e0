"""Finds the activations x × gate(x) in an ONNX graph: GELU, swish and hard swish.

Each exporter spells them with other operators, so they are known by the values that they compute.
"""

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto
from scipy import special

from .network import Network, attribute

_PROBE = np.r_[-1e4, np.linspace(-8, 8, 129), 1e4]  # the far ends show a clip
_TOLERANCE = 2e-3  # GELU's tanh form is within it of the exact one
_MOST_NODES = 10


def _hard_sigmoid(values: np.ndarray, slope: float = 1 / 6, offset: float = 0.5) -> np.ndarray:
    return np.clip(slope * values + offset, 0, 1)


def hard_sigmoid_terms(node: NodeProto) -> tuple[float, float]:
    """The slope and the offset of a HardSigmoid, with ONNX's defaults."""
    return attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)


class Gate(enum.Enum):
    NORMAL = "GELU"
    SIGMOID = "swish"
    HARD_SIGMOID = "hard swish"


_GATES: dict[Gate, Callable[[np.ndarray], np.ndarray]] = {
    Gate.NORMAL: special.ndtr,
    Gate.SIGMOID: special.expit,
    Gate.HARD_SIGMOID: _hard_sigmoid,
}
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Erf": special.erf,
    "Tanh": np.tanh,
    "Sigmoid": special.expit,
    "Clip": np.clip,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda values: values * _hard_sigmoid(values),
    "Gelu": lambda values: values * special.ndtr(values),
}


@dataclass(frozen=True, eq=False)
class GatedActivation:
    """`nodes` compute `factor` × x × gate(x), and nothing else reads what lies between them."""

    gate: Gate
    factor: float
    input: str
    nodes: tuple[NodeProto, ...]

    @property
    def output(self) -> str:
        return self.nodes[-1].output[0]


def _evaluate(network: Network, node: NodeProto, known: dict[str, np.ndarray]) -> np.ndarray | None:
    """None unless the node is an elementwise function of `known` tensors and of scalars."""
    if node.op_type not in _ELEMENTWISE or (node.op_type == "Clip" and len(node.input) != 3):
        return None
    operands: list = []
    for name in node.input:
        if name in known:
            operands.append(known[name])
        elif name in network.constants and network.constants[name].size == 1:
            operands.append(network.constants[name].item())
        else:
            return None
    if node.op_type == "HardSigmoid":
        operands.extend(hard_sigmoid_terms(node))
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[node.op_type](*operands)


def _is_closed(network: Network, nodes: list[NodeProto]) -> bool:
    own = {node.output[0] for node in nodes}
    for node in nodes[:-1]:
        readers = network.readers[node.output[0]]
        if node.output[0] in network.outputs or any(reader.output[0] not in own for reader in readers):
            return False
    return True


def _longest_from(network: Network, tensor: str) -> GatedActivation | None:
    known = {tensor: _PROBE}
    nodes: list[NodeProto] = []
    found = None
    pending = list(network.readers[tensor])
    while pending and len(nodes) < _MOST_NODES:
        node = pending.pop(0)
        values = None if node.output[0] in known else _evaluate(network, node, known)
        if values is None:
            continue
        known[node.output[0]] = values
        nodes.append(node)
        pending += network.readers[node.output[0]]

        factor = float(values[-1] / _PROBE[-1])  # every gate is open there
        if not 0 < factor < np.inf or not _is_closed(network, nodes):
            continue
        for gate, function in _GATES.items():
            expected = _PROBE * function(_PROBE)
            if np.allclose(values / factor, expected, atol=_TOLERANCE):
                found = GatedActivation(gate, factor, tensor, tuple(nodes))
    return found


def gated_activations(network: Network) -> Iterator[GatedActivation]:
    """In the order in which they run. Each takes in the constant factors that follow it."""
    taken: set[str] = set()
    for node in network.nodes:
        tensor = node.output[0]
        found = None if tensor in taken else _longest_from(network, tensor)
        if found:
            taken.update(each.output[0] for each in found.nodes)
            yield found
