"""A tensor in a file, not yet read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def in_file(path: Path, offset: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Stored:
    """`strides` count elements."""
    if len(shape) != len(strides) or not all(
        isinstance(each, int) and each >= 0 for each in (offset, *shape, *strides)
    ):
        raise ValueError("a tensor has a malformed shape")
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if math.prod(shape) else 0
    if offset + count * dtype.itemsize > path.stat().st_size:
        raise ValueError("a tensor runs past the end of the file")

    def read() -> np.ndarray:
        flat = np.fromfile(path, np.uint8, count * dtype.itemsize, offset=offset).view(dtype)
        if len(flat) != count:
            raise OSError(f"{path} changed while it was being read")
        return np.lib.stride_tricks.as_strided(
            flat.view(f"u{dtype.itemsize}"), shape, [step * dtype.itemsize for step in strides]
        ).view(dtype)

    return Stored(shape, read)
