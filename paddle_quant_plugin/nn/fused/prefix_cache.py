"""The prefix cache: the KV cache of a model's latest text, which a chat's next turn begins with."""

from collections.abc import Callable

import numpy as np

from ...kernels.interface import Stack
from .kv_cache import KVCache
from .transformer import TransformerInputs

_MIN_SHARED_TOKENS = 16  # a shorter prefix is not worth checking

Prefill = tuple[np.ndarray, KVCache]  # a prompt's final hidden states, and its cache


class PrefixCache:
    """The KV cache of the latest finished request. Whoever takes it has it alone. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._entry: dict[None, tuple[Stack, TransformerInputs, KVCache]] = {}  # a dict, since `pop` is atomic

    def __reduce__(self) -> tuple[type, tuple]:
        return PrefixCache, ()

    def store(self, stack: Stack, text: TransformerInputs, cache: KVCache) -> None:
        """Keeps the cache that `stack` computed for the start of the text, in place of any earlier one."""
        self._entry[None] = (stack, text, cache)

    def prefill(
        self, stack: Stack, prompt: TransformerInputs, prefill_rest: Callable[[TransformerInputs, KVCache], Prefill]
    ) -> Prefill | None:
        """Has `prefill_rest` run what is new in the prompt. Returns None if too little of it is in the cache.

        Weights can be overwritten in place, which nothing reports. So the last shared token is run again, and must
        leave the same keys and values in the last layer.
        """
        entry = self._entry.pop(None, None)
        if entry is None or entry[0] is not stack:
            return None
        _, text, cache = entry
        length = min(text.length, prompt.length, cache.length)
        has_same_token = (text.hidden[0, :length] == prompt.hidden[0, :length]).all(-1)
        has_same_position = (text.positions[..., :length] == prompt.positions[..., :length]).reshape(-1, length).all(0)
        is_shared = has_same_token & has_same_position
        shared = length if is_shared.all() else int(is_shared.argmin())
        if shared < _MIN_SHARED_TOKENS:
            return None
        before = cache.store.layers[-1].bytes_at(shared - 1)
        hidden, cache = prefill_rest(prompt, cache.truncate(shared - 1))
        return (hidden, cache) if cache.store.layers[-1].bytes_at(shared - 1) == before else None
