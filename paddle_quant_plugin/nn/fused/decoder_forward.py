"""Stands in for a decoder's forward method, on the fused or the layer-by-layer path."""

import contextlib
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
from paddle.nn import Layer

from ...context import set_context
from ..surgery import override, sublayer
from ..tensors import to_array, to_tensor, to_tensor_like
from . import decoder
from .calls import (
    Arguments,
    by_name,
    fill_from_config,
    has_users_forward,
    is_users_method,
    only_hides_padding,
    route_of,
)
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
            override(sublayer(block, transformer.table.attention), "forward", caching_attention)
    if "lm_head" in transformer.model._sub_layers:
        for method in generate_methods:
            if not is_users_method(transformer, method.__name__):
                fusion.override(transformer.model, method.__name__, method)


def generating() -> contextlib.AbstractContextManager[None]:
    """Meanwhile, a fused decoder gives the last position of a prompt alone, and so spares the head the others."""
    return set_context(_is_generating, True)


def decoder_forward(base: Layer, *args: Any, **kwargs: Any) -> object:
    if has_users_forward(fusion_of(base), base):
        return type(base).forward(base, *args, **kwargs)
    return run_decoder(base, by_name(base, args, kwargs), _layer_by_layer)


def run_decoder(
    base: Layer, call: Arguments, layer_by_layer: Callable[[Layer, Fusion, Arguments, Tokens], object]
) -> object:
    """`call` has the arguments under Llama's names."""
    fusion = fusion_of(base)
    call = _completed(base, call)
    past = call["past_key_values"]
    route = route_of(fusion, call, _SUPPORTED, call["inputs_embeds"])
    tokens = _read_tokens(base, call, _cached_length(fusion, past), for_kernels=route.stack is not None)
    if call["attention_mask"] is not None and tokens.mask is None:
        route = Route(obstacle="the attention mask does more than hide padding")
    fusion.note_path(route.obstacle)
    if route.stack is None:
        return layer_by_layer(base, fusion, call, tokens)

    transient = past is None and not call["use_cache"]
    cache = _own_cache(fusion, past, tokens, transient)
    hidden, cache = decoder.run(fusion.transformer, route.stack, tokens, cache, chunked=not transient)
    output = to_tensor(hidden)
    present = cache if call["use_cache"] else None
    if call["return_dict"]:
        return fusion.transformer.output_class(last_hidden_state=output, past_key_values=present)
    if present is not None:
        return output, present
    return output if fusion.transformer.table.bare_output else (output,)


def _completed(base: Layer, call: Arguments) -> Arguments:
    """With the config's defaults, and None for a cache of Nones."""
    fill_from_config(base, call, _FROM_CONFIG)
    past = call["past_key_values"]
    if not past or past[0] is None:
        call["past_key_values"] = None
    return call


def _cached_length(fusion: Fusion, past: HostCache | None) -> int:
    if past is None:
        return 0
    if isinstance(past, KVCache):
        return past.length
    first_keys = past[0][0]
    return first_keys.shape[fusion.transformer.table.cache_token_axis]


def _read_tokens(base: Layer, call: Arguments, past: int, for_kernels: bool) -> Tokens:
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

    tokens = Tokens(values, past)
    if call["position_ids"] is not None:
        tokens.positions = to_array(call["position_ids"], "position_ids", integers=True)
    if call["attention_mask"] is not None:
        mask = to_array(call["attention_mask"], "attention_mask")
        tokens.mask = mask != 0 if mask.ndim <= 2 and only_hides_padding(mask) else None
    return tokens


def _own_cache(fusion: Fusion, past: HostCache | None, tokens: Tokens, transient: bool = False) -> KVCache:
    batch, count = tokens.values.shape[:2]
    dimensions = fusion.transformer.dimensions
    if past is None:
        return KVCache.empty(fusion, batch, min(count, dimensions.context_limit), _is_generating.get(), transient)
    cache = past if isinstance(past, KVCache) else KVCache.of(fusion, past)
    shape = (len(cache), cache.store.batch, cache.store.heads, cache.store.head_dim)
    if shape != (fusion.block_count, batch, dimensions.kv_heads, dimensions.head_dim):
        raise ValueError("past_key_values was made for another model or batch size")
    return cache


def _layer_by_layer(base: Layer, fusion: Fusion, call: Arguments, tokens: Tokens) -> object:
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

    cache = _own_cache(fusion, past, tokens).extended(tokens.values.shape[1], limit)
    call["past_key_values"] = [CacheLayer(cache, index, tokens.past) for index in range(len(cache))]
    output = type(base).forward(base, **call)
    if call["return_dict"]:
        output["past_key_values"] = cache
        return output
    hidden, _float_cache, *others = output
    return hidden, cache, *others


def caching_attention(attention: Layer, *args: Any, **kwargs: Any) -> object:
    """Moves the new keys and values into the int8 cache at once, so that only one layer's are ever float."""
    output = type(attention).forward(attention, *args, **kwargs)
    past = next((value for value in (*args, *kwargs.values()) if isinstance(value, CacheLayer)), None)
    if past is None:
        return output
    *others, (keys, values) = output
    past.append(past.length, keys, values)
    return *others, past
