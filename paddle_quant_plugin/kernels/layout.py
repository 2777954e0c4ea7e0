"""The in-memory layout of a quantized matrix, the same for every instruction set.

It is uint32 [panels, groups, 1 + lines, PANEL]. A panel is PANEL output columns. Line 0 of a group is its header: each
column's float32 scale, with the zero point in its lowest byte. In the other lines a word holds fields of consecutive
codes of one column: the first four in the lowest bits of its four bytes, the next four above those, and so on.

A field is a whole code of 4 or 8 bits. Codes of 5 or 6 bits come in runs: some lines with their low nibbles, and then
one line with the rest of them all.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..numerics.packing import LOW_NIBBLE
from ..numerics.rounding import SCALE_BITS, scale_words
from ..numerics.weight import MIDDLE_BITS, Grid, QuantizedWeight, WeightFormat, column_chunks
from .memory import allocate

PANEL = 32
_WORD_BITS = 32
_LARGEST_BLOCK = 64


@dataclass(frozen=True)
class PackedLayout:
    """The sizes of a packed weight.

    Attributes:
        inputs: The weight's rows, without padding.
        outputs: Its columns, without padding.
        format: How it was rounded.
    """

    inputs: int
    outputs: int
    format: WeightFormat

    @property
    def group(self) -> int:
        """The group length, padded to whole activation blocks."""
        if self.format.group_count(self.inputs) > 1:
            return self.format.group_size
        return math.ceil(self.inputs / _LARGEST_BLOCK) * _LARGEST_BLOCK

    @property
    def block(self) -> int:
        """How many activations share a dynamic scale: 16, 32 or 64, so that no block straddles two groups."""
        return math.gcd(self.group, _LARGEST_BLOCK)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """That of the packed words."""
        panels = math.ceil(self.outputs / PANEL)
        code_lines = self.group * self.format.bits // _WORD_BITS
        return panels, self.format.group_count(self.inputs), 1 + code_lines, PANEL


def pack(weight: QuantizedWeight) -> np.ndarray:
    """The words that the kernels read."""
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
    lines[:, 1:] = _code_lines(codes, weight.format.bits).reshape(groups, -1, padded_columns)
    panels[...] = lines.reshape(groups, line_count, panel_count, PANEL).transpose(2, 0, 1, 3)


def _code_lines(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits not in MIDDLE_BITS:
        return _words(codes, bits)
    rests = _words(codes >> 4, bits - 4)[:, None]
    nibbles = _words(codes & LOW_NIBBLE, 4).reshape(len(rests), -1, codes.shape[1])
    return np.concatenate([nibbles, rests], axis=1)


def _words(fields: np.ndarray, width: int) -> np.ndarray:
    """[lines, columns], from fields [inputs, columns] of so many bits."""
    by_word = fields.reshape(-1, _WORD_BITS // width, fields.shape[1])
    words = np.zeros((len(by_word), fields.shape[1]), np.uint32)
    for index in range(by_word.shape[1]):
        words |= np.left_shift(by_word[:, index], index % 4 * 8 + index // 4 * width, dtype=np.uint32)
    return words


def _codes(lines: np.ndarray, bits: int) -> np.ndarray:
    """Undoes `_code_lines` for each column, from the bytes [columns, lines, 4] of its words."""
    if bits not in MIDDLE_BITS:
        return _fields(lines, bits)
    run_lines = bits // (bits - 4)
    runs = lines.reshape(len(lines), lines.shape[1] // run_lines, run_lines, 4)
    rests = _fields(runs[:, :, -1], bits - 4)
    return _fields(runs[:, :, :-1], 4).reshape(rests.shape) | (rests << 4)


def _fields(word_bytes: np.ndarray, width: int) -> np.ndarray:
    if width == 8:
        return word_bytes
    return np.concatenate([(word_bytes >> shift) & (2**width - 1) for shift in range(0, 8, width)], axis=-1)


def unpack(words: np.ndarray, layout: PackedLayout, columns: np.ndarray | slice = slice(None)) -> QuantizedWeight:
    """Undoes `pack` for some output `columns`, given as a slice or as indices. An embedding's rows are its columns."""
    if isinstance(columns, slice):
        columns = np.arange(*columns.indices(layout.outputs))
    lines = words[columns // PANEL, :, :, columns % PANEL]  # [columns, groups, 1 + lines]

    headers = lines[:, :, 0].T
    grid = Grid(scales=(headers & SCALE_BITS).view(np.float32), zeros=headers.astype(np.uint8))

    _, groups, line_count = lines.shape
    word_bytes = np.ascontiguousarray(lines[:, :, 1:]).view(np.uint8).reshape(-1, groups * (line_count - 1), 4)
    codes = _codes(word_bytes, layout.format.bits).reshape(len(columns), groups * layout.group)
    return QuantizedWeight(codes[:, : layout.inputs].T, grid, layout.format)
