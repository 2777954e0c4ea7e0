"""The in-memory layout of a quantized matrix, the same for every instruction set.

It is uint32 [panels, groups, 1 + lines, PANEL]. A panel is PANEL output columns, and a line is one word for each of
them. Line 0 of a quantization group is its header: each column's float32 scale, with the zero point in its lowest byte.
In the other lines a word holds bit fields of consecutive integer codes of one column: the first four fields in the
lowest bits of its four bytes, the next four in the bits above, and so on.

A field is a whole code of 4 or 8 bits. Codes of 5 or 6 bits are split, and stored in bundles of lines: some lines with
their low nibbles, and then one line with the high bits of all those codes.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..numerics.weight import (
    LOW_NIBBLE,
    MIDDLE_BITS,
    SCALE_BITS,
    Grid,
    QuantizedWeight,
    WeightFormat,
    column_chunks,
    scale_words,
)
from .memory import allocate

PANEL = 32
_WORD_BITS = 32
_MAX_BLOCK = 64


@dataclass(frozen=True)
class PackedLayout:
    """The sizes of a packed weight.

    Attributes:
        inputs: The weight's rows, without padding.
        outputs: The weight's columns, without padding.
        format: Its bits and groups.
    """

    inputs: int
    outputs: int
    format: WeightFormat

    @property
    def group(self) -> int:
        """Returns the group length, padded to whole activation blocks."""
        if self.format.group_count(self.inputs) > 1:
            return self.format.group_size
        return math.ceil(self.inputs / _MAX_BLOCK) * _MAX_BLOCK

    @property
    def block(self) -> int:
        """Returns how many activations share a dynamic scale: 16, 32 or 64, so that no block straddles two groups."""
        return math.gcd(self.group, _MAX_BLOCK)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Returns the shape of the packed words."""
        panels = math.ceil(self.outputs / PANEL)
        code_lines = self.group * self.format.bits // _WORD_BITS
        return panels, self.format.group_count(self.inputs), 1 + code_lines, PANEL


def pack(weight: QuantizedWeight) -> np.ndarray:
    """Returns the weight as the words that the kernels read."""
    inputs, outputs = weight.codes.shape
    layout = PackedLayout(inputs, outputs, weight.format)
    words = allocate(layout.shape, np.uint32)
    for chunk in column_chunks(weight.codes.shape):
        panels = words[chunk.start // PANEL : chunk.stop // PANEL]
        _pack_panels(weight.columns(chunk), layout, panels)
    return words


def _pack_panels(weight: QuantizedWeight, layout: PackedLayout, panels: np.ndarray) -> None:
    """Fills some `panels` from the columns that they hold."""
    panel_count, groups, line_count, _ = panels.shape
    columns = weight.codes.shape[1]
    padded_columns = panel_count * PANEL

    codes = np.zeros((groups * layout.group, padded_columns), np.uint8)
    codes[: layout.inputs, :columns] = weight.codes

    lines = np.zeros((groups, line_count, padded_columns), np.uint32)
    lines[:, 0, :columns] = scale_words(weight.grid.scales) | weight.grid.zeros
    lines[:, 1:] = _pack_codes(codes, weight.format.bits).reshape(groups, -1, padded_columns)
    panels[...] = lines.reshape(groups, line_count, panel_count, PANEL).transpose(2, 0, 1, 3)


def _pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Returns the lines of words that hold codes [inputs, columns]."""
    if bits in MIDDLE_BITS:
        high_bits = _pack_codes(codes >> 4, bits - 4)[:, None]
        nibbles = _pack_codes(codes & LOW_NIBBLE, 4).reshape(len(high_bits), -1, codes.shape[1])
        return np.concatenate([nibbles, high_bits], axis=1)
    by_word = codes.reshape(-1, _WORD_BITS // bits, codes.shape[1])
    words = np.zeros((len(by_word), codes.shape[1]), np.uint32)
    for index in range(by_word.shape[1]):
        words |= np.left_shift(by_word[:, index], index % 4 * 8 + index // 4 * bits, dtype=np.uint32)
    return words


def _unpack_codes(lines: np.ndarray, bits: int) -> np.ndarray:
    """Undoes `_pack_codes` for each column, from the bytes [columns, lines, 4] of its words."""
    if bits == 8:
        return lines
    if bits in MIDDLE_BITS:
        bundle_lines = bits // (bits - 4)
        bundles = lines.reshape(len(lines), lines.shape[1] // bundle_lines, bundle_lines, 4)
        high_bits = _unpack_codes(bundles[:, :, -1], bits - 4)
        return _unpack_codes(bundles[:, :, :-1], 4).reshape(high_bits.shape) | (high_bits << 4)
    return np.concatenate([(lines >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)


def unpack(words: np.ndarray, layout: PackedLayout, columns: np.ndarray | slice = slice(None)) -> QuantizedWeight:
    """Undoes `pack` for some output `columns`, given as a slice or as indices. An embedding has a column per id."""
    if isinstance(columns, slice):
        columns = np.arange(*columns.indices(layout.outputs))
    lines = words[columns // PANEL, :, :, columns % PANEL]  # [columns, groups, 1 + lines]

    headers = lines[:, :, 0].T
    grid = Grid(scales=(headers & SCALE_BITS).view(np.float32), zeros=headers.astype(np.uint8))

    _, groups, line_count = lines.shape
    word_bytes = np.ascontiguousarray(lines[:, :, 1:]).view(np.uint8).reshape(-1, groups * (line_count - 1), 4)
    codes = _unpack_codes(word_bytes, layout.format.bits).reshape(len(columns), groups * layout.group)
    return QuantizedWeight(codes[:, : layout.inputs].T, grid, layout.format)
