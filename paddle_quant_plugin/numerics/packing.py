"""Two 4-bit codes to a byte, along the first axis; the even one is the low nibble."""

import numpy as np


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    packed = codes[0::2].copy(order="K")
    packed[: len(codes) // 2] |= codes[1::2] << 4
    return packed


def unpack_nibbles(packed: np.ndarray, length: int) -> np.ndarray:
    codes = np.empty((2 * len(packed), *packed.shape[1:]), np.uint8)
    np.bitwise_and(packed, 15, out=codes[0::2])
    np.right_shift(packed, 4, out=codes[1::2])
    return codes[:length]
