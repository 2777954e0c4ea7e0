"""How activations and cached keys and values are rounded. The native kernels do the same arithmetic."""

from dataclasses import dataclass

import numpy as np

PRECISIONS = ("int8", "int16", "static")
_SMALLEST_PEAK = np.float32(2.0**-120)
_TOP = np.float32(127)


@dataclass(frozen=True)
class ByteGrid:
    """An activation is (uint8 code - zero) × step."""

    step: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> "ByteGrid":
        step = float(np.float32(max(high, 0) - min(low, 0)) / 255)
        return cls(step, round(-min(low, 0) / step)) if step > 1e-20 else cls(1 / 255, 0)


def round_activations(rows: np.ndarray, precision: str, block: int, step: float = 0.0) -> np.ndarray:
    """The values that an integer matmul really multiplies, as float32."""
    with np.errstate(invalid="ignore", over="ignore"):
        if precision == "static":
            return np.clip(np.rint(rows / np.float32(step)), -_TOP, _TOP) * np.float32(step) + rows * 0
        width = rows.shape[1]
        blocks = np.pad(rows, ((0, 0), (0, -width % block))).reshape(len(rows), -1, block)
        rounded = _round_blocks(blocks)
        if precision == "int16":
            rounded += _round_blocks(blocks - rounded)
    return rounded.reshape(len(rows), -1)[:, :width]


def _round_blocks(blocks: np.ndarray) -> np.ndarray:
    # The step also bounds each pair's sum, which is what keeps 16-bit multiply-adds from saturating.
    pairs = blocks[..., 0::2] + blocks[..., 1::2]
    peaks = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.abs(pairs).max(-1, keepdims=True))
    steps = np.maximum(peaks, _SMALLEST_PEAK) / _TOP
    return np.rint(blocks / steps) * steps


def round_heads(heads: np.ndarray, steps: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """int8 values and their steps, one per vector on the last axis unless static `steps` are given."""
    if steps is None:
        steps = np.maximum(np.abs(heads).max(-1), _SMALLEST_PEAK) / _TOP
    steps = np.broadcast_to(steps, heads.shape[:-1])
    with np.errstate(invalid="ignore", over="ignore"):
        return np.clip(np.rint(heads / steps[..., None]), -_TOP, _TOP).astype(np.int8), steps
