"""Narrows each group's range wherever that lowers the output error."""

import numpy as np

from ..numerics.rounding import rounding_error
from ..numerics.weight import Grid, column_chunks, grouped
from .interface import Problem

# The shares of a group's lowest and highest value to keep.
_CANDIDATES = (
    (1, 1),
    (0.95, 0.95),
    (0.9, 0.9),
    (0.85, 0.85),
    (0.78, 0.78),
    (0.7, 0.7),
    (1, 0.9),
    (0.9, 1),
    (0.95, 0.8),
    (0.8, 0.95),
)
_LONGEST_BLOCK = 256


def search_clipping(problem: Problem) -> Grid:
    format = problem.format
    groups = grouped(problem.weight, format)
    low, high = groups.min(1), groups.max(1)
    # At 8 bits, clipping a weight costs more than the finer grid gains.
    grids = [
        problem.grid(low * np.float32(a), high * np.float32(b))
        for a, b in _CANDIDATES[: 1 if format.bits == 8 else None]
    ]
    if len(grids) == 1:
        return grids[0]
    blocks = _diagonal_blocks(problem, *groups.shape[:2])
    losses = np.empty((len(grids), *low.shape), np.float32)
    for chunk in column_chunks(problem.weight.shape, 1 << 16):
        part = np.ascontiguousarray(groups[:, :, chunk])
        for loss, grid in zip(losses, grids, strict=True):
            error = rounding_error(part, Grid(grid.scales[:, chunk], grid.zeros[:, chunk]), format)
            loss[:, chunk] = np.einsum("gio,gio->go", error, blocks @ error if blocks.shape[2] > 1 else blocks * error)
    best = losses.argmin(0)
    return Grid(np.choose(best, [grid.scales for grid in grids]), np.choose(best, [grid.zeros for grid in grids]))


def _diagonal_blocks(problem: Problem, count: int, length: int) -> np.ndarray:
    """Each group's own block of the Gram matrix. Just a diagonal if errors are compensated or the groups are long."""
    gram = problem.gram
    if problem.costs is not None:
        return np.pad(problem.costs, (0, count * length - len(gram))).reshape(count, length, 1)
    diagonal = np.pad(gram.diagonal(), (0, count * length - len(gram))).reshape(count, length, 1)
    floor = np.float32(0.01 * np.median(gram.diagonal()) + 1e-20)  # inputs that calibration never saw still count
    if length > _LONGEST_BLOCK:
        return diagonal + floor
    blocks = np.zeros((count, length, length), np.float32)
    for block, start in zip(blocks, range(0, len(gram), length), strict=True):
        own = gram[start : start + length, start : start + length]
        block[: len(own), : len(own)] = own
    return blocks + floor * np.eye(length, dtype=np.float32)
