"""How far an export may lie from the model that it was made from."""

from dataclasses import dataclass

import numpy as np

# With 8-bit activations, two right results differ by the roundings that fall the other way.
_MOST_ERROR_WITH_ROUNDING = 0.1
_MOST_ERROR = 0.02
_MOST_SCALE_ERROR = 0.02
_CHANCE_SHARE = 0.5  # of the roundings' noise, which in a small output may happen to lie along the output itself
_NO_ENERGY = 1e-30


@dataclass
class Difference:
    """Sums over all batches of one output: `expected` with itself and with `actual`, and `actual` with itself."""

    expected: float = 0.0
    product: float = 0.0
    actual: float = 0.0

    def add(self, expected: np.ndarray, actual: np.ndarray) -> None:
        """An output of another shape, or one that is not finite, counts as zeros."""
        wanted = expected.astype(np.float64).ravel()
        self.expected += float(wanted @ wanted)
        if actual.shape == expected.shape and np.isfinite(actual).all():
            found = actual.astype(np.float64).ravel()
            self.product += float(wanted @ found)
            self.actual += float(found @ found)

    @property
    def squared_error(self) -> float:
        return max(0.0, self.expected - 2 * self.product + self.actual)

    @property
    def error(self) -> float:
        return (self.squared_error / max(self.expected, _NO_ENERGY)) ** 0.5

    @property
    def scale_error(self) -> float:
        """The part of the error that is the same factor on every value. Rounding has next to none."""
        return abs(self.product / self.expected - 1) if self.expected else 0.0

    def is_too_large(self, has_roundings: bool) -> bool:
        """`has_roundings` says that either side may round its activations to 8 bits."""
        noise = max(0.0, self.error**2 - self.scale_error**2) ** 0.5
        has_wrong_scale = self.scale_error > _MOST_SCALE_ERROR + _CHANCE_SHARE * noise
        return has_wrong_scale or self.error > (_MOST_ERROR_WITH_ROUNDING if has_roundings else _MOST_ERROR)
