"""Measures how far each layer, quantized alone, moves an ONNX graph's output, and picks the layers to promote."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...engines.engine import load_onnx
from ...evaluation.metrics import Totals, add_outputs
from ...graphs.layers import find_layers
from ...graphs.network import Network
from ...graphs.sessions import Feeds
from ...runtime.progress import track
from .equalization import find_limits

_log = logging.getLogger(__name__)
_MAX_SAMPLES = 8
_MAX_VALUES = 500_000
_MIN_SHARE = 0.03  # of the error, for a layer to be promoted
_HARMLESS = 0.02**2


def _smooth_tensors(network: Network) -> list[str]:
    """Returns tensors that change smoothly: the logits, or in a graph that selects, its last layers' outputs."""
    if not network.has_selection:
        return list(dict.fromkeys(_before_squashing(network, name) for name in network.outputs))
    layer_outputs = {layer.output for layer in find_layers(network)}
    before_a_layer: set[str] = set()
    for node in reversed(network.nodes):
        if node.output[0] in layer_outputs or before_a_layer.intersection(node.output):
            before_a_layer.update(node.input)
    return sorted(layer_outputs - before_a_layer)


def _before_squashing(network: Network, name: str) -> str:
    node = network.producer(name, "Softmax", "Sigmoid", "Identity")
    return _before_squashing(network, node.input[0]) if node else name


def measure_sensitivity(
    network: Network, names: Sequence[str], quantize_alone: Callable[[str], Network], feeds: Feeds
) -> dict[str, float]:
    """Returns the relative squared error of the graph's output that each of the named layers causes by itself.

    It is zero for a layer that comes after all the smooth tensors, as those of a decoding loop do.
    """
    tensors = _smooth_tensors(network)
    if not (tensors and names):
        return dict.fromkeys(names, 0.0)
    values_per_sample = sum(array.size for array in feeds[0]())
    count = min(_MAX_SAMPLES, max(1, _MAX_VALUES // max(1, values_per_sample)))
    few = [feed() for feed in feeds[:: math.ceil(len(feeds) / count)]]
    limits = [find_limits(network, (), name) for name in tensors]

    def run(graph: Network) -> list[list[np.ndarray]]:
        """Returns the tensors, clipped to what their readers notice, since no code is spent on the rest."""
        loaded = load_onnx(graph.model(tensors))
        return [[values.clip(*each) for values, each in zip(loaded(feed), limits, strict=True)] for feed in few]

    reference = run(network)
    harm = {}
    for name in track(names, "Finding sensitive layers"):
        totals = Totals()
        for expected, actual in zip(reference, run(quantize_alone(name)), strict=True):
            add_outputs(totals, expected, actual, None)
        harm[name] = totals.squared_error.value
        _log.info("%s alone moves the output by %.2f%%.", name, 100 * harm[name] ** 0.5)
    return harm


def sort_by_harm(harm: Mapping[str, float], worth: Mapping[str, float]) -> list[str]:
    """Sorts the layers by their error for each share of the gain, the worst first."""
    return sorted(harm, key=lambda name: -harm[name] / worth[name])


def find_harmful_layers(harm: Mapping[str, float], worth: Mapping[str, float], ratio: float) -> list[str]:
    """Returns the layers whose share of the error is `ratio` times their `worth`, which is their share of the gain.

    The best layer never is one. A promotion costs speed or size, so the rest stay too once the error is harmless.
    """
    remaining_harm = sum(harm.values())
    harmful = []
    for name in sort_by_harm(harm, worth)[:-1]:
        if remaining_harm > _HARMLESS and harm[name] > remaining_harm * max(_MIN_SHARE, ratio * worth[name]):
            harmful.append(name)
            remaining_harm -= harm[name]
    return harmful
