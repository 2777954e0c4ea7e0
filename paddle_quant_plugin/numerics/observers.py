"""Observers: each picks the largest magnitude that a static int8 scale should cover."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

BINS = 1 << 15
_LEVELS = 127


def bin_counts(values: np.ndarray) -> np.ndarray:
    """Counts magnitudes in bins under 1% wide. The edges are fixed, so counts add up across batches and machines."""
    return np.bincount((np.ascontiguousarray(values).view(np.uint32).ravel() >> 16) & (BINS - 1), minlength=BINS)


@dataclass(frozen=True)
class Observed:
    """A histogram of magnitudes, the largest magnitude of each sample, and the positive codes to spend on them."""

    magnitudes: np.ndarray
    counts: np.ndarray
    sample_peaks: np.ndarray
    levels: int = _LEVELS

    @classmethod
    def from_bins(cls, counts: np.ndarray, sample_peaks: np.ndarray, levels: int = _LEVELS) -> "Observed":
        filled = np.flatnonzero(counts)
        centres = ((filled.astype(np.uint32) << 16) + 0x8000).view(np.float32)
        return cls(
            np.minimum(centres, sample_peaks.max()).astype(np.float64),
            counts[filled].astype(np.float64),
            sample_peaks,
            levels,
        )


@dataclass(frozen=True)
class Observer:
    name: str
    threshold: Callable[[Observed], float]
    aliases: tuple[str, ...] = ()

    def step(self, observed: Observed) -> float:
        """Positive and finite, also for an input that was always zero."""
        peak = float(observed.sample_peaks.max())
        return float(np.float32(max(self.threshold(observed), peak * 1e-6) / _LEVELS)) if peak > 1e-30 else 1 / _LEVELS


def _abs_max(observed: Observed) -> float:
    return float(observed.sample_peaks.max())


def _moving_average(observed: Observed, decay: float = 0.9) -> float:
    return float(np.average(observed.sample_peaks, weights=decay ** np.arange(len(observed.sample_peaks))[::-1]))


def _percentile(observed: Observed, share: float = 0.99999) -> float:
    running = observed.counts.cumsum()
    return float(observed.magnitudes[np.searchsorted(running, share * running[-1])])


def _candidates(observed: Observed) -> np.ndarray:
    return _abs_max(observed) * np.geomspace(1, 1 / 16, 65)


def _mse(observed: Observed) -> float:
    def loss(threshold: float) -> float:
        step = threshold / observed.levels
        rounded = np.minimum(np.rint(observed.magnitudes / step), observed.levels) * step
        return float(observed.counts @ np.square(rounded - observed.magnitudes))

    return float(min(_candidates(observed), key=loss))


def _kl(observed: Observed, fine: int = 8) -> float:
    """Compares the clipped distribution with its rounded self, on `fine` bins a level."""
    nonzero = observed.magnitudes > 1e-30  # exact zeros round perfectly at any scale
    magnitudes, running = observed.magnitudes[nonzero], observed.counts[nonzero].cumsum()

    def loss(threshold: float) -> float:
        inside = np.diff(np.interp(np.linspace(0, threshold, observed.levels * fine + 1), magnitudes, running, left=0))
        clipped = inside.copy()
        clipped[-1] += running[-1] - inside.sum()
        rounded = np.repeat(inside.reshape(-1, fine).mean(1), fine) + 1e-9
        p, q = clipped[clipped > 0] / clipped.sum(), rounded[clipped > 0] / rounded.sum()
        return float(p @ np.log(p / q)) if inside.sum() > 0.99 * running[-1] else np.inf

    return float(min(_candidates(observed), key=loss))


OBSERVERS = (
    Observer("abs_max", _abs_max),
    Observer("moving_average", _moving_average, ("moving_average_abs_max", "ema")),
    Observer("percentile", _percentile, ("hist",)),
    Observer("kl", _kl),
    Observer("mse", _mse),
)
