"""Measures the output error that each layer of an ONNX graph causes when quantized alone, and picks the worst layers.

A layer's `harm` is that error, squared and relative. Its `worth` is its share of the time and size that quantization
saves. The layers that are picked lose their integer kernel, or stay in float.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...engines.engine import IntegerEngine
from ...evaluation.outputs import OutputErrors
from ...graphs.layers import find_layers
from ...graphs.network import Network
from ...graphs.sessions import Feeds
from ...runtime.progress import track
from .equalization import find_limits

_log = logging.getLogger(__name__)
_MAX_SAMPLES = 8
_MAX_VALUES = 500_000
_MIN_SHARE = 0.03  # of the total error, for a layer to be picked
_HARMLESS = 0.02**2  # a total relative error of 2%, squared


def _tensors_to_compare(network: Network) -> list[str]:
    """Returns the tensors on which the error is measured, which must vary continuously with the weights.

    They are the graph's outputs, before any final softmax or sigmoid. If the graph makes discrete choices, such as NMS
    or TopK, they are the outputs of its last layers.
    """
    if not network.makes_discrete_choices:
        return list(dict.fromkeys(_logits_of(network, name) for name in network.outputs))
    layer_outputs = {layer.output for layer in find_layers(network)}
    before_a_layer: set[str] = set()
    for node in reversed(network.nodes):
        if node.output[0] in layer_outputs or before_a_layer.intersection(node.output):
            before_a_layer.update(node.input)
    return sorted(layer_outputs - before_a_layer)


def _logits_of(network: Network, name: str) -> str:
    node = network.producer(name, "Softmax", "Sigmoid", "Identity")
    return _logits_of(network, node.input[0]) if node else name


def measure_sensitivity(
    network: Network,
    names: Sequence[str],
    quantize_alone: Callable[[str], Network],
    feeds: Feeds,
    engine: IntegerEngine,
) -> dict[str, float]:
    """Returns the relative squared error of the graph's output that each of the named layers causes by itself.

    `quantize_alone` returns the graph with only the named layer quantized. The error is zero for a layer that comes
    after all the compared tensors, such as a layer inside a decoding loop.
    """
    tensors = _tensors_to_compare(network)
    if not (tensors and names):
        return dict.fromkeys(names, 0.0)
    values_per_sample = sum(array.size for array in feeds[0]())
    count = min(_MAX_SAMPLES, max(1, _MAX_VALUES // max(1, values_per_sample)))
    few = [feed() for feed in feeds[:: math.ceil(len(feeds) / count)]]
    limits = [find_limits(network, (), name) for name in tensors]

    def run(graph: Network) -> list[list[np.ndarray]]:
        """Returns the compared tensors for each sample, clipped to the range that their readers can distinguish.

        Quantization saturates outside that range on purpose, so a difference there is no error.
        """
        loaded = engine.load_model(graph.model(tensors))
        return [[values.clip(*each) for values, each in zip(loaded(feed), limits, strict=True)] for feed in few]

    reference = run(network)
    harm = {}
    for name in track(names, "Finding sensitive layers"):
        errors = OutputErrors()
        for expected, actual in zip(reference, run(quantize_alone(name)), strict=True):
            errors.add(expected, actual, may_be_joined=True)
        harm[name] = errors.worst().value ** 2
        _log.info("%s alone moves the output by %.2f%%.", name, 100 * harm[name] ** 0.5)
    return harm


def sort_by_harm(harm: Mapping[str, float], worth: Mapping[str, float]) -> list[str]:
    """Sorts the layers by their output error per unit of time and size saved, the worst first."""
    return sorted(harm, key=lambda name: -harm[name] / worth[name])


def find_harmful_layers(harm: Mapping[str, float], worth: Mapping[str, float], ratio: float) -> list[str]:
    """Returns the layers whose share of the remaining error exceeds both `ratio` × their `worth` and `_MIN_SHARE`.

    The layer with the least harm per unit of worth is never returned, so one layer always stays quantized. Each pick
    costs speed or size, so picking stops once the remaining error is negligible.
    """
    remaining_harm = sum(harm.values())
    harmful = []
    for name in sort_by_harm(harm, worth)[:-1]:
        if remaining_harm > _HARMLESS and harm[name] > remaining_harm * max(_MIN_SHARE, ratio * worth[name]):
            harmful.append(name)
            remaining_harm -= harm[name]
    return harmful
