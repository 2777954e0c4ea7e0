"""A quantized decoder's `past_key_values` and its forward pass.

A call takes the fused path, which runs all transformer blocks in one native call, if it can. Otherwise it goes layer by
layer through the code of the host, which is PaddleNLP or PaddleX.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...context import set_context
from ...kernels.cache import CacheStore
from ...kernels.interface import Pass, Stack
from ..surgery import override, sublayer
from ..tensors import to_array, to_tensor, to_tensor_like
from . import calls
from .calls import Arguments
from .fusion import Fusion, Route, get_fusion
from .transformer import Dimensions, Transformer

HostCache = Sequence[Sequence[paddle.Tensor]]  # keys and values for each layer

_reserve_lock = threading.Lock()

_PROMPT_CHUNK = 768  # tokens a call: bounds the scratch memory, and lets Ctrl-C through
_MIN_CHUNK = 64

_SUPPORTED = {
    "input_ids",
    "inputs_embeds",
    "position_ids",
    "attention_mask",
    "past_key_values",
    "use_cache",
    "return_dict",
}
_FROM_CONFIG = ("use_cache", "return_dict", "output_attentions", "output_hidden_states")
_is_generating: ContextVar[bool] = ContextVar("is_generating", default=False)


class KVCache(Sequence):
    """An immutable KV cache that reads like the host's tuple of (keys, values) per layer.

    `reserve` returns a longer cache, which shares this cache's store and appends to it. Only the first continuation may
    share the store; any later continuation gets a copy.

    Attributes:
        length: How many tokens it holds.
        token_axis: The axis of the tokens in the tensors that the host reads from it.
        generating: If true, a forward pass that continues the cache returns only its last position's hidden states.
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
        """Returns an empty cache for a fused model, with capacity for `tokens` in each of `batch` sequences.

        A `transient` cache serves one forward pass, so its layers may share their memory.
        """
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
        """Returns a cache that is longer by `tokens`, whose keys and values the caller then writes.

        A store that must be copied gets spare capacity, up to `limit` tokens in all.
        """
        with _reserve_lock:
            is_taken = self._is_continued
            self._is_continued = True
        length = self.length + tokens
        store = self.store
        if is_taken or length > store.capacity:
            store = store.copy(self.length, max(length, min(2 * length, limit)))
        return KVCache(store, length, self.token_axis, self.generating)

    def truncate(self, length: int, generating: bool = True) -> "KVCache":
        """Returns a cache of the first `length` tokens, over the same store.

        Continuing it overwrites the later tokens, so the caller must be the store's only user.
        """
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


@dataclass
class DecoderTokens:
    """A call's new tokens, as ids [batch, tokens] or embeddings [batch, tokens, width], after `past` cached tokens."""

    values: np.ndarray
    past: int = 0
    positions: np.ndarray | None = None
    mask: np.ndarray | None = None

    def checked_positions(self, dimensions: Dimensions) -> np.ndarray:
        """Returns each token's position, as in `TransformerInputs`. Raises ValueError unless they fit the context."""
        limit = dimensions.context_limit
        batch, count = self.values.shape[:2]
        length = self.past + count
        shape = (*dimensions.position_axes, batch, count)
        check_context_length(limit, length)
        if self.mask is not None and self.mask.shape != (batch, length):
            raise ValueError(f"attention_mask must have shape {[batch, length]}, not {list(self.mask.shape)}")
        if self.positions is None:
            return np.broadcast_to(np.arange(self.past, length), shape)
        if self.positions.shape not in (shape, (1, count), (count,)):
            raise ValueError(f"position_ids must have shape {list(shape)}, not {list(self.positions.shape)}")
        if not 0 <= self.positions.min() <= self.positions.max() < limit:
            raise ValueError(f"position_ids must lie between 0 and the model's limit of {limit}")
        return np.broadcast_to(self.positions, shape)


def check_context_length(limit: int, length: int) -> None:
    """Raises ValueError if a context of this length is past the model's limit."""
    if length > limit:
        raise ValueError(f"a context of {length} tokens is past the model's limit of {limit}")


def run_fused(
    transformer: Transformer, stack: Stack, tokens: DecoderTokens, cache: KVCache, chunked: bool = True
) -> tuple[np.ndarray, KVCache]:
    """Runs tokens through the fused blocks, and returns the final hidden states and the longer cache.

    If the cache is `generating`, the hidden states cover only the last position. If `chunked` is set, a long
    prompt is prefilled in several native calls.
    """
    limit = transformer.dimensions.context_limit
    positions = tokens.checked_positions(transformer.dimensions)
    batch, count = positions.shape[-2:]
    embedded = transformer.embed_tokens(tokens.values, positions)
    rotary = transformer.rotary(positions, tokens.past + count)
    mask = None if tokens.mask is None or tokens.mask.all() else tokens.mask
    cache = cache.reserve(count, limit)

    chunk = max(_MIN_CHUNK, _PROMPT_CHUNK // batch) if chunked else count
    outputs = []
    for start in range(0, count, chunk):
        end = min(count, start + chunk)
        job = Pass(np.ascontiguousarray(embedded[:, start:end]), cache.store, tokens.past + start)
        if rotary is not None:
            job.rotary = np.ascontiguousarray(rotary[:, start:end])
        if mask is not None:
            job.mask = np.ascontiguousarray(mask[:, : tokens.past + end])
        if cache.generating:
            job.only_token = end - start - 1
        outputs.append(stack.run(job))

    hidden = outputs[-1] if cache.generating else np.concatenate(outputs, 1)
    return transformer.final_norm(hidden), cache


def positions_without_padding(visible: np.ndarray) -> np.ndarray:
    """Returns each token's position. Padding is not counted, so a padded sequence gives the same output as unpadded."""
    return np.maximum(visible.cumsum(-1) - 1, 0)


def install_decoder(fusion: Fusion, forward: Callable, generate_methods: Iterable[Callable]) -> None:
    """Puts the fused path behind a decoder's `forward` and, if the model has a head, behind parts of `generate`.

    Args:
        forward: `decoder_forward`, or a function that delegates to it.
        generate_methods: Each replaces the model's method of the same name, unless a user has replaced that method.
    """
    transformer = fusion.transformer
    fusion.override(transformer.base, "forward", forward)
    if fusion.has_int8_cache:
        for block in transformer.blocks:
            override(sublayer(block, transformer.table.attention), "forward", _int8_cache_attention)
    if "lm_head" in transformer.model._sub_layers:
        for method in generate_methods:
            if not calls.is_users_method(transformer, method.__name__):
                fusion.override(transformer.model, method.__name__, method)


def generating() -> contextlib.AbstractContextManager[None]:
    """Temporarily has a fused decoder return only a prompt's last position, so that the LM head skips the others."""
    return set_context(_is_generating, True)


def decoder_forward(base: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces the `forward` of a decoder's base model whose arguments have Llama's names."""
    if calls.has_users_forward(get_fusion(base), base):
        return type(base).forward(base, *args, **kwargs)
    return run_decoder(base, calls.bind_arguments(base, args, kwargs), _run_layer_by_layer)


def run_decoder(
    base: Layer, call: Arguments, layer_by_layer: Callable[[Layer, Fusion, Arguments, DecoderTokens], object]
) -> object:
    """Runs a call on the fused path, or else through `layer_by_layer`. `call` has the arguments under Llama's names."""
    fusion = get_fusion(base)
    calls.fill_from_config(base, call, _FROM_CONFIG)
    if not call["past_key_values"] or call["past_key_values"][0] is None:  # a host may pass a tuple of Nones
        call["past_key_values"] = None
    past = call["past_key_values"]
    route = calls.route_call(fusion, call, _SUPPORTED, call["inputs_embeds"])
    tokens = _read_tokens(base, call, for_kernels=route.stack is not None)
    if past is not None:
        token_axis = fusion.transformer.table.cache_token_axis
        tokens.past = past.length if isinstance(past, KVCache) else past[0][0].shape[token_axis]
    if call["attention_mask"] is not None and tokens.mask is None:
        route = Route(fallback_reason="the attention mask does more than hide padding")
    fusion.note_path(route.fallback_reason)
    if route.stack is None:
        return layer_by_layer(base, fusion, call, tokens)

    transient = past is None and not call["use_cache"]
    cache = _prepare_cache(fusion, past, tokens, transient)
    hidden, cache = run_fused(fusion.transformer, route.stack, tokens, cache, chunked=not transient)
    output = to_tensor(hidden)
    present = cache if call["use_cache"] else None
    if call["return_dict"]:
        return fusion.transformer.output_class(last_hidden_state=output, past_key_values=present)
    if present is not None:
        return output, present
    return output if fusion.transformer.table.bare_output else (output,)


def _read_tokens(base: Layer, call: Arguments, for_kernels: bool) -> DecoderTokens:
    """Checks a call's tensors, and returns them as arrays. A mask that does more than hide padding is left out."""
    if (call["input_ids"] is None) == (call["inputs_embeds"] is None):
        raise ValueError("pass either input_ids or inputs_embeds")
    if call["inputs_embeds"] is None:
        values = to_array(call["input_ids"], "input_ids", integers=True)
        token_shape: tuple[int, ...] = ()
    else:
        values = to_array(call["inputs_embeds"], "inputs_embeds", integers=False if for_kernels else None)
        token_shape = (base.config.hidden_size,)
    if values.ndim < 2 or values.shape[2:] != token_shape or not values.size:
        raise ValueError(f"the input must have shape {['batch', 'tokens', *token_shape]}, not {list(values.shape)}")

    tokens = DecoderTokens(values)
    if call["position_ids"] is not None:
        tokens.positions = to_array(call["position_ids"], "position_ids", integers=True)
    if call["attention_mask"] is not None:
        mask = to_array(call["attention_mask"], "attention_mask")
        tokens.mask = mask != 0 if mask.ndim <= 2 and calls.only_hides_padding(mask) else None
    return tokens


def _prepare_cache(fusion: Fusion, past: HostCache | None, tokens: DecoderTokens, transient: bool = False) -> KVCache:
    """Returns the `KVCache` that a call continues: a new cache, `past` itself, or a copy of `past` in our layout."""
    batch, count = tokens.values.shape[:2]
    dimensions = fusion.transformer.dimensions
    if past is None:
        return KVCache.empty(fusion, batch, min(count, dimensions.context_limit), _is_generating.get(), transient)
    cache = past if isinstance(past, KVCache) else KVCache.from_host(fusion, past)
    shape = (len(cache), cache.store.batch, cache.store.heads, cache.store.head_dim)
    if shape != (fusion.block_count, batch, dimensions.kv_heads, dimensions.head_dim):
        raise ValueError("past_key_values was made for another model or batch size")
    return cache


def _run_layer_by_layer(base: Layer, fusion: Fusion, call: Arguments, tokens: DecoderTokens) -> object:
    """Calls the host's own `forward`, with the positions and the cache that the fused path would use."""
    past = call["past_key_values"]
    limit = fusion.transformer.dimensions.context_limit
    positions = tokens.checked_positions(fusion.transformer.dimensions)
    given = call["input_ids"] if call["inputs_embeds"] is None else call["inputs_embeds"]
    # Without position ids, most model families restart the positions at zero after a cache.
    call["position_ids"] = to_tensor_like(np.array(positions, np.int64, order="C"), given)
    if not (fusion.has_int8_cache and call["use_cache"]):
        if isinstance(past, KVCache):
            call["past_key_values"] = tuple(map(tuple, past)) if past.length else None
        return type(base).forward(base, **call)

    cache = _prepare_cache(fusion, past, tokens).reserve(tokens.values.shape[1], limit)
    call["past_key_values"] = [CacheLayer(cache, index, tokens.past) for index in range(len(cache))]
    output = type(base).forward(base, **call)
    if call["return_dict"]:
        output["past_key_values"] = cache
        return output
    hidden, _float_cache, *others = output
    return hidden, cache, *others


def _int8_cache_attention(attention: Layer, *args: Any, **kwargs: Any) -> object:
    """Runs the host's attention layer, and moves its new keys and values into the int8 cache.

    So only one layer's keys and values exist in float at a time.
    """
    output = type(attention).forward(attention, *args, **kwargs)
    past = next((value for value in (*args, *kwargs.values()) if isinstance(value, CacheLayer)), None)
    if past is None:
        return output
    *others, (keys, values) = output
    past.append(past.length, keys, values)
    return *others, past
