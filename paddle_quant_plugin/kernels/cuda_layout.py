"""The interleaved layout of Paddle's `weight_only_linear`, on NVIDIA cards from Turing on."""

import numpy as np

from ..numerics.packing import pack_nibbles
from ..numerics.weight import QuantizedWeight, WeightFormat

ARCHITECTURES = (75, 80, 86, 89, 90)
_TILE = 64


def fits(inputs: int, outputs: int, format: WeightFormat) -> bool:
    whole_groups = format.group_size in (-1, 64, 128) and inputs % max(_TILE, format.group_size) == 0
    return format.symmetric and whole_groups and outputs % _TILE == 0


def pack(weight: QuantizedWeight) -> np.ndarray:
    """int8 [outputs × bits / 8, inputs]."""
    (inputs, outputs), bits = weight.codes.shape, weight.format.bits
    per_word, columns = 32 // bits, 16 // bits
    # The tensor cores read rows in pairs 8 apart, and a word holds its even codes before its odd ones.
    rows = weight.codes.reshape(-1, per_word // 2, 4, 2, outputs).transpose(0, 2, 3, 1, 4).reshape(inputs, outputs)
    tiles = rows.T.reshape(-1, columns, inputs // _TILE, _TILE).transpose(0, 2, 1, 3).ravel()
    return (tiles if bits == 8 else pack_nibbles(tiles)).view(np.int8).reshape(-1, inputs)
