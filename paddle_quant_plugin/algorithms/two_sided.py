"""GPTQ over a weight's columns as well as its rows, for a model whose answer depends on few directions of an output.

With G the Gram matrix of the gradients at the layer's output, the answer's error is about tr(Eᵀ H E G), where E is the
weight less its rounded values. That has the form on the right which `gptq` treats on the left. So the columns are
rounded a share at a time, and each share makes up for the errors of those before it.

Tseng, Sun and De Sa, "Model-Preserving Adaptive Rounding", arXiv:2505.22988.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..numerics.algebra import algebra
from ..numerics.weight import Grid, QuantizedWeight
from .gptq import GPTQ, backwards, damping, damping_for, factorize, round_gptq, round_with_feedback
from .interface import Algorithm, Problem

_SHARES = 24  # each takes one pass over the rows


def two_sided(gradient_gram: np.ndarray, tokens: int) -> Algorithm:
    """For the one layer whose gradients, on so many `tokens`, have this Gram matrix [outputs, outputs]."""
    return replace(GPTQ, round=partial(_round, gradient_gram, tokens))


def _round(gradient_gram: np.ndarray, tokens: int, problem: Problem, grid: Grid) -> QuantizedWeight:
    from scipy.linalg import solve_triangular

    rows = factorize(problem.gram, damping(problem))
    columns = factorize(gradient_gram, damping_for(gradient_gram, tokens))
    if rows is None or columns is None:
        return round_gptq(problem, grid)
    row_feedback = rows.lower / rows.lower.diagonal()

    weight = problem.weight
    codes = np.empty(weight.shape, np.uint8)
    errors = np.empty(weight.shape, np.float32)  # with the columns in their order of rounding
    for share in backwards(slice(0, weight.shape[1]), math.ceil(weight.shape[1] / _SHARES)):
        done = slice(share.stop, None)
        chosen = columns.order[share]
        feedback = solve_triangular(columns.lower[share, share], columns.lower[done, share].T, trans="T", lower=True).T
        targets = weight[:, chosen]
        algebra().add_product(targets, errors[:, done].T, feedback)
        own_grid = grid.columns(chosen)
        codes[:, chosen] = round_with_feedback(replace(problem, weight=targets), own_grid, rows.order, row_feedback)
        errors[:, share] = weight[:, chosen] - QuantizedWeight(codes[:, chosen], own_grid, problem.format).dequantize()
    return QuantizedWeight(codes, grid, problem.format)
