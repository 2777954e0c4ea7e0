"""The `past_key_values` of a quantized decoder."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ..kernels.cache import CacheStore
from .fusion import Fusion
from .tensors import to_array, to_tensor

_claiming = threading.Lock()


class KVCache(Sequence):
    """Reads like the host's tuple of (keys, values) per layer, and like it never changes.

    Longer caches share its store and append to it. Only the first to continue may; any other gets a copy.
    """

    def __init__(self, store: CacheStore, length: int, token_axis: int, generating: bool = False) -> None:
        self.store, self.length, self.token_axis = store, length, token_axis
        self.generating = generating  # only the last position's logits are wanted
        self._continued = False

    @classmethod
    def empty(
        cls, fusion: Fusion, batch: int, tokens: int, generating: bool = False, transient: bool = False
    ) -> "KVCache":
        family = fusion.family
        store = CacheStore(fusion.cache_formats, batch, family.kv_heads, family.head_dim, tokens, transient)
        return cls(store, 0, family.architecture.cache_token_axis, generating)

    @classmethod
    def of(cls, fusion: Fusion, past: Any) -> "KVCache":
        """Takes over a cache in the host's form."""
        family = fusion.family
        axis = family.architecture.cache_token_axis
        if len(past) != len(fusion.cache_formats):
            raise ValueError(f"past_key_values has {len(past)} layers, but the model has {len(fusion.cache_formats)}")
        shape = list(past[0][0].shape)
        if len(shape) != 4:
            raise ValueError(f"cached keys must have four axes, not shape {shape}")
        cache = cls.empty(fusion, shape[0], 0).extended(shape[axis], family.context_limit)
        for layer, (keys, values) in zip(cache, past, strict=True):
            layer.append(0, keys, values)
        return cache

    def extended(self, tokens: int, limit: int) -> "KVCache":
        """A cache with room for `tokens` more, which the caller then writes."""
        length, store = self.length + tokens, self.store
        with _claiming:
            taken, self._continued = self._continued, True
        if taken or length > store.capacity:
            store = store.copy(self.length, max(length, min(2 * length, limit)))
        return KVCache(store, length, self.token_axis, self.generating)

    def select(self, sequences: np.ndarray) -> "KVCache":
        return KVCache(
            self.store.copy(self.length, self.length + 1, sequences), self.length, self.token_axis, self.generating
        )

    @property
    def nbytes(self) -> int:
        """The bytes that its tokens take."""
        return sum(layer.nbytes for layer in self.store.layers) * self.length // self.store.capacity

    def __len__(self) -> int:
        return len(self.store.layers)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return tuple(LayerView(self, each) for each in chosen) if isinstance(chosen, range) else LayerView(self, chosen)


class LayerView(Sequence):
    """One layer's keys and values, as float tensors that are built when read."""

    def __init__(self, cache: KVCache, index: int, length: int | None = None) -> None:
        self._store, self._batch, self._token_axis = cache.store.layers[index], cache.store.batch, cache.token_axis
        self._heads = cache.store.heads
        self.length = cache.length if length is None else length

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        chosen = range(2)[index]
        if isinstance(chosen, range):
            return tuple(self[each] for each in chosen)
        return to_tensor(np.array(self._store.read(self.length)[chosen].swapaxes(2, self._token_axis), order="C"))

    def append(self, start: int, keys: paddle.Tensor, values: paddle.Tensor) -> None:
        """Stores the tokens from `start` on, out of tensors that hold all tokens."""
        arrays = [to_array(part, "the cache", integers=False).swapaxes(2, self._token_axis) for part in (keys, values)]
        expected = self._batch, self._heads, max(self.length, arrays[0].shape[2]), self._store.head_dim
        if {array.shape for array in arrays} != {expected}:
            raise ValueError(f"cached keys and values of shapes {keys.shape} and {values.shape} do not fit this model")
        self._store.write(start, *(array[:, :, start:] for array in arrays))
