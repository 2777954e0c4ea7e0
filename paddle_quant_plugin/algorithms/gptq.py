"""GPTQ: rounds the inputs one by one, loudest first, each making up for the errors before it."""

import numpy as np

from ..numerics.algebra import algebra
from ..numerics.rounding import to_codes
from ..numerics.weight import Grid, QuantizedWeight
from .clipping import search_clipping
from .interface import Algorithm, Problem

_BLOCK, _INNER_BLOCK = 128, 16
_ATTEMPTS = 4


def damping(problem: Problem) -> np.ndarray:
    """What each diagonal entry gains. It follows the median, since a few channels can outweigh all the rest."""
    power = problem.gram.diagonal()
    typical = np.median(power[power > 0]) if power.any() else 1
    share = min(1.0, 0.6 * (len(power) / problem.tokens) ** 0.5)  # the sampling noise of the correlations
    return (share * (np.minimum(power, 100 * typical) + typical) / 2 + 1e-4 * power).astype(np.float32)


def _factor(problem: Problem) -> tuple[np.ndarray, np.ndarray | None, int]:
    """The inputs from quiet to loud, the damped Cholesky factor in that order, and the failed attempts."""
    order = np.argsort(problem.gram.diagonal(), kind="stable")
    for attempt in range(_ATTEMPTS):
        hessian = np.empty_like(problem.gram)
        for row, source in zip(hessian, order, strict=True):
            problem.gram[source].take(order, out=row, mode="clip")
        hessian[np.diag_indices_from(hessian)] += damping(problem)[order] * 10**attempt
        factor = algebra().cholesky(hessian)
        if factor is not None and np.isfinite(factor.diagonal()).all():
            return order, factor, attempt
    return order, None, _ATTEMPTS


def remaining_costs(problem: Problem) -> np.ndarray:
    """The part of each input that the inputs rounded after it cannot stand in for."""
    order, factor, _ = _factor(problem)
    costs = problem.gram.diagonal() + damping(problem)
    if factor is not None:
        costs[order] = factor.diagonal() ** 2
    return costs


def round_gptq(problem: Problem, grid: Grid) -> QuantizedWeight:
    weight, format = problem.weight, problem.format
    order, feedback, failures = _factor(problem)
    if feedback is None:
        problem.notes.append("GPTQ fell back to round-to-nearest, because the input's Gram matrix has no factor")
        return problem.rounded(weight, grid)
    if failures:
        problem.notes.append(f"GPTQ raised its damping {10**failures}-fold")
    feedback /= feedback.diagonal().copy()  # entry [j, i] is now how much of input j's error input i takes on
    groups, zeros = order // format.group_length(len(weight)), grid.zeros.astype(np.float32)
    codes = np.empty(weight.shape, np.uint8)
    errors = np.empty(weight.shape, np.float32)
    for end in range(len(weight), 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        targets = weight[order[start:end]] + algebra().matmul(feedback[end:, start:end].T, errors[end:])
        for inner_end in range(end, start, -_INNER_BLOCK):
            inner_start = max(start, inner_end - _INNER_BLOCK)
            targets[inner_start - start : inner_end - start] += (
                feedback[inner_end:end, inner_start:inner_end].T @ errors[inner_end:end]
            )
            for i in reversed(range(inner_start, inner_end)):
                target = targets[i - start] + feedback[i + 1 : inner_end, i] @ errors[i + 1 : inner_end]
                scales, zero = grid.scales[groups[i]], zeros[groups[i]]
                codes[order[i]] = chosen = to_codes(target, scales, zero, format)
                errors[i] = weight[order[i]] - (chosen - zero) * scales
    return QuantizedWeight(codes, grid, format)


GPTQ = Algorithm("gptq", clip=search_clipping, round=round_gptq, costs=remaining_costs)
