"""Fitting a grid to a weight, and rounding to it."""

import numpy as np

from .weight import Grid, QuantizedWeight, WeightFormat, column_chunks, grouped, ungrouped

_HALF_RANGE = (1e-3, 6e4)  # of a matrix's largest scale


def fit_range(low: np.ndarray, high: np.ndarray, format: WeightFormat) -> Grid:
    """The grid that spans `low` to `high` and holds zero exactly."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    top = format.code_range[1]
    if format.symmetric:
        middle = (top + 1) // 2
        scales = storable(np.maximum(high / (top - middle), -low / (middle - format.code_range[0])), format)
        return Grid(scales, np.full(scales.shape, middle, np.uint8))
    scales = storable(high / top - low / top, format)
    return Grid(scales, np.clip(np.rint(-low / scales), 0, top).astype(np.uint8))


def storable(scales: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Positive scales that survive storage: float16 for groups where it has the range, else 16 significant bits."""
    if format.group_size > 0 and _HALF_RANGE[0] / 2**format.bits <= scales.max() <= _HALF_RANGE[1]:
        return np.maximum(scales, 2.0**-24).astype(np.float16).astype(np.float32)
    bits = np.maximum(scales, 2.0**-120).astype(np.float32).view(np.uint32)
    return ((bits + 0x80) & np.uint32(0xFFFFFF00)).view(np.float32)


def min_max_grid(weight: np.ndarray, format: WeightFormat) -> Grid:
    groups = grouped(weight, format)
    return fit_range(groups.min(1), groups.max(1), format)


def to_codes(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray, format: WeightFormat) -> np.ndarray:
    """The nearest codes, still as floats."""
    codes = values / scales
    np.rint(codes, out=codes)
    codes += zeros
    low, high = format.code_range
    return np.minimum(np.maximum(codes, np.float32(low), out=codes), np.float32(high), out=codes)  # faster than clip


def rounding_error(groups: np.ndarray, grid: Grid, format: WeightFormat) -> np.ndarray:
    """Rounded less exact values, for a weight in the shape that `grouped` gives."""
    scales, zeros = grid.scales[:, None], grid.zeros[:, None].astype(np.float32)
    error = to_codes(groups, scales, zeros, format)
    error -= zeros
    error *= scales
    error -= groups
    return error


def symmetric_integers(
    weight: np.ndarray, bits: int, axis: int | None, peak: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Signed codes of any shape, and scales that broadcast to them: one along `axis`, or one for all."""
    top = 2 ** (bits - 1) - 1
    others = tuple(each for each in range(weight.ndim) if axis is None or each != axis % weight.ndim)
    peaks = np.abs(weight).max(others, keepdims=True) if peak is None else np.full([1] * weight.ndim, peak, np.float32)
    scales = np.maximum(peaks / np.float32(top), np.float32(2.0**-120))
    return np.rint(weight / scales).clip(-top, top).astype(np.int8 if bits <= 8 else np.int16), scales


def round_to_nearest(weight: np.ndarray, format: WeightFormat, grid: Grid | None = None) -> QuantizedWeight:
    grid = grid or min_max_grid(weight, format)
    codes = np.empty_like(weight, np.uint8)
    for chunk in column_chunks(weight.shape):
        rounded = to_codes(
            grouped(weight[:, chunk], format), grid.scales[:, None, chunk], grid.zeros[:, None, chunk], format
        )
        codes[:, chunk] = ungrouped(rounded, len(weight))
    return QuantizedWeight(codes, grid, format)
