"""Tensors that are read from their files only on demand."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..manifest import Manifest

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

_HEADER_BYTES = 80  # of a tensor's entry in a file, besides its name


@dataclass(frozen=True)
class LazyTensor:
    """A tensor's shape, and a function that reads its values anew each time, so that none linger in memory."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], lambda: self.read().T)

    def split(self, shares: Sequence[int], axis: int) -> list["LazyTensor"]:
        """Returns the parts along an axis, whose sizes are in proportion to the `shares`."""
        ends = np.cumsum([0, *shares]) * self.shape[axis] // sum(shares)

        def part(indices: range) -> LazyTensor:
            shape = (*self.shape[:axis], len(indices), *self.shape[axis + 1 :])
            return LazyTensor(shape, lambda: self.read().take(indices, axis))

        return [part(range(start, end)) for start, end in itertools.pairwise(ends)]


def tensor_in_file(
    path: Path, offset: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> LazyTensor:
    """Returns the tensor that starts `offset` bytes into a file. `strides` count elements.

    The numbers come from the file, so they are checked here: `as_strided` would read wherever they point.
    """
    are_counts = all(isinstance(number, int) and number >= 0 for number in (offset, *shape, *strides))
    if len(shape) != len(strides) or not are_counts:
        raise ValueError("a tensor has a malformed shape")
    last_element = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    byte_count = 0 if 0 in shape else (last_element + 1) * dtype.itemsize
    if offset + byte_count > path.stat().st_size:
        raise ValueError("a tensor runs past the end of the file")

    def read() -> np.ndarray:
        content = np.fromfile(path, np.uint8, count=byte_count, offset=offset)
        if len(content) != byte_count:
            raise OSError(f"{path} changed while it was being read")
        # `as_strided` does not know bfloat16, so it is given integers of the same width.
        words = content.view(f"u{dtype.itemsize}")
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return as_strided(words, shape, byte_strides).view(dtype)

    return LazyTensor(shape, read)


def header_bytes(name: str) -> int:
    """Returns an upper bound on the size of a tensor's entry in a file's header."""
    return len(name) + _HEADER_BYTES


@dataclass
class QuantizedState:
    """All that describes a quantized model: its manifest, and its tensors as they are stored."""

    manifest: Manifest
    tensors: dict[str, LazyTensor]

    def file_bytes(self) -> int:
        """Returns an upper bound on the size of its weight files."""
        return sum(stored.read().nbytes + header_bytes(name) for name, stored in self.tensors.items())
