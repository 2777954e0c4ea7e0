"""The relative error of a model's raw outputs, for models whose answers we cannot read from them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import QuantizationError
from .estimates import Estimate, Ratio

Arrays = Sequence[np.ndarray]

# An output counts as joined where the largest value changes by this factor from one channel to the next.
_JUMP = 10
_MAX_PARTS = 4  # with more, the channels are features of uneven size
_MAX_CHANNELS = 2048
_LEAST_PEAK = 0.05  # a part that never gets so far from zero holds no answer


def require_finite(outputs: Arrays) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise QuantizationError("The float model's output is not finite. Check the model and the data.")


def _squares(expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the squares of the errors and of the values. A wrong shape or a NaN counts as an error of 100%."""
    energies = np.square(expected, dtype=np.float64)
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return energies, energies
    return np.square(np.subtract(expected, actual, dtype=np.float64)), energies


def squared_error(reference: Arrays, quantized: Arrays) -> Ratio:
    """Returns the squared error of all outputs together, over the reference's sum of squares."""
    require_finite(reference)
    pairs = itertools.starmap(_squares, zip(reference, quantized, strict=True))
    return Ratio([(errors.sum(), energies.sum()) for errors, energies in pairs])


class _Channels(NamedTuple):
    """One sample's sums of squared errors and of squared values, and its largest size, for each channel."""

    errors: np.ndarray
    energies: np.ndarray
    peaks: np.ndarray


class OutputErrors:
    """The errors of each output, and of each part of an output that joins things of different sizes.

    A detector joins boxes in pixels with scores below 1. Over the whole output, the scores would count for nothing.
    """

    def __init__(self) -> None:
        self._wholes: dict[int, Ratio] = defaultdict(Ratio)
        self._by_axis: dict[tuple[int, int], list[_Channels]] = defaultdict(list)

    @property
    def is_empty(self) -> bool:
        return not any(each.numerator or each.denominator for each in self._wholes.values())

    def add(self, reference: Arrays, quantized: Arrays, may_be_joined: bool = False) -> None:
        require_finite(reference)
        for index, (expected, actual) in enumerate(zip(reference, quantized, strict=True)):
            errors, energies = _squares(expected, actual)
            self._wholes[index].add(errors.sum(), energies.sum())
            if not (may_be_joined and expected.size and expected.ndim > 1):
                continue
            for axis in {1, expected.ndim - 1}:
                others = tuple(each for each in range(expected.ndim) if each != axis)
                if expected.shape[axis] <= _MAX_CHANNELS:
                    channels = _Channels(errors.sum(others), energies.sum(others), np.sqrt(energies.max(others)))
                    self._by_axis[index, axis].append(channels)

    def worst(self) -> Estimate:
        """Returns the relative error of the output or the part that has the largest."""
        parts = [*self._wholes.values(), *(part for each in self._by_axis.values() for part in _split_joined(each))]
        parts = [part for part in parts if part.denominator] or parts
        return Estimate(*map(math.sqrt, max(part.estimate(counts_errors=False) for part in parts)))


def _split_joined(samples: Sequence[_Channels]) -> Iterator[Ratio]:
    """Yields the squared error of each part along one axis of an output."""
    if len({len(sample.peaks) for sample in samples}) > 1:  # the axis is a length, and has no channels
        return
    peaks = np.max([sample.peaks for sample in samples], axis=0)
    sizes = np.log(np.maximum(peaks, 1))  # probabilities are all of one size
    borders = [0, *(np.flatnonzero(np.abs(np.diff(sizes)) > math.log(_JUMP)) + 1), len(peaks)]
    if len(borders) - 1 > _MAX_PARTS:
        return
    for part in itertools.starmap(slice, itertools.pairwise(borders)):
        if peaks[part].max() >= _LEAST_PEAK:
            yield Ratio([(sample.errors[part].sum(), sample.energies[part].sum()) for sample in samples])
