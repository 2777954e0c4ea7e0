"""The ranges of activations, from which an observer chooses static scales, and the hooks that record them.

An `Observer` is a rule, such as a percentile or KL, that picks a clipping threshold. "Codes" are the 8-bit integer
levels, and a `step` is a quantization scale.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import paddle
from paddle.nn import Layer

from ..checkpoints.encoding import encode_grids
from ..checkpoints.float_model import FloatModel
from ..errors import QuantizationError
from ..manifest import Manifest
from ..nn.conv_fusion import ConvFusion, find_conv_fusions
from ..nn.convolution import ActivationGrids
from ..nn.surgery import walk_layers
from ..numerics.activations import ByteGrid
from ..numerics.observers import BINS, Observed, Observer, bin_counts
from ..numerics.rotation import rotate_inputs
from ..runtime.progress import track
from ..runtime.ranks import Ranks
from ..runtime.threads import paddle_threads
from .solved_tensors import SolvedPart
from .stream import Forward, explaining_batch_failure

_UNSEEN = -1
_DEFAULT_MAX_DRAWN = 1 << 16
_BYTE_CODES = 255
_MIN_CODES = 8


class MagnitudeHistogram:
    """The magnitudes of one tensor and each sample's peak, over all ranks, from which a symmetric scale is chosen."""

    def __init__(self, observer: Observer, sample_count: int, ranks: Ranks) -> None:
        self._observer = observer
        self._ranks = ranks
        self._counts = np.zeros(BINS, np.int64)
        self._peaks = np.full(sample_count, _UNSEEN, np.float32)

    def add(self, values: np.ndarray, samples: list[int]) -> None:
        """Counts the values of some of this rank's samples.

        If the first axis of `values` does not index the `samples`, they all get the same peak.
        """
        self._counts += bin_counts(values)
        rows = len(samples) if len(values) == len(samples) else 1
        own_peaks = self._peaks[self._ranks.rank :: self._ranks.size]
        own_peaks[samples] = np.maximum(own_peaks[samples], np.abs(values).reshape(rows, -1).max(1))

    def choose_scale(self, layer: str) -> float:
        counts = self._ranks.sum(self._counts)
        peaks = self._ranks.max(self._peaks)
        if not counts.any():
            raise no_data_error(layer)
        return self._observer.step(Observed.from_bins(counts, peaks[peaks != _UNSEEN]))


class _OneSidedHistogram:
    """A tensor's magnitudes on one side of zero."""

    def __init__(self) -> None:
        self.counts = np.zeros(BINS, np.int64)
        self.peaks: list[float] = []

    def add(self, drawn: np.ndarray, weight: int, peak: float) -> None:
        """Counts one sample: each `drawn` value stands for `weight` values, and `peak` is the exact maximum."""
        self.peaks.append(peak)
        self.counts += bin_counts(drawn) * weight
        self.counts += bin_counts(np.array([peak], np.float32))

    def sample_peaks(self) -> np.ndarray:
        return np.array(self.peaks or [0], np.float32)

    def threshold(self, observer: Observer, both_sides: np.float32) -> float:
        """Returns the observer's threshold, given that this side's share of the codes is its share of the range."""
        peaks = self.sample_peaks()
        if peaks.max() <= 1e-20:
            return 0.0
        codes = max(_MIN_CODES, round(_BYTE_CODES * peaks.max() / both_sides))
        return observer.threshold(Observed.from_bins(self.counts, peaks, codes))


class ActivationRange:
    """The range of one activation, as histograms of its negative and its positive values, for a scale and zero point.

    Values beyond the `limits` make no difference to what reads the tensor. Values are clipped to them, and divided by
    the `factors`, [channels, 1, ...]. Each sample contributes its extremes, and up to `max_drawn` random values.
    """

    def __init__(
        self,
        name: str,
        limits: tuple[float, float] = (-np.inf, np.inf),
        factors: np.ndarray | None = None,
        max_drawn: int = _DEFAULT_MAX_DRAWN,
    ) -> None:
        self._name = name
        self._factors = np.ones((), np.float32) if factors is None else factors
        self._max_drawn = max_drawn
        self._limits = limits
        self._negative = _OneSidedHistogram()
        self._positive = _OneSidedHistogram()

    @property
    def samples(self) -> int:
        return len(self._positive.peaks)

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        factors = self._factors.ravel()
        # How many values of one channel lie side by side in memory.
        stride = math.prod(values.shape[values.ndim - self._factors.ndim + 1 :]) if len(factors) > 1 else values.size
        by_channel = values.reshape(-1, len(factors), stride)
        lowest = (by_channel.min((0, 2)).clip(*self._limits) / factors).min()
        highest = (by_channel.max((0, 2)).clip(*self._limits) / factors).max()
        if not np.isfinite([lowest, highest]).all():
            raise QuantizationError(f"{self._name} is NaN or overflows on the calibration data. Check both.")
        if values.size > self._max_drawn:
            indices = np.random.default_rng(self.samples + 1).integers(values.size, size=self._max_drawn)
        else:
            indices = np.arange(values.size)
        drawn = values.ravel()[indices].clip(*self._limits) / factors[indices // stride % len(factors)]
        weight = values.size // drawn.size
        self._negative.add(drawn[drawn < 0], weight, max(-lowest, 0))
        self._positive.add(drawn[drawn > 0], weight, max(highest, 0))

    def grid(self, observer: Observer) -> ByteGrid:
        """Returns the uint8 scale and zero point that cover the observer's threshold on each side."""
        both_sides = self._negative.sample_peaks().max() + self._positive.sample_peaks().max()
        low = -self._negative.threshold(observer, both_sides)
        high = self._positive.threshold(observer, both_sides)
        lowest, highest = np.divide(self._limits, self._factors.min())  # an observer may leave headroom
        return ByteGrid.spanning(max(low, lowest), min(high, highest))

    def symmetric_step(self, observer: Observer) -> float:
        """Returns the observer's scale for symmetric int8, from the magnitudes on both sides of zero."""
        counts = self._negative.counts + self._positive.counts
        peaks = np.maximum(self._negative.sample_peaks(), self._positive.sample_peaks())
        return observer.step(Observed.from_bins(counts, peaks))


def no_data_error(layer: str) -> QuantizationError:
    return QuantizationError(
        f"No calibration data reached {layer}, so it has no static scale. Exclude it, or add data that uses it."
    )


class _RangeHook:
    """A hook that feeds an `ActivationRange`. It is an object so that a copy of the model gets ranges of its own."""

    def __init__(self, owner: "LayerRanges", layer: Layer, range: ActivationRange, on_input: bool) -> None:
        self._owner = owner
        self._layer = layer
        self._range = range
        self._on_input = on_input
        layer.register_forward_post_hook(self)

    def __call__(self, layer: Layer, inputs: tuple, output: paddle.Tensor) -> None:
        if self._owner.is_paused or (self._on_input and not inputs):
            return
        values = (inputs[0] if self._on_input else output).astype("float32").numpy()
        self._range.add(rotate_inputs(values) if self._on_input and layer in self._owner.rotated else values)

    def remove(self) -> None:
        hooks = self._layer._forward_post_hooks
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]


class LayerRanges:
    """Records the ranges of some layers' inputs and outputs until it is closed, after any rotation of an input."""

    def __init__(self, layers: Mapping[str, Layer], rotated: Sequence[Layer] = ()) -> None:
        self.is_paused = False
        self.rotated = rotated
        self.inputs = {name: ActivationRange(f"The input of {name}") for name in layers}
        self.outputs = {name: ActivationRange(f"The output of {name}") for name in layers}
        self._input_hooks = [
            _RangeHook(self, layer, self.inputs[name], on_input=True) for name, layer in layers.items()
        ]
        self._output_hooks = {
            name: _RangeHook(self, layer, self.outputs[name], on_input=False) for name, layer in layers.items()
        }

    def measure_after_norms(self, fusions: Mapping[str, ConvFusion], layers: Mapping[str, Layer]) -> None:
        """Measures a convolution's output range after the batch norm that will be folded into it."""
        for name, fusion in fusions.items():
            if fusion.norm and name in self.outputs:
                self._output_hooks[name].remove()
                self._output_hooks[name] = _RangeHook(self, layers[fusion.norm], self.outputs[name], on_input=False)

    def grids(self, name: str, observer: Observer) -> ActivationGrids:
        return ActivationGrids(self.inputs[name].grid(observer), self.outputs[name].grid(observer))

    def close(self) -> None:
        for hook in (*self._input_hooks, *self._output_hooks.values()):
            hook.remove()


def static_convolutions(manifest: Manifest) -> list[str]:
    """Returns the convolutions whose activations have static scales."""
    return [
        name for name, spec in manifest.layers.items() if spec.kind == "convolution" and spec.activations == "static"
    ]


def measure_convolution_grids(
    float_model: FloatModel, manifest: Manifest, batches: Sequence[Forward], observer: Observer
) -> SolvedPart:
    """Measures the static scales and zero points of the convolutions' inputs and outputs, on the float model.

    It also records in `manifest.batch_norms` which batch norm folds into each convolution.
    """
    names = static_convolutions(manifest)
    layers = dict(walk_layers(float_model.model))
    with float_model.loaded(float_model.tensors), paddle_threads():
        with explaining_batch_failure(1):
            fusions = find_conv_fusions(float_model.model, batches[0], names)
        with contextlib.closing(LayerRanges({name: layers[name] for name in names})) as ranges:
            ranges.measure_after_norms(fusions, layers)
            for number, forward in enumerate(track(batches, "Measuring ranges"), 1):
                with explaining_batch_failure(number):
                    forward()

    part = SolvedPart()
    for name in names:
        if not ranges.inputs[name].samples:
            raise no_data_error(name)
        grids = ranges.grids(name, observer)
        fusion = fusions.get(name)
        if fusion and fusion.reader:
            grids = replace(grids, output=ranges.inputs[fusion.reader].grid(observer))
        if fusion and fusion.norm:
            manifest.batch_norms[name] = fusion.norm
        part.tensors |= encode_grids(name, grids)
    return part
