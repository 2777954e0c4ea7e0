"""Model classes for Qwen3 and dense ERNIE 4.5, which PaddleNLP lacks. Both are its Llama with other attention layers.

We load their weights ourselves, in float too, because PaddleNLP's conversion of tensor names would skip Qwen3's q and k
norms. This module is imported with PaddleNLP, so it must stay light.
"""

import copy
import functools
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import paddle
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM, LlamaModel, PretrainedModel
from paddlenlp.transformers.llama import modeling as llama

from ...errors import QuantizationError
from .attention import (
    add_sliding_windows,
    find_attention_layers,
    mask_outside_window,
    prepare_attention_mask_for_generation,
    resize_heads,
)

if TYPE_CHECKING:
    from ...checkpoints.weight_files import Weights

# The defaults in transformers for a setting that a config leaves out.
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


class Qwen3ErnieAttention(llama.LlamaAttention):
    """Llama's attention with Qwen3's norms of queries and keys and its sliding window, or ERNIE's interleaved RoPE."""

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
        queries = self._apply_rope(queries, cosines, sines)
        keys = self._apply_rope(keys, cosines, sines)
        if past is not None:
            keys = paddle.concat([past[0], keys], axis=1)
            values = paddle.concat([past[1], values], axis=1)

        attended = llama.scaled_dot_product_attention(
            queries,
            self.config,
            llama.repeat_kv(keys, self.num_key_value_groups),
            llama.repeat_kv(values, self.num_key_value_groups),
            mask_outside_window(mask, self.window, hidden.shape[1], past_length),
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

    def _apply_rope(self, heads: paddle.Tensor, cosines: paddle.Tensor, sines: paddle.Tensor) -> paddle.Tensor:
        if not self.interleaved_rope:
            return heads * cosines + llama.rotate_half(heads) * sines
        half = self.head_dim // 2
        cosines = cosines[..., :half]
        sines = sines[..., :half]
        even = heads[..., 0::2]
        odd = heads[..., 1::2]
        return paddle.stack([even * cosines - odd * sines, odd * cosines + even * sines], -1).reshape(heads.shape)


def _replace_attention(base: LlamaModel) -> None:
    """Turns the attention layers of a newly built Llama into those of its config's family."""
    config = base.config
    if config.fuse_attention_qkv:
        raise ValueError(f"fuse_attention_qkv is not supported for {config.model_type}")
    resize_heads(base)
    for layer in find_attention_layers(base):
        layer.__class__ = Qwen3ErnieAttention
        layer.interleaved_rope = isinstance(config, Ernie4_5Config)
        if isinstance(config, Qwen3Config):
            norm_config = copy.copy(config)
            norm_config.hidden_size = layer.head_dim
            layer.q_norm = llama.LlamaRMSNorm(norm_config)
            layer.k_norm = llama.LlamaRMSNorm(norm_config)
    add_sliding_windows(base)


class _BaseModel(LlamaModel):
    """The base model, without an LM head, of both families."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        _replace_attention(self)

    @functools.wraps(LlamaModel.forward)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Continues the positions after a KV cache, where PaddleNLP's Llama would start at 0 again."""
        call = inspect.signature(super().forward).bind(*args, **kwargs)
        given = call.arguments
        past = given.get("past_key_values")
        if given.get("position_ids") is None and past and past[0] is not None:
            tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
            batch, count = tokens.shape[:2]
            given["position_ids"] = paddle.arange(count).expand([batch, count]) + past[0][0].shape[1]
        return super().forward(*call.args, **call.kwargs)


class _CausalLM(LlamaForCausalLM):
    """The language model of both families."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.llama.__class__ = self.base_model_class
        _replace_attention(self.llama)

    prepare_attention_mask_for_generation = prepare_attention_mask_for_generation


class Qwen3Model(_BaseModel):
    config_class = Qwen3Config


class Qwen3ForCausalLM(_CausalLM):
    config_class = Qwen3Config
    base_model_class = Qwen3Model


class Ernie4_5Model(_BaseModel):
    config_class = Ernie4_5Config


class Ernie4_5ForCausalLM(_CausalLM):
    config_class = Ernie4_5Config
    base_model_class = Ernie4_5Model


# Each model type's classes, by the Auto class that returns them.
AUTO_CLASSES: dict[str, dict[str, type[PretrainedModel]]] = {
    "qwen3": {"AutoModel": Qwen3Model, "AutoModelForCausalLM": Qwen3ForCausalLM},
    "ernie4_5": {"AutoModel": Ernie4_5Model, "AutoModelForCausalLM": Ernie4_5ForCausalLM},
}
CLASSES = {each.__name__: each for classes in AUTO_CLASSES.values() for each in classes.values()}
CLASSES |= {"Ernie4_5_Model": Ernie4_5Model, "Ernie4_5_ForCausalLM": Ernie4_5ForCausalLM}  # as Baidu names them


def rename_ernie_tensors(weights: "Weights", config: Mapping[str, Any]) -> None:
    """Gives ERNIE 4.5's tensors Llama's names.

    Baidu's checkpoints prefix them with `ernie.`, and some fuse projections, which are split here.
    """
    if config.get("model_type") != Ernie4_5Config.model_type:
        return
    kv_heads = config.get("num_key_value_heads", _ERNIE_DEFAULTS["num_key_value_heads"])
    shares: dict[str, dict[str, Any]] = {
        "qkv_proj": {"q": config.get("num_attention_heads"), "k": kv_heads, "v": kv_heads},
        "up_gate_proj": {"gate": 1, "up": 1},
    }
    axis = 0 if weights.framework == "pt" else 1
    tensors = {}
    for key, stored in weights.tensors.items():
        key = key.removeprefix("ernie.")
        layer = key.removesuffix(".weight").rpartition(".")[2]
        if layer not in shares or len(stored.shape) != 2:
            tensors[key] = stored
            continue
        for name, part in zip(shares[layer], stored.split(list(shares[layer].values()), axis), strict=True):
            tensors[key.replace(layer, f"{name}_proj")] = part
    weights.tensors = tensors


def mixture_of_experts_error(name: str) -> QuantizationError:
    return QuantizationError(
        f"{name!r} is a mixture of experts, which PaddleNLP has no class for. paddle-quant-plugin supplies classes "
        "for the dense Qwen3 and ERNIE 4.5 alone."
    )


def is_our_class(model_class: type) -> bool:
    """Returns whether this is one of the model classes in this module, or a subclass of one."""
    return issubclass(model_class, _BaseModel | _CausalLM)
