"""A layer's output error, from its Gram matrix alone."""

import math

import numpy as np

from ..numerics.algebra import algebra

_MAX_SAMPLED_COLUMNS = 384
_MIN_ENERGY = 1e-30


def some_columns(outputs: int) -> slice:
    """Returns enough evenly spread columns, of a weight with this many `outputs`, to compare two candidates."""
    return slice(None, None, math.ceil(outputs / _MAX_SAMPLED_COLUMNS))


def output_energy(weight: np.ndarray, gram: np.ndarray | None) -> float:
    """Returns the mean squared norm of a row of X @ weight, from the Gram matrix of X. None stands for the identity."""
    weighted = weight
    if gram is not None:
        weighted = np.zeros(weight.shape, np.float32)
        algebra().add_product(weighted, gram, weight)
    return float(np.sum(weight * weighted, dtype=np.float64))


def relative_error(reference: np.ndarray, quantized: np.ndarray, gram: np.ndarray | None) -> float:
    """Returns ‖X @ (quantized - reference)‖ / ‖X @ reference‖. Without its `gram`, X is the identity."""
    unit = np.abs(reference).max() or 1  # keeps the squares within float32
    error_energy = max(output_energy((quantized - reference) / unit, gram), 0)
    reference_energy = max(output_energy(reference / unit, gram), _MIN_ENERGY)
    return (error_energy / reference_energy) ** 0.5
