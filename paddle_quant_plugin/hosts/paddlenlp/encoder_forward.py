"""How the layer that holds an encoder's blocks is called, and what it returns. The families differ in both."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from ...nn.fused.calls import by_name, has_users_forward, only_hides_padding, route_of
from ...nn.fused.encoder import Packing, encode
from ...nn.fused.fusion import fusion_of
from ...nn.fused.lazy_tuple import LazyTuple
from ...nn.tensors import to_array, to_tensor

_MASKED = -1e4  # what the host adds to the scores of padding, or more
_HIDDEN_BY_PADDLE = np.float32(1e9)


class EncoderCall:
    """Every family passes the hidden states first, and the mask second. `options` are the other arguments."""

    def __init__(self, encoder: Layer, /, *args: Any, **kwargs: Any) -> None:
        self._encoder = encoder
        arguments = by_name(encoder, args, kwargs)
        hidden_name, mask_name, *option_names = arguments
        self.hidden: paddle.Tensor = arguments[hidden_name]
        self.mask: paddle.Tensor | None = arguments[mask_name]
        self.options = {name: arguments[name] for name in option_names}
        self._converts_mask = mask_name == "src_mask"  # Paddle's own layers take ones and zeros too

    def visible_tokens(self) -> np.ndarray | None:
        """bool [batch, tokens]. None for a mask that says more than which tokens are padding."""
        batch, tokens = self.hidden.shape[:2]
        if self.mask is None:
            return np.ones((batch, tokens), bool)
        values = to_array(self.mask, "attention_mask")
        if values.shape != (batch, 1, 1, tokens):
            return None
        values = values.reshape(batch, tokens)
        if values.dtype.kind != "f" and self._converts_mask:
            return values != 0 if only_hides_padding(values) else None
        penalties = values.astype(np.float64) - values.max(1, keepdims=True)
        visible = penalties == 0
        return visible if (visible | (penalties <= _MASKED)).all() else None

    def penalties(self) -> np.ndarray:
        """What the host adds to the scores for any mask, as float32 [batch, heads or 1, tokens, tokens]."""
        batch, tokens = self.hidden.shape[:2]
        values = to_array(self.mask, "attention_mask")
        penalties = values.astype(np.float32)
        if values.dtype.kind != "f" and self._converts_mask:
            penalties = (penalties - 1) * _HIDDEN_BY_PADDLE
        heads = values.shape[-3] if values.ndim > 2 else 1
        try:
            return np.ascontiguousarray(np.broadcast_to(penalties, (batch, heads, tokens, tokens)))
        except ValueError:
            shape = list(values.shape)
            raise ValueError(f"an attention_mask of shape {shape} does not fit {batch} × {tokens} tokens") from None

    def result(self, output: paddle.Tensor) -> object:
        """What the host returns if its blocks end in this `output`. It computes any other part once that is read."""
        kind = type(self._encoder).__name__
        if kind == "MPNetEncoder":
            return _EveryLayer.ending_in(output, lambda: self._by_host()[0]), LazyTuple(lambda: self._by_host()[1])
        present = None
        if getattr(self._encoder, "_use_cache", False):  # the host passes this argument as an attribute
            present = LazyTuple(self._host_cache)
        if self.options.get("return_dict"):
            return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, past_key_values=present)
        if present is not None:
            return output, present
        return (output,) if kind == "XLMRobertaEncoder" else output

    def _by_host(self) -> Any:
        return type(self._encoder).forward(self._encoder, self.hidden, self.mask)

    def _host_cache(self) -> tuple:
        self._encoder._use_cache = True
        _, cache = self._by_host()
        return cache


class _EveryLayer(LazyTuple):
    """MPNet lists the output of every layer, and reads the last."""

    _last: paddle.Tensor

    @classmethod
    def ending_in(cls, last: paddle.Tensor, compute_all: Callable[[], list]) -> "_EveryLayer":
        outputs = cls(compute_all)
        outputs._last = last
        return outputs

    def __getitem__(self, index: Any) -> Any:
        return self._last if index == -1 else super().__getitem__(index)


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
