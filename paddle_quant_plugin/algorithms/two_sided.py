"""GPTQ over a weight's columns as well as its rows."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..numerics.algebra import algebra
from ..numerics.weight import Grid, QuantizedWeight
from .gptq import GPTQ, damping, factorize, gram_damping, round_gptq, round_with_feedback, split_backwards
from .interface import Algorithm, Problem

_COLUMN_CHUNKS = 24  # of two-sided rounding; each takes one pass over the rows


def two_sided(gradient_gram: np.ndarray, tokens: int) -> Algorithm:
    """Returns GPTQ over one layer's columns as well as its rows, for a model whose answer depends on few directions.

    With G the Gram matrix of the gradients at the layer's output, the answer's error is about tr(Eᵀ H E G), where E is
    the weight less its quantized values. That has the form on the right which GPTQ treats on the left. So the columns
    are rounded a chunk at a time, and each chunk makes up for the errors of those before it.

    Tseng, Sun and De Sa, "Model-Preserving Adaptive Rounding", arXiv:2505.22988.

    Args:
        gradient_gram: G, [outputs, outputs].
        tokens: How many tokens it was measured on.
    """
    return replace(GPTQ, round=partial(_round_two_sided, gradient_gram, tokens))


def _round_two_sided(gradient_gram: np.ndarray, tokens: int, problem: Problem, grid: Grid) -> QuantizedWeight:
    from scipy.linalg import solve_triangular

    rows = factorize(problem.gram, damping(problem))
    columns = factorize(gradient_gram, gram_damping(gradient_gram, tokens))
    if rows is None or columns is None:
        return round_gptq(problem, grid)
    row_feedback = rows.lower / rows.lower.diagonal()

    weight = problem.weight
    codes = np.empty(weight.shape, np.uint8)
    errors = np.empty(weight.shape, np.float32)  # with the columns in their order of rounding
    for chunk in split_backwards(slice(0, weight.shape[1]), math.ceil(weight.shape[1] / _COLUMN_CHUNKS)):
        done = slice(chunk.stop, None)
        chosen = columns.order[chunk]
        feedback = solve_triangular(columns.lower[chunk, chunk], columns.lower[done, chunk].T, trans="T", lower=True).T
        targets = weight[:, chosen]
        algebra().add_product(targets, errors[:, done].T, feedback)
        subgrid = grid.columns(chosen)
        codes[:, chosen] = round_with_feedback(replace(problem, weight=targets), subgrid, rows.order, row_feedback)
        errors[:, chunk] = weight[:, chosen] - QuantizedWeight(codes[:, chosen], subgrid, problem.format).dequantize()
    return QuantizedWeight(codes, grid, problem.format)
