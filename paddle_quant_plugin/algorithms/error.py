"""A layer's output error, from its Gram matrix alone."""

import math

import numpy as np

from ..numerics.algebra import algebra

_MOST_COLUMNS = 384
_SMALLEST_ENERGY = 1e-30


def some_columns(outputs: int) -> slice:
    """Enough evenly spread columns, of a weight with this many `outputs`, to compare two candidates."""
    return slice(None, None, math.ceil(outputs / _MOST_COLUMNS))


def output_energy(weight: np.ndarray, gram: np.ndarray | None) -> float:
    """The mean squared norm of a row of X @ weight; without the Gram matrix of X, the squared norm of the weight."""
    weighted = weight
    if gram is not None:
        weighted = np.zeros(weight.shape, np.float32)
        algebra().add_product(weighted, gram, weight)
    return float(np.sum(weight * weighted, dtype=np.float64))


def relative_error(exact: np.ndarray, rounded: np.ndarray, gram: np.ndarray | None) -> float:
    """‖X @ (rounded - exact)‖ / ‖X @ exact‖, for weights [inputs, outputs]. Without `gram`, X is the identity."""
    unit = np.abs(exact).max() or 1  # keeps the squares within float32
    error_energy = max(output_energy((rounded - exact) / unit, gram), 0)
    exact_energy = max(output_energy(exact / unit, gram), _SMALLEST_ENERGY)
    return (error_energy / exact_energy) ** 0.5
