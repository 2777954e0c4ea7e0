"""The quantized weight: w = (code - zero) * scale, with one scale per group of inputs and output."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

PER_CHANNEL = -1
GROUP_MULTIPLE = 16


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is rounded. `group_size` counts inputs; -1 is one scale per output channel."""

    bits: int
    group_size: int = PER_CHANNEL
    symmetric: bool = True
    _BITS: ClassVar[tuple[int, ...]] = (4, 8)

    def __post_init__(self) -> None:
        if self.bits not in self._BITS:
            raise ValueError(f"weights have 4 or 8 bits, not {self.bits}")
        if self.group_size != PER_CHANNEL and (self.group_size <= 0 or self.group_size % GROUP_MULTIPLE):
            raise ValueError(f"a group size is -1 or a multiple of {GROUP_MULTIPLE}, not {self.group_size}")

    @property
    def code_range(self) -> tuple[int, int]:
        return int(self.symmetric and self.bits > 4), 2**self.bits - 1

    def group_length(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else min(self.group_size, inputs)

    def group_count(self, inputs: int) -> int:
        return -(-inputs // self.group_length(inputs))


class GraphFormat(WeightFormat):
    """The further widths of static models, which our own kernels do not run."""

    _BITS = (7, 16)


@dataclass(frozen=True)
class Grid:
    """Float32 scales and uint8 zero points, both [groups, outputs]."""

    scales: np.ndarray
    zeros: np.ndarray


@dataclass(frozen=True)
class QuantizedWeight:
    """Unsigned codes, [inputs, outputs], on a grid."""

    codes: np.ndarray
    grid: Grid
    format: WeightFormat

    def dequantize(self) -> np.ndarray:
        values = grouped(self.codes, self.format).astype(np.float32)
        values -= self.grid.zeros[:, None]
        values *= self.grid.scales[:, None]
        return ungrouped(values, len(self.codes))

    def columns(self, which: slice) -> "QuantizedWeight":
        grid = Grid(self.grid.scales[:, which], self.grid.zeros[:, which])
        return QuantizedWeight(self.codes[:, which], grid, self.format)


def grouped(matrix: np.ndarray, format: WeightFormat) -> np.ndarray:
    """[inputs, outputs] as [groups, group length, outputs]; a ragged last group is padded with zeros."""
    length = format.group_length(len(matrix))
    if missing := -len(matrix) % length:
        matrix = np.pad(matrix, ((0, missing), (0, 0)))
    return matrix.reshape(-1, length, matrix.shape[1])


def ungrouped(groups: np.ndarray, inputs: int) -> np.ndarray:
    return groups.reshape(-1, groups.shape[2])[:inputs]


def column_chunks(shape: tuple[int, ...], elements: int = 1 << 19) -> list[slice]:
    """Slices of a matrix's columns, small enough that temporaries stay in the cache."""
    width = max(32, elements // shape[0] // 32 * 32)
    return [slice(start, start + width) for start in range(0, shape[1], width)]
