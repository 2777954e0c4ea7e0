"""Stands in for the forward method of an encoder's blocks."""

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from ...kernels.interface import Pass
from ...nn.state import fusion_of
from ...nn.tensors import to_array, to_tensor
from ..calls import by_name, has_users_forward, route_of
from .unread_cache import UnreadCache

_SUPPORTED = {"src", "src_mask", "return_dict"}
_MASKED = -1e4  # what the host adds to the scores of padding


def encoder_forward(encoder: Layer, *args: Any, **kwargs: Any) -> object:
    fusion = fusion_of(encoder)
    if has_users_forward(fusion, encoder):
        return type(encoder).forward(encoder, *args, **kwargs)
    call = by_name(encoder, args, kwargs)

    def layer_by_layer(obstacle: str | None) -> object:
        fusion.note_path(obstacle)
        return type(encoder).forward(encoder, *args, **kwargs)

    route = route_of(fusion, call, _SUPPORTED, call["src"])
    if route.stack is None:
        return layer_by_layer(route.obstacle)
    hidden = to_array(call["src"], "the encoder's input", integers=False)
    batch, tokens = hidden.shape[:2]
    visible = _visible_tokens(call["src_mask"], batch, tokens)
    if visible is None:
        return layer_by_layer("the attention mask does more than hide padding")

    cache = route.stack.new_cache(fusion.cache_formats, batch, tokens, transient=True)
    output = to_tensor(route.stack.run(Pass(hidden, cache, mask=visible)))
    fusion.note_path(None)
    present = None
    if getattr(encoder, "_use_cache", False):  # the host passes this argument as an attribute
        present = UnreadCache(partial(_host_cache, encoder, call["src"], call["src_mask"]))
    if call.get("return_dict"):
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, past_key_values=present)
    return output if present is None else (output, present)


def _host_cache(encoder: Layer, hidden: paddle.Tensor, mask: paddle.Tensor | None) -> tuple:
    encoder._use_cache = True
    _, cache = type(encoder).forward(encoder, hidden, mask)
    return cache


def _visible_tokens(mask: paddle.Tensor | None, batch: int, tokens: int) -> np.ndarray | None:
    """None for a mask that says more than which tokens are padding."""
    if mask is None:
        return np.ones((batch, tokens), bool)
    values = to_array(mask, "attention_mask")
    if values.shape != (batch, 1, 1, tokens):
        return None
    values = values.reshape(batch, tokens)
    if values.dtype.kind != "f":
        return values != 0
    visible = values == 0
    return visible if (visible | (values <= _MASKED)).all() else None
