"""The forward methods that stand in for the host's, and choose between the fused and the layer-by-layer path."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from ..kernels.interface import Pass
from . import decoder
from .fusion import Fusion
from .kv_cache import KVCache, LayerView
from .tensors import to_array, to_tensor

_log = logging.getLogger(__name__)
_DECODER_ARGUMENTS = {
    "input_ids",
    "inputs_embeds",
    "position_ids",
    "attention_mask",
    "past_key_values",
    "use_cache",
    "return_dict",
}
_ENCODER_ARGUMENTS = {"src", "src_mask", "return_dict"}
_MASKED = -1e4  # what the host adds to the scores of padding


@functools.cache
def _parameters(method: Callable) -> dict[str, Any]:
    named = list(inspect.signature(method).parameters.values())[1:]
    return {each.name: each.default for each in named if each.kind is each.POSITIONAL_OR_KEYWORD}


def _by_name(layer: paddle.nn.Layer, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _parameters(type(layer).forward)
    if len(args) > len(defaults) or kwargs.keys() & set(list(defaults)[: len(args)]):
        raise TypeError(f"{type(layer).__name__}.forward got too many arguments, or one of them twice")
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _unsupported(call: dict[str, Any], supported: set[str], inputs: Any) -> str | None:
    for name, value in call.items():
        if name not in supported and value is not None and value is not False:
            return f"the call asks for {name}"
    return (
        "the input needs gradients"
        if inputs is not None and paddle.is_grad_enabled() and not inputs.stop_gradient
        else None
    )


def note_slow_path(fusion: Fusion, reason: str) -> None:
    if reason not in fusion.noted:
        fusion.noted.add(reason)
        _log.warning("The quantized model runs layer by layer, which is slower, because %s.", reason)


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
    family, call = fusion.family, _by_name(base, args, kwargs)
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
    stack = _unsupported(call, _DECODER_ARGUMENTS, call["inputs_embeds"]) or fusion.stack()
    if call["attention_mask"] is not None and tokens.mask is None:
        stack = "the attention mask has more than two axes"
    if isinstance(stack, str):
        note_slow_path(fusion, stack)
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


def encoder_forward(encoder: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    fusion: Fusion = encoder._fusion
    call = _by_name(encoder, args, kwargs)
    stack = (
        _unsupported(call | {"use_cache": getattr(encoder, "_use_cache", None)}, _ENCODER_ARGUMENTS, call["src"])
        or fusion.stack()
    )
    if not isinstance(stack, str):
        hidden = to_array(call["src"], "the encoder's input", False)
        mask = _padding_mask(call["src_mask"], hidden.shape[:2])
        if mask is not None:
            cache = stack.new_cache(fusion.cache_formats, len(hidden), hidden.shape[1], transient=True)
            stack.run(Pass(hidden, cache, mask=mask))
            output = to_tensor(hidden)
            return (
                BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output)
                if call.get("return_dict")
                else output
            )
        stack = "the attention mask does more than hide padding"
    note_slow_path(fusion, stack)
    return type(encoder).forward(encoder, *args, **kwargs)


def _padding_mask(mask: paddle.Tensor | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Which tokens are visible, or None for a mask that says anything else."""
    if mask is None:
        return np.ones(shape, bool)
    values = to_array(mask, "attention_mask")
    if values.shape != (shape[0], 1, 1, shape[1]):
        return None
    values = values.reshape(shape)
    if values.dtype.kind != "f":
        return values != 0
    return values == 0 if ((values == 0) | (values <= _MASKED)).all() else None
