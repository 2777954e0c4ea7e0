"""What Hugging Face's decoders have, and PaddleNLP's attention layers lack: a head size of their own, and a window."""

from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer, Linear
from paddlenlp.transformers import PretrainedConfig, PretrainedModel
from paddlenlp.transformers.deberta.modeling import DebertaEncoder
from paddlenlp.transformers.deberta_v2.modeling import DebertaV2Encoder
from paddlenlp.transformers.llama.modeling import LlamaAttention
from paddlenlp.transformers.mistral.modeling import MistralAttention
from paddlenlp.transformers.qwen2.modeling import Qwen2Attention

from ..nn.tensors import TokenIds, flat_ids, to_array, to_tensor_like


def attention_layers(model: PretrainedModel) -> list[Layer]:
    """Those of the families that this module knows."""
    kinds = LlamaAttention | MistralAttention | Qwen2Attention
    return [layer for layer in model.sublayers() if isinstance(layer, kinds)]


def resize_heads(model: PretrainedModel) -> None:
    """The host's constructors divide the width among the heads, but its forward passes take any `head_dim`."""
    head_dim = getattr(model.config, "head_dim", None)
    for attention in attention_layers(model):
        if head_dim and head_dim != attention.head_dim:
            _resize(attention, head_dim, model.config)


def _resize(attention: Layer, head_dim: int, config: PretrainedConfig) -> None:
    attention.head_dim = head_dim
    queries = attention.num_heads * head_dim
    keys = attention.num_key_value_heads * head_dim
    widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "qkv_proj": queries + 2 * keys}
    for name, outputs in widths.items():
        if name in attention._sub_layers:
            has_bias = getattr(attention, name).bias is not None
            setattr(attention, name, Linear(config.hidden_size, outputs, bias_attr=None if has_bias else False))
    attention.o_proj = Linear(queries, config.hidden_size, bias_attr=False)
    if isinstance(attention, LlamaAttention):
        attention._init_rope()
    else:
        attention.rotary_emb = type(attention.rotary_emb)(head_dim, config.max_position_embeddings, config.rope_theta)


def windows(config: PretrainedConfig) -> list[int | None]:
    """How many tokens each block sees in transformers. None is all of them."""
    count = config.num_hidden_layers
    window = getattr(config, "sliding_window", None)
    family = type(config).model_type
    if not window or window >= config.max_position_embeddings:
        return [None] * count
    if family == "mistral":
        return [window] * count
    if family not in ("qwen2", "qwen3") or not config.use_sliding_window:
        return [None] * count
    if getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in config.layer_types]
    return [window if index >= config.max_window_layers else None for index in range(count)]


def within_window(mask: paddle.Tensor | None, window: int | None, queries: int, past: int) -> paddle.Tensor | None:
    """The host's additive mask [batch, 1, queries, keys], with the keys outside each query's window hidden too."""
    if window is None:
        return mask
    distances = paddle.arange(past, past + queries)[:, None] - paddle.arange(past + queries)
    is_outside = paddle.logical_or(distances < 0, distances >= window)
    if mask is None:
        raise ValueError("a sliding window needs the attention mask, which this config or environment turns off")
    lowest = paddle.finfo(mask.dtype).min
    return paddle.where(is_outside, paddle.full_like(mask, lowest), mask)


class WindowedQwen2Attention(Qwen2Attention):
    window: int | None

    def forward(self, hidden: paddle.Tensor, positions: Any, past: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        mask = within_window(mask, self.window, hidden.shape[1], 0 if past is None else past[0].shape[1])
        return super().forward(hidden, positions, past, mask, *args, **kwargs)


class WindowedMistralAttention(MistralAttention):
    window: int | None

    def forward(self, hidden_states: paddle.Tensor, attention_mask: Any, past_key_value: Any, **kwargs: Any) -> Any:
        past = 0 if past_key_value is None else past_key_value[0].shape[2]
        mask = within_window(attention_mask, self.window, hidden_states.shape[1], past)
        return super().forward(hidden_states, attention_mask=mask, past_key_value=past_key_value, **kwargs)


_WINDOWED = {Qwen2Attention: WindowedQwen2Attention, MistralAttention: WindowedMistralAttention}


def slide_windows(model: PretrainedModel) -> None:
    layers = attention_layers(model)
    if not (layers and any(windows(model.config))):
        return
    for attention, window in zip(layers, windows(model.config), strict=True):
        attention.__class__ = _WINDOWED.get(type(attention), type(attention))
        attention.window = window


class _HidesKeysOnly:
    def get_attention_mask(self, attention_mask: paddle.Tensor) -> paddle.Tensor:
        if attention_mask.ndim == 2:
            attention_mask = attention_mask.unsqueeze(1) * paddle.ones_like(attention_mask).unsqueeze(2)
        return attention_mask.unsqueeze(1) if attention_mask.ndim == 3 else attention_mask


class PaddedDebertaEncoder(_HidesKeysOnly, DebertaEncoder):
    pass


class PaddedDebertaV2Encoder(_HidesKeysOnly, DebertaV2Encoder):
    pass


_MENDED = {DebertaEncoder: PaddedDebertaEncoder, DebertaV2Encoder: PaddedDebertaV2Encoder}


def mend_padding(layer: Layer) -> None:
    """Does nothing to any other layer. A class, unlike a method on the instance, also reaches training and exports."""
    if type(layer) in _MENDED:
        layer.__class__ = _MENDED[type(layer)]


def marks_padding(pad_token_id: int | None, eos_token_id: TokenIds) -> bool:
    """A token that also ends a text cannot be told from padding."""
    return pad_token_id is not None and pad_token_id not in flat_ids(eos_token_id)


def prepare_attention_mask_for_generation(
    model: Layer, input_ids: paddle.Tensor, pad_token_id: int | None, eos_token_id: TokenIds
) -> paddle.Tensor:
    """The host builds a four-axis mask here, which its own decoders then fail on."""
    ids = to_array(input_ids, "input_ids", integers=True)
    visible = ids != pad_token_id if marks_padding(pad_token_id, eos_token_id) else np.ones(ids.shape)
    return to_tensor_like(visible.astype(np.int64), input_ids)
