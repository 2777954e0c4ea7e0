"""AWQ and SmoothQuant: two searches for the factors that move range between an input and its weights."""

import numpy as np

from ..numerics.rounding import min_max_grid, rounding_error
from ..numerics.weight import WeightFormat, grouped, ungrouped
from .clipping import search_clipping
from .error import output_energy, some_columns
from .interface import Algorithm, Problem

_ACTIVATION_BLOCK = WeightFormat(8, 64)


def _floored_root(power: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(power, 1e-4 * np.median(power) + 1e-30))


def _sample(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Some columns of the weight, and the size of each of its rows."""
    weight = problem.weight
    return np.ascontiguousarray(weight[:, some_columns(weight.shape[1])]), _floored_root(
        np.einsum("io,io->i", weight, weight)
    )


def _weight_noise(problem: Problem, weight: np.ndarray, scales: np.ndarray) -> float:
    """Twelve times the output error expected of rounding the scaled weight."""
    costs = problem.gram.diagonal() if problem.costs is None else problem.costs
    steps = min_max_grid(weight * scales[:, None], problem.format).scales
    return float(
        (np.square(steps, dtype=np.float64) * grouped((costs / scales**2)[:, None], problem.format).sum(1)).sum()
    )


def search_awq(problem: Problem) -> np.ndarray:
    """Enlarges the weights of loud channels, by the power of their loudness that gives the least output error."""
    weight, weights = _sample(problem)
    inputs = _floored_root(problem.gram.diagonal() if problem.costs is None else problem.costs)

    def loss(scales: np.ndarray) -> float:
        if problem.costs is not None:
            return _weight_noise(problem, weight, scales)
        scaled = weight * scales[:, None]
        error = rounding_error(grouped(scaled, problem.format), min_max_grid(scaled, problem.format), problem.format)
        return output_energy(ungrouped(error, len(weight)) / scales[:, None], problem.gram)

    powers = [(alpha, beta) for alpha in (0, 0.2, 0.35, 0.5, 0.65) for beta in (0, 0.5, 1)]
    return min((problem.shared(inputs**alpha / weights**beta) for alpha, beta in powers), key=loss)


def search_smoothquant(problem: Problem) -> np.ndarray:
    """Moves outliers from the input into the weights, by the alpha that gives the least rounding noise in both."""
    weight, weights = _sample(problem)
    power, row_energy = problem.gram.diagonal(), np.square(weight).sum(1)
    inputs = _floored_root(power)

    def loss(scales: np.ndarray) -> float:
        from_weights = _weight_noise(problem, weight, scales)
        if problem.activations == "int16":
            return from_weights
        if problem.activations == "static":
            squared_peaks = np.square(problem.peaks / scales).max()
        else:  # a block's peak is its loudest channel, or else the largest of 64 like draws
            blocks = grouped((power / scales**2)[:, None], _ACTIVATION_BLOCK)
            squared_peaks = 2 * blocks.max(1) + 9 * blocks.mean(1)
        felt = grouped((row_energy * scales**2)[:, None], _ACTIVATION_BLOCK).sum(1)
        return from_weights + float((squared_peaks * felt).sum()) / 127**2

    loudness = np.maximum(problem.peaks, inputs) if problem.activations == "static" else inputs
    candidates = [problem.shared(loudness**alpha / weights ** (1 - alpha)) for alpha in np.arange(0.2, 0.95, 0.1)]
    return min([np.ones_like(inputs), *candidates], key=loss)


AWQ = Algorithm("awq", rescale=search_awq, clip=search_clipping)
SMOOTHQUANT = Algorithm("smoothquant", rescale=search_smoothquant)
