"""A layer's output error, from its Gram matrix alone."""

import numpy as np

from ..numerics.algebra import algebra

_MOST_COLUMNS = 384


def some_columns(outputs: int) -> slice:
    """Enough evenly spread columns to compare two candidates."""
    return slice(None, None, -(-outputs // _MOST_COLUMNS))


def output_energy(weight: np.ndarray, gram: np.ndarray | None) -> float:
    """The mean squared norm of X @ weight; without a Gram matrix, of the weight itself."""
    return float(np.sum(weight * (weight if gram is None else algebra().matmul(gram, weight)), dtype=np.float64))


def relative_error(exact: np.ndarray, rounded: np.ndarray, gram: np.ndarray | None) -> float:
    size = np.abs(exact).max() or 1
    return (
        max(output_energy((rounded - exact) / size, gram), 0) / max(output_energy(exact / size, gram), 1e-30)
    ) ** 0.5
