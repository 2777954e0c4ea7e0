"""What a quantization algorithm is given (`Problem`), what it provides (`Algorithm`), and how its error is measured.

A chain is a sequence of algorithms, such as "awq+gptq". It runs in two steps: `find_scales`, whose per-input factors
the caller folds into the model, and then `solve`, which quantizes the weight.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ..numerics.activations import Precision
from ..numerics.algebra import current_algebra
from ..numerics.weight import Grid, QuantizedWeight, WeightFormat, fit_grid, min_max_grid, round_to_nearest

_MIN_CHANNEL_SCALE = 1e-2
_MAX_CHANNEL_SCALE = 1e2

_CHANNELS_TO_CORRELATE = 64
_CORRELATION_TOLERANCE = 1e-3

_MAX_SAMPLED_COLUMNS = 384
_MIN_ENERGY = 1e-30


@dataclass(frozen=True)
class Problem:
    """A weight to quantize, and what calibration saw of its input X [tokens, inputs]. The layer computes X @ weight.

    The goal is the least squared error in that product. For a column e of errors in the weight, its mean over the
    tokens is `e @ gram @ e`. Other algorithms and the report read the same arrays, so do not write to them.

    Attributes:
        weight: float32 [inputs, outputs]. Layers that read the same input may be concatenated along the outputs.
        format: How the weight is to be quantized.
        gram: float32 [inputs, inputs], symmetric: XᵀX / tokens. Its diagonal is each input's mean square. Where bias
            correction will absorb the mean error, `clip` and `round` get the Gram matrix of X minus its mean.
        peaks: float32 [inputs]. Each input's largest magnitude.
        tokens: How many rows X had.
        activations: How X will be quantized when the layer runs: "int8" or "int16" with dynamic scales for short
            blocks of inputs, or "static" with one 8-bit scale for all.
        sources: Integers [inputs], or None. Inputs with the same number come from one channel of the layer before, so
            they must share a factor. The factors that `rescale` returns are averaged to fit, so `rescale` need not read
            this field.
        costs: float32 [inputs], or None. What a unit of squared error in each row of the weight will cost once the
            chain's `round` has compensated for it. It is set for `rescale` and `clip`, if the algorithm that rounds has
            `costs`.
        notes: Append to it what the user should know, such as a fallback. The notes reach the report.
        rotated: Whether the layer's input gets the Hadamard rotation of `--rotate`. `rescale` comes before the
            rotation. `clip` and `round` get the rotated weight, and a Gram matrix that was damped and then rotated.
    """

    weight: NDArray[np.float32]
    format: WeightFormat
    gram: NDArray[np.float32]
    peaks: NDArray[np.float32]
    tokens: int
    activations: Precision = "int8"
    sources: NDArray[np.integer] | None = None
    costs: NDArray[np.float32] | None = None
    notes: list[str] = field(default_factory=list)
    rotated: bool = False

    def grid(self, low: NDArray[np.float32], high: NDArray[np.float32]) -> Grid:
        """Returns the scales and zero points that span a range of each group. Weights beyond it are clipped.

        Args:
            low: float32 [groups, outputs], the lowest value to cover, where groups is `format.group_count(inputs)`.
            high: The same for the highest value. A range that leaves out zero is widened to hold it.
        """
        return fit_grid(low, high, self.format)

    def rounded(self, values: NDArray[np.float32], grid: Grid) -> QuantizedWeight:
        """Rounds values to the nearest integer codes of a grid, and returns the quantized weight.

        Args:
            values: float32 [inputs, outputs]: the weight, or what an algorithm has made of it.
            grid: The grid to round to.
        """
        return round_to_nearest(values, self.format, grid)

    def shared(self, scales: NDArray[np.floating]) -> NDArray[np.float32]:
        """Returns per-input scales [inputs], adjusted so that they can be folded into the layer before.

        Inputs with the same number in `sources` get their geometric mean. All are then centred on 1, and bounded.

        What `rescale` returns goes through this method. A search calls it to evaluate the scales that will be used.
        """
        logs = np.log(np.maximum(scales, np.finfo(np.float32).tiny))
        if self.sources is not None:
            source_means = np.bincount(self.sources, weights=logs) / np.bincount(self.sources)
            logs = source_means[self.sources]
        centred = np.exp(logs - np.median(logs))
        return centred.clip(_MIN_CHANNEL_SCALE, _MAX_CHANNEL_SCALE).astype(np.float32)


@dataclass(frozen=True)
class Algorithm:
    """A quantization algorithm, as up to three functions, its stages: `rescale`, `clip` and `round`.

    In a chain such as "awq+gptq" every `rescale` runs, in order, then the last `clip`, then the last `round`. If
    every calibration token gave the same input, there is nothing to fit, and none of them runs.

    Attributes:
        name: What `--algorithm` calls it.
        rescale: Returns a positive factor for each input, float32 [inputs]. That row of the weight is multiplied by it,
            and the layer before divides the input by it, so the product is unchanged. Only the factors' ratios count:
            they are centred on 1, and kept within 0.01 to 100. It runs only where the factors can be folded into the
            layer before.
        clip: Returns the grid (the scales and zero points), usually from `problem.grid`. Without a `clip`, each group's
            grid spans all of its weights.
        round: Given that grid, returns the quantized weight. Without a `round`, each weight is rounded to nearest.
        costs: For a `round` that compensates for its errors, as GPTQ does. Returns what a unit of squared error in each
            row of the weight costs after compensation, float32 [inputs]. `rescale` and `clip` find that array in
            `problem.costs`.
    """

    name: str
    rescale: Callable[[Problem], NDArray[np.float32]] | None = None
    clip: Callable[[Problem], Grid] | None = None
    round: Callable[[Problem, Grid], QuantizedWeight] | None = None
    costs: Callable[[Problem], NDArray[np.float32]] | None = None


# Round to nearest, which is what a chain does without any stage.
RTN = Algorithm("rtn")


def find_scales(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray:
    """Returns the product of the chain's `rescale` stages, float32 [inputs]. Each gets the problem rescaled so far."""
    scales = np.ones(len(problem.weight), np.float32)
    if _input_is_constant(problem.gram):
        return scales
    stages = [algorithm.rescale for algorithm in chain if algorithm.rescale]
    for index, rescale in enumerate(stages):
        current = problem if index == 0 else rescale_problem(problem, scales)
        costs = _find_costs(chain, replace(current, rotated=False))
        further_scales = rescale(replace(current, costs=costs))
        scales = problem.shared(scales * further_scales)
    return scales


def solve(chain: Sequence[Algorithm], problem: Problem) -> QuantizedWeight:
    """Quantizes the weight, by the chain's last `clip` and its last `round`."""
    choose_grid = next((algorithm.clip for algorithm in reversed(chain) if algorithm.clip), None)
    choose_codes = next((algorithm.round for algorithm in reversed(chain) if algorithm.round), None)
    if (choose_grid or choose_codes) and _input_is_constant(problem.gram):
        problem.notes.append("fell back to round-to-nearest, because every token gave the same input")
        return round_to_nearest(problem.weight, problem.format)
    if choose_grid:
        grid = choose_grid(replace(problem, costs=_find_costs(chain, problem)))
    else:
        grid = min_max_grid(problem.weight, problem.format)
    return choose_codes(problem, grid) if choose_codes else problem.rounded(problem.weight, grid)


def _find_costs(chain: Sequence[Algorithm], problem: Problem) -> np.ndarray | None:
    """Returns the `costs` of the algorithm that will choose the codes, if it has any."""
    last = next((algorithm for algorithm in reversed(chain) if algorithm.round), RTN)
    return last.costs(problem) if last.costs else problem.costs


def rescale_problem(problem: Problem, scales: np.ndarray) -> Problem:
    """Returns the problem with the rows of its weight multiplied by `scales` [inputs], and its input divided."""
    gram = problem.gram / scales
    gram /= scales[:, None]
    weight = problem.weight * scales[:, None]
    return replace(problem, weight=weight, gram=gram, peaks=problem.peaks / scales, costs=None)


def _input_is_constant(gram: np.ndarray) -> bool:
    """Returns whether every token gave the same input, so that all channels correlate. A fit would overfit."""
    active = np.flatnonzero(gram.diagonal() > 0)
    channels = active[:: max(1, len(active) // _CHANNELS_TO_CORRELATE)]
    if len(channels) < 2:
        return False
    root_mean_squares = np.sqrt(gram.diagonal()[channels])
    correlations = gram[np.ix_(channels, channels)] / root_mean_squares / root_mean_squares[:, None]
    return np.allclose(np.abs(correlations), 1, atol=_CORRELATION_TOLERANCE)


def sample_columns(outputs: int) -> slice:
    """Returns enough evenly spread columns, of a weight with this many `outputs`, to compare two candidates."""
    return slice(None, None, math.ceil(outputs / _MAX_SAMPLED_COLUMNS))


def output_energy(weight: np.ndarray, gram: np.ndarray | None) -> float:
    """Returns the mean squared norm of a row of X @ weight, from the Gram matrix of X. None stands for the identity."""
    weighted = weight
    if gram is not None:
        weighted = np.zeros(weight.shape, np.float32)
        current_algebra().add_product(weighted, gram, weight)
    return float(np.sum(weight * weighted, dtype=np.float64))


def relative_error(reference: np.ndarray, quantized: np.ndarray, gram: np.ndarray | None) -> float:
    """Returns ‖X @ (quantized - reference)‖ / ‖X @ reference‖. Without its `gram`, X is the identity."""
    unit = np.abs(reference).max() or 1  # keeps the squares within float32
    error_energy = max(output_energy((quantized - reference) / unit, gram), 0)
    reference_energy = max(output_energy(reference / unit, gram), _MIN_ENERGY)
    return (error_energy / reference_energy) ** 0.5
