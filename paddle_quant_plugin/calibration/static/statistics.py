"""Watches tensors of a float ONNX graph while the calibration samples run through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from onnx import helper

from ...engines.onnx_runtime import load_onnx
from ...errors import QuantizationError
from ...graphs.equalization import ClipLimits
from ...graphs.layers import WeightedNode, layers_of
from ...graphs.network import Network
from ...graphs.sessions import Feed
from ...graphs.steps import Shapes
from ...numerics.patches import sample_rows
from ...runtime.progress import track
from ..moments import Moments, patches_per_batch

Feeds = Sequence[Callable[[], Feed]]  # each loads one sample

_PENDING_BYTES = 2 << 20  # for each layer, and all are watched at once
# A 9 × 9 kernel on 256 channels has more inputs than patches are drawn, and its Gram matrix would take 1.7 GB.
_WIDEST_PATCH = 4608
_VALUES_FOR_MEANS = 1 << 21  # of each sample
_ROWS_FOR_SIZES = 256  # of each sample
# These may give a sequence of tensors, which has no shape.
_NOT_TENSORS = (
    "If",
    "Loop",
    "Identity",
    "SplitToSequence",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceInsert",
    "SequenceErase",
    "SequenceMap",
    "Optional",
    "ZipMap",
)


def watch(
    network: Network, tensors: Iterable[str], feeds: Feeds, description: str = ""
) -> Iterator[dict[str, np.ndarray]]:
    names = list(dict.fromkeys(tensors))
    run = load_onnx(network.model(names))
    for feed in track(feeds, description):
        yield dict(zip(names, run(feed()), strict=True))


def shapes_of(network: Network, feed: Feed) -> Shapes:
    """Of its tensors, for this input."""
    probe = network.copy()
    tensors = [each.name for each in network.inputs]
    tensors += [name for node in network.nodes if node.op_type not in _NOT_TENSORS for name in node.output if name]
    # A convolution shows that its input is a tensor, whatever made it.
    tensors = list(dict.fromkeys([*tensors, *(layer.input for layer in layers_of(network))]))
    probe.nodes += [helper.make_node("Shape", [name], [f"{name}@shape"]) for name in tensors]
    shapes = load_onnx(probe.model(f"{name}@shape" for name in tensors))(feed)
    return {name: tuple(shape.tolist()) for name, shape in zip(tensors, shapes, strict=True)}


class ChannelSizes:
    """The largest magnitude and the mean square of each channel, within the `limits` that its readers notice."""

    def __init__(self, channels: int, axis: int, limits: ClipLimits = ClipLimits()) -> None:  # noqa: B008
        self.peaks = np.zeros(channels, np.float32)
        self.rows = 0
        self._squares = np.zeros(channels)
        self._axis = axis
        self._limits = limits

    def add(self, name: str, values: np.ndarray) -> None:
        if not values.size:
            return
        others = tuple(axis for axis in range(values.ndim) if axis != self._axis)
        extremes = np.abs(np.clip([values.min(others), values.max(others)], *self._limits))
        if not np.isfinite(extremes).all():
            raise QuantizationError(f"{name} is NaN or overflows on the calibration data. Check both.")
        self.peaks = np.maximum(self.peaks, extremes.max(0), dtype=np.float32)
        rows = sample_rows(np.moveaxis(values, self._axis, -1), _ROWS_FOR_SIZES, np.random.default_rng(self.rows))
        self._squares += np.square(rows.clip(*self._limits), dtype=np.float64).sum(0)
        self.rows += len(rows)

    @property
    def mean_squares(self) -> np.ndarray:
        return (self._squares / max(self.rows, 1)).astype(np.float32)


def gram_width(layer: WeightedNode) -> int:
    """0 for a layer that gets no Gram matrix."""
    is_too_wide = layer.is_convolution and len(layer.matrix) > _WIDEST_PATCH
    return 0 if layer.groups > 1 or is_too_wide else len(layer.matrix)


class LayerInput:
    """The moments of what a layer's matrix multiplies. A grouped or very wide convolution gets only their means."""

    def __init__(self, layer: WeightedNode, sample_count: int, seed: int) -> None:
        self.layer = layer
        self.moments = Moments(layer.name, gram_width(layer), _PENDING_BYTES)
        self.row_count = 0
        self._sum = np.zeros(layer.groups * len(layer.matrix))
        self._rows_per_sample = patches_per_batch(sample_count)
        if not gram_width(layer):
            self._rows_per_sample = min(self._rows_per_sample, max(1, _VALUES_FOR_MEANS // len(self._sum)))
        self._random = np.random.default_rng(seed)

    def add(self, values: np.ndarray) -> None:
        rows = self.layer.rows(values, self._rows_per_sample, self._random)
        self._sum += rows.sum(0, np.float64)
        self.row_count += len(rows)
        if gram_width(self.layer) and len(rows):
            self.moments.add(rows)

    def means(self) -> np.ndarray:
        """[inputs, groups]"""
        means = (self._sum / max(self.row_count, 1)).astype(np.float32)
        return means.reshape(self.layer.groups, -1).T
