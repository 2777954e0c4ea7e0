"""The in-memory layout of a quantized matrix, the same for every instruction set.

It is uint32 [panels, groups, 1 + lines, PANEL]. A panel is PANEL output columns. Line 0 of a group holds each
column's float32 scale, with the zero point in its lowest byte. In the other lines a word holds consecutive codes
of one column: four bytes, or eight nibbles of which the low ones come first.
"""

from dataclasses import dataclass
from math import gcd

import numpy as np

from ..numerics.weight import Grid, QuantizedWeight, WeightFormat, column_chunks
from .memory import allocate

PANEL = 32
_LARGEST_BLOCK = 64
_SHIFTS = {8: (0, 8, 16, 24), 4: (0, 8, 16, 24, 4, 12, 20, 28)}


@dataclass(frozen=True)
class Layout:
    inputs: int
    outputs: int
    format: WeightFormat

    @property
    def group(self) -> int:
        """The group length, padded to whole activation blocks."""
        if self.format.group_count(self.inputs) > 1:
            return self.format.group_size
        return -(-self.inputs // _LARGEST_BLOCK) * _LARGEST_BLOCK

    @property
    def block(self) -> int:
        """How many activations share a scale."""
        return gcd(self.group, _LARGEST_BLOCK)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        lines = self.group * self.format.bits // 32
        return -(-self.outputs // PANEL), self.format.group_count(self.inputs), 1 + lines, PANEL


def pack(weight: QuantizedWeight) -> np.ndarray:
    layout = Layout(len(weight.codes), weight.codes.shape[1], weight.format)
    words = allocate(layout.shape, np.uint32)
    for chunk in column_chunks(weight.codes.shape):
        _pack_panels(weight.columns(chunk), layout, words[chunk.start // PANEL : chunk.stop // PANEL])
    return words


def _pack_panels(weight: QuantizedWeight, layout: Layout, panels: np.ndarray) -> None:
    groups, shifts, columns = layout.shape[1], _SHIFTS[weight.format.bits], weight.codes.shape[1]
    codes = np.zeros((groups * layout.group, len(panels) * PANEL), np.uint8)
    codes[: layout.inputs, :columns] = weight.codes
    by_word = codes.reshape(groups, -1, len(shifts), codes.shape[1])
    lines = np.zeros((groups, layout.shape[2], codes.shape[1]), np.uint32)
    scale_bits = np.ascontiguousarray(weight.grid.scales, np.float32).view(np.uint32)
    lines[:, 0, :columns] = (scale_bits + 0x80) & np.uint32(0xFFFFFF00) | weight.grid.zeros
    for index, shift in enumerate(shifts):
        lines[:, 1:] |= np.left_shift(by_word[:, :, index], shift, dtype=np.uint32)
    panels[...] = lines.reshape(groups, -1, len(panels), PANEL).transpose(2, 0, 1, 3)


def unpack(words: np.ndarray, layout: Layout, columns: np.ndarray | slice = slice(None)) -> QuantizedWeight:
    """The chosen output columns; for an embedding, these are its rows."""
    chosen = np.arange(*columns.indices(layout.outputs)) if isinstance(columns, slice) else columns
    lines = words[chosen // PANEL, :, :, chosen % PANEL]  # [columns, groups, 1 + lines]
    codes = np.ascontiguousarray(lines[:, :, 1:])[..., None].view(np.uint8)
    if layout.format.bits == 4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
    header = lines[:, :, 0].T
    grid = Grid((header & np.uint32(0xFFFFFF00)).view(np.float32), header.astype(np.uint8))
    codes = codes.reshape(len(chosen), words.shape[1] * layout.group)
    return QuantizedWeight(codes[:, : layout.inputs].T, grid, layout.format)
