"""Chooses and rounds the weights of a Paddle program, for storage as integers."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import QuantizationError
from ..numerics.rounding import symmetric_integers
from .program import OPERATORS, Program, WeightUse


@dataclass(frozen=True)
class Rounded:
    """Signed `codes` in the weight's shape, and `scales` that broadcast to them."""

    codes: np.ndarray
    scales: np.ndarray

    def values(self) -> np.ndarray:
        return self.codes * self.scales


class ChosenWeights(NamedTuple):
    uses: dict[str, WeightUse]  # the first use of each weight to round
    float_reasons: dict[str, str]  # why each other matrix stays as it is


def weights_of(program: Program, kinds: Collection[str] = OPERATORS) -> ChosenWeights:
    """Chooses the float32 weights of the operators of these `kinds`."""
    uses: dict[str, WeightUse] = {}
    for use in program.uses():
        if use.kind in kinds:
            uses.setdefault(use.parameter, use)
    float_reasons = {}
    for name, tensor in program.parameters.items():
        if tensor.ndim < 2 or tensor.size == 0:
            uses.pop(name, None)
        elif name not in uses:
            float_reasons[name] = "no chosen operator reads it as its weight"
        elif tensor.dtype != np.float32:
            del uses[name]
            float_reasons[name] = f"it is {tensor.dtype}, not float32"
    return ChosenWeights(uses, float_reasons)


def round_weight(name: str, weight: np.ndarray, bits: int, axis: int | None, clipped_share: float = 0.0) -> Rounded:
    """With a scale for each index along `axis`, or one for all if that is None.

    The `clipped_share` of the values that are largest in magnitude is clipped first. `name` is for the error.
    """
    if not np.isfinite(weight).all():
        raise QuantizationError(f"The tensor {name} holds NaN or infinity. Export a checkpoint from before that.")
    if clipped_share:
        limit = np.quantile(np.abs(weight), 1 - clipped_share, method="inverted_cdf")
        if limit > 0:  # or a sparse weight would lose all its values
            weight = weight.clip(-limit, limit)
    codes, scales = symmetric_integers(weight, bits, axis)
    return Rounded(codes, scales)
