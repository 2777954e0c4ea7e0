"""Ratios of sums over samples, and their confidence intervals.

A sample, such as a page or a window of text, counts as one draw, since the errors within it go together. The variance
of a ratio comes from its linearization (Cochran, "Sampling Techniques", 3rd edition, section 6.3).
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Terms = tuple[float, float]  # what one sample adds to a ratio's numerator and denominator

CONFIDENCE = 0.9
# Finding no error in a few samples does not show that there is none. So a count's variance includes half an error.
_UNSEEN_ERRORS = 0.5
_TINY = 1e-30


class Estimate(NamedTuple):
    """A measured figure, and the ends of its interval."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Estimate":
        return Estimate(*(factor * each for each in self))


@dataclass
class Ratio:
    """A quotient of two sums, with the `terms` that each sample has added."""

    terms: list[Terms] = field(default_factory=list)

    def add(self, numerator: float, denominator: float) -> None:
        self.terms.append((float(numerator), float(denominator)))

    @property
    def numerator(self) -> float:
        return sum(numerator for numerator, _ in self.terms)

    @property
    def denominator(self) -> float:
        return sum(denominator for _, denominator in self.terms)

    @property
    def value(self) -> float:
        return self.numerator / max(self.denominator, _TINY)

    def complement(self) -> "Ratio":
        """Returns the ratio whose value is 1 minus this one's."""
        return Ratio([(denominator - numerator, denominator) for numerator, denominator in self.terms])

    def estimate(self, counts_errors: bool = True) -> Estimate:
        """Estimates a ratio that cannot be negative. `counts_errors` says that it is a share of whole errors."""
        margin = _margin(self._influences(), self._one_error() if counts_errors else 0)
        ends = np.clip([self.value, self.value - margin, self.value + margin], 0, 1 if counts_errors else np.inf)
        return Estimate(*ends.tolist())

    def estimate_lead(self, other: "Ratio", counts_errors: bool = True) -> Estimate:
        """Estimates by how much it exceeds another ratio over the same samples. What they share adds no variance."""
        lead = self.value - other.value
        margin = _margin(self._influences() - other._influences(), self._one_error() if counts_errors else 0)
        return Estimate(lead, lead - margin, lead + margin)

    def _one_error(self) -> float:
        return 1 / max(self.denominator, 1)

    def _influences(self) -> np.ndarray:
        """Returns how far each sample pulls the ratio."""
        numerators, denominators = np.reshape(self.terms, (-1, 2)).T
        return (numerators - self.value * denominators) / max(self.denominator, _TINY)


def _margin(influences: np.ndarray, one_error: float) -> float:
    """Returns half the width of an interval, by Student's t."""
    from scipy.special import stdtrit

    degrees = max(1, len(influences) - 1)
    variance = np.square(influences).sum() * len(influences) / degrees + _UNSEEN_ERRORS * one_error**2
    return float(stdtrit(degrees, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)
