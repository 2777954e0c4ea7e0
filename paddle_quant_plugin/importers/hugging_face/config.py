"""Restates the settings of a Hugging Face config that PaddleNLP would ignore, and so run the model wrong."""

from typing import Any

import paddle
from paddle.nn import Layer
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import QuantizationError
from ...nn.fused.transformer import Transformer
from ...nn.vocabulary_head import tie_heads_to_embedding
from ..attention import mend_padding, slide_windows
from ..folder_kinds import ModelConfig

# A config has this key if its weights came in Hugging Face's layout. The model then computes what transformers does.
AS_IN_TRANSFORMERS = "computes_as_in_transformers"
LARGEST_EPSILON = 1e-3  # of Paddle's layer norm

_ENCODER_FAMILIES = ("bert", "roberta", "ernie")
ON_LLAMAS_LAYERS = ("llama", "qwen3", "ernie4_5")
_ROTARY_FAMILIES = (*ON_LLAMAS_LAYERS, "qwen2", "mistral", "gemma")
_LLAMA_SCALINGS = ("llama3", "linear", "dynamic")
_GPT2_MLP_RATIO = 4
_GPT2_END_TOKEN = 50256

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


def in_host_terms(config: ModelConfig) -> ModelConfig:
    """Returns a copy that PaddleNLP reads as Hugging Face would. A setting that has no counterpart is refused."""
    try:
        return _translate(dict(config))
    except QuantizationError:
        raise
    except (TypeError, ValueError, KeyError) as error:
        raise QuantizationError(f"The model's config is damaged ({error!r}). Download or copy it again.") from None


def _translate(config: ModelConfig) -> ModelConfig:
    family = config.get("model_type")
    if family == "gpt2" and "n_embd" in config and not config.get("n_inner"):
        config["n_inner"] = _GPT2_MLP_RATIO * config["n_embd"]
    if family == "distilbert" and "activation" in config:
        config.setdefault("hidden_act", config["activation"])

    positions = config.get("position_embedding_type") or "absolute"
    if family in _ENCODER_FAMILIES and positions != "absolute":
        raise QuantizationError(
            f"The config's position_embedding_type is {positions}, which PaddleNLP lacks, so it would run wrong."
        )

    rope = rope_section(config)
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
    if family in _ROTARY_FAMILIES:
        config |= _rotary_scaling(family, rope)
    return config


def rope_section(config: ModelConfig) -> dict[str, Any]:
    return dict(config.get("rope_parameters") or config.get("rope_scaling") or {})


def _rotary_scaling(family: str, rope: dict[str, Any]) -> ModelConfig:
    """PaddleNLP's settings for Hugging Face's `rope` section."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return {}
    if family not in ON_LLAMAS_LAYERS or kind not in _LLAMA_SCALINGS:
        raise QuantizationError(
            f"PaddleNLP has no {kind} rotary scaling for {family}, which the config's rope_scaling or rope_parameters "
            "asks for. If it only extends the trained context, remove it from a copy of config.json."
        )
    if kind == "llama3":
        return {"rope_scaling": rope | {"rope_type": kind}}
    return {
        "rope_scaling_type": "dynamic_ntk" if kind == "dynamic" else kind,
        "rope_scaling_factor": rope["factor"],
    }


def epsilon_setting(config: ModelConfig) -> str | None:
    return next((name for name in ("layer_norm_eps", "layer_norm_epsilon") if config.get(name)), None)


def mark_as_in_transformers(model: PretrainedModel, config: ModelConfig) -> None:
    """For a skeleton that was built from this Hugging Face `config`."""
    setattr(model.config, AS_IN_TRANSFORMERS, True)
    epsilon = epsilon_setting(config)
    if epsilon:
        model.config.layer_norm_eps = config[epsilon]
    if "pad_token_id" not in config and "lm_head" in model._sub_layers:
        model.config.pad_token_id = None  # the host's default is 0, an ordinary token in most vocabularies
    compute_as_in_transformers(model)


def compute_as_in_transformers(model: PretrainedModel) -> None:
    """Does nothing unless its config is marked."""
    if not getattr(model.config, AS_IN_TRANSFORMERS, False):
        return
    if model.config.tie_word_embeddings:
        tie_heads_to_embedding(model)
    slide_windows(model)
    epsilon = getattr(model.config, "layer_norm_eps", None)
    for layer in model.sublayers():
        mend_padding(layer)
        if isinstance(layer, paddle.nn.Embedding):
            layer._padding_idx = None  # Paddle looks up zeros for it, and PyTorch the stored row
        elif isinstance(layer, paddle.nn.LayerNorm) and epsilon:
            layer._epsilon = epsilon  # some families ignore their config's


def takes_tokenizers_pad_id(model: PretrainedModel) -> bool:
    """Whether transformers computes nothing with its config's pad id, which may then be wrong unnoticed."""
    is_marked = getattr(model.config, AS_IN_TRANSFORMERS, False)
    return is_marked and type(model.config).model_type in ("bert", "ernie", "electra", "distilbert")


def set_pad_id(model: PretrainedModel, pad_id: int) -> None:
    """PaddleNLP hides this token in a call without a mask, as Taskflow makes."""
    model.config.pad_token_id = pad_id
    for layer in model.sublayers(include_self=True):
        if "pad_token_id" in vars(layer):
            layer.pad_token_id = pad_id


def has_invented_pad_id(config: PretrainedConfig) -> bool:
    """Whether its pad id of 0 can only be the host's default, in a config that the host has read or saved.

    GPT-2's vocabulary and those that follow it begin with "!", and end with their special tokens.
    """
    if config.pad_token_id != 0:
        return False
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id or 0]
    return config.model_type == "gpt2" or min(ends, default=0) >= _GPT2_END_TOKEN


def _portable_rotary_scaling(config: PretrainedConfig) -> dict[str, Any] | None:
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
        settings["rope_scaling"] = _portable_rotary_scaling(config)
    return settings
