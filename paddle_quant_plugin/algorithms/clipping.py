"""Weight clipping: narrows each quantization group's range wherever that lowers the layer's output error.

A narrower range clips the outermost weights and gives the others a finer grid. Each group of each output tries a few
ranges and keeps the best range, as if the other groups made no error.
"""

import numpy as np

from ..numerics.weight import Grid, column_chunks, rounding_error, split_groups
from .problem import Problem

# A candidate range is a pair of factors, on a group's lowest and on its highest value.
_EVEN_CANDIDATES = [(share, share) for share in (1, 0.95, 0.9, 0.85, 0.78, 0.7)]
_CANDIDATES = [*_EVEN_CANDIDATES, (1, 0.9), (0.9, 1), (0.95, 0.8), (0.8, 0.95)]
_CHUNK_ELEMENTS = 1 << 16
_MAX_CORRELATED_GROUP = 256  # the inputs of a longer group count as independent, which is far cheaper
_FLOOR_SHARE_OF_MEDIAN = 0.01
_MIN_FLOOR = 1e-20


def search_clipping(problem: Problem) -> Grid:
    """Returns the grid with the least output error, among the candidates."""
    groups = split_groups(problem.weight, problem.format)
    low = groups.min(axis=1)
    high = groups.max(axis=1)
    if problem.format.bits == 8:  # clipping a weight then costs more than the finer grid gains
        return problem.grid(low, high)

    grids = [problem.grid(low * np.float32(below), high * np.float32(above)) for below, above in _CANDIDATES]
    costs = _group_costs(problem)
    is_diagonal = costs.shape[2] == 1
    losses = np.empty((len(grids), *low.shape), np.float32)
    for chunk in column_chunks(problem.weight.shape, _CHUNK_ELEMENTS):
        values = np.ascontiguousarray(groups[:, :, chunk])
        for loss, grid in zip(losses, grids, strict=True):
            error = rounding_error(values, grid.columns(chunk), problem.format)
            weighted = costs * error if is_diagonal else costs @ error
            loss[:, chunk] = np.einsum("gio,gio->go", error, weighted)  # eᵀ G e for each group and output

    best = losses.argmin(axis=0)
    scales = np.choose(best, [grid.scales for grid in grids])
    zeros = np.choose(best, [grid.zeros for grid in grids])
    return Grid(scales, zeros)


def _group_costs(problem: Problem) -> np.ndarray:
    """Returns the matrix G by which each group's weight errors e cost eᵀ G e in the output.

    G is the group's diagonal block of the Gram matrix, [groups, length, length], or only a diagonal, [groups, length,
    1].
    """
    if problem.costs is not None:  # GPTQ's error compensation will exploit the correlations itself
        return split_groups(problem.costs[:, None], problem.format)

    gram = problem.gram
    # Inputs that calibration never saw still count a little.
    floor = np.float32(_FLOOR_SHARE_OF_MEDIAN * np.median(gram.diagonal()) + _MIN_FLOOR)
    length = problem.format.group_length(len(gram))
    if length > _MAX_CORRELATED_GROUP:
        return split_groups(gram.diagonal()[:, None], problem.format) + floor

    blocks = np.zeros((problem.format.group_count(len(gram)), length, length), np.float32)
    for index, block in enumerate(blocks):
        inputs = slice(index * length, (index + 1) * length)
        gram_block = gram[inputs, inputs]
        block[: len(gram_block), : len(gram_block)] = gram_block
    return blocks + floor * np.eye(length, dtype=np.float32)
