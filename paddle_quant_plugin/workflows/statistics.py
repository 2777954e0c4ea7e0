"""Sums over calibration tokens, which add up across batches and ranks."""

import numpy as np

from ..errors import QuantizationError
from ..numerics.algebra import algebra
from ..numerics.observers import BINS, Observed, bin_counts
from .ranks import Ranks

_PENDING_BYTES = 16 << 20


class Moments:
    """The Gram matrix and the channel peaks of one input."""

    def __init__(self, name: str, width: int, pending_bytes: int = _PENDING_BYTES) -> None:
        self.name, self.tokens, self._pending_bytes = name, 0, pending_bytes
        self.gram = np.zeros((width, width), np.float32)
        self.peaks = np.zeros(width, np.float32)
        self._pending: list[np.ndarray] = []

    def add(self, values: np.ndarray) -> None:
        self._pending.append(values.reshape(-1, len(self.gram)))
        if sum(rows.nbytes for rows in self._pending) >= self._pending_bytes:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            rows = np.concatenate(self._pending)
            self._pending.clear()
            self.tokens += len(rows)
            self.peaks = np.maximum(self.peaks, np.maximum(rows.max(0), -rows.min(0)))
            algebra().add_gram(self.gram, rows)

    def finish(self, ranks: Ranks) -> None:
        self._flush()
        self.gram, self.peaks, self.tokens = (
            ranks.sum(self.gram),
            ranks.max(self.peaks),
            int(ranks.sum(np.array([self.tokens]))[0]),
        )
        if not np.isfinite(self.gram.diagonal()).all():
            raise QuantizationError(
                f"The input of {self.name} is NaN or overflows on the calibration data. Check the model and the data."
            )
        self.gram /= max(self.tokens, 1)
        for start in range(0, len(self.gram), 256):
            band = slice(start, start + 256)
            self.gram[band, band] += np.tril(self.gram[band, band], -1).T
            self.gram[band, band.stop :] = self.gram[band.stop :, band].T


class Ranges:
    """The histogram of one input's magnitudes, and each sample's peak."""

    def __init__(self, samples: int = 0) -> None:
        self._counts, self._peaks = np.zeros(BINS, np.int64), np.zeros(samples, np.float32)

    def add(self, values: np.ndarray, samples: list[int] | None = None) -> None:
        """The first axis runs over `samples`; without them, all of `values` is one more sample."""
        self._counts += bin_counts(values)
        if samples is None:
            self._peaks = np.append(self._peaks, np.abs(values).max())
        else:
            self._peaks[samples] = np.abs(values).reshape(len(samples), -1).max(1)

    def finish(self, ranks: Ranks) -> Observed:
        return Observed.from_bins(ranks.sum(self._counts), ranks.max(self._peaks))
