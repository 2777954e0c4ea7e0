"""Finds the activations x × gate(x) in an ONNX graph (GELU, swish and hard swish), and gives their gates in uint8.

Each exporter spells them with different operators, so they are recognized by the values that they compute.

ONNX Runtime has a uint8 lookup table for the sigmoid, and none for GELU's gate, the normal CDF, whose tails are
thinner. So we cut off a sigmoid's outermost integer codes, and stretch the rest over 0 to 1. That gives GELU to within
0.016, and to within 0.004 from -2 to 2. Its constants are a least-squares fit for inputs of mean -0.5 and deviation 1,
since most GELU inputs of a trained network are in the negative dip. A minimax fit causes almost four times the output
error in the PP-OCRv6 models.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto
from scipy import special

from .network import Network, attribute

MAX_CODE = 255
_PROBE = np.r_[-1e4, np.linspace(-8, 8, 129), 1e4]  # test inputs; the far ends reveal a Clip
_TOLERANCE = 2e-3  # wide enough for GELU's tanh approximation to match the exact GELU
_MAX_NODES = 10


def _hard_sigmoid(values: np.ndarray, slope: float = 1 / 6, offset: float = 0.5) -> np.ndarray:
    return np.clip(slope * values + offset, 0, 1)


def hard_sigmoid_terms(node: NodeProto) -> tuple[float, float]:
    """Returns the slope and the offset of a HardSigmoid, with ONNX's defaults."""
    return attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)


class Gate(NamedTuple):
    """A function that rises from 0 to 1, and its form in uint8.

    Attributes:
        reach: In uint8, the gate is 0 up to x = -reach, and 1 from x = reach on.
        sigmoid_slope: In uint8, the gate is sigmoid(sigmoid_slope × x). If this is None, the gate is a clipped line.
        trimmed: The number of that sigmoid's integer codes that are cut off at each end.
    """

    function: Callable[[np.ndarray], np.ndarray]
    reach: float
    sigmoid_slope: float | None = None
    trimmed: int = 0


GELU = Gate(special.ndtr, reach=math.log(MAX_CODE / 5) / 1.578, sigmoid_slope=1.578, trimmed=5)
SWISH = Gate(special.expit, reach=math.log(MAX_CODE / 0.25), sigmoid_slope=1.0)  # 1/4 of a uint8 step at -reach
HARD_SWISH = Gate(_hard_sigmoid, reach=3.0)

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
    """A chain of `nodes` that computes `factor` × x × gate(x). No other node reads the tensors between them."""

    gate: Gate
    factor: float
    input: str
    nodes: tuple[NodeProto, ...]


def _evaluate(network: Network, node: NodeProto, known: dict[str, np.ndarray]) -> np.ndarray | None:
    """Computes a node's output, if it is an elementwise function of `known` tensors and of scalars."""
    if node.op_type not in _ELEMENTWISE or (node.op_type == "Clip" and len(node.input) != 3):
        return None
    operands = [known.get(name, network.scalar(name)) for name in node.input]
    if any(operand is None for operand in operands):
        return None
    if node.op_type == "HardSigmoid":
        operands.extend(hard_sigmoid_terms(node))
    with np.errstate(all="ignore"):
        return _ELEMENTWISE[node.op_type](*operands)


def _has_private_intermediates(network: Network, nodes: list[NodeProto]) -> bool:
    """Returns whether the rest of the graph reads only the last node's output, and no tensor in between."""
    outputs = [node.output[0] for node in nodes]
    readers = {reader.output[0] for tensor in outputs[:-1] for reader in network.readers[tensor]}
    return readers.issubset(outputs) and set(network.outputs).isdisjoint(outputs[:-1])


def _match_activation(network: Network, tensor: str) -> GatedActivation | None:
    """Returns the longest chain of nodes that computes x × gate(x) of a tensor, found by evaluating it on `_PROBE`."""
    known = {tensor: _PROBE}
    nodes: list[NodeProto] = []
    found = None
    pending = list(network.readers[tensor])
    while pending and len(nodes) < _MAX_NODES:
        node = pending.pop(0)
        values = None if node.output[0] in known else _evaluate(network, node, known)
        if values is None:
            continue
        known[node.output[0]] = values
        nodes.append(node)
        pending += network.readers[node.output[0]]

        factor = float(values[-1] / _PROBE[-1])  # every gate is 1 there
        if not 0 < factor < np.inf or not _has_private_intermediates(network, nodes):
            continue
        for gate in (GELU, SWISH, HARD_SWISH):
            if np.allclose(values / factor, _PROBE * gate.function(_PROBE), atol=_TOLERANCE):
                found = GatedActivation(gate, factor, tensor, tuple(nodes))
    return found


def find_gated_activations(network: Network) -> Iterator[GatedActivation]:
    """Yields the activations in the order in which they run, each with the constant factors that follow it."""
    taken: set[str] = set()
    for node in network.nodes:
        found = None if node.output[0] in taken else _match_activation(network, node.output[0])
        if found:
            taken.update(each.output[0] for each in found.nodes)
            yield found
