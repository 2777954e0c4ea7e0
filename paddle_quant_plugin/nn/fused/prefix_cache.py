"""The cache of a model's latest text, which a chat's next turn begins with."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...kernels.interface import Stack
from .kv_cache import KVCache
from .transformer import TransformerInputs

_FEWEST_SHARED = 16  # tokens that are worth checking

Read = tuple[np.ndarray, KVCache]


class _Kept(NamedTuple):
    stack: Stack
    text: TransformerInputs
    cache: KVCache


class PrefixCache:
    """It holds one at most, and whoever takes it has it alone. Copies and pickles start without."""

    def __init__(self) -> None:
        self._kept: dict[None, _Kept] = {}  # a dict, since `pop` is atomic

    def __reduce__(self) -> tuple[type, tuple]:
        return PrefixCache, ()

    def keep(self, stack: Stack, text: TransformerInputs, cache: KVCache) -> None:
        """The cache holds the start of the text."""
        self._kept[None] = _Kept(stack, text, cache)

    def read(
        self, stack: Stack, prompt: TransformerInputs, read_on: Callable[[TransformerInputs, KVCache], Read]
    ) -> Read | None:
        """Has `read_on` read what is new in the prompt. None if too little of it is in the cache.

        Weights can be overwritten in place, which nothing reports. So the last shared token is read again, and must
        leave the same keys and values in the last layer.
        """
        kept = self._kept.pop(None, None)
        if kept is None or kept.stack is not stack:
            return None
        shared = _shared_length(kept.text, prompt, kept.cache.length)
        if shared < _FEWEST_SHARED:
            return None
        before = kept.cache.store.layers[-1].bytes_at(shared - 1)
        hidden, cache = read_on(prompt, kept.cache.start(shared - 1))
        return (hidden, cache) if cache.store.layers[-1].bytes_at(shared - 1) == before else None


def _shared_length(one: TransformerInputs, other: TransformerInputs, most: int) -> int:
    length = min(one.length, other.length, most)
    has_same_token = (one.hidden[0, :length] == other.hidden[0, :length]).all(-1)
    has_same_position = (one.positions[..., :length] == other.positions[..., :length]).reshape(-1, length).all(0)
    is_shared = has_same_token & has_same_position
    return length if is_shared.all() else int(is_shared.argmin())
