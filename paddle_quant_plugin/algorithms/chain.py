"""Runs a chain of algorithms on one problem."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..numerics.rounding import min_max_grid
from ..numerics.weight import QuantizedWeight
from .interface import RTN, Algorithm, Problem


def rescaled(problem: Problem, scales: np.ndarray) -> Problem:
    gram = problem.gram / scales
    gram /= scales[:, None]
    return replace(
        problem, weight=problem.weight * scales[:, None], gram=gram, peaks=problem.peaks / scales, costs=None
    )


def _rounder(chain: Sequence[Algorithm]) -> Algorithm:
    return next((algorithm for algorithm in reversed(chain) if algorithm.round), RTN)


def _with_costs(chain: Sequence[Algorithm], problem: Problem) -> Problem:
    costs = _rounder(chain).costs
    return replace(problem, costs=costs(problem)) if costs else problem


def _never_varies(gram: np.ndarray) -> bool:
    """Whether every token gave the same input, by the correlations of a few channels. Fitting to that does harm."""
    live = np.flatnonzero(gram.diagonal() > 0)
    live = live[:: max(1, len(live) // 64)]
    sizes = np.sqrt(gram.diagonal()[live])
    return len(live) > 1 and np.allclose(np.abs(gram[np.ix_(live, live)]) / sizes / sizes[:, None], 1, atol=1e-3)


def find_scales(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray:
    total = np.ones(len(problem.weight), np.float32)
    if _never_varies(problem.gram):
        return total
    for number, rescale in enumerate(algorithm.rescale for algorithm in chain if algorithm.rescale):
        total = problem.shared(total * rescale(_with_costs(chain, rescaled(problem, total) if number else problem)))
    return total


def solve(chain: Sequence[Algorithm], problem: Problem) -> QuantizedWeight:
    clip = next((algorithm.clip for algorithm in reversed(chain) if algorithm.clip), None)
    rounder = _rounder(chain).round
    if (clip or rounder) and _never_varies(problem.gram):
        problem.notes.append("fell back to round-to-nearest, because every token gave the same input")
        clip = rounder = None
    grid = clip(_with_costs(chain, problem)) if clip else min_max_grid(problem.weight, problem.format)
    return rounder(problem, grid) if rounder else problem.rounded(problem.weight, grid)
