"""Preallocated keys and values, in the layout that attention reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ..numerics.activations import round_heads
from .memory import zero_pages
from .operands import check_array

KEY_TILE = 64
_VALUE_PAD = 16
_PAGED_FROM = 1 << 20


@dataclass(frozen=True, eq=False)
class CacheFormat:
    """One layer's cache: float32, int8 with a scale per token and head, or int8 with static [2, heads] steps."""

    int8: bool = False
    steps: np.ndarray | None = None


def _zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return zero_pages(size).view(dtype).reshape(shape) if size >= _PAGED_FROM else np.zeros(shape, dtype)


class LayerStore:
    def __init__(self, format: CacheFormat, batch: int, heads: int, head_dim: int, capacity: int) -> None:
        dtype = np.int8 if format.int8 else np.float32
        if format.steps is not None:
            check_array("static cache steps", format.steps, (2, heads))
        self.steps, self.head_dim = format.steps, head_dim
        self.keys = _zeros((batch, heads, capacity // KEY_TILE, head_dim, KEY_TILE), dtype)
        self.values = _zeros((batch, heads, capacity, head_dim + -head_dim % _VALUE_PAD), dtype)
        self.scales = _zeros((2, batch, heads, capacity), np.float32) if format.int8 else None

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def write(self, start: int, keys: np.ndarray, values: np.ndarray) -> None:
        """Stores float [batch, heads, tokens, head_dim] arrays from position `start`."""
        at = np.arange(start, start + keys.shape[2])
        if self.scales is not None:
            key_steps, value_steps = (None, None) if self.steps is None else self.steps[:, :, None]
            keys, self.scales[0][:, :, at] = round_heads(keys, key_steps)
            values, self.scales[1][:, :, at] = round_heads(values, value_steps)
        self.keys[:, :, at // KEY_TILE, :, at % KEY_TILE] = keys.transpose(2, 0, 1, 3)
        self.values[:, :, at, : self.head_dim] = values

    def read(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The first `length` tokens as float [batch, heads, tokens, head_dim] arrays."""
        tiles = self.keys[:, :, : -(-length // KEY_TILE)].swapaxes(3, 4)
        keys = tiles.reshape(*tiles.shape[:2], tiles.shape[2] * KEY_TILE, self.head_dim)[:, :, :length]
        values = self.values[:, :, :length, : self.head_dim]
        if self.scales is None:
            return keys, values
        return keys * self.scales[0, :, :, :length, None], values * self.scales[1, :, :, :length, None]

    def copy_from(self, other: "LayerStore", sequences: np.ndarray | slice, length: int) -> None:
        tiles = -(-length // KEY_TILE)
        self.keys[:, :, :tiles] = other.keys[sequences, :, :tiles]
        self.values[:, :, :length] = other.values[sequences, :, :length]
        if self.scales is not None and other.scales is not None:
            self.scales[..., :length] = other.scales[:, sequences, :, :length]


class CacheStore:
    """A store per layer. A `transient` one serves a single pass, so layers of one format share their memory."""

    def __init__(
        self,
        formats: Sequence[CacheFormat],
        batch: int,
        heads: int,
        head_dim: int,
        tokens: int,
        transient: bool = False,
    ) -> None:
        self.formats, self.batch, self.heads, self.head_dim = tuple(formats), batch, heads, head_dim
        self.capacity = max(1, -(-tokens // KEY_TILE)) * KEY_TILE
        stores: dict[object, LayerStore] = {}
        layers = []
        for index, format in enumerate(formats):
            key = format.int8 if transient and format.steps is None else (index,)
            if key not in stores:
                stores[key] = LayerStore(format, batch, heads, head_dim, self.capacity)
            layers.append(stores[key])
        self.layers = tuple(layers)

    def copy(self, length: int, tokens: int, sequences: np.ndarray | None = None) -> "CacheStore":
        """The first `length` tokens of the chosen sequences, in a new store with room for `tokens`."""
        batch = self.batch if sequences is None else len(sequences)
        copied = CacheStore(self.formats, batch, self.heads, self.head_dim, tokens)
        for target, source in zip(copied.layers, self.layers, strict=True):
            target.copy_from(source, slice(None) if sequences is None else sequences, length)
        return copied
