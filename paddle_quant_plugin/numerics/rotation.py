"""The rotation of `--rotate`: a Hadamard transform with fixed signs, on each rotation group of 64 consecutive inputs.

It is orthogonal, so (X R)(Rᵀ W) equals X W. Each rotated value mixes 64 channels, which spreads any outlier among
them, in the input and in the weight. Inputs past the last whole group are not rotated.

Ashkboos et al., "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs", arXiv:2404.00456, section 3.1.
"""

import functools

import numpy as np

WIDTH = 64
# Bit i says that input i of a group is negated. Stored weights depend on these bits. kernels/csrc/api.h repeats them.
SIGN_BITS = 0x9E3779B97F4A7C15


@functools.cache
def matrix() -> np.ndarray:
    """Returns R for one rotation group, float32 [64, 64]: diag(signs) times Sylvester's Hadamard matrix, over √64."""
    signs = np.array([-1 if SIGN_BITS >> bit & 1 else 1 for bit in range(WIDTH)])
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (WIDTH.bit_length() - 1))
    return (signs[:, None] * hadamard / WIDTH**0.5).astype(np.float32)


def rotate_inputs(rows: np.ndarray) -> np.ndarray:
    """Returns X R, as a new array. The inputs are on the last axis."""
    whole = rows.shape[-1] // WIDTH * WIDTH
    result = np.array(rows, np.float32, order="C")
    rotated = rows[..., :whole].reshape(-1, WIDTH) @ matrix()
    result[..., :whole] = rotated.reshape(*rows.shape[:-1], whole)
    return result


def rotate_weight(weight: np.ndarray) -> np.ndarray:
    """Returns Rᵀ W, as a new array [inputs, outputs]."""
    return _multiply_groups(matrix().T, weight)


def unrotate_weight(weight: np.ndarray) -> np.ndarray:
    return _multiply_groups(matrix(), weight)


def _multiply_groups(factor: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Returns a copy of the weight in which each rotation group of rows is multiplied by `factor` from the left."""
    result = np.array(weight, np.float32, order="C")
    for start in range(0, len(weight) - WIDTH + 1, WIDTH):
        group = result[start : start + WIDTH]
        group[...] = factor @ group
    return result
