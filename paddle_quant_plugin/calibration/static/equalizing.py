"""Chooses the factors that even out the channels of activations."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...algorithms.chain import find_scales
from ...algorithms.error import some_columns
from ...algorithms.interface import Algorithm, Problem
from ...graphs.equalization import ChannelGroup
from ...graphs.layers import WeightedNode
from .solving import UNSATURATED
from .statistics import ChannelSizes

# A channel's factor is this power of its peak. All of it would leave a quiet channel no headroom for other data.
_STRENGTH = 0.5
_QUIETEST = 0.01  # of the largest peak
# Equalizing may add an operator, and takes headroom away, so it must cut the noise this many times.
_WORTH_IN_GROUP = 2.0
_WORTH_FOR_MATMUL = 4.0
_WORTH_ON_FEW_ROWS = 16.0


def _noise_gain(peaks: np.ndarray, factors: np.ndarray, costs: np.ndarray) -> float:
    """How many times less error one grid causes with these factors, if a unit of noise has these `costs`."""

    def noise(factors: np.ndarray) -> float:
        return float(np.square(peaks / factors).max() * (costs @ np.square(factors)))

    return noise(np.ones_like(factors)) / max(noise(factors), 1e-30)


def group_factors(group: ChannelGroup, sizes: Mapping[str, ChannelSizes]) -> dict[str, np.ndarray]:
    """Those of each of the group's tensors. There are none where they would gain little.

    They follow the peaks alone, since a group has many readers, and the depthwise ones take any factors for nothing.
    """
    peaks = np.zeros(group.size, np.float32)
    for tensor, places in group.places.items():
        np.maximum.at(peaks, places, sizes[tensor].peaks)
    if not peaks.any():
        return {}
    factors = np.maximum(peaks / peaks.max(), _QUIETEST) ** np.float32(_STRENGTH)
    has_few_rows = max(sizes[tensor].rows for tensor in group.places) <= group.size
    if _noise_gain(peaks, factors, np.ones_like(peaks)) <= (_WORTH_ON_FEW_ROWS if has_few_rows else _WORTH_IN_GROUP):
        return {}
    return {tensor: factors[places] for tensor, places in group.places.items()}


def matmul_factors(
    readers: Sequence[WeightedNode], sizes: ChannelSizes, chain: Sequence[Algorithm]
) -> np.ndarray | None:
    """For the input that these layers share, by the recipe's algorithms. They get the diagonal of its Gram matrix."""
    weight = np.hstack([layer.matrix[:, some_columns(layer.matrix.shape[1])] for layer in readers])
    problem = Problem(weight, UNSATURATED, np.diag(sizes.mean_squares), sizes.peaks, sizes.rows, "static")
    factors = find_scales(chain, problem)
    gain = _noise_gain(sizes.peaks, factors, np.square(weight).sum(1))
    return factors if gain > (_WORTH_ON_FEW_ROWS if sizes.rows <= len(factors) else _WORTH_FOR_MATMUL) else None
