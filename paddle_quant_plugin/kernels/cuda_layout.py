"""The interleaved layout of Paddle's `weight_only_linear`, on NVIDIA cards from Turing on."""

import numpy as np

from ..numerics.packing import pack_nibbles
from ..numerics.weight import MIDDLE_BITS, PER_CHANNEL, QuantizedWeight, WeightFormat

ARCHITECTURES = (75, 80, 86, 89, 90)
_FIRST_WITH_GROUPS = 80
_WITH_BACKWARD = (80, 86, 90)
_GROUP_SIZES = (PER_CHANNEL, 64, 128)
_TILE = 64
_WORD_BITS = 32
_ACTIVATION_BITS = 16


def runs_on(architecture: int | None, format: WeightFormat, with_gradient: bool) -> bool:
    """Whether that operator, and if need be its backward pass, has a kernel for this format on such a card."""
    has_groups = format.group_size != PER_CHANNEL
    if architecture not in ARCHITECTURES or (has_groups and architecture < _FIRST_WITH_GROUPS):
        return False
    return not with_gradient or (architecture in _WITH_BACKWARD and not has_groups)


def fits(inputs: int, outputs: int, format: WeightFormat) -> bool:
    """Whether that operator takes a weight [inputs, outputs] in this format."""
    if format.bits in MIDDLE_BITS or not format.symmetric or format.group_size not in _GROUP_SIZES:
        return False
    return inputs % max(_TILE, format.group_size) == 0 and outputs % _TILE == 0


def pack(weight: QuantizedWeight) -> np.ndarray:
    """A weight that `fits`, as int8 [outputs × bits / 8, inputs]."""
    bits = weight.format.bits
    codes = _interleave_columns(_permute_rows(weight.codes, bits), bits)
    if bits == 4:
        codes = pack_nibbles(codes)
    return codes.view(np.int8).reshape(-1, len(weight.codes))


def _permute_rows(codes: np.ndarray, bits: int) -> np.ndarray:
    """The tensor cores read rows in pairs 8 apart, and a word holds its even codes before its odd ones."""
    inputs, outputs = codes.shape
    pairs_per_word = _WORD_BITS // bits // 2
    split = codes.reshape(-1, pairs_per_word, 4, 2, outputs)  # [run of 4 words, pair, word, even or odd, outputs]
    return split.transpose(0, 2, 3, 1, 4).reshape(inputs, outputs)


def _interleave_columns(codes: np.ndarray, bits: int) -> np.ndarray:
    """Flattens column by column, with neighbouring columns taking turns a tile at a time."""
    neighbours = _ACTIVATION_BITS // bits
    split = codes.T.reshape(-1, neighbours, len(codes) // _TILE, _TILE)  # [run of columns, column, tile, row]
    return split.transpose(0, 2, 1, 3).ravel()
