"""Keeps the convolutions' wires in the state dict, so that a checkpoint resumes and converts as it was trained.

A state dict holds only tensors. So each convolution has a row with the places of its norm and its reader in their
lists, and a last row says whether the wires have been found. Users' checkpoints hold this table, so it stays as it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.nn import Layer

from ...nn.conv_fusion import ConvFusion
from ...nn.trainable import WIRES_BUFFER

_NONE = -1
_FOUND = (1, 1)


@dataclass(frozen=True)
class FusionTable:
    model: Layer
    convolutions: Sequence[str]
    norms: Sequence[str]

    @property
    def table(self) -> paddle.Tensor:
        return self.model._buffers[WIRES_BUFFER]

    def create(self) -> None:
        self.model.register_buffer(WIRES_BUFFER, paddle.zeros([len(self.convolutions) + 1, 2]))

    def write(self, wires: Mapping[str, ConvFusion]) -> None:
        in_order = [wires.get(name, ConvFusion()) for name in self.convolutions]
        rows = [(_place(wire.norm, self.norms), _place(wire.reader, self.convolutions)) for wire in in_order]
        self.table.set_value(np.array([*rows, _FOUND], np.float32))

    def read(self) -> dict[str, ConvFusion] | None:
        """None if the model has seen neither data nor a checkpoint."""
        *rows, last_row = self.table.numpy().astype(int).tolist()
        if tuple(last_row) != _FOUND:
            return None
        return {
            name: ConvFusion(_name(norm, self.norms), _name(reader, self.convolutions))
            for name, (norm, reader) in zip(self.convolutions, rows, strict=True)
        }


def _place(name: str | None, names: Sequence[str]) -> int:
    return _NONE if name is None else names.index(name)


def _name(place: int, names: Sequence[str]) -> str | None:
    return None if place == _NONE else names[place]
