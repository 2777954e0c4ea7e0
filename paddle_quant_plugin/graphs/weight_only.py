"""Chooses and rounds the weights of a Paddle program, for storage as integers."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..errors import QuantizationError
from ..numerics.rounding import symmetric_integers
from .program import OPERATORS, Program, Use


@dataclass(frozen=True)
class Rounded:
    codes: np.ndarray
    scales: np.ndarray

    def values(self) -> np.ndarray:
        return self.codes * self.scales


def weights_of(program: Program, kinds: Collection[str] = OPERATORS) -> tuple[dict[str, Use], dict[str, str]]:
    """Each weight to round under its first use, and the reason for each matrix that stays."""
    uses: dict[str, Use] = {}
    for use in program.uses():
        if use.kind in kinds:
            uses.setdefault(use.parameter, use)
    others = {}
    for name, tensor in program.parameters.items():
        if tensor.ndim < 2 or not tensor.size:
            uses.pop(name, None)
        elif name not in uses:
            others[name] = "no chosen operator reads it as its weight"
        elif tensor.dtype != np.float32:
            others[name] = f"it is {uses.pop(name) and tensor.dtype}, not float32"
    return uses, others


def round_weight(name: str, weight: np.ndarray, bits: int, axis: int | None, clipped_share: float = 0.0) -> Rounded:
    if not np.isfinite(weight).all():
        raise QuantizationError(f"The tensor {name} holds NaN or infinity. Export a checkpoint from before that.")
    if clipped_share:
        limit = np.quantile(np.abs(weight), 1 - clipped_share, method="inverted_cdf")
        weight = weight.clip(-limit, limit) if limit else weight
    return Rounded(*symmetric_integers(weight, bits, axis))
