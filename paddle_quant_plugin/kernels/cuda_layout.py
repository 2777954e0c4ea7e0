"""The interleaved layout of Paddle's `weight_only_linear`, on NVIDIA cards from Turing on."""

import numpy as np

from ..numerics.weight import MIDDLE_BITS, PER_CHANNEL, QuantizedWeight, WeightFormat, pack_nibbles

ARCHITECTURES = (75, 80, 86, 89, 90)
_FIRST_WITH_GROUPS = 80
_WITH_BACKWARD = (80, 86, 90)
_GROUP_SIZES = (PER_CHANNEL, 64, 128)
_TILE = 64
_WORD_BITS = 32
_ACTIVATION_BITS = 16


def runs_on(architecture: int | None, format: WeightFormat, with_gradient: bool) -> bool:
    """Returns whether a card has a kernel for this format, and if `with_gradient` is set, a backward kernel too."""
    has_groups = format.group_size != PER_CHANNEL
    if architecture not in ARCHITECTURES or (has_groups and architecture < _FIRST_WITH_GROUPS):
        return False
    return not with_gradient or (architecture in _WITH_BACKWARD and not has_groups)


def fits(inputs: int, outputs: int, format: WeightFormat) -> bool:
    """Returns whether the operator takes a weight [inputs, outputs] in this format."""
    if format.bits in MIDDLE_BITS or not format.symmetric or format.group_size not in _GROUP_SIZES:
        return False
    return inputs % max(_TILE, format.group_size) == 0 and outputs % _TILE == 0


def pack(weight: QuantizedWeight) -> np.ndarray:
    """Packs a weight into the operator's layout, int8 [outputs × bits / 8, inputs]. `fits` must accept the weight."""
    bits = weight.format.bits
    inputs, outputs = weight.codes.shape
    # The tensor cores read rows in pairs 8 apart, and a word holds its even codes before its odd ones.
    # The axes are [group of 4 words, pair, word, even or odd, outputs].
    by_word = weight.codes.reshape(-1, _WORD_BITS // bits // 2, 4, 2, outputs)
    permuted = by_word.transpose(0, 2, 3, 1, 4).reshape(inputs, outputs)
    # Neighbouring columns are interleaved, a tile at a time. The axes are [group of columns, column, tile, row].
    by_tile = permuted.T.reshape(-1, _ACTIVATION_BITS // bits, inputs // _TILE, _TILE)
    codes = by_tile.transpose(0, 2, 1, 3).ravel()
    if bits == 4:
        codes = pack_nibbles(codes)
    return codes.view(np.int8).reshape(-1, inputs)
