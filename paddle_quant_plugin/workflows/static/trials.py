"""Compares a rewritten graph with its source as it was given, at two batch sizes and in two shapes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import QuantizationError
from ...evaluation.metrics import squared_error
from ...graphs.sessions import Feed, LoadedGraph
from .samples import DeclaredInputs

_GROWTH = 32  # of each free axis, which keeps a size a multiple of a detector's stride
_MOST_ERROR = 0.01
# A graph that selects may choose or order near ties otherwise, so there a share of its values may differ.
_MOST_DIFFERING = 0.25
_SPARE_ROWS = 2


class _Trial(NamedTuple):
    setting: str
    feed: Feed
    expected: list[np.ndarray]


def _feeds(feed: Feed, inputs: DeclaredInputs) -> Iterator[tuple[str, Feed]]:
    yield "on a sample", feed
    shapes = [shape for _, (shape, _) in sorted(inputs.items())]
    pairs = list(zip(feed, shapes, strict=True))
    if any(shape and shape[0] < 0 for shape in shapes):
        doubled = [
            np.concatenate([array, _other(array)]) if shape and shape[0] < 0 else array for array, shape in pairs
        ]
        yield "in a larger batch", doubled
    if any(size < 0 for shape in shapes for size in shape[1:]):
        yield "on a larger input", [_grown(array, shape) for array, shape in pairs]


def _other(array: np.ndarray) -> np.ndarray:
    """Returns a second sample. An image is mirrored; ids and sizes stay as they are, and so stay valid."""
    return array[..., ::-1] if array.ndim > 2 else array


def _grown(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if len(shape) != array.ndim or array.ndim < 2 or not array.size:
        return array
    return np.pad(array, [(0, _GROWTH if axis and size < 0 else 0) for axis, size in enumerate(shape)], "wrap")


def _selects_otherwise(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape:
        return abs(expected.size - actual.size) > _MOST_DIFFERING * expected.size + _SPARE_ROWS * max(
            actual.shape, default=1
        )
    if expected.dtype.kind == "f" and expected.ndim > 1:
        expected, actual = (np.sort(values, axis=-2) for values in (expected, actual))
    is_close = np.isclose(actual, expected, rtol=_MOST_ERROR, atol=_MOST_ERROR)
    if expected.dtype.kind == "i" and expected.ndim == 1:  # such as each image's count of boxes
        is_close = np.isclose(actual, expected, rtol=_MOST_DIFFERING, atol=_SPARE_ROWS)
    return bool(expected.size) and is_close.mean() < 1 - _MOST_DIFFERING


class Trials:
    """Holds the source's answers. An input on which the source itself fails shows nothing, and is left out."""

    def __init__(self, source: LoadedGraph, feed: Feed, inputs: DeclaredInputs) -> None:
        self._trials = []
        for setting, variant in _feeds(feed, inputs):
            try:
                expected = source(variant)
            except QuantizationError:
                continue
            if all(np.isfinite(output).all() for output in expected):
                self._trials.append(_Trial(setting, variant, expected))

    def fault_of(self, runtime: LoadedGraph, selects: bool, is_rounded: bool = False) -> str | None:
        """Describes how a graph departs from the source. Of one that `is_rounded`, the proof judges the values."""
        for setting, feed, expected in self._trials:
            try:
                actual = runtime(feed)
            except QuantizationError as error:
                return f"{setting} it fails, where the source does not ({str(error).partition(': ')[2][:200]})"
            pairs = list(zip(expected, actual, strict=False))
            if len(actual) != len(expected) or not (selects or all(one.shape == other.shape for one, other in pairs)):
                return f"{setting} its outputs have other shapes"
            if is_rounded:
                continue
            if selects and any(_selects_otherwise(*pair) for pair in pairs):
                return f"{setting} it selects other values, even in float"
            distance = 0 if selects else squared_error(expected, actual).value ** 0.5
            if not distance <= _MOST_ERROR:
                return f"{setting} it is {distance:.0%} off, even in float"
        return None
