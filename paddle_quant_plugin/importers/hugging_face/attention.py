"""Gives PaddleNLP's attention layers the features of Hugging Face's: any head size, a sliding window, correct masks."""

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

from ...nn.tensors import TokenIds, flatten_ids, to_array, to_tensor_like


def find_attention_layers(model: PretrainedModel) -> list[Layer]:
    """Returns the model's attention layers, if it is built on Llama, Mistral or Qwen2."""
    kinds = LlamaAttention | MistralAttention | Qwen2Attention
    return [layer for layer in model.sublayers() if isinstance(layer, kinds)]


def resize_heads(model: PretrainedModel) -> None:
    """Rebuilds the attention layers for the config's `head_dim`. PaddleNLP's constructors ignore that setting."""
    config = model.config
    head_dim = getattr(config, "head_dim", None)
    for attention in find_attention_layers(model):
        if not head_dim or head_dim == attention.head_dim:
            continue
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
            rotary_class = type(attention.rotary_emb)
            attention.rotary_emb = rotary_class(head_dim, config.max_position_embeddings, config.rope_theta)


def _list_windows(config: PretrainedConfig) -> list[int | None]:
    """Returns each block's sliding window as transformers computes it, or None for full attention."""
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


def mask_outside_window(
    mask: paddle.Tensor | None, window: int | None, queries: int, past: int
) -> paddle.Tensor | None:
    """Returns the additive mask [batch, 1, queries, keys] with the keys outside each query's window hidden too."""
    if window is None:
        return mask
    distances = paddle.arange(past, past + queries)[:, None] - paddle.arange(past + queries)
    is_outside = paddle.logical_or(distances < 0, distances >= window)
    if mask is None:
        raise ValueError("a sliding window needs the attention mask, which this config or environment turns off")
    return paddle.where(is_outside, paddle.full_like(mask, paddle.finfo(mask.dtype).min), mask)


class WindowedQwen2Attention(Qwen2Attention):
    """Qwen2's attention, in which a query sees only the last `window` keys. None means all keys."""

    window: int | None

    def forward(self, hidden: paddle.Tensor, positions: Any, past: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        mask = mask_outside_window(mask, self.window, hidden.shape[1], 0 if past is None else past[0].shape[1])
        return super().forward(hidden, positions, past, mask, *args, **kwargs)


class WindowedMistralAttention(MistralAttention):
    """Mistral's attention, in which a query sees only the last `window` keys. None means all keys."""

    window: int | None

    def forward(self, hidden_states: paddle.Tensor, attention_mask: Any, past_key_value: Any, **kwargs: Any) -> Any:
        past = 0 if past_key_value is None else past_key_value[0].shape[2]
        mask = mask_outside_window(attention_mask, self.window, hidden_states.shape[1], past)
        return super().forward(hidden_states, attention_mask=mask, past_key_value=past_key_value, **kwargs)


_WINDOWED = {Qwen2Attention: WindowedQwen2Attention, MistralAttention: WindowedMistralAttention}


def add_sliding_windows(model: PretrainedModel) -> None:
    """Gives each attention layer the window that its config asks for, and a class that honours it."""
    layers = find_attention_layers(model)
    if not (layers and any(_list_windows(model.config))):
        return
    for attention, window in zip(layers, _list_windows(model.config), strict=True):
        attention.__class__ = _WINDOWED.get(type(attention), type(attention))
        attention.window = window


class _KeyPaddingMask:
    """A mixin for DeBERTa's encoders, whose mask then hides padding as a key, and not as a query too."""

    def get_attention_mask(self, attention_mask: paddle.Tensor) -> paddle.Tensor:
        if attention_mask.ndim == 2:
            attention_mask = attention_mask.unsqueeze(1) * paddle.ones_like(attention_mask).unsqueeze(2)
        return attention_mask.unsqueeze(1) if attention_mask.ndim == 3 else attention_mask


class PaddedDebertaEncoder(_KeyPaddingMask, DebertaEncoder):
    pass


class PaddedDebertaV2Encoder(_KeyPaddingMask, DebertaV2Encoder):
    pass


_FIXED_DEBERTAS = {DebertaEncoder: PaddedDebertaEncoder, DebertaV2Encoder: PaddedDebertaV2Encoder}


def fix_deberta_mask(layer: Layer) -> None:
    """Gives a DeBERTa encoder the class with `_KeyPaddingMask`. Any other layer is left unchanged.

    The class is swapped because a method on the instance would not carry over to training and exports.
    """
    if type(layer) in _FIXED_DEBERTAS:
        layer.__class__ = _FIXED_DEBERTAS[type(layer)]


def is_distinct_pad_id(pad_token_id: int | None, eos_token_id: TokenIds) -> bool:
    """Returns whether the pad id marks padding and nothing else, that is, it is set and is no end token."""
    return pad_token_id is not None and pad_token_id not in flatten_ids(eos_token_id)


def prepare_attention_mask_for_generation(
    model: Layer, input_ids: paddle.Tensor, pad_token_id: int | None, eos_token_id: TokenIds
) -> paddle.Tensor:
    """Returns a mask [batch, tokens]. It replaces PaddleNLP's method, whose 4-D mask its own decoders fail on."""
    ids = to_array(input_ids, "input_ids", integers=True)
    visible = ids != pad_token_id if is_distinct_pad_id(pad_token_id, eos_token_id) else np.ones(ids.shape)
    return to_tensor_like(visible.astype(np.int64), input_ids)
