"""The quantization of activations and of the KV cache. The native kernels do the same arithmetic.

A `step` is the scale of an activation: the distance between the values of neighbouring integers.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

# "int8" has a dynamic scale for each block of values. "int16" adds a second int8 term, for the first's error.
# "static" is int8 with one scale, fixed by calibration. The order is that of `Precision` in kernels/csrc/api.h.
Precision = Literal["int8", "int16", "static"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

INT8_MAX = 127
SYMMETRIC_ZERO = 128  # the zero point of a symmetric grid of bytes
_UINT8_MAX = 255
_MIN_PEAK = np.float32(2.0**-120)  # keeps a dynamic scale above zero
_NEGLIGIBLE_SCALE = 1e-20


@dataclass(frozen=True)
class ByteGrid:
    """The scale (`step`) and zero point of a uint8 activation, whose value is (integer - zero) × step."""

    step: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "ByteGrid":
        """Returns the grid from `low` to `high`, widened to hold zero. An empty range gives the grid from 0 to 1."""
        low = min(low, 0)
        high = max(high, 0)
        step = float(np.float32(high - low) / _UINT8_MAX)
        if step > _NEGLIGIBLE_SCALE:
            return cls(step, round(-low / step))
        return cls(1 / _UINT8_MAX, 0)


class QuantizedHeads(NamedTuple):
    """Keys or values as int8 `integers` [..., head_dim], and the float32 scale of each vector in `steps` [...]."""

    integers: np.ndarray
    steps: np.ndarray


def fake_quantize_activations(rows: np.ndarray, precision: str, block: int, step: float = 0.0) -> np.ndarray:
    """Quantizes and dequantizes activations, which gives the float32 values that an integer matmul multiplies.

    Args:
        rows: float32 [rows, inputs].
        precision: One of `PRECISIONS`.
        block: How many consecutive values share a dynamic scale.
        step: The scale of the "static" precision.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        if precision == "static":
            integers = np.clip(np.rint(rows / np.float32(step)), -INT8_MAX, INT8_MAX)
            return integers * np.float32(step) + rows * 0  # the zeros turn an infinite input into NaN despite clipping
        count, width = rows.shape
        blocks = np.pad(rows, ((0, 0), (0, -width % block))).reshape(count, -1, block)
        rounded = _fake_quantize_blocks(blocks)
        if precision == "int16":
            rounded += _fake_quantize_blocks(blocks - rounded)
    return rounded.reshape(count, -1)[:, :width]


def quantize_heads(heads: np.ndarray, steps: np.ndarray | None = None) -> QuantizedHeads:
    """Quantizes keys or values [..., head_dim], each vector with its own scale unless static `steps` are given."""
    if steps is None:
        steps = _scales_for_peaks(np.abs(heads).max(axis=-1))
    steps = np.broadcast_to(steps, heads.shape[:-1])
    with np.errstate(invalid="ignore", over="ignore"):
        integers = np.clip(np.rint(heads / steps[..., None]), -INT8_MAX, INT8_MAX)
        return QuantizedHeads(integers.astype(np.int8), steps)


def _fake_quantize_blocks(blocks: np.ndarray) -> np.ndarray:
    """Quantizes and dequantizes [..., block length], with a dynamic int8 scale for each activation block."""
    # The scale also covers each pair's sum, which is what keeps 16-bit multiply-adds from saturating.
    pair_sums = blocks[..., 0::2] + blocks[..., 1::2]
    value_peaks = np.abs(blocks).max(axis=-1, keepdims=True)
    pair_peaks = np.abs(pair_sums).max(axis=-1, keepdims=True)
    steps = _scales_for_peaks(np.maximum(value_peaks, pair_peaks))
    return np.rint(blocks / steps) * steps


def _scales_for_peaks(peaks: np.ndarray) -> np.ndarray:
    return np.maximum(peaks, _MIN_PEAK) / np.float32(INT8_MAX)
