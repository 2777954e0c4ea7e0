"""The quantized weight, w = (code - zero) * scale, with one scale for each group of inputs and each output.

A code is the unsigned integer that is stored for one weight, and a grid is a weight's scales and zero points. This
module has the formats, the fitting of a grid, rounding to nearest, and the packing of narrow codes into bytes. Codes
are packed along the first axis, and a code with an even index goes in the low nibble.
"""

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


# A normal float32, and far enough from the subnormal ones to divide by.
_MIN_SCALE = 2.0**-120
# The bits of a float32 scale that are kept. The kernels put the zero point in the lowest byte.
SCALE_BITS = np.uint32(0xFFFFFF00)
_HALF_OF_LOWEST_BYTE = 0x80

# A matrix's scales are float16 if its widest group spans _FLOAT16_MIN_SPAN or more, and no scale exceeds
# _FLOAT16_MAX_SCALE.
_FLOAT16_MIN_SPAN = 1e-3
_FLOAT16_MAX_SCALE = 6e4
_FLOAT16_MIN_SCALE = 2.0**-24

LOW_NIBBLE = 0x0F


class CodeRange(NamedTuple):
    """The lowest and the highest code that a format uses, both included."""

    low: int
    high: int


@dataclass(frozen=True)
class WeightFormat:
    """How a weight [inputs, outputs] is quantized.

    Attributes:
        bits: The width of an integer code, 4 or 8. Under `--max-drop` or `--max-size`, a language model's layers may
            also get 5 or 6.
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
        """Returns the integer codes in use.

        A symmetric 8-bit format leaves out code 0, to span -127 to 127. Narrower formats cannot spare a code.
        """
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

    Get a grid from `Problem.grid`, which rounds the scales so that a file stores them exactly.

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
        values = split_groups(self.codes, self.format).astype(np.float32)
        values -= self.grid.zeros[:, None]
        values *= self.grid.scales[:, None]
        return join_groups(values, len(self.codes))

    def columns(self, which: slice | np.ndarray) -> "QuantizedWeight":
        """Returns the weight of the outputs that `which` selects. For a slice, it is a view."""
        return QuantizedWeight(self.codes[:, which], self.grid.columns(which), self.format)


def signed_groups(weight: QuantizedWeight) -> np.ndarray:
    """Returns the codes less their zero points, [groups, group length, outputs], as int8 if that holds them."""
    codes = split_groups(weight.codes, weight.format).astype(np.int16) - weight.grid.zeros[:, None]
    # An 8-bit code less its own zero point needs 9 bits.
    return codes.astype(np.int8) if weight.format.symmetric or weight.format.bits < 8 else codes


def standard_format(format: WeightFormat) -> WeightFormat:
    """Returns the format in which other engines take the same values: 8 bits in place of 5 or 6."""
    return replace(format, bits=8) if format.bits in MIDDLE_BITS else format


def to_standard_format(weight: QuantizedWeight) -> QuantizedWeight:
    """Returns a weight of the same values, with codes of 5 or 6 bits moved to the middle of a byte's range."""
    format = standard_format(weight.format)
    if format == weight.format:
        return weight
    offset = np.uint8(2 ** (format.bits - 1) - 2 ** (weight.format.bits - 1))
    return QuantizedWeight(weight.codes + offset, Grid(weight.grid.scales, weight.grid.zeros + offset), format)


def split_groups(matrix: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Reshapes [inputs, outputs] to [groups, group length, outputs]. A short last group is padded with zeros."""
    inputs, outputs = matrix.shape
    length = format.group_length(inputs)
    missing = -inputs % length
    if missing:
        matrix = np.pad(matrix, ((0, missing), (0, 0)))
    return matrix.reshape(-1, length, outputs)


def join_groups(groups: np.ndarray, inputs: int) -> np.ndarray:
    """Undoes `split_groups`, for a matrix that had this many `inputs`."""
    return groups.reshape(-1, groups.shape[2])[:inputs]


def column_chunks(shape: tuple[int, ...], elements: int = 1 << 19) -> list[slice]:
    """Cuts a matrix's columns into slices of about `elements` values each, so that temporaries stay in the cache."""
    rows, columns = shape
    width = max(1, elements // rows // _CHUNK_MULTIPLE) * _CHUNK_MULTIPLE
    return [slice(start, start + width) for start in range(0, columns, width)]


def fit_grid(low: np.ndarray, high: np.ndarray, format: WeightFormat) -> Grid:
    """Returns the grid that spans `low` to `high`, both [groups, outputs], and holds zero exactly."""
    low = np.minimum(low, 0)
    high = np.maximum(high, 0)
    lowest_code, highest_code = format.code_range
    if format.symmetric:
        middle = (highest_code + 1) // 2
        scales_above = high / (highest_code - middle)
        scales_below = -low / (middle - lowest_code)
        scales = to_storable_scales(np.maximum(scales_above, scales_below), format)
        return Grid(scales, np.full(scales.shape, middle, np.uint8))
    scales = to_storable_scales(high / highest_code - low / highest_code, format)  # high - low could overflow
    zeros = np.clip(np.rint(-low / scales), 0, highest_code)
    return Grid(scales, zeros.astype(np.uint8))


def to_storable_scales(scales: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Rounds scales to positive values that files and kernels hold exactly.

    Group-wise scales become float16 values if they fit that range. All others keep 16 significant bits.
    """
    has_groups = format.group_size > 0
    if has_groups and _FLOAT16_MIN_SPAN / 2**format.bits <= scales.max() <= _FLOAT16_MAX_SCALE:
        return np.maximum(scales, _FLOAT16_MIN_SCALE).astype(np.float16).astype(np.float32)
    return scale_words(np.maximum(scales, _MIN_SCALE)).view(np.float32)


def scale_words(scales: np.ndarray) -> np.ndarray:
    """Returns the uint32 bits of the nearest float32 scales whose lowest byte is zero."""
    words = scales.astype(np.float32).view(np.uint32)
    return (words + _HALF_OF_LOWEST_BYTE) & SCALE_BITS


def min_max_grid(weight: np.ndarray, format: WeightFormat) -> Grid:
    """Returns the grid from each group's minimum to its maximum, for a weight [inputs, outputs]. It clips nothing."""
    groups = split_groups(weight, format)
    return fit_grid(groups.min(axis=1), groups.max(axis=1), format)


def to_codes(values: np.ndarray, scales: np.ndarray, zeros: np.ndarray, format: WeightFormat) -> np.ndarray:
    """Returns the nearest codes, still as floats. `scales` and `zeros` broadcast to `values`."""
    codes = values / scales
    np.rint(codes, out=codes)
    codes += zeros
    low, high = format.code_range
    np.maximum(codes, np.float32(low), out=codes)  # these two are faster than np.clip
    np.minimum(codes, np.float32(high), out=codes)
    return codes


def rounding_error(groups: np.ndarray, grid: Grid, format: WeightFormat) -> np.ndarray:
    """Returns the dequantized minus the float values, for a weight in the shape that `split_groups` gives."""
    scales = grid.scales[:, None]
    zeros = grid.zeros[:, None].astype(np.float32)
    error = to_codes(groups, scales, zeros, format)
    error -= zeros
    error *= scales
    error -= groups
    return error


def round_to_nearest(weight: np.ndarray, format: WeightFormat, grid: Grid | None = None) -> QuantizedWeight:
    """Rounds a weight [inputs, outputs] to `grid`, by default the one that clips nothing."""
    if grid is None:
        grid = min_max_grid(weight, format)
    codes = np.empty_like(weight, np.uint8)
    for chunk in column_chunks(weight.shape):
        groups = split_groups(weight[:, chunk], format)
        rounded = to_codes(groups, grid.scales[:, None, chunk], grid.zeros[:, None, chunk], format)
        codes[:, chunk] = join_groups(rounded, len(weight))
    return QuantizedWeight(codes, grid, format)


def quantize_symmetric(
    weight: np.ndarray, bits: int, axis: int | None, peak: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Quantizes a tensor of any shape. Returns its int8 values (int16 above 8 bits), and scales that broadcast to it.

    Args:
        weight: The float32 tensor.
        bits: The width of the integers, sign included.
        axis: The axis with a scale for each index, or None for one scale.
        peak: If given, there is one scale, which covers this magnitude. `axis` is then ignored.
    """
    if peak is not None:
        peaks = np.full([1] * weight.ndim, peak, np.float32)
    elif axis is None:
        peaks = np.abs(weight).max(keepdims=True)
    else:
        other_axes = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
        peaks = np.abs(weight).max(other_axes, keepdims=True)
    largest = 2 ** (bits - 1) - 1
    scales = np.maximum(peaks / np.float32(largest), np.float32(_MIN_SCALE))
    integers = np.rint(weight / scales).clip(-largest, largest)
    return integers.astype(np.int8 if bits <= 8 else np.int16), scales


def pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """Packs uint8 [length, ...] into [(length + 1) // 2, ...]. If the length is odd, the last high nibble is zero."""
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


def has_4_bit_codes(kernel: np.ndarray) -> bool:
    """Returns whether this is the int8 kernel of a convolution, with codes that `pack_kernel` can hold."""
    if kernel.dtype != np.int8 or kernel.ndim != 4:
        return False
    return -8 <= kernel.min() <= kernel.max() <= 8 and np.ptp(kernel, (2, 3)).max() <= LOW_NIBBLE


def pack_kernel(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Packs a convolution's signed 4-bit codes. Returns flat nibbles, and the int8 offsets to add to them again.

    A batch norm's negative factor turns a channel's -8 to 7 into -7 to 8, so no single offset serves a whole kernel. In
    a transposed convolution, the first axis mixes the output channels too.
    """
    axes = (1, 2, 3) if np.ptp(codes, (1, 2, 3)).max() <= LOW_NIBBLE else (2, 3)
    offsets = codes.min(axes, keepdims=True)
    return pack_nibbles((codes - offsets).astype(np.uint8).ravel()), offsets


def packed_length(length: int, bits: int) -> int:
    """Returns the length of what `pack_codes` makes of `length` codes."""
    return math.ceil(length / 2) + (bits - 4) * math.ceil(length / 8)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs the codes' low four bits as nibbles, followed by a bit plane for each higher bit, eight codes to a byte."""
    high_bits = [np.packbits(codes & (1 << bit), axis=0, bitorder="little") for bit in range(4, bits)]
    return np.concatenate([pack_nibbles(codes & LOW_NIBBLE), *high_bits])


def unpack_codes(packed: np.ndarray, length: int, bits: int) -> np.ndarray:
    """Undoes `pack_codes`, for codes that had this `length`."""
    codes = unpack_nibbles(packed[: packed_length(length, 4)], length)
    for bit in range(4, bits):
        plane = packed[packed_length(length, bit) : packed_length(length, bit + 1)]
        codes |= np.unpackbits(plane, axis=0, count=length, bitorder="little") << bit
    return codes
