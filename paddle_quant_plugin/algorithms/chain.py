"""Runs a chain of algorithms on one problem."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..numerics.rounding import min_max_grid, round_to_nearest
from ..numerics.weight import QuantizedWeight
from .interface import Algorithm, Problem


def rescaled(problem: Problem, scales: np.ndarray) -> Problem:
    gram = problem.gram / scales
    gram /= scales[:, None]
    return replace(problem, weight=problem.weight * scales[:, None], gram=gram, peaks=problem.peaks / scales)


def find_scales(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray | None:
    total = None
    for algorithm in chain:
        if algorithm.rescale:
            scales = algorithm.rescale(problem if total is None else rescaled(problem, total))
            total = problem.shared(scales if total is None else total * scales)
    return total


def solve(chain: Sequence[Algorithm], problem: Problem) -> QuantizedWeight:
    clip = next((algorithm.clip for algorithm in reversed(chain) if algorithm.clip), None)
    rounder = next((algorithm.round for algorithm in reversed(chain) if algorithm.round), None)
    grid = clip(problem) if clip else min_max_grid(problem.weight, problem.format)
    return rounder(problem, grid) if rounder else round_to_nearest(problem.weight, problem.format, grid)
