"""The quantized weight: w = (code - zero) * scale, with one scale for each group of inputs and each output."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

PER_CHANNEL = -1
GROUP_MULTIPLE = 16
MIDDLE_BITS = (5, 6)  # only our own kernels and files hold these widths; exports widen them to 8 bits
MIDDLE_GROUP_MULTIPLE = 32
_CHUNK_MULTIPLE = 32  # a chunk of columns is whole panels of the kernels' layout


class CodeRange(NamedTuple):
    """The lowest and the highest code that a format uses, both included."""

    low: int
    high: int


@dataclass(frozen=True)
class WeightFormat:
    """How a weight [inputs, outputs] is quantized.

    Attributes:
        bits: The width of a code, 4 or 8. A language model's budget also chooses 5 and 6.
        group_size: How many consecutive inputs of one output share a scale: a multiple of 16 (of 32, with 5 or 6
            bits), or -1 for all of them. The last group is shorter if this does not divide the inputs.
        symmetric: If true, every zero point is the middle code, 2 ** (bits - 1). If false, each group has its own.
    """

    bits: int
    group_size: int = PER_CHANNEL
    symmetric: bool = True
    _BITS: ClassVar[tuple[int, ...]] = (4, *MIDDLE_BITS, 8)

    def __post_init__(self) -> None:
        if self.bits not in self._BITS:
            raise ValueError(f"weights have 4, 5, 6 or 8 bits, not {self.bits}")
        multiple = MIDDLE_GROUP_MULTIPLE if self.bits in MIDDLE_BITS else GROUP_MULTIPLE
        if self.group_size != PER_CHANNEL and (self.group_size <= 0 or self.group_size % multiple):
            raise ValueError(f"a group size is -1 or a multiple of {multiple}, not {self.group_size}")

    @property
    def code_range(self) -> CodeRange:
        """Returns the codes in use. Symmetric 8 bits leave out code 0, to span -127 to 127; fewer cannot spare one."""
        low = 1 if self.symmetric and self.bits > max(MIDDLE_BITS) else 0
        return CodeRange(low, 2**self.bits - 1)

    def group_length(self, inputs: int) -> int:
        """Returns the number of inputs in a full group, for a weight with this many `inputs`."""
        if self.group_size == PER_CHANNEL:
            return inputs
        return min(self.group_size, inputs)

    def group_count(self, inputs: int) -> int:
        """Returns the number of groups of each output, for a weight with this many `inputs`."""
        return math.ceil(inputs / self.group_length(inputs))


class GraphFormat(WeightFormat):
    """A format of 7 or 16 bits, which static graphs use and our own kernels do not run."""

    _BITS = (7, 16)


@dataclass(frozen=True)
class Grid:
    """The values that a weight's codes can stand for: (code - zero) * scale.

    Get one from `Problem.grid`, whose scales survive being stored.

    Attributes:
        scales: float32 [groups, outputs], positive. The distance between the values of neighbouring codes.
        zeros: uint8 [groups, outputs]. The zero points: the codes that stand for 0.
    """

    scales: NDArray[np.float32]
    zeros: NDArray[np.uint8]

    def columns(self, which: slice | np.ndarray) -> "Grid":
        """Returns the grid of the outputs that `which` selects. For a slice, it is a view."""
        return Grid(self.scales[:, which], self.zeros[:, which])


@dataclass(frozen=True)
class QuantizedWeight:
    """A quantized weight.

    Attributes:
        codes: uint8 [inputs, outputs], within `format.code_range`. A 4-bit code takes a whole byte here.
        grid: The scales and zero points. Input i belongs to group `i // format.group_length(inputs)`.
        format: The width of the codes and the size of the groups.
    """

    codes: NDArray[np.uint8]
    grid: Grid
    format: WeightFormat

    def dequantize(self) -> NDArray[np.float32]:
        """Returns the values that the codes stand for, as a new float32 [inputs, outputs]."""
        values = grouped(self.codes, self.format).astype(np.float32)
        values -= self.grid.zeros[:, None]
        values *= self.grid.scales[:, None]
        return ungrouped(values, len(self.codes))

    def columns(self, which: slice | np.ndarray) -> "QuantizedWeight":
        """Returns the weight of the outputs that `which` selects. For a slice, it is a view."""
        return QuantizedWeight(self.codes[:, which], self.grid.columns(which), self.format)


def standard_format(format: WeightFormat) -> WeightFormat:
    """Returns the format in which other engines take the same values: 8 bits in place of 5 or 6."""
    return replace(format, bits=8) if format.bits in MIDDLE_BITS else format


def in_standard_format(weight: QuantizedWeight) -> QuantizedWeight:
    """Returns a weight of the same values, with codes of 5 or 6 bits moved to the middle of a byte's range."""
    format = standard_format(weight.format)
    if format == weight.format:
        return weight
    offset = np.uint8(2 ** (format.bits - 1) - 2 ** (weight.format.bits - 1))
    return QuantizedWeight(weight.codes + offset, Grid(weight.grid.scales, weight.grid.zeros + offset), format)


def grouped(matrix: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Reshapes [inputs, outputs] to [groups, group length, outputs]. A short last group is padded with zeros."""
    inputs, outputs = matrix.shape
    length = format.group_length(inputs)
    missing = -inputs % length
    if missing:
        matrix = np.pad(matrix, ((0, missing), (0, 0)))
    return matrix.reshape(-1, length, outputs)


def ungrouped(groups: np.ndarray, inputs: int) -> np.ndarray:
    """Undoes `split_groups`, for a matrix that had this many `inputs`."""
    return groups.reshape(-1, groups.shape[2])[:inputs]


def column_chunks(shape: tuple[int, ...], elements: int = 1 << 19) -> list[slice]:
    """Cuts a matrix's columns into slices of about `elements` values each, so that temporaries stay in the cache."""
    rows, columns = shape
    width = max(1, elements // rows // _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE
    return [slice(start, start + width) for start in range(0, columns, width)]
