"""Packs codes of fewer than 8 bits into bytes, along the first axis. Of two nibbles, the even one is the low one."""

import math

import numpy as np

LOW_NIBBLE = 0x0F


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Packs uint8 [length, ...] into [(length + 1) // 2, ...]. After an odd length, the last high nibble is zero."""
    packed = codes[0::2].copy(order="K")
    odd_codes = codes[1::2]
    packed[: len(odd_codes)] |= odd_codes << 4
    return packed


def unpack_nibbles(packed: np.ndarray, length: int) -> np.ndarray:
    """Undoes `pack_nibbles`, for codes that had this `length`."""
    codes = np.empty((2 * len(packed), *packed.shape[1:]), np.uint8)
    np.bitwise_and(packed, LOW_NIBBLE, out=codes[0::2])
    np.right_shift(packed, 4, out=codes[1::2])
    return codes[:length]


def packed_length(length: int, bits: int) -> int:
    """Returns the length of what `pack_codes` makes of `length` codes."""
    return math.ceil(length / 2) + (bits - 4) * math.ceil(length / 8)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs the codes' low four bits as nibbles, followed by each higher bit by itself, eight to a byte."""
    high_bits = [np.packbits(codes & (1 << bit), axis=0, bitorder="little") for bit in range(4, bits)]
    return np.concatenate([pack_nibbles(codes & LOW_NIBBLE), *high_bits])


def unpack_codes(packed: np.ndarray, length: int, bits: int) -> np.ndarray:
    """Undoes `pack_codes`, for codes that had this `length`."""
    codes = unpack_nibbles(packed[: packed_length(length, 4)], length)
    for bit in range(4, bits):
        plane = packed[packed_length(length, bit) : packed_length(length, bit + 1)]
        codes |= np.unpackbits(plane, axis=0, count=length, bitorder="little") << bit
    return codes
