"""What an algorithm is given, and what it provides."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..numerics.rounding import fit_range, round_to_nearest
from ..numerics.weight import Grid, QuantizedWeight, WeightFormat


@dataclass(frozen=True)
class Problem:
    """Some weights [inputs, outputs], and what is known about their input X.

    `gram` is the mean of XᵀX over `tokens` tokens, and `peaks` each channel's largest magnitude. Channels with the
    same entry in `sources` must take the same scale. `costs` is set when the chain's rounding compensates for
    its errors: what a unit of squared error in each channel then costs. Append to `notes` what the user should know.
    """

    weight: np.ndarray
    format: WeightFormat
    gram: np.ndarray
    peaks: np.ndarray
    tokens: int
    activations: str = "int8"
    sources: np.ndarray | None = None
    costs: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)

    def grid(self, low: np.ndarray, high: np.ndarray) -> Grid:
        return fit_range(low, high, self.format)

    def rounded(self, values: np.ndarray, grid: Grid) -> QuantizedWeight:
        return round_to_nearest(values, self.format, grid)

    def shared(self, scales: np.ndarray) -> np.ndarray:
        """The nearest scales that can be folded into the layer before, centred on 1 and within 1e-2 to 1e2."""
        logs = np.log(np.maximum(scales, np.finfo(np.float32).tiny))
        if self.sources is not None:
            logs = (np.bincount(self.sources, logs) / np.bincount(self.sources))[self.sources]
        return np.exp(logs - np.median(logs)).clip(1e-2, 1e2).astype(np.float32)


@dataclass(frozen=True)
class Algorithm:
    """Up to three stages. In a chain every `rescale` runs, then the last `clip`, then the last `round`.

    `rescale` gives a factor per input channel, by which the weights grow and the input shrinks.
    `clip` chooses the grid, and `round` the codes on it. `costs` tells the earlier stages what `round` will leave.
    """

    name: str
    rescale: Callable[[Problem], np.ndarray] | None = None
    clip: Callable[[Problem], Grid] | None = None
    round: Callable[[Problem, Grid], QuantizedWeight] | None = None
    costs: Callable[[Problem], np.ndarray] | None = None


RTN = Algorithm("rtn")
