"""Fitting a grid to a weight, and rounding to it."""

import numpy as np

from .weight import Grid, QuantizedWeight, WeightFormat, column_chunks, grouped, ungrouped

# A normal float32, and far enough from the subnormal ones to divide by.
_MIN_SCALE = 2.0**-120
# The bits of a float32 scale that are kept. The kernels put the zero point in the lowest byte.
SCALE_BITS = np.uint32(0xFFFFFF00)
_HALF_OF_LOWEST_BYTE = 0x80

# A matrix's scales are float16 if its widest group spans at least the first, and no scale is above the second.
_FLOAT16_MIN_SPAN = 1e-3
_FLOAT16_MAX_SCALE = 6e4
_FLOAT16_MIN_SCALE = 2.0**-24


def fit_range(low: np.ndarray, high: np.ndarray, format: WeightFormat) -> Grid:
    """Returns the grid that spans `low` to `high`, both [groups, outputs], and holds zero exactly."""
    low = np.minimum(low, 0)
    high = np.maximum(high, 0)
    lowest_code, highest_code = format.code_range
    if format.symmetric:
        middle = (highest_code + 1) // 2
        scales_above = high / (highest_code - middle)
        scales_below = -low / (middle - lowest_code)
        scales = storable(np.maximum(scales_above, scales_below), format)
        return Grid(scales, np.full(scales.shape, middle, np.uint8))
    scales = storable(high / highest_code - low / highest_code, format)  # high - low could overflow
    zeros = np.clip(np.rint(-low / scales), 0, highest_code)
    return Grid(scales, zeros.astype(np.uint8))


def storable(scales: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Returns positive scales that survive storage: float16 for groups if it fits, else 16 significant bits."""
    has_groups = format.group_size > 0
    if has_groups and _FLOAT16_MIN_SPAN / 2**format.bits <= scales.max() <= _FLOAT16_MAX_SCALE:
        return np.maximum(scales, _FLOAT16_MIN_SCALE).astype(np.float16).astype(np.float32)
    return scale_words(np.maximum(scales, _MIN_SCALE)).view(np.float32)


def scale_words(scales: np.ndarray) -> np.ndarray:
    """Returns the uint32 bits of the nearest float32 scales whose lowest byte is zero."""
    words = scales.astype(np.float32).view(np.uint32)
    return (words + _HALF_OF_LOWEST_BYTE) & SCALE_BITS


def min_max_grid(weight: np.ndarray, format: WeightFormat) -> Grid:
    """Returns the grid that clips nothing of a weight [inputs, outputs]."""
    groups = grouped(weight, format)
    return fit_range(groups.min(axis=1), groups.max(axis=1), format)


def to_codes(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Returns the nearest codes, still as floats. `scales` and `zeros` broadcast to `values`."""
    codes = values / scales
    np.rint(codes, out=codes)
    codes += zeros
    low, high = format.code_range
    np.maximum(codes, np.float32(low), out=codes)  # these two are faster than np.clip
    np.minimum(codes, np.float32(high), out=codes)
    return codes


def rounding_error(groups: np.ndarray, grid: Grid, format: WeightFormat) -> np.ndarray:
    """Returns the dequantized less the float values, for a weight in the shape that `split_groups` gives."""
    scales = grid.scales[:, None]
    zeros = grid.zeros[:, None].astype(np.float32)
    error = to_codes(groups, scales, zeros, format)
    error -= zeros
    error *= scales
    error -= groups
    return error


def round_to_nearest(weight: np.ndarray, format: WeightFormat, grid: Grid | None = None) -> QuantizedWeight:
    """Rounds a weight [inputs, outputs] to `grid`, by default the one that clips nothing."""
    if grid is None:
        grid = min_max_grid(weight, format)
    codes = np.empty_like(weight, np.uint8)
    for chunk in column_chunks(weight.shape):
        groups = grouped(weight[:, chunk], format)
        rounded = to_codes(groups, grid.scales[:, None, chunk], grid.zeros[:, None, chunk], format)
        codes[:, chunk] = ungrouped(rounded, len(weight))
    return QuantizedWeight(codes, grid, format)


def symmetric_integers(
    weight: np.ndarray, bits: int, axis: int | None, peak: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a tensor of any shape as int8, or as int16 above 8 bits, and the scales that broadcast to it.

    Args:
        weight: The float32 tensor.
        bits: The width of the integers, sign included.
        axis: The axis with a scale for each index, or None for one scale.
        peak: If given, the magnitude that one scale covers, whatever the tensor holds.
    """
    if peak is not None:
        peaks = np.full([1] * weight.ndim, peak, np.float32)
    elif axis is None:
        peaks = np.abs(weight).max(keepdims=True)
    else:
        other_axes = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
        peaks = np.abs(weight).max(other_axes, keepdims=True)
    largest = 2 ** (bits - 1) - 1
    scales = np.maximum(peaks / np.float32(largest), np.float32(_MIN_SCALE))
    integers = np.rint(weight / scales).clip(-largest, largest)
    return integers.astype(np.int8 if bits <= 8 else np.int16), scales
