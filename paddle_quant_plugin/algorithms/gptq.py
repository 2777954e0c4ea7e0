"""GPTQ: rounds the weight's rows one by one, the most salient input first, each making up for the errors before it.

Frantar, Ashkboos, Hoefler and Alistarh, "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained
Transformers", arXiv:2210.17323, section 4.

The paper runs forwards over the Cholesky factor of H⁻¹ (its step 3). This runs backwards over the factor of H itself,
which chooses the same integer codes and needs no inverse. For a column w, rounded to q, and the damped Gram matrix H:

    1. The output error is eᵀ H e, where e = w - q.
    2. With H = L Lᵀ and L lower triangular, that is ‖Lᵀ e‖² = Σᵢ Lᵢᵢ² (eᵢ + Σⱼ Fⱼᵢ eⱼ)², for j > i and Fⱼᵢ = Lⱼᵢ / Lᵢᵢ.
    3. Term i holds no error before i. So, going from the last input to the first, its eⱼ are known already,
    4. and it is least when qᵢ is the code nearest to wᵢ + Σⱼ Fⱼᵢ eⱼ. That rounding's squared error is weighted by Lᵢᵢ².

F is the `feedback` below. The inputs are sorted by rising mean square and rounded from last to first (act-order), so
that the salient inputs are rounded while most others can still make up for them. The grid, which is the scales and zero
points, is fixed beforehand (static groups). So the stored weight needs no permutation.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..numerics.algebra import ON_CPU, current_algebra
from ..numerics.weight import Grid, QuantizedWeight, to_codes
from .clipping import search_clipping
from .problem import Algorithm, Problem

# The paper's lazy batches (step 2), at two sizes: the errors of finished rows reach a batch of rows in one matmul.
_BATCH = 128
_INNER_BATCH = 16

_NOISE_DAMPING = 0.6  # times the sampling noise of the correlations
_OUTLIER_RATIO = 100  # noise damping stops growing at a mean square of this many times the median
_ROUNDOFF_DAMPING = 1e-4
_ATTEMPTS = 4
_DAMPING_GROWTH = 10  # from one attempt to the next

_COLUMN_CHUNKS = 24  # of two-sided rounding; each takes one pass over the rows


class Factorization(NamedTuple):
    """The Cholesky factor of a damped Gram matrix whose inputs are sorted. Rounding goes backwards through `order`."""

    order: np.ndarray  # the inputs, by rising mean square
    lower: np.ndarray  # L, with rows and columns in that order
    damping_multiple: int  # how many times the requested damping it took: 1, unless the first attempt failed


def round_gptq(problem: Problem, grid: Grid) -> QuantizedWeight:
    """Chooses the weight's integer codes on `grid`, by GPTQ. Any fallback is named in the problem's notes."""
    factorization = factorize(problem.gram, damping(problem))
    if factorization is None:
        problem.notes.append("GPTQ fell back to round-to-nearest, because the input's Gram matrix has no factor")
        return problem.rounded(problem.weight, grid)
    if factorization.damping_multiple > 1:
        problem.notes.append(f"GPTQ raised its damping {factorization.damping_multiple}-fold")
    feedback = factorization.lower
    feedback /= feedback.diagonal().copy()  # in place, since it is as large as the Gram matrix
    codes = round_with_feedback(problem, grid, factorization.order, feedback)
    return QuantizedWeight(codes, grid, problem.format)


def remaining_costs(problem: Problem) -> np.ndarray:
    """Returns what a unit of squared rounding error in each row costs once GPTQ has compensated for it, [inputs].

    That is Lᵢᵢ²: the part of the input's mean square that the inputs rounded after it cannot stand in for.
    """
    costs = problem.gram.diagonal() + damping(problem)
    factorization = factorize(problem.gram, damping(problem))
    if factorization is not None:
        costs[factorization.order] = factorization.lower.diagonal() ** 2
    return costs


def damping(problem: Problem) -> np.ndarray:
    """Returns what is added to each diagonal entry of the problem's Gram matrix, float32 [inputs].

    A rotated Gram matrix gets only enough against round-off, because it already holds its `gram_damping`: the caller
    added that before the rotation.
    """
    if problem.rotated:
        return (_ROUNDOFF_DAMPING * problem.gram.diagonal()).astype(np.float32)
    return gram_damping(problem.gram, problem.tokens)


def gram_damping(gram: np.ndarray, tokens: int) -> np.ndarray:
    """Returns what to add to each diagonal entry of an unrotated Gram matrix that was measured on `tokens` tokens.

    The paper adds 1% of the mean diagonal entry. This damping follows the median, since a few channels can outweigh all
    the rest, and grows as the tokens get fewer, since the correlations are then mostly noise. It must be computed
    before any rotation, which would spread an outlier channel's mean square over its whole rotation group.
    """
    mean_squares = gram.diagonal()
    typical = np.median(mean_squares[mean_squares > 0]) if mean_squares.any() else 1
    sampling_noise = (len(mean_squares) / tokens) ** 0.5
    share = min(1.0, _NOISE_DAMPING * sampling_noise)
    capped = np.minimum(mean_squares, _OUTLIER_RATIO * typical)
    against_noise = share * (capped + typical) / 2
    return (against_noise + _ROUNDOFF_DAMPING * mean_squares).astype(np.float32)


def add_damping(gram: np.ndarray, tokens: int) -> np.ndarray:
    """Returns a copy of an unrotated Gram matrix, with its damping on the diagonal."""
    damped = gram.copy()
    damped[np.diag_indices_from(damped)] += gram_damping(gram, tokens)
    return damped


def factorize(gram: np.ndarray, added: np.ndarray) -> Factorization | None:
    """Factorizes the Gram matrix with `added`, or a multiple of it, on its diagonal. Returns None if that fails."""
    order = np.argsort(gram.diagonal(), kind="stable")
    for attempt in range(_ATTEMPTS):
        multiple = _DAMPING_GROWTH**attempt
        hessian = _reorder(gram, order)
        hessian[np.diag_indices_from(hessian)] += added[order] * multiple
        lower = current_algebra().cholesky(hessian)
        if lower is not None and np.isfinite(lower.diagonal()).all():
            return Factorization(order, lower, multiple)
    return None


def _reorder(gram: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Returns gram[order][:, order], without a second copy."""
    result = np.empty_like(gram)
    for row, source in zip(result, order, strict=True):
        gram[source].take(order, out=row, mode="clip")  # the default mode would buffer the row
    return result


def round_with_feedback(problem: Problem, grid: Grid, order: np.ndarray, feedback: np.ndarray) -> np.ndarray:
    """Returns the integer codes that line 4 of the module's derivation chooses, for all columns at once.

    `feedback` and `errors` are indexed by position in `order`. The weight and the codes keep their own row order.
    """
    weight = problem.weight
    group_length = problem.format.group_length(len(weight))
    zero_points = grid.zeros.astype(np.float32)
    codes = np.empty(weight.shape, np.uint8)
    errors = np.empty(weight.shape, np.float32)

    def round_row(position: int, target: np.ndarray) -> None:
        row = order[position]
        scales = grid.scales[row // group_length]
        zeros = zero_points[row // group_length]
        nearest = to_codes(target, scales, zeros, problem.format)
        codes[row] = nearest
        errors[position] = weight[row] - (nearest - zeros) * scales

    # A row's target gathers the errors of the later batches, of its batch's later inner batches, and of its neighbours.
    for batch in split_backwards(slice(0, len(weight)), _BATCH):
        done = slice(batch.stop, None)
        batch_targets = weight[order[batch]]
        current_algebra().add_product(batch_targets, feedback[done, batch], errors[done])
        for inner in split_backwards(batch, _INNER_BATCH):
            done = slice(inner.stop, batch.stop)
            inner_targets = batch_targets[inner.start - batch.start : inner.stop - batch.start]
            ON_CPU.add_product(inner_targets, feedback[done, inner], errors[done])  # too small to send to a device
            for position in reversed(range(inner.start, inner.stop)):
                done = slice(position + 1, inner.stop)
                nearby = np.einsum("j,jo->o", feedback[done, position], errors[done])  # `@` would wake NumPy's BLAS
                round_row(position, inner_targets[position - inner.start] + nearby)
    return codes


def split_backwards(span: slice, size: int) -> Iterator[slice]:
    """Cuts `span` into pieces of `size`, from its end. The piece at its start may be shorter."""
    for stop in range(span.stop, span.start, -size):
        yield slice(max(span.start, stop - size), stop)


GPTQ = Algorithm("gptq", clip=search_clipping, round=round_gptq, costs=remaining_costs)


def two_sided_gptq(gradient_gram: np.ndarray, tokens: int) -> Algorithm:
    """Returns a GPTQ for one layer that compensates errors across the weight's columns as well as across its rows.

    It is for a model whose final output depends on only a few directions of the layer's output. With G the Gram matrix
    of the gradients at the layer's output, the final output's squared error is about tr(Eᵀ H E G), where E is the
    weight minus its quantized values. G couples the columns of E just as H couples its rows. So the columns are rounded
    a chunk at a time, and each chunk makes up for the errors of the chunks before it.

    Tseng, Sun and De Sa, "Model-Preserving Adaptive Rounding", arXiv:2505.22988.

    Args:
        gradient_gram: G, [outputs, outputs].
        tokens: How many tokens G was measured on.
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
    errors = np.empty(weight.shape, np.float32)  # with the columns sorted by `columns.order`
    for chunk in split_backwards(slice(0, weight.shape[1]), math.ceil(weight.shape[1] / _COLUMN_CHUNKS)):
        done = slice(chunk.stop, None)
        chosen = columns.order[chunk]
        feedback = solve_triangular(columns.lower[chunk, chunk], columns.lower[done, chunk].T, trans="T", lower=True).T
        targets = weight[:, chosen]
        current_algebra().add_product(targets, errors[:, done].T, feedback)
        subgrid = grid.columns(chosen)
        codes[:, chosen] = round_with_feedback(replace(problem, weight=targets), subgrid, rows.order, row_feedback)
        errors[:, chunk] = weight[:, chosen] - QuantizedWeight(codes[:, chosen], subgrid, problem.format).dequantize()
    return QuantizedWeight(codes, grid, problem.format)
