"""AWQ and SmoothQuant: two searches for the scales that move range from an input into its weights.

X @ W equals (X / s) @ (s W), for a scale s on each input. Both searches try scales of the form
(size of the input) ** alpha / (size of its row of weights) ** beta, and evaluate them from the Gram matrix alone.

Lin et al., "AWQ: Activation-aware Weight Quantization for LLM Compression and Acceleration", arXiv:2306.00978,
section 3.2. Xiao et al., "SmoothQuant: Accurate and Efficient Post-Training Quantization for Large Language Models",
arXiv:2211.10438, section 4.

Rounding with a step size d adds noise of variance d² / 12. The estimates of noise here all leave out that 12.
"""

import itertools

import numpy as np

from ..numerics.activations import INT8_MAX
from ..numerics.weight import WeightFormat, join_groups, min_max_grid, rounding_error, split_groups
from .clipping import search_clipping
from .problem import Algorithm, Problem, output_energy, sample_columns

_AWQ_ALPHAS = (0, 0.2, 0.35, 0.5, 0.65)
_AWQ_BETAS = (0, 0.5, 1)
_SMOOTHQUANT_ALPHAS = np.arange(0.2, 0.95, 0.1)

_FLOOR_SHARE_OF_MEDIAN = 1e-4
_MIN_FLOOR = 1e-30

# Groups the inputs as the kernels' dynamic scales do.
_ACTIVATION_BLOCK = WeightFormat(8, group_size=64)
# An activation block's squared peak is estimated from its channels' mean squares. The peak is an outlier channel's
# value, or else the largest of 64 draws from one distribution, which is about three standard deviations.
_PEAK_FROM_LARGEST = 2
_PEAK_FROM_MEAN = 9


def search_awq(problem: Problem) -> np.ndarray:
    """Returns AWQ's scales, which enlarge the weights of salient inputs by the power that gives the least error.

    The paper measures salience by the mean magnitude and searches alpha alone. This search takes the root mean square,
    and searches beta too.
    """
    if problem.rotated:
        return _balance_for_rotation(problem)
    sample = _sampled_columns(problem.weight)
    salience = _floored_root(_error_costs(problem))
    row_norms = _row_norms(problem.weight)

    def loss(scales: np.ndarray) -> float:
        if problem.costs is None:
            return _error_of_nearest_codes(problem, sample, scales)
        return _weight_noise(problem, sample, scales)  # GPTQ will not round to nearest

    candidates = []
    for alpha, beta in itertools.product(_AWQ_ALPHAS, _AWQ_BETAS):
        candidates.append(problem.shared(salience**alpha / row_norms**beta))
    return min(candidates, key=loss)


def search_smoothquant(problem: Problem) -> np.ndarray:
    """Returns SmoothQuant's scales, which move outliers from the input into the weights.

    This is the paper's equation 4, with norms in place of the weights' peaks. Each layer gets the alpha that gives the
    least rounding noise in its input and weights together. The inputs' peaks count only under a static scale, which
    they set.
    """
    if problem.rotated:
        return _balance_for_rotation(problem)
    sample = _sampled_columns(problem.weight)
    sample_row_energy = np.square(sample).sum(axis=1)
    row_norms = _row_norms(problem.weight)
    input_sizes = _floored_root(problem.gram.diagonal())
    if problem.activations == "static":
        input_sizes = np.maximum(problem.peaks, input_sizes)

    def loss(scales: np.ndarray) -> float:
        return _weight_noise(problem, sample, scales) + _activation_noise(problem, sample_row_energy, scales)

    candidates = [np.ones_like(input_sizes)]
    for alpha in _SMOOTHQUANT_ALPHAS:
        candidates.append(problem.shared(input_sizes**alpha / row_norms ** (1 - alpha)))
    return min(candidates, key=loss)


def _balance_for_rotation(problem: Problem) -> np.ndarray:
    """Returns the best scales for a layer that will be rotated (`--rotate`). They have a closed form.

    The Hadamard rotation mixes each group of 64 inputs. Afterwards all of a group's weight rows have about the same
    size, and so have its inputs. The output noise is then proportional to (Σ s² × energy) × (Σ cost / s²), where a
    row's energy is its sum of squares and its cost is given by `_error_costs`. That product is least at s⁴ = cost /
    energy.
    """
    costs = _error_costs(problem)
    if problem.format.bits == 8 and problem.activations != "int16":  # the input is rounded as coarsely
        costs = costs + problem.gram.diagonal()
    energies = np.einsum("io,io->i", problem.weight, problem.weight)
    if problem.sources is not None:
        costs = np.bincount(problem.sources, costs)[problem.sources]
        energies = np.bincount(problem.sources, energies)[problem.sources]
    return problem.shared(np.sqrt(_floored_root(costs) / _floored_root(energies)))


def _error_of_nearest_codes(problem: Problem, weight: np.ndarray, scales: np.ndarray) -> float:
    """Returns the squared output error of scaling `weight` and rounding it to nearest."""
    scaled = weight * scales[:, None]
    grid = min_max_grid(scaled, problem.format)
    error = rounding_error(split_groups(scaled, problem.format), grid, problem.format)
    unscaled_error = join_groups(error, len(weight)) / scales[:, None]
    return output_energy(unscaled_error, problem.gram)


def _weight_noise(problem: Problem, weight: np.ndarray, scales: np.ndarray) -> float:
    """Returns the squared output error to expect from quantizing the scaled `weight`."""
    steps = min_max_grid(weight * scales[:, None], problem.format).scales
    scaled_costs = _error_costs(problem) / scales**2
    group_costs = split_groups(scaled_costs[:, None], problem.format).sum(axis=1)
    return float((np.square(steps, dtype=np.float64) * group_costs).sum())


def _activation_noise(problem: Problem, row_energy: np.ndarray, scales: np.ndarray) -> float:
    """Returns the squared output error to expect from quantizing the scaled input.

    `row_energy` is the sum of squares of each row of the weight, before scaling.
    """
    if problem.activations == "int16":
        return 0.0
    if problem.activations == "static":
        squared_peaks = np.square(problem.peaks / scales).max()
    else:
        mean_squares = _split_blocks(problem.gram.diagonal() / scales**2)
        squared_peaks = _PEAK_FROM_LARGEST * mean_squares.max(axis=1) + _PEAK_FROM_MEAN * mean_squares.mean(axis=1)
    block_energy = _split_blocks(row_energy * scales**2).sum(axis=1)
    return float((squared_peaks * block_energy).sum()) / INT8_MAX**2


def _split_blocks(values: np.ndarray) -> np.ndarray:
    """Reshapes [inputs] to [blocks, block length, 1], where each block has one dynamic activation scale."""
    return split_groups(values[:, None], _ACTIVATION_BLOCK)


def _error_costs(problem: Problem) -> np.ndarray:
    """Returns the squared output error per unit of squared error in each row of the weight."""
    return problem.gram.diagonal() if problem.costs is None else problem.costs


def _sampled_columns(weight: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(weight[:, sample_columns(weight.shape[1])])


def _row_norms(weight: np.ndarray) -> np.ndarray:
    return _floored_root(np.einsum("io,io->i", weight, weight))


def _floored_root(squares: np.ndarray) -> np.ndarray:
    """Returns square roots, with a floor that keeps an unused channel from getting a scale of zero or infinity."""
    floor = _FLOOR_SHARE_OF_MEDIAN * np.median(squares) + _MIN_FLOOR
    return np.sqrt(np.maximum(squares, floor))


AWQ = Algorithm("awq", rescale=search_awq, clip=search_clipping)
SMOOTHQUANT = Algorithm("smoothquant", rescale=search_smoothquant)
