"""The ranges of activations, from which an observer chooses static scales."""

import math

import numpy as np

from ..errors import QuantizationError
from ..numerics.activations import ByteGrid
from ..numerics.observers import BINS, Observed, Observer, bin_counts
from ..runtime.ranks import Ranks

_UNSEEN = -1
_MOST_VALUES = 1 << 16
_BYTE_CODES = 255
_FEWEST_CODES = 8


class Magnitudes:
    """For a symmetric scale: the histogram of all magnitudes and each sample's peak. They add up across ranks."""

    def __init__(self, sample_count: int) -> None:
        self._counts = np.zeros(BINS, np.int64)
        self._peaks = np.full(sample_count, _UNSEEN, np.float32)

    def add(self, values: np.ndarray, samples: list[int]) -> None:
        """Unless the first axis runs over the `samples`, they all count with the same peak."""
        self._counts += bin_counts(values)
        rows = len(samples) if len(values) == len(samples) else 1
        peaks = np.abs(values).reshape(rows, -1).max(1)
        self._peaks[samples] = np.maximum(self._peaks[samples], peaks)

    def finish(self, ranks: Ranks) -> Observed | None:
        """None if no sample reached the tensor."""
        counts = ranks.sum(self._counts)
        peaks = ranks.max(self._peaks)
        return Observed.from_bins(counts, peaks[peaks != _UNSEEN]) if counts.any() else None


class _Side:
    """A tensor's magnitudes on one side of zero."""

    def __init__(self) -> None:
        self.counts = np.zeros(BINS, np.int64)
        self.peaks: list[float] = []

    def add(self, drawn: np.ndarray, weight: int, peak: float) -> None:
        self.peaks.append(peak)
        self.counts += bin_counts(drawn) * weight
        self.counts += bin_counts(np.array([peak], np.float32))

    def sample_peaks(self) -> np.ndarray:
        return np.array(self.peaks or [0], np.float32)

    def threshold(self, observer: Observer, both_sides: np.float32) -> float:
        """It gets its share of the codes, by its share of the whole range."""
        peaks = self.sample_peaks()
        if peaks.max() <= 1e-20:
            return 0.0
        codes = max(_FEWEST_CODES, round(_BYTE_CODES * peaks.max() / both_sides))
        return observer.threshold(Observed.from_bins(self.counts, peaks, codes))


class Range:
    """For a grid with a zero point: histograms of a draw of the negative and the positive values.

    Values beyond the `limits` make no difference to what reads the tensor. The others are divided by the `factors`,
    [channels, 1, ...]. Up to `most_drawn` values of each sample count, and always its extremes.
    """

    def __init__(
        self,
        name: str,
        limits: tuple[float, float] = (-np.inf, np.inf),
        factors: np.ndarray | None = None,
        most_drawn: int = _MOST_VALUES,
    ) -> None:
        self._name = name
        self._factors = np.ones((), np.float32) if factors is None else factors
        self._most_drawn = most_drawn
        self._limits = limits
        self._negative = _Side()
        self._positive = _Side()

    @property
    def samples(self) -> int:
        return len(self._positive.peaks)

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        factors = self._factors.ravel()
        # How many values of one channel lie side by side in memory.
        run = math.prod(values.shape[values.ndim - self._factors.ndim + 1 :]) if len(factors) > 1 else values.size
        by_channel = values.reshape(-1, len(factors), run)
        lowest = (by_channel.min((0, 2)).clip(*self._limits) / factors).min()
        highest = (by_channel.max((0, 2)).clip(*self._limits) / factors).max()
        if not np.isfinite([lowest, highest]).all():
            raise QuantizationError(f"{self._name} is NaN or overflows on the calibration data. Check both.")
        if values.size > self._most_drawn:
            places = np.random.default_rng(self.samples + 1).integers(values.size, size=self._most_drawn)
        else:
            places = np.arange(values.size)
        drawn = values.ravel()[places].clip(*self._limits) / factors[places // run % len(factors)]
        weight = values.size // drawn.size
        self._negative.add(drawn[drawn < 0], weight, max(-lowest, 0))
        self._positive.add(drawn[drawn > 0], weight, max(highest, 0))

    def grid(self, observer: Observer) -> ByteGrid:
        both_sides = self._negative.sample_peaks().max() + self._positive.sample_peaks().max()
        low = -self._negative.threshold(observer, both_sides)
        high = self._positive.threshold(observer, both_sides)
        lowest, highest = np.divide(self._limits, self._factors.min())  # an observer may leave headroom
        return ByteGrid.spanning(max(low, lowest), min(high, highest))

    def symmetric_step(self, observer: Observer) -> float:
        counts = self._negative.counts + self._positive.counts
        peaks = np.maximum(self._negative.sample_peaks(), self._positive.sample_peaks())
        return observer.step(Observed.from_bins(counts, peaks))
