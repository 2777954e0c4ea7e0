"""How far each layer, quantized alone, moves a graph's output."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...engines.onnx_runtime import load_onnx
from ...evaluation.metrics import Totals, add_outputs
from ...graphs.equalization import limits_of
from ...graphs.layers import layers_of
from ...graphs.network import Network
from ...graphs.sessions import Feed
from ...runtime.progress import track
from .statistics import Feeds

_log = logging.getLogger(__name__)
_MOST_SAMPLES = 8
_MOST_VALUES = 500_000
_SELECTING = ("NonMaxSuppression", "NonZero", "TopK", "ArgMax", "If", "Loop")
_SQUASHING = ("Softmax", "Sigmoid", "Identity")
_SMALLEST_SHARE = 0.03  # of the error, for a layer to be promoted
_HARMLESS = 0.02**2


def selects(network: Network) -> bool:
    """Whether the least change in its values may change which of them it gives."""
    return any(node.op_type in _SELECTING for node in network.nodes)


def _smooth_tensors(network: Network) -> list[str]:
    """Tensors that change smoothly: the logits, or in a graph that selects among them, its last layers' outputs."""
    if selects(network):
        return _outputs_of_last_layers(network)
    return list(dict.fromkeys(_before_squashing(network, name) for name in network.outputs))


def _before_squashing(network: Network, name: str) -> str:
    node = network.producers.get(name)
    return _before_squashing(network, node.input[0]) if node and node.op_type in _SQUASHING else name


def _outputs_of_last_layers(network: Network) -> list[str]:
    layer_outputs = {layer.output for layer in layers_of(network)}
    before_a_layer: set[str] = set()
    for node in reversed(network.nodes):
        if node.output[0] in layer_outputs or before_a_layer.intersection(node.output):
            before_a_layer.update(node.input)
    return sorted(layer_outputs - before_a_layer)


def _few_feeds(feeds: Feeds) -> list[Feed]:
    values_per_sample = sum(array.size for array in feeds[0]())
    count = min(_MOST_SAMPLES, max(1, _MOST_VALUES // max(1, values_per_sample)))
    return [feed() for feed in feeds[:: math.ceil(len(feeds) / count)]]


def measure(network: Network, names: Sequence[str], alone: Callable[[str], Network], feeds: Feeds) -> dict[str, float]:
    """Each layer's relative squared error. `alone` gives the network with just that layer quantized.

    It is zero for a layer that comes after all the smooth tensors, as those of a decoding loop do.
    """
    tensors = _smooth_tensors(network)
    if not (tensors and names):
        return dict.fromkeys(names, 0.0)
    few = _few_feeds(feeds)
    limits = [limits_of(network, (), name) for name in tensors]

    def outputs_of(graph: Network) -> list[list[np.ndarray]]:
        """As far as their readers notice them, since a grid spends no code on the rest."""
        run = load_onnx(graph.model(tensors))
        return [[values.clip(*each) for values, each in zip(run(feed), limits, strict=True)] for feed in few]

    exact = outputs_of(network)
    harm = {}
    for name in track(names, "Finding sensitive layers"):
        totals = Totals()
        for expected, actual in zip(exact, outputs_of(alone(name)), strict=True):
            add_outputs(totals, expected, actual, None)
        harm[name] = totals.squared_error.value
        _log.info("%s alone moves the output by %.2f%%.", name, 100 * harm[name] ** 0.5)
    return harm


def not_worth_it(
    order: Sequence[str], harm: Mapping[str, float], worth: Mapping[str, float], ratio: float
) -> list[str]:
    """The layers whose share of the error is `ratio` times their share of the gain. The last of `order` never is one.

    `worth` is that share of the gain. A promotion costs speed or size, so the rest stay once the error is harmless.
    """
    remaining_harm = sum(harm.values())
    harmful = []
    for name in order[:-1]:
        if remaining_harm <= _HARMLESS:
            break
        if harm[name] > remaining_harm * max(_SMALLEST_SHARE, ratio * worth[name]):
            harmful.append(name)
            remaining_harm -= harm[name]
    return harmful
