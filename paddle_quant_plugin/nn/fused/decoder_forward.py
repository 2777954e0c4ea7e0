"""Replaces a decoder's `forward`. Each call takes the fused path if it can, and else runs layer by layer."""

import contextlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
from paddle.nn import Layer

from ...context import set_context
from ..surgery import override, sublayer
from ..tensors import to_array, to_tensor, to_tensor_like
from . import calls, decoder
from .calls import Arguments
from .decoder import Tokens
from .fusion import Fusion, Route, fusion_of
from .kv_cache import CacheLayer, HostCache, KVCache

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


def install_decoder(fusion: Fusion, forward: Callable, generate_methods: Iterable[Callable]) -> None:
    """Puts the fused path behind a decoder's `forward` and, if the model has a head, behind parts of `generate`.

    Args:
        forward: `decoder_forward`, or a function that ends in it.
        generate_methods: Each replaces the model's method of the same name, unless a user has written that.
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
    """Temporarily has a fused decoder return a prompt's last position alone, which spares the head the others."""
    return set_context(_is_generating, True)


def decoder_forward(base: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces the `forward` of a decoder's base model whose arguments have Llama's names."""
    if calls.has_users_forward(fusion_of(base), base):
        return type(base).forward(base, *args, **kwargs)
    return run_decoder(base, calls.by_name(base, args, kwargs), _run_layer_by_layer)


def run_decoder(
    base: Layer, call: Arguments, layer_by_layer: Callable[[Layer, Fusion, Arguments, Tokens], object]
) -> object:
    """Runs a call on the fused path, or else through `layer_by_layer`. `call` has the arguments under Llama's names."""
    fusion = fusion_of(base)
    calls.fill_from_config(base, call, _FROM_CONFIG)
    if not call["past_key_values"] or call["past_key_values"][0] is None:  # a host may pass a tuple of Nones
        call["past_key_values"] = None
    past = call["past_key_values"]
    route = calls.route_of(fusion, call, _SUPPORTED, call["inputs_embeds"])
    tokens = _read_tokens(base, call, for_kernels=route.stack is not None)
    if past is not None:
        token_axis = fusion.transformer.table.cache_token_axis
        tokens.past = past.length if isinstance(past, KVCache) else past[0][0].shape[token_axis]
    if call["attention_mask"] is not None and tokens.mask is None:
        route = Route(obstacle="the attention mask does more than hide padding")
    fusion.note_path(route.obstacle)
    if route.stack is None:
        return layer_by_layer(base, fusion, call, tokens)

    transient = past is None and not call["use_cache"]
    cache = _prepare_cache(fusion, past, tokens, transient)
    hidden, cache = decoder.run(fusion.transformer, route.stack, tokens, cache, chunked=not transient)
    output = to_tensor(hidden)
    present = cache if call["use_cache"] else None
    if call["return_dict"]:
        return fusion.transformer.output_class(last_hidden_state=output, past_key_values=present)
    if present is not None:
        return output, present
    return output if fusion.transformer.table.bare_output else (output,)


def _read_tokens(base: Layer, call: Arguments, for_kernels: bool) -> Tokens:
    """Checks a call's tensors, and returns them as arrays. A mask that says more than padding is left out."""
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

    tokens = Tokens(values)
    if call["position_ids"] is not None:
        tokens.positions = to_array(call["position_ids"], "position_ids", integers=True)
    if call["attention_mask"] is not None:
        mask = to_array(call["attention_mask"], "attention_mask")
        tokens.mask = mask != 0 if mask.ndim <= 2 and calls.only_hides_padding(mask) else None
    return tokens


def _prepare_cache(fusion: Fusion, past: HostCache | None, tokens: Tokens, transient: bool = False) -> KVCache:
    """Returns the `KVCache` that a call continues: a new one, its own, or a copy of one in the host's form."""
    batch, count = tokens.values.shape[:2]
    dimensions = fusion.transformer.dimensions
    if past is None:
        return KVCache.empty(fusion, batch, min(count, dimensions.context_limit), _is_generating.get(), transient)
    cache = past if isinstance(past, KVCache) else KVCache.from_host(fusion, past)
    shape = (len(cache), cache.store.batch, cache.store.heads, cache.store.head_dim)
    if shape != (fusion.block_count, batch, dimensions.kv_heads, dimensions.head_dim):
        raise ValueError("past_key_values was made for another model or batch size")
    return cache


def _run_layer_by_layer(base: Layer, fusion: Fusion, call: Arguments, tokens: Tokens) -> object:
    """Calls the host's own `forward`, with the positions and the cache that the fused path would use."""
    past = call["past_key_values"]
    limit = fusion.transformer.dimensions.context_limit
    positions = tokens.checked_positions(fusion.transformer.dimensions)
    given = call["input_ids"] if call["inputs_embeds"] is None else call["inputs_embeds"]
    # Left alone, most families restart the positions at zero after a cache.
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
    """Runs an attention layer, and moves its new keys and values into the int8 cache, so only one layer's are float."""
    output = type(attention).forward(attention, *args, **kwargs)
    past = next((value for value in (*args, *kwargs.values()) if isinstance(value, CacheLayer)), None)
    if past is None:
        return output
    *others, (keys, values) = output
    past.append(past.length, keys, values)
    return *others, past
