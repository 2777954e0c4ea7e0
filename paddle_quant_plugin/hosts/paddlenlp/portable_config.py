"""A PaddleNLP config in Hugging Face's terms, for other engines."""

from typing import Any

from paddle.nn import Layer
from paddlenlp.transformers import PretrainedConfig

from ...nn.fused.transformer import Transformer
from .hugging_face_config import ON_LLAMAS_LAYERS

_SAME_IN_BOTH = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_theta",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
)


def _rotary_scaling(config: PretrainedConfig) -> dict[str, Any] | None:
    kind = getattr(config, "rope_scaling_type", None)
    if kind:
        return {"rope_type": kind.replace("dynamic_ntk", "dynamic"), "factor": float(config.rope_scaling_factor)}
    return getattr(config, "rope_scaling", None) if config.model_type in ON_LLAMAS_LAYERS else None


def portable_config(model: Layer, transformer: Transformer | None) -> dict[str, Any]:
    """What the fused block computes is taken over what the config says, some of which the host ignores."""
    config = model.config
    settings = {name: getattr(config, name) for name in _SAME_IN_BOTH if hasattr(config, name)}
    settings["architectures"] = [type(model).__name__]
    if transformer is None:
        return settings
    settings["num_key_value_heads"] = transformer.dimensions.kv_heads
    settings["head_dim"] = transformer.dimensions.head_dim
    settings["hidden_act"] = transformer.dimensions.activation.replace("gelu_tanh", "gelu_pytorch_tanh")
    if transformer.table.rotary:
        settings["rope_scaling"] = _rotary_scaling(config)
    return settings
