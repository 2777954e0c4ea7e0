"""Replacements for `forward` that only some PaddleNLP families need: OPT, T5, and classifiers built on a decoder."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.nn import Dropout, Layer
from paddlenlp.transformers.activations import NewGELUActivation
from paddlenlp.transformers.opt.modeling import MultiHeadAttention
from paddlenlp.transformers.t5.modeling import T5LayerNorm

from ... import plugins
from ...context import set_context
from ...importers.hugging_face.config import has_invented_pad_id
from ...kernels.operands import Norm
from ...nn.fused.calls import Arguments, bind_arguments, bind_positional, has_users_forward
from ...nn.fused.change_detection import is_users_function
from ...nn.fused.decoder import DecoderTokens, KVCache, positions_without_padding, run_decoder
from ...nn.fused.fusion import Fusion, get_fusion
from ...nn.surgery import original_method, override, users_instance_method
from ...nn.tensors import cached_operand, is_dense, to_array, to_tensor, to_tensor_like, view
from .transformer import HOST_PACKAGES

_last_positions: ContextVar[np.ndarray | None] = ContextVar("last_positions", default=None)


def opt_forward(base: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces OPT's `forward`, to run it on the fused path (all transformer blocks in one native call).

    The arguments are translated to Llama's: OPT names its KV cache `cache`, and derives the positions from its mask.
    """
    if has_users_forward(get_fusion(base), base):
        return type(base).forward(base, *args, **kwargs)
    call = bind_arguments(base, args, kwargs)
    call["past_key_values"] = call.pop("cache")
    call["use_cache"] = bool(call["use_cache"])
    call["position_ids"] = None
    given = call["input_ids"] if call["inputs_embeds"] is None else call["inputs_embeds"]
    mask = call["attention_mask"]
    if mask is not None and given is not None and mask.ndim == 2:
        positions = positions_without_padding(to_array(mask, "attention_mask") != 0)
        call["position_ids"] = to_tensor_like(positions[:, -given.shape[1] :], mask)
    return run_decoder(base, call, _run_opt_unfused)


def _run_opt_unfused(base: Layer, fusion: Fusion, call: Arguments, tokens: DecoderTokens) -> object:
    """Runs PaddleNLP's own `forward` layer by layer, for a call that the fused path cannot serve."""
    past = call.pop("past_key_values")
    if isinstance(past, KVCache):
        past = [MultiHeadAttention.Cache(*layer) for layer in past]
    return type(base).forward(base, **call | {"cache": past, "position_ids": None})


def speed_up_t5(model: Layer) -> None:
    """Replaces the `forward` of T5's norms, GELUs and dropouts with cheaper ones. Other models are left unchanged.

    T5's decoder runs layer by layer, so per-operator overhead dominates a token's time. A norm and a GELU now take one
    operator each, and a dropout takes none in eval mode.
    """
    layers = model.sublayers()
    if not any(type(layer) is T5LayerNorm for layer in layers):
        return
    forwards: dict[type, Callable] = {T5LayerNorm: _t5_norm, NewGELUActivation: _gelu, Dropout: _dropout}
    for layer in layers:
        forward = forwards.get(type(layer))
        if forward and not (
            users_instance_method(layer, "forward") or is_users_function(type(layer).forward, HOST_PACKAGES)
        ):
            override(layer, "forward", forward)


def _t5_norm(layer: Layer, hidden: paddle.Tensor) -> paddle.Tensor:
    """Computes T5's RMS norm in one call of our kernels.

    With gradients on, or without a kernel, PaddleNLP's code runs.
    """
    normalize = plugins.kernels()._normalize
    if paddle.is_grad_enabled() or not (normalize and is_dense(hidden) and is_dense(layer.weight)):
        return T5LayerNorm.forward(layer, hidden)
    return to_tensor(normalize(cached_operand(layer, _make_norm_operand, layer.variance_epsilon), hidden.numpy()))


def _make_norm_operand(layer: Layer) -> Norm:
    return Norm(view(layer.weight), None, centered=False, epsilon=layer.variance_epsilon)


def _gelu(layer: Layer, input: paddle.Tensor) -> paddle.Tensor:
    return paddle.nn.functional.gelu(input, approximate=True)


def _dropout(layer: Layer, input: paddle.Tensor) -> paddle.Tensor:
    return Dropout.forward(layer, input) if layer.training else input


def classify_by_last_token(model: Layer) -> None:
    """Makes a decoder's classifier score the same token as in transformers: the last one that is not padding.

    PaddleNLP counts tokens to find it, and GPT counts by its end token, so most kinds of padding mislead it.
    """
    override(model, "forward", _classifier_forward)
    override(model.score, "forward", _score_last_token)


def _classifier_forward(model: Layer, *args: Any, **options: Any) -> Any:
    """Runs the classifier's own `forward`, after recording each row's last position for `_score_last_token`."""
    input_ids = args[0] if args else options.get("input_ids")
    mask = (bind_positional(model, args) | options).get("attention_mask")
    with set_context(_last_positions, None if input_ids is None else _find_last_positions(model, input_ids, mask)):
        return original_method(model, "forward")(*args, **options)


def _find_last_positions(model: Layer, input_ids: paddle.Tensor, mask: paddle.Tensor | None) -> np.ndarray:
    """Returns the index of each row's last token that is not padding: by the pad id, or else by the mask."""
    ids = to_array(input_ids, "input_ids", integers=True)
    if model.config.pad_token_id is not None and not has_invented_pad_id(model.config):
        is_text = ids != model.config.pad_token_id
    elif mask is not None and mask.ndim == 2:
        is_text = to_array(mask, "attention_mask") != 0
    else:
        is_text = np.ones(ids.shape, bool)
    return (np.arange(ids.shape[-1]) * is_text).argmax(-1)


def _score_last_token(layer: Layer, hidden: paddle.Tensor) -> paddle.Tensor:
    """Returns the last token's scores at every position, so that it does not matter which one PaddleNLP reads."""
    score = original_method(layer, "forward")
    positions = _last_positions.get()
    if positions is None:
        return score(hidden)
    last = hidden[to_tensor_like(np.arange(len(positions)), hidden), to_tensor_like(positions, hidden)]
    return score(last.unsqueeze(1)).tile([1, hidden.shape[1], 1])
