"""Shared code for other tools' ("foreign") quantized formats, whose linear layers have Hugging Face's names."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import QuantizationError
from ...numerics.weight import LOW_NIBBLE, PER_CHANNEL, Grid, QuantizedWeight, WeightFormat

QuantizationConfig = Mapping[str, Any]  # the JSON under "quantization_config" in config.json
PartReader = Callable[[str], np.ndarray | None]  # reads a layer's tensor by the last part of its name

_WORD_BITS = 32
_COMMON_GROUP_SIZES = (128, 64, 32, 16)


@dataclass(frozen=True)
class ForeignLayer:
    """A quantized linear layer, as another tool's format stores it.

    Attributes:
        activations: "float" if the layer is weight-only, "int8" with dynamic scales, or "static" with a static scale.
        step: The static scale of the input.
    """

    weight: QuantizedWeight
    activations: str = "float"
    step: float = 0.0


def middle_code(bits: int) -> int:
    """Returns the unsigned integer code that stands for zero in a symmetric format."""
    return 2 ** (bits - 1)


def word_count(codes: int, bits: int) -> int:
    """Returns how many int32 words hold this many codes."""
    return (codes * bits + _WORD_BITS - 1) // _WORD_BITS


def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs each row of a matrix of codes into int32 words, the first code in the lowest bits."""
    codes_per_word = _WORD_BITS // bits
    missing = -codes.shape[1] % codes_per_word
    by_word = np.pad(codes, ((0, 0), (0, missing))).reshape(len(codes), -1, codes_per_word)
    shifts = np.arange(0, _WORD_BITS, bits, dtype=np.uint32)
    words = np.bitwise_or.reduce(by_word.astype(np.uint32) << shifts, axis=-1)
    return np.ascontiguousarray(words).view(np.int32)


def unpack_words(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Undoes `pack_words`, for rows of `count` codes."""
    if words.dtype != np.int32 or words.ndim != 2 or words.shape[1] != word_count(count, bits):
        raise ValueError(f"{words.dtype} {list(words.shape)} does not hold {count} values of {bits} bits")
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets[:, :count]
    nibbles = np.stack([octets & LOW_NIBBLE, octets >> 4], axis=-1)
    return nibbles.reshape(len(words), -1)[:, :count]


def build_weight(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, bits: int) -> QuantizedWeight:
    """Builds a weight from codes [inputs, outputs], and scales and zero points that broadcast to [groups, outputs].

    `zeros` is None for a symmetric weight.
    """
    inputs, outputs = codes.shape
    groups = len(scales)
    if inputs % groups:
        raise ValueError(f"{groups} groups do not divide {inputs} inputs")
    format = WeightFormat(bits, PER_CHANNEL if groups == 1 else inputs // groups, symmetric=zeros is None)
    scales = np.broadcast_to(scales.astype(np.float32), (groups, outputs))
    zeros = np.broadcast_to(np.uint8(middle_code(bits)) if zeros is None else zeros, (groups, outputs))
    return QuantizedWeight(codes, Grid(scales, zeros), format)


def require_whole_groups(layers: dict[str, ForeignLayer], format: str) -> None:
    """Refuses a layer whose last group of inputs is short, which our format allows and the named `format` does not."""
    for name, layer in layers.items():
        inputs = len(layer.weight.codes)
        if inputs % layer.weight.format.group_length(inputs):
            common_divisor = math.gcd(*(len(each.weight.codes) for each in layers.values()))
            fitting = next((size for size in _COMMON_GROUP_SIZES if common_divisor % size == 0), PER_CHANNEL)
            raise QuantizationError(
                f"{format} cannot hold {name}: its {inputs} inputs are no whole groups of "
                f"{layer.weight.format.group_size}. Quantize again with --group-size {fitting}."
            )
