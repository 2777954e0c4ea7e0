"""Stands in for a decoder's forward method, on the fused or the layer-by-layer path."""

from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from . import decoder
from .calls import by_name, unsupported
from .fusion import Fusion
from .kv_cache import KVCache, LayerView
from .tensors import to_array, to_tensor

_DECODER_ARGUMENTS = {
    "input_ids",
    "inputs_embeds",
    "position_ids",
    "attention_mask",
    "past_key_values",
    "use_cache",
    "return_dict",
}


def _read_tokens(fusion: Fusion, call: dict[str, Any], past: int) -> decoder.Tokens:
    ids, embeds, positions, mask = (
        call[name] for name in ("input_ids", "inputs_embeds", "position_ids", "attention_mask")
    )
    if (ids is None) == (embeds is None):
        raise ValueError("pass either input_ids or inputs_embeds")
    values = to_array(ids, "input_ids", True) if embeds is None else to_array(embeds, "inputs_embeds", False)
    trailing = () if embeds is None else (fusion.family.model.config.hidden_size,)
    if values.ndim < 2 or values.shape[2:] != trailing or not values.size:
        raise ValueError(f"the input must have shape {['batch', 'tokens', *trailing]}, not {list(values.shape)}")
    tokens = decoder.Tokens(values, past, None if positions is None else to_array(positions, "position_ids", True))
    if mask is not None and (array := to_array(mask, "attention_mask")).ndim <= 2:
        tokens.mask = array != 0
    return tokens


def decoder_forward(base: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    fusion: Fusion = base._fusion
    family, call = fusion.family, by_name(base, args, kwargs)
    for name in ("use_cache", "return_dict", "output_attentions", "output_hidden_states"):
        if call[name] is None:
            call[name] = getattr(base.config, name)
    past = call["past_key_values"] = (
        call["past_key_values"] if call["past_key_values"] and call["past_key_values"][0] is not None else None
    )
    if isinstance(past, KVCache):
        cached = past.length
    else:
        cached = past[0][0].shape[family.architecture.cache_token_axis] if past else 0
    tokens = _read_tokens(fusion, call, cached)
    stack = unsupported(call, _DECODER_ARGUMENTS, call["inputs_embeds"]) or fusion.stack()
    if call["attention_mask"] is not None and tokens.mask is None:
        stack = "the attention mask has more than two axes"
    if isinstance(stack, str):
        fusion.note_slow_path(stack)
        return _layer_by_layer(base, call, tokens)

    transient = past is None and not call["use_cache"]
    hidden, cache = decoder.run(
        family, stack, tokens, _own_cache(fusion, past, tokens, transient), chunked=not transient
    )
    output, present = to_tensor(hidden), cache if call["use_cache"] else None
    if call["return_dict"]:
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, past_key_values=present)
    if present is None:
        return output if family.architecture.bare_output else (output,)
    return output, present


def _own_cache(fusion: Fusion, past: Any, tokens: decoder.Tokens, transient: bool = False) -> KVCache:
    batch, count = tokens.values.shape[:2]
    if past is None:
        return KVCache.empty(fusion, batch, min(count, fusion.family.context_limit), transient=transient)
    cache = past if isinstance(past, KVCache) else KVCache.of(fusion, past)
    store, family = cache.store, fusion.family
    if (len(cache), store.batch, store.heads, store.head_dim) != (
        len(fusion.cache_formats),
        batch,
        family.kv_heads,
        family.head_dim,
    ):
        raise ValueError("past_key_values was made for another model or batch size")
    return cache


def _layer_by_layer(base: paddle.nn.Layer, call: dict[str, Any], tokens: decoder.Tokens) -> Any:
    fusion, past = base._fusion, call["past_key_values"]
    # Left alone, most families restart the positions at zero after a cache.
    call["position_ids"] = to_tensor(tokens.checked_positions(fusion.family).astype(np.int64))
    if not (fusion.int8_cache and call["use_cache"]):
        if isinstance(past, KVCache):
            call["past_key_values"] = tuple(map(tuple, past)) if past.length else None
        return type(base).forward(base, **call)
    cache = _own_cache(fusion, past, tokens).extended(tokens.values.shape[1], fusion.family.context_limit)
    call["past_key_values"] = [LayerView(cache, index, tokens.past) for index in range(len(cache))]
    output = type(base).forward(base, **call)
    if call["return_dict"]:
        output["past_key_values"] = cache
        return output
    return output[0], cache, *output[2:]


def caching_attention(attention: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    """Moves the new keys and values into the int8 cache at once, so that only one layer's are ever float."""
    output = type(attention).forward(attention, *args, **kwargs)
    past = next((value for value in (*args, *kwargs.values()) if isinstance(value, LayerView)), None)
    if past is None:
        return output
    past.append(past.length, *output[-1])
    return *output[:-1], past
