"""Packs our integers, unchanged, into llama.cpp's blocks of 32 weights.

A block has one float16 scale. In Q4_0, Q5_0 and Q8_0 its integers are signed. In Q4_1 and Q5_1 they are unsigned, and
the block also has a float16 offset.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType

from ...numerics.weight import QuantizedWeight
from ..formats import GGUF_BLOCK_LENGTH as BLOCK_LENGTH

_HALF_BLOCK = BLOCK_LENGTH // 2


class _BlockType(NamedTuple):
    id: GGMLQuantizationType
    bits: int
    has_offset: bool


_SMALLEST_FIRST = (
    _BlockType(GGMLQuantizationType.Q4_0, 4, has_offset=False),
    _BlockType(GGMLQuantizationType.Q4_1, 4, has_offset=True),
    _BlockType(GGMLQuantizationType.Q5_0, 5, has_offset=False),
    _BlockType(GGMLQuantizationType.Q5_1, 5, has_offset=True),
    _BlockType(GGMLQuantizationType.Q8_0, 8, has_offset=False),
)


class Tensor(NamedTuple):
    """A tensor as a GGUF file holds it. The `values` of a block type are bytes, with a row for each output."""

    values: np.ndarray
    type: GGMLQuantizationType


def _fills_blocks(weight: QuantizedWeight) -> bool:
    """Returns whether the weight divides into whole blocks, each within one group."""
    inputs = len(weight.codes)
    return inputs % BLOCK_LENGTH == weight.format.group_length(inputs) % BLOCK_LENGTH == 0


def _split_into_blocks(weight: QuantizedWeight) -> tuple[np.ndarray, np.ndarray]:
    """Returns the signed integers [outputs, blocks, 32], and their scales [outputs, blocks, 1]."""
    inputs, outputs = weight.codes.shape
    groups = np.arange(0, inputs, BLOCK_LENGTH) // weight.format.group_length(inputs)
    codes = weight.codes.T.reshape(outputs, -1, BLOCK_LENGTH).astype(np.int16)
    return codes - weight.grid.zeros[groups].T[..., None], weight.grid.scales[groups].T[..., None]


def pack_blocks(weights: Sequence[QuantizedWeight]) -> Tensor | None:
    """Joins the outputs of some weights, in the smallest type that holds their integers. Returns None if none does."""
    if not all(map(_fills_blocks, weights)):
        return None
    integers, scales = map(np.concatenate, zip(*map(_split_into_blocks, weights), strict=True))
    lowest = integers.min(2, keepdims=True)
    highest = integers.max(2, keepdims=True)
    for kind in _SMALLEST_FIRST:
        origins = lowest if kind.has_offset else np.int16(-(2 ** (kind.bits - 1)))  # the integers that code 0 means
        if (origins <= lowest).all() and (highest - origins).max() < 2**kind.bits:
            fields = [_float16_bytes(scales), *[_float16_bytes(scales * origins)] * kind.has_offset]
            fields += _pack_codes((integers - origins).astype(np.uint8), kind.bits)
            return Tensor(np.concatenate(fields, 2).reshape(len(integers), -1), kind.id)
    return None


def _float16_bytes(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values, "<f2").view(np.uint8)


def _pack_codes(codes: np.ndarray, bits: int) -> list[np.ndarray]:
    """Returns a block's bytes after its scale and offset. The second half of a block goes in the high nibbles."""
    if bits == 8:
        return [codes ^ 0x80]
    nibbles = (codes[..., :_HALF_BLOCK] & 0x0F) | (codes[..., _HALF_BLOCK:] << 4)
    return [nibbles] if bits == 4 else [np.packbits(codes >> 4, axis=2, bitorder="little"), nibbles]


def store_floats(values: np.ndarray) -> Tensor:
    """Returns a vector in float32, which llama.cpp needs for norms and biases, and a matrix in float16."""
    if values.ndim == 1:
        return Tensor(np.ascontiguousarray(values, np.float32), GGMLQuantizationType.F32)
    return Tensor(np.ascontiguousarray(values, np.float16), GGMLQuantizationType.F16)
