"""Runs a chain of algorithms on one problem: `find_scales`, which the caller folds into the model, and then `solve`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..numerics.rotation import rotate_inputs, rotate_weight
from ..numerics.rounding import min_max_grid
from ..numerics.weight import QuantizedWeight
from .gptq import damping_for
from .interface import RTN, Algorithm, Problem

_CHANNELS_TO_CORRELATE = 64
_CORRELATION_TOLERANCE = 1e-3


def find_scales(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray:
    """The product of the chain's `rescale` stages, float32 [inputs]. Each sees the problem as those before left it."""
    scales = np.ones(len(problem.weight), np.float32)
    if _input_is_constant(problem.gram):
        return scales
    stages = [algorithm.rescale for algorithm in chain if algorithm.rescale]
    for index, rescale in enumerate(stages):
        current = problem if index == 0 else rescaled(problem, scales)
        costs = _with_costs(chain, replace(current, rotated=False)).costs
        further_scales = rescale(replace(current, costs=costs))
        scales = problem.shared(scales * further_scales)
    return scales


def rotated(problem: Problem) -> Problem:
    """The problem for the rotated input."""
    damped = problem.gram.copy()
    damped[np.diag_indices_from(damped)] += damping_for(problem.gram, problem.tokens)
    gram = rotate_inputs(rotate_weight(damped))
    return replace(problem, weight=rotate_weight(problem.weight), gram=gram, rotated=True)


def solve(chain: Sequence[Algorithm], problem: Problem) -> QuantizedWeight:
    """Rounds the weight, by the chain's last `clip` and its last `round`."""
    choose_grid = _last_to_clip(chain).clip
    choose_codes = _last_to_round(chain).round
    if (choose_grid or choose_codes) and _input_is_constant(problem.gram):
        problem.notes.append("fell back to round-to-nearest, because every token gave the same input")
        return solve([RTN], problem)
    grid = choose_grid(_with_costs(chain, problem)) if choose_grid else min_max_grid(problem.weight, problem.format)
    if choose_codes:
        return choose_codes(problem, grid)
    return problem.rounded(problem.weight, grid)


def rescaled(problem: Problem, scales: np.ndarray) -> Problem:
    """The problem after the rows of its weight are multiplied by `scales` [inputs], and its input is divided."""
    gram = problem.gram / scales
    gram /= scales[:, None]
    weight = problem.weight * scales[:, None]
    return replace(problem, weight=weight, gram=gram, peaks=problem.peaks / scales, costs=None)


def _last_to_clip(chain: Sequence[Algorithm]) -> Algorithm:
    return next((algorithm for algorithm in reversed(chain) if algorithm.clip), RTN)


def _last_to_round(chain: Sequence[Algorithm]) -> Algorithm:
    return next((algorithm for algorithm in reversed(chain) if algorithm.round), RTN)


def _with_costs(chain: Sequence[Algorithm], problem: Problem) -> Problem:
    costs = _last_to_round(chain).costs
    if costs is None:
        return problem
    return replace(problem, costs=costs(problem))


def _input_is_constant(gram: np.ndarray) -> bool:
    """Whether every token gave the same input, so that all channels correlate perfectly. Fitting to that does harm."""
    active = np.flatnonzero(gram.diagonal() > 0)
    channels = active[:: max(1, len(active) // _CHANNELS_TO_CORRELATE)]
    if len(channels) < 2:
        return False
    root_mean_squares = np.sqrt(gram.diagonal()[channels])
    correlations = gram[np.ix_(channels, channels)] / root_mean_squares / root_mean_squares[:, None]
    return np.allclose(np.abs(correlations), 1, atol=_CORRELATION_TOLERANCE)
