"""What other tools' formats have in common: linear layers under Hugging Face's names."""

from dataclasses import dataclass

import numpy as np

from ...errors import QuantizationError
from ...numerics.weight import Grid, QuantizedWeight, WeightFormat


@dataclass(frozen=True)
class ForeignLayer:
    """`activations` is "float" for a weight-only layer, "int8", or "static" with its `step`."""

    weight: QuantizedWeight
    activations: str = "float"
    step: float = 0.0


def pack_words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis into int32, the first code in the lowest bits."""
    per_word = 32 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % per_word))).reshape(len(codes), -1, per_word)
    shifted = padded.astype(np.uint32) << np.arange(0, 32, bits, dtype=np.uint32)
    return np.ascontiguousarray(np.bitwise_or.reduce(shifted, -1)).view(np.int32)


def unpack_words(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    if words.dtype != np.int32 or words.ndim != 2 or words.shape[1] != -(-count * bits // 32):
        raise ValueError(f"{words.dtype} {list(words.shape)} does not hold {count} values of {bits} bits")
    octets = np.ascontiguousarray(words).view(np.uint8)
    codes = octets if bits == 8 else np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1)
    return codes[:, :count]


def weight_from(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None, bits: int) -> QuantizedWeight:
    """Codes [inputs, outputs], with scales and zero points that broadcast to [groups, outputs]."""
    (inputs, outputs), groups = codes.shape, len(scales)
    if inputs % groups:
        raise ValueError(f"{groups} groups do not divide {inputs} inputs")
    scales = np.broadcast_to(scales.astype(np.float32), (groups, outputs))
    points = np.broadcast_to(np.uint8(1 << bits - 1) if zeros is None else zeros, scales.shape)
    format = WeightFormat(bits, -1 if groups == 1 else inputs // groups, zeros is None)
    return QuantizedWeight(codes, Grid(scales, points), format)


def require_whole_groups(layers: dict[str, ForeignLayer], format: str) -> None:
    widths = [len(each.weight.codes) for each in layers.values()]
    for (name, layer), width in zip(layers.items(), widths, strict=True):
        if width % layer.weight.format.group_length(width):
            fitting = next((size for size in (128, 64, 32, 16) if not np.gcd.reduce(widths) % size), -1)
            raise QuantizationError(
                f"{format} cannot hold {name}: its {width} inputs are no whole groups of "
                f"{layer.weight.format.group_size}. Quantize again with --group-size {fitting}."
            )
