"""Accumulates the Gram matrix and the channel peaks of a layer's input, across batches and distributed ranks."""

import numpy as np

from ..errors import QuantizationError
from ..numerics.algebra import current_algebra
from ..runtime.ranks import Ranks

_PENDING_BYTES = 16 << 20
_BAND = 256
_PATCHES_PER_LAYER = 12_288
_MIN_PATCHES = 64


def patches_per_batch(batches: int) -> int:
    """Returns how many of a convolution's patches to draw from a batch. A Gram matrix needs only a few of them."""
    return max(_MIN_PATCHES, _PATCHES_PER_LAYER // max(batches, 1))


def gram_bytes(width: int) -> int:
    return 4 * width**2


class Moments:
    """The mean Gram matrix XᵀX and the channel peaks of one input X. Rows are buffered, to make the matmuls large."""

    def __init__(self, name: str, width: int, pending_bytes: int = _PENDING_BYTES) -> None:
        self.name = name
        self.tokens = 0
        self.total_weight = 0.0
        self.gram = np.zeros((width, width), np.float32)
        self.peaks = np.zeros(width, np.float32)
        self._pending: list[np.ndarray] = []
        self._pending_bytes = pending_bytes

    def add(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Adds the rows of `values`. With `weights`, one for each row, the Gram matrix is a weighted mean."""
        rows = values.reshape(-1, len(self.gram))
        if not len(rows):
            return
        self.peaks = np.maximum(self.peaks, np.maximum(rows.max(0), -rows.min(0)))
        self.total_weight += len(rows) if weights is None else float(weights.sum())
        self._pending.append(rows if weights is None else rows * np.sqrt(weights)[:, None])
        if sum(rows.nbytes for rows in self._pending) >= self._pending_bytes:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = np.concatenate(self._pending)
        self._pending.clear()
        self.tokens += len(rows)
        current_algebra().add_gram(self.gram, rows)

    def finish(self, ranks: Ranks) -> None:
        """Sums over the ranks, and turns the sum into the mean Gram matrix, with both triangles."""
        self._flush()
        self.gram = ranks.sum(self.gram)
        self.peaks = ranks.max(self.peaks)
        self.tokens = int(ranks.sum(np.array([self.tokens]))[0])
        self.total_weight = float(ranks.sum(np.array([self.total_weight]))[0])
        if not np.isfinite(self.gram.diagonal()).all():
            raise QuantizationError(
                f"The input of {self.name} is NaN or overflows on the calibration data. Check the model and the data."
            )
        self.gram /= np.float32(self.total_weight or 1)
        self._mirror_lower_triangle()

    def _mirror_lower_triangle(self) -> None:
        """Copies the lower triangle into the upper one, in bands, so that no second matrix is needed."""
        for start in range(0, len(self.gram), _BAND):
            band = slice(start, start + _BAND)
            self.gram[band, band] += np.tril(self.gram[band, band], -1).T
            self.gram[band, band.stop :] = self.gram[band.stop :, band].T

    def divide_input(self, scales: np.ndarray) -> None:
        """Changes the finished moments to those of X / `scales`."""
        self.gram /= scales
        self.gram /= scales[:, None]
        self.peaks /= scales
