"""How far each layer, quantized alone, moves a graph's output."""

import logging
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ...graphs.layers import layers_of
from ...graphs.network import Network
from ...graphs.runtimes import Feed, onnx_runtime
from ..progress import track
from .fidelity import squared_error
from .statistics import Feeds

_log = logging.getLogger(__name__)
_MOST_SAMPLES, _MOST_VALUES = 8, 500_000
_SELECTS = ("NonMaxSuppression", "NonZero", "TopK", "ArgMax", "If", "Loop")
_SQUASHES = ("Softmax", "Sigmoid", "Identity")
_SMALLEST_SHARE, _HARMLESS = 0.03, 0.02**2


def _probes(network: Network) -> list[str]:
    """Tensors that change smoothly: the logits, or in a graph that selects among them, its last layers' outputs."""
    if not any(node.op_type in _SELECTS for node in network.nodes):
        names = list(network.outputs)
        for index, name in enumerate(names):
            while (node := network.producers.get(name)) and node.op_type in _SQUASHES:
                names[index] = name = node.input[0]
        return list(dict.fromkeys(names))
    outputs, upstream = {layer.output for layer in layers_of(network)}, set[str]()
    for node in reversed(network.nodes):
        if node.output[0] in outputs or upstream.intersection(node.output):
            upstream.update(node.input)
    return sorted(outputs - upstream)


def _few(feeds: Feeds) -> list[Feed]:
    count = np.clip(_MOST_VALUES // max(1, sum(each.size for each in feeds[0]())), 1, _MOST_SAMPLES)
    return [feed() for feed in feeds[:: -(-len(feeds) // count)]]


def measure(network: Network, names: list[str], alone: Callable[[str], Network], feeds: Feeds) -> dict[str, float]:
    """Each layer's relative squared error."""
    probes, few = _probes(network), _few(feeds)
    exact, harm = list(map(onnx_runtime(network.model(probes)), few)), {}
    for name in track(names, "Finding sensitive layers"):
        outputs = map(onnx_runtime(alone(name).model(probes)), few)
        error, size = np.sum([squared_error(*pair) for pair in zip(exact, outputs, strict=True)], 0)
        harm[name] = float(error / max(size, 1e-30))
        _log.info("%s alone moves the output by %.2f%%.", name, 100 * harm[name] ** 0.5)
    return harm


def ranked(
    harm: Mapping[str, float], worth: Mapping[str, float], kernels: Collection[str], ratio: float
) -> tuple[list[str], int]:
    """A layer is not worth quantizing if its share of the error is `ratio` times its share of the gain.

    A float layer among integer `kernels` costs speed, so those stay while the whole error is harmless.
    """
    order, raised = sorted(harm, key=lambda name: -harm[name] / worth[name]), list[str]()
    left, total = sum(harm.values()), sum(worth[name] for name in order)
    for name in order[:-1]:
        if (left > _HARMLESS or name not in kernels) and harm[name] / left > max(
            _SMALLEST_SHARE, ratio * worth[name] / total
        ):
            raised.append(name)
            left -= harm[name]
    return raised + [name for name in order if name not in raised], len(raised)
