"""The `past_key_values` of a quantized decoder."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ...kernels.cache import CacheStore
from ..tensors import to_array, to_tensor
from .fusion import Fusion

HostCache = Sequence[Sequence[paddle.Tensor]]  # keys and values for each layer

_claiming = threading.Lock()


class KVCache(Sequence):
    """A cache that reads like the host's tuple of (keys, values) per layer, and like it never changes.

    Longer caches share its store and append to it. Only the first to continue may; any other gets a copy.
    While it is `generating`, only the last position's logits are wanted.
    """

    def __init__(self, store: CacheStore, length: int, token_axis: int, generating: bool = False) -> None:
        self.store = store
        self.length = length
        self.token_axis = token_axis
        self.generating = generating
        self._is_continued = False

    @classmethod
    def empty(
        cls, fusion: Fusion, batch: int, tokens: int, generating: bool = False, transient: bool = False
    ) -> "KVCache":
        """Returns an empty cache for a fused model, with room for `tokens` in each of `batch` sequences."""
        dimensions = fusion.transformer.dimensions
        store = CacheStore(fusion.cache_formats, batch, dimensions.kv_heads, dimensions.head_dim, tokens, transient)
        return cls(store, 0, fusion.transformer.table.cache_token_axis, generating)

    @classmethod
    def from_host(cls, fusion: Fusion, past: HostCache) -> "KVCache":
        """Returns a copy of a cache that is in the host's form."""
        if len(past) != fusion.block_count:
            raise ValueError(f"past_key_values has {len(past)} layers, but the model has {fusion.block_count}")
        shape = list(past[0][0].shape)
        if len(shape) != 4:
            raise ValueError(f"cached keys must have four axes, not shape {shape}")
        cache = cls.empty(fusion, shape[0], 0)
        cache = cache.reserve(shape[cache.token_axis], fusion.transformer.dimensions.context_limit)
        for layer, (keys, values) in zip(cache, past, strict=True):
            layer.append(0, keys, values)
        return cache

    def reserve(self, tokens: int, limit: int) -> "KVCache":
        """Returns this cache, longer by `tokens`, which the caller then writes. Spare room stays within `limit`."""
        with _claiming:
            is_taken = self._is_continued
            self._is_continued = True
        length = self.length + tokens
        store = self.store
        if is_taken or length > store.capacity:
            store = store.copy(self.length, max(length, min(2 * length, limit)))
        return KVCache(store, length, self.token_axis, self.generating)

    def truncate(self, length: int, generating: bool = True) -> "KVCache":
        """Returns the first tokens, for a caller that has the store to itself. Continuing overwrites the others."""
        return KVCache(self.store, length, self.token_axis, generating)

    def select(self, sequences: np.ndarray) -> "KVCache":
        """Returns a copy that holds these sequences of the batch, as beam search needs."""
        store = self.store.copy(self.length, self.length + 1, sequences)
        return KVCache(store, self.length, self.token_axis, self.generating)

    @property
    def nbytes(self) -> int:
        """Returns the bytes that its tokens take."""
        return sum(layer.nbytes for layer in self.store.layers) * self.length // self.store.capacity

    def __len__(self) -> int:
        return len(self.store.layers)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return tuple(self[each] for each in chosen) if isinstance(chosen, range) else CacheLayer(self, chosen)


class CacheLayer(Sequence):
    """One layer's keys and values, as float tensors that are built when read."""

    def __init__(self, cache: KVCache, index: int, length: int | None = None) -> None:
        self._store = cache.store.layers[index]
        self._token_axis = cache.token_axis
        self.length = cache.length if length is None else length

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        chosen = range(2)[index]
        if isinstance(chosen, range):
            return tuple(self[each] for each in chosen)
        values = self._store.read(self.length)[chosen]
        return to_tensor(np.array(values.swapaxes(2, self._token_axis), order="C"))

    def append(self, start: int, keys: paddle.Tensor, values: paddle.Tensor) -> None:
        """Stores the tokens from `start` on, out of tensors that hold all tokens."""
        all_keys = to_array(keys, "the cache", integers=False).swapaxes(2, self._token_axis)
        all_values = to_array(values, "the cache", integers=False).swapaxes(2, self._token_axis)
        tokens = max(self.length, all_keys.shape[2])
        if not all_keys.shape == all_values.shape == (*self._store.keys.shape[:2], tokens, self._store.head_dim):
            raise ValueError(f"cached keys and values of shapes {keys.shape} and {values.shape} do not fit this model")
        self._store.write(start, all_keys[:, :, start:], all_values[:, :, start:])
