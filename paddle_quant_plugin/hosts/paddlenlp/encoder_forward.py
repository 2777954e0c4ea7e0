"""Stands in for the forward method of the layer that holds an encoder's blocks."""

from typing import Any

import numpy as np
from paddle.nn import Layer

from ...nn.fused.encoder import Packing, encode
from ...nn.state import fusion_of
from ...nn.tensors import to_array, to_tensor
from ..calls import has_users_forward, route_of
from .encoder_calls import EncoderCall


def encoder_forward(encoder: Layer, *args: Any, **kwargs: Any) -> object:
    fusion = fusion_of(encoder)
    if has_users_forward(fusion, encoder):
        return type(encoder).forward(encoder, *args, **kwargs)
    call = EncoderCall(encoder, *args, **kwargs)

    route = route_of(fusion, call.options, {"return_dict"}, call.hidden)
    if route.stack is None:
        fusion.note_path(route.obstacle)
        return type(encoder).forward(encoder, *args, **kwargs)
    hidden = to_array(call.hidden, "the encoder's input", integers=False)
    if hidden.ndim != 3 or not hidden.size:
        raise ValueError(f"the encoder's input must have shape [batch, tokens, width], not {list(hidden.shape)}")
    visible = call.visible_tokens()
    penalties = None
    if visible is None:
        visible = np.ones(hidden.shape[:2], bool)
        penalties = call.penalties()

    packing = Packing(visible)
    rows = encode(fusion.transformer, route.stack, packing.pack(hidden), packing, penalties)
    fusion.note_path(None)
    return call.result(to_tensor(packing.unpack(fusion.transformer.final_norm(rows))))
