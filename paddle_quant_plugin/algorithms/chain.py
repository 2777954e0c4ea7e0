"""Runs a chain of algorithms on one problem: `find_scales`, which the caller folds into the model, and then `solve`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..numerics.rounding import min_max_grid, round_to_nearest
from ..numerics.weight import QuantizedWeight
from .interface import RTN, Algorithm, Problem

_CHANNELS_TO_CORRELATE = 64
_CORRELATION_TOLERANCE = 1e-3


def find_scales(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray:
    """Returns the product of the chain's `rescale` stages, float32 [inputs]. Each sees the effect of those before."""
    scales = np.ones(len(problem.weight), np.float32)
    if _input_is_constant(problem.gram):
        return scales
    stages = [algorithm.rescale for algorithm in chain if algorithm.rescale]
    for index, rescale in enumerate(stages):
        current = problem if index == 0 else rescaled(problem, scales)
        costs = _find_costs(chain, replace(current, rotated=False))
        further_scales = rescale(replace(current, costs=costs))
        scales = problem.shared(scales * further_scales)
    return scales


def solve(chain: Sequence[Algorithm], problem: Problem) -> QuantizedWeight:
    """Quantizes the weight, by the chain's last `clip` and its last `round`."""
    choose_grid = next((algorithm.clip for algorithm in reversed(chain) if algorithm.clip), None)
    choose_codes = next((algorithm.round for algorithm in reversed(chain) if algorithm.round), None)
    if (choose_grid or choose_codes) and _input_is_constant(problem.gram):
        problem.notes.append("fell back to round-to-nearest, because every token gave the same input")
        return round_to_nearest(problem.weight, problem.format)
    if choose_grid:
        grid = choose_grid(replace(problem, costs=_find_costs(chain, problem)))
    else:
        grid = min_max_grid(problem.weight, problem.format)
    return choose_codes(problem, grid) if choose_codes else problem.rounded(problem.weight, grid)


def _find_costs(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray | None:
    """Returns the `costs` of the algorithm that will choose the codes, if it has any."""
    last = next((algorithm for algorithm in reversed(chain) if algorithm.round), RTN)
    return last.costs(problem) if last.costs else problem.costs


def rescaled(problem: Problem, scales: np.ndarray) -> Problem:
    """Returns the problem with the rows of its weight multiplied by `scales` [inputs], and its input divided."""
    gram = problem.gram / scales
    gram /= scales[:, None]
    weight = problem.weight * scales[:, None]
    return replace(problem, weight=weight, gram=gram, peaks=problem.peaks / scales, costs=None)


def _input_is_constant(gram: np.ndarray) -> bool:
    """Returns whether every token gave the same input, so that all channels correlate. Fitting to that does harm."""
    active = np.flatnonzero(gram.diagonal() > 0)
    channels = active[:: max(1, len(active) // _CHANNELS_TO_CORRELATE)]
    if len(channels) < 2:
        return False
    root_mean_squares = np.sqrt(gram.diagonal()[channels])
    correlations = gram[np.ix_(channels, channels)] / root_mean_squares / root_mean_squares[:, None]
    return np.allclose(np.abs(correlations), 1, atol=_CORRELATION_TOLERANCE)
