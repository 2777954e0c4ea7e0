"""The range of an activation, on both sides of zero."""

import numpy as np

from ..errors import QuantizationError
from ..numerics.activations import ByteGrid
from ..numerics.observers import BINS, Observed, Observer, bin_counts

_MOST_VALUES = 1 << 16  # of one tensor; its extremes always count


class Span:
    """Histograms of a tensor's negative and positive values."""

    def __init__(self, name: str, limits: tuple[float, float] = (-np.inf, np.inf)) -> None:
        self._name, self._limits = name, limits
        self._counts, self._peaks = np.zeros((2, BINS), np.int64), list[tuple[float, float]]()

    def add(self, values: np.ndarray) -> None:
        if not values.size:
            return
        ends = np.clip([values.min(), values.max()], *self._limits)
        if not np.isfinite(ends).all():
            raise QuantizationError(f"{self._name} is NaN or overflows on the calibration data. Check both.")
        self._peaks.append((max(-ends[0], 0), max(ends[1], 0)))
        count = min(values.size, _MOST_VALUES)
        places = np.random.default_rng(len(self._peaks)).integers(values.size, size=count)
        some = (values.ravel()[places] if count < values.size else values.ravel()).clip(*self._limits)
        for counts, side, peak in zip(self._counts, (some[some < 0], some[some > 0]), self._peaks[-1], strict=True):
            counts += bin_counts(side) * (values.size // count) + bin_counts(np.float32([peak]))  # type: ignore[arg-type]

    def grid(self, observer: Observer) -> ByteGrid:
        peaks = np.array(self._peaks or [(0, 0)], np.float32).T
        reach = peaks.max(1)
        low, high = (
            observer.threshold(Observed.from_bins(counts, side, max(8, round(255 * side.max() / reach.sum()))))
            if side.max() > 1e-20
            else 0.0
            for counts, side in zip(self._counts, peaks, strict=True)
        )
        return ByteGrid.spanning(-low, high)

    @property
    def samples(self) -> int:
        return len(self._peaks)

    def symmetric_step(self, observer: Observer) -> float:
        return observer.step(
            Observed.from_bins(self._counts.sum(0), np.array(self._peaks or [(0, 0)], np.float32).max(1))
        )
