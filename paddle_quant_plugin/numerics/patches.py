"""Samples a layer's input vectors (for a convolution, im2col patches), from which its Gram matrix is estimated."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Window(NamedTuple):
    """How a convolution slides over its input. Each field has one number for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads_before: tuple[int, ...]
    pads_after: tuple[int, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """Returns the length of input that the dilated kernel covers, along each axis."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))


def _draw_positions(shape: tuple[int, ...], max_count: int, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Returns an index of up to `max_count` distinct random positions in an array of this shape, in row-major order."""
    count = math.prod(shape)
    chosen = random.choice(count, min(max_count, count), replace=False)
    return np.unravel_index(np.sort(chosen), shape)


def sample_patches(values: np.ndarray, window: Window, max_count: int, random: np.random.Generator) -> np.ndarray:
    """Draws up to `max_count` of the patches that a convolution reads from `values` [batch, channels, *spatial].

    The result is [patches, channels × kernel area], with its columns ordered as in `weight.reshape(outputs, -1)`.
    """
    rank = len(window.kernel)
    width = values.shape[1] * math.prod(window.kernel)
    spatial_pads = list(zip(window.pads_before, window.pads_after, strict=True))
    padded = np.pad(values, [(0, 0), (0, 0), *spatial_pads]) if np.any(spatial_pads) else values
    if any(length < extent for length, extent in zip(padded.shape[2:], window.extents, strict=True)):
        return np.empty((0, width), values.dtype)

    # These are views, [batch, channels, *positions, *kernel], so only the patches that are drawn get copied.
    spatial_axes = tuple(range(2, 2 + rank))
    patches = sliding_window_view(padded, window.extents, spatial_axes)  # type: ignore[call-overload]
    steps = [slice(None, None, step) for step in (*window.strides, *window.dilations)]
    patches = patches[(..., *steps)]

    by_position = np.moveaxis(patches, 1, 1 + rank)  # [batch, *positions, channels, *kernel]
    drawn = by_position[_draw_positions(by_position.shape[: 1 + rank], max_count, random)]
    return drawn.reshape(len(drawn), width)


def sample_rows(values: np.ndarray, max_count: int, random: np.random.Generator) -> np.ndarray:
    """Draws up to `max_count` of the vectors in `values` [..., features], as [rows, features]."""
    values = np.atleast_2d(values)
    return values[_draw_positions(values.shape[:-1], max_count, random)]
