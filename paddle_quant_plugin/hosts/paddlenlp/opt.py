"""OPT on the fused path. It calls its cache `cache`, and counts positions by its mask."""

from typing import Any

from paddle.nn import Layer
from paddlenlp.transformers.opt.modeling import MultiHeadAttention

from ...nn.fused.calls import Arguments, by_name, has_users_forward
from ...nn.fused.decoder import Tokens, positions_without_padding
from ...nn.fused.decoder_forward import run_decoder
from ...nn.fused.fusion import Fusion, fusion_of
from ...nn.fused.kv_cache import KVCache
from ...nn.tensors import to_array, to_tensor_like


def opt_forward(base: Layer, *args: Any, **kwargs: Any) -> object:
    if has_users_forward(fusion_of(base), base):
        return type(base).forward(base, *args, **kwargs)
    call = by_name(base, args, kwargs)
    call["past_key_values"] = call.pop("cache")
    call["use_cache"] = bool(call["use_cache"])
    call["position_ids"] = None
    given = call["input_ids"] if call["inputs_embeds"] is None else call["inputs_embeds"]
    mask = call["attention_mask"]
    if mask is not None and given is not None and mask.ndim == 2:
        positions = positions_without_padding(to_array(mask, "attention_mask") != 0)
        call["position_ids"] = to_tensor_like(positions[:, -given.shape[1] :], mask)
    return run_decoder(base, call, _layer_by_layer)


def _layer_by_layer(base: Layer, fusion: Fusion, call: Arguments, tokens: Tokens) -> object:
    past = call.pop("past_key_values")
    if isinstance(past, KVCache):
        past = [MultiHeadAttention.Cache(*layer) for layer in past]
    return type(base).forward(base, **call | {"cache": past, "position_ids": None})
