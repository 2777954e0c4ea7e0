"""Observers: each picks the largest magnitude that a static int8 scale should cover."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .activations import INT8_MAX

# A value's bin is the upper half of its float32 bits, without the sign: the exponent, and 7 bits of the mantissa.
BINS = 1 << 15
_BIN_SHIFT = 16
_HALF_A_BIN = 1 << (_BIN_SHIFT - 1)

_NEGLIGIBLE = 1e-30
_MIN_SHARE_OF_PEAK = 1e-6  # a scale covers at least this, whatever the observer says

_DECAY = 0.9
_PERCENTILE = 0.99999
_CANDIDATE_SHARES_OF_PEAK = np.geomspace(1, 1 / 16, 65)
_KL_BINS_PER_LEVEL = 8
_KL_MIN_SHARE_COVERED = 0.99
_KL_EMPTY_BIN = 1e-9  # keeps the divergence finite


def bin_counts(values: np.ndarray) -> np.ndarray:
    """Counts float32 magnitudes in `BINS` bins, each under 1% wide.

    The edges are fixed, so counts add up across batches and machines.
    """
    bits = np.ascontiguousarray(values).view(np.uint32).ravel()
    bins = (bits >> _BIN_SHIFT) & (BINS - 1)
    return np.bincount(bins, minlength=BINS)


@dataclass(frozen=True)
class Observed:
    """What calibration saw of one tensor.

    Attributes:
        magnitudes: float64 [bins], ascending. The centres of a histogram of absolute values. Each bin is under 1%
            wide, and empty ones are left out.
        counts: float64 [bins]. How many values fell into each bin.
        sample_peaks: float32 [samples]. The largest magnitude of each calibration sample, in their order.
        levels: How many positive integers will cover the range from 0 to the threshold.
    """

    magnitudes: NDArray[np.float64]
    counts: NDArray[np.float64]
    sample_peaks: NDArray[np.float32]
    levels: int = INT8_MAX

    @classmethod
    def from_bins(cls, counts: np.ndarray, sample_peaks: np.ndarray, levels: int = INT8_MAX) -> "Observed":
        """Builds an `Observed` from `counts` [BINS], a sum of `bin_counts`. The other arguments set the fields."""
        filled = np.flatnonzero(counts)
        centre_bits = (filled.astype(np.uint32) << _BIN_SHIFT) + _HALF_A_BIN
        magnitudes = np.minimum(centre_bits.view(np.float32), sample_peaks.max())
        return cls(magnitudes.astype(np.float64), counts[filled].astype(np.float64), sample_peaks, levels)


@dataclass(frozen=True)
class Observer:
    """A rule that chooses the range of a static scale.

    Attributes:
        name: What `--observer` calls it.
        threshold: Given what was observed, returns the largest magnitude to cover. Larger values will be clipped.
        aliases: Other names that `--observer` takes.
    """

    name: str
    threshold: Callable[[Observed], float]
    aliases: tuple[str, ...] = ()

    def step(self, observed: Observed) -> float:
        """Returns the symmetric int8 scale that covers the threshold of `observed`. It is always positive."""
        peak = _abs_max(observed)
        if peak > _NEGLIGIBLE:
            threshold = max(self.threshold(observed), peak * _MIN_SHARE_OF_PEAK)
            return float(np.float32(threshold / INT8_MAX))
        return 1 / INT8_MAX


def _abs_max(observed: Observed) -> float:
    return float(observed.sample_peaks.max())


def _moving_average(observed: Observed) -> float:
    ages = np.arange(len(observed.sample_peaks))[::-1]
    return float(np.average(observed.sample_peaks, weights=_DECAY**ages))


def _percentile(observed: Observed) -> float:
    cumulative = observed.counts.cumsum()
    index = np.searchsorted(cumulative, _PERCENTILE * cumulative[-1])
    return float(observed.magnitudes[index])


def _best_threshold(observed: Observed, loss: Callable[[float], float]) -> float:
    """Returns the threshold with the least `loss`, among candidates from the peak down to a sixteenth of it."""
    candidates = _abs_max(observed) * _CANDIDATE_SHARES_OF_PEAK
    return float(min(candidates, key=loss))


def _mse(observed: Observed) -> float:
    def squared_error(threshold: float) -> float:
        step = threshold / observed.levels
        codes = np.minimum(np.rint(observed.magnitudes / step), observed.levels)
        return float(observed.counts @ np.square(codes * step - observed.magnitudes))

    return _best_threshold(observed, squared_error)


def _kl(observed: Observed) -> float:
    """Returns the threshold at which the clipped distribution differs least from its quantized form."""
    nonzero = observed.magnitudes > _NEGLIGIBLE  # exact zeros round perfectly at any scale
    magnitudes = observed.magnitudes[nonzero]
    cumulative = observed.counts[nonzero].cumsum()

    def divergence(threshold: float) -> float:
        total = cumulative[-1]
        edges = np.linspace(0, threshold, observed.levels * _KL_BINS_PER_LEVEL + 1)
        covered = np.diff(np.interp(edges, magnitudes, cumulative, left=0))
        if covered.sum() <= _KL_MIN_SHARE_COVERED * total:
            return np.inf

        # Clipping piles the rest onto the last bin. Quantization evens out the bins of each level.
        clipped = covered.copy()
        clipped[-1] += total - covered.sum()
        level_means = covered.reshape(-1, _KL_BINS_PER_LEVEL).mean(axis=1)
        quantized = np.repeat(level_means, _KL_BINS_PER_LEVEL) + _KL_EMPTY_BIN

        filled = clipped > 0
        p = clipped[filled] / clipped.sum()
        q = quantized[filled] / quantized.sum()
        return float(p @ np.log(p / q))

    return _best_threshold(observed, divergence)


OBSERVERS = (
    Observer("abs_max", _abs_max),
    Observer("moving_average", _moving_average, aliases=("moving_average_abs_max", "ema")),
    Observer("percentile", _percentile, aliases=("hist",)),
    Observer("kl", _kl),
    Observer("mse", _mse),
)
