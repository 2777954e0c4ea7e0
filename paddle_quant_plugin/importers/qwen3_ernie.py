"""Qwen3 and dense ERNIE 4.5, which PaddleNLP has no classes for. Both are its Llama with another attention.

Their weights are read by us, in float too: the host's table of names would leave Qwen3's further norms unread.
"""

import copy
import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, PretrainedModel
from paddlenlp.transformers.llama import modeling as llama

from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import Weights
from ..errors import QuantizationError
from .attention import (
    attention_layers,
    prepare_attention_mask_for_generation,
    resize_heads,
    slide_windows,
    within_window,
)

# What transformers takes for a setting that a config leaves out.
_QWEN3_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "pad_token_id": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_ERNIE_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


class Qwen3Config(LlamaConfig):
    model_type = "qwen3"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**_QWEN3_DEFAULTS | settings)


class Ernie4_5Config(LlamaConfig):
    model_type = "ernie4_5"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**_ERNIE_DEFAULTS | settings)


class Attention(llama.LlamaAttention):
    """Qwen3 normalizes each query and key. ERNIE's rotary embedding turns each even element with the next."""

    window: int | None = None
    interleaved_rope = False

    def forward(
        self,
        hidden: paddle.Tensor,
        positions: paddle.Tensor,
        past: Any,
        mask: paddle.Tensor | None,
        output_attentions: bool = False,
        use_cache: bool = False,
        *_alibi: object,
        attn_mask_startend_row_indices: paddle.Tensor | None = None,
        **_for_accelerators: object,
    ) -> Any:
        by_head = [0, 0, -1, self.head_dim]
        queries, keys, values = (layer(hidden).reshape(by_head) for layer in (self.q_proj, self.k_proj, self.v_proj))
        if "q_norm" in self._sub_layers:
            queries = self.q_norm(queries)
            keys = self.k_norm(keys)

        past_length = 0 if past is None else past[0].shape[1]
        length = max(past_length + hidden.shape[1], int(positions.max()) + 1)
        cosines, sines = (table[0][positions] for table in self.rotary_emb(values, seq_len=length))
        queries = self._turned(queries, cosines, sines)
        keys = self._turned(keys, cosines, sines)
        if past is not None:
            keys = paddle.concat([past[0], keys], axis=1)
            values = paddle.concat([past[1], values], axis=1)

        attended = llama.scaled_dot_product_attention(
            queries,
            self.config,
            llama.repeat_kv(keys, self.num_key_value_groups),
            llama.repeat_kv(values, self.num_key_value_groups),
            within_window(mask, self.window, hidden.shape[1], past_length),
            output_attentions,
            attn_mask_startend_row_indices=attn_mask_startend_row_indices,
        )
        extras: list[object] = []
        if output_attentions:
            attended, *extras = attended
        if use_cache:
            extras.append((keys, values))
        output = self.o_proj(attended)
        return (output, *extras) if extras else output

    def _turned(self, heads: paddle.Tensor, cosines: paddle.Tensor, sines: paddle.Tensor) -> paddle.Tensor:
        if not self.interleaved_rope:
            return heads * cosines + llama.rotate_half(heads) * sines
        half = self.head_dim // 2
        cosines = cosines[..., :half]
        sines = sines[..., :half]
        even = heads[..., 0::2]
        odd = heads[..., 1::2]
        return paddle.stack([even * cosines - odd * sines, odd * cosines + even * sines], -1).reshape(heads.shape)


def _refit(base: LlamaModel) -> None:
    config = base.config
    if config.fuse_attention_qkv:
        raise ValueError(f"fuse_attention_qkv is not supported for {config.model_type}")
    resize_heads(base)
    for attention in attention_layers(base):
        attention.__class__ = Attention
        attention.interleaved_rope = isinstance(config, Ernie4_5Config)
        if isinstance(config, Qwen3Config):
            of_a_head = copy.copy(config)
            of_a_head.hidden_size = attention.head_dim
            attention.q_norm = llama.LlamaRMSNorm(of_a_head)
            attention.k_norm = llama.LlamaRMSNorm(of_a_head)
    slide_windows(base)


class _Base(LlamaModel):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        _refit(self)

    @functools.wraps(LlamaModel.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """After a cache, the host's positions would start at 0 again."""
        call = inspect.signature(super().forward).bind(*args, **kwargs)
        given = call.arguments
        past = given.get("past_key_values")
        if given.get("position_ids") is None and past and past[0] is not None:
            tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
            batch, count = tokens.shape[:2]
            given["position_ids"] = paddle.arange(count).expand([batch, count]) + past[0][0].shape[1]
        return super().forward(*call.args, **call.kwargs)


class _ForCausalLM(LlamaForCausalLM):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.llama.__class__ = self.base_model_class
        _refit(self.llama)

    prepare_attention_mask_for_generation = prepare_attention_mask_for_generation


class Qwen3Model(_Base):
    config_class = Qwen3Config


class Qwen3ForCausalLM(_ForCausalLM):
    config_class = Qwen3Config
    base_model_class = Qwen3Model


class Ernie4_5Model(_Base):
    config_class = Ernie4_5Config


class Ernie4_5ForCausalLM(_ForCausalLM):
    config_class = Ernie4_5Config
    base_model_class = Ernie4_5Model


class _Family(NamedTuple):
    """Its classes, under the names of the Auto classes that give them."""

    AutoModel: type[PretrainedModel]
    AutoModelForCausalLM: type[PretrainedModel]


FAMILIES = {"qwen3": _Family(Qwen3Model, Qwen3ForCausalLM), "ernie4_5": _Family(Ernie4_5Model, Ernie4_5ForCausalLM)}
CLASSES = {each.__name__: each for family in FAMILIES.values() for each in family}
CLASSES |= {"Ernie4_5_Model": Ernie4_5Model, "Ernie4_5_ForCausalLM": Ernie4_5ForCausalLM}  # as Baidu names them


def with_llamas_names(weights: Weights, config: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Baidu's own editions of ERNIE 4.5 keep their tensors under `ernie.`, and some join the projections."""
    if config.get("model_type") != Ernie4_5Config.model_type:
        return weights.tensors
    settings = _ERNIE_DEFAULTS | dict(config)
    heads = [settings.get("num_attention_heads"), *[settings["num_key_value_heads"]] * 2]
    shares: dict[str, dict[str, Any]] = {
        "qkv_proj": dict(zip("qkv", heads, strict=True)),
        "up_gate_proj": {"gate": 1, "up": 1},
    }
    tensors = {}
    for key, stored in weights.tensors.items():
        key = re.sub(r"^ernie\.", "", key)
        joined = key.removesuffix(".weight").rpartition(".")[2]
        if joined not in shares or len(stored.shape) != 2:
            tensors[key] = stored
            continue
        axis = 0 if weights.framework == "pt" else 1
        for name, part in zip(shares[joined], stored.split(list(shares[joined].values()), axis), strict=True):
            tensors[key.replace(joined, f"{name}_proj")] = part
    return tensors


def no_experts(name: str) -> QuantizationError:
    return QuantizationError(
        f"{name!r} is a mixture of experts, which PaddleNLP has no class for. paddle-quant-plugin supplies classes "
        "for the dense Qwen3 and ERNIE 4.5 alone."
    )


def is_our_class(model_class: type) -> bool:
    return issubclass(model_class, _Base | _ForCausalLM)
