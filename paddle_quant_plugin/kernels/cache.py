"""The KV cache's preallocated memory, in the layout that the attention kernels read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import DTypeLike

from ..numerics.activations import quantize_heads
from .memory import zero_pages
from .operands import check_array

KEY_TILE = 64
VALUE_PAD = 16
_MIN_PAGED_BYTES = 1 << 20

# Indices of the first axis of the scales.
_KEYS = 0
_VALUES = 1


@dataclass(frozen=True, eq=False)
class CacheFormat:
    """How one layer's keys and values are stored.

    Attributes:
        int8: Whether they are stored as int8 rather than float32.
        static_scales: The static scales of an int8 cache, float32 [2, heads], for the keys and then the values. If this
            is None, each token of each head has a dynamic scale.
    """

    int8: bool = False
    static_scales: np.ndarray | None = None


class LayerStore:
    """One attention layer's KV cache. `capacity` counts tokens, and is a multiple of KEY_TILE.

    Attributes:
        keys: [batch, heads, tiles, head_dim, KEY_TILE], so that a query scores a tile of tokens in one product.
        values: [batch, heads, capacity, head_dim], with the last axis padded to a multiple of VALUE_PAD.
        scales: float32 [2, batch, heads, capacity], of the keys and then the values; None in a float32 cache.
    """

    def __init__(self, format: CacheFormat, batch: int, heads: int, head_dim: int, capacity: int) -> None:
        if format.static_scales is not None:
            check_array("static cache scales", format.static_scales, (2, heads))
        self.static_scales = format.static_scales
        self.head_dim = head_dim
        dtype = np.int8 if format.int8 else np.float32
        padded_dim = math.ceil(head_dim / VALUE_PAD) * VALUE_PAD
        self.keys = _zeros((batch, heads, capacity // KEY_TILE, head_dim, KEY_TILE), dtype)
        self.values = _zeros((batch, heads, capacity, padded_dim), dtype)
        self.scales = _zeros((2, batch, heads, capacity), np.float32) if format.int8 else None

    @property
    def nbytes(self) -> int:
        scale_bytes = 0 if self.scales is None else self.scales.nbytes
        return self.keys.nbytes + self.values.nbytes + scale_bytes

    def write(self, start: int, keys: np.ndarray, values: np.ndarray) -> None:
        """Stores float [batch, heads, tokens, head_dim] arrays from position `start`."""
        positions = np.arange(start, start + keys.shape[2])
        keys = self._encode(_KEYS, keys, positions)
        values = self._encode(_VALUES, values, positions)
        # Two index arrays with a slice between them put their axis, the tokens, first.
        self.keys[:, :, positions // KEY_TILE, :, positions % KEY_TILE] = keys.transpose(2, 0, 1, 3)
        self.values[:, :, positions, : self.head_dim] = values

    def read(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys and values of the first `length` tokens, as float32 [batch, heads, tokens, head_dim]."""
        batch, heads = self.keys.shape[:2]
        tiles = math.ceil(length / KEY_TILE)
        keys_by_token = self.keys[:, :, :tiles].swapaxes(3, 4)
        keys = keys_by_token.reshape(batch, heads, keys_by_token.shape[2] * KEY_TILE, self.head_dim)[:, :, :length]
        values = self.values[:, :, :length, : self.head_dim]
        if self.scales is not None:
            keys = keys * self.scales[_KEYS, :, :, :length, None]
            values = values * self.scales[_VALUES, :, :, :length, None]
        return keys, values

    def bytes_at(self, position: int) -> bytes:
        """Returns all that is stored for the token at this position."""
        arrays = [self.keys[:, :, position // KEY_TILE, :, position % KEY_TILE], self.values[:, :, position]]
        if self.scales is not None:
            arrays.append(self.scales[..., position])
        return b"".join(array.tobytes() for array in arrays)

    def copy_from(self, other: "LayerStore", sequences: np.ndarray | slice, length: int) -> None:
        """Copies the first `length` tokens of some `sequences` from a store in the same format."""
        tiles = math.ceil(length / KEY_TILE)
        self.keys[:, :, :tiles] = other.keys[sequences, :, :tiles]
        self.values[:, :, :length] = other.values[sequences, :, :length]
        if self.scales is not None and other.scales is not None:
            self.scales[..., :length] = other.scales[:, sequences, :, :length]

    def _encode(self, which: int, heads: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the keys or the values as they are stored. An int8 cache quantizes them and records their scales."""
        if self.scales is None:
            return heads
        static_scales = None if self.static_scales is None else self.static_scales[which, :, None]
        quantized = quantize_heads(heads, static_scales)
        self.scales[which][:, :, positions] = quantized.steps
        return quantized.integers


class CacheStore:
    """The KV cache of a model's transformer blocks: a `LayerStore` for each.

    Args:
        formats: One for each block.
        batch: The count of sequences.
        heads: The count of key heads.
        head_dim: The size of a key or a value.
        tokens: How many tokens each sequence must be able to hold. `capacity` is this count, rounded up to whole tiles.
        transient: Whether the cache serves a single forward pass. Layers of one format then share their memory, unless
            they have static scales.
    """

    def __init__(
        self,
        formats: Sequence[CacheFormat],
        batch: int,
        heads: int,
        head_dim: int,
        tokens: int,
        transient: bool = False,
    ) -> None:
        self.formats = tuple(formats)
        self.batch = batch
        self.heads = heads
        self.head_dim = head_dim
        self.capacity = max(1, math.ceil(tokens / KEY_TILE)) * KEY_TILE

        new_layer = partial(LayerStore, batch=batch, heads=heads, head_dim=head_dim, capacity=self.capacity)
        shared_layer = cache(lambda int8: new_layer(CacheFormat(int8)))
        self.layers = tuple(
            shared_layer(each.int8) if transient and each.static_scales is None else new_layer(each)
            for each in self.formats
        )

    def copy(self, length: int, tokens: int, sequences: np.ndarray | None = None) -> "CacheStore":
        """Copies the first `length` tokens of some sequences, or of all, into a new store that can hold `tokens`."""
        batch = self.batch if sequences is None else len(sequences)
        chosen = slice(None) if sequences is None else sequences
        copied = CacheStore(self.formats, batch, self.heads, self.head_dim, tokens)
        for target, source in zip(copied.layers, self.layers, strict=True):
            target.copy_from(source, chosen, length)
        return copied


def _zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns zeros. A large array gets pages of its own, so that unused capacity takes no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_PAGED_BYTES:
        return np.zeros(shape, dtype)
    return zero_pages(size).view(dtype).reshape(shape)
