"""Makes a PaddleNLP model compute what transformers does for a Hugging Face config, or refuses that config.

PaddleNLP ignores many of these settings without a word. Comparing a quantized model with the float model cannot reveal
that, since both would be wrong alike.
"""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from typing import Any

import paddle
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import QuantizationError
from ...nn.fused.transformer import Transformer
from ...nn.surgery import tensor_aliases
from ...nn.vocabulary_head import HEAD, tie_heads_to_embedding
from ..folder_kinds import ModelConfig
from .attention import add_sliding_windows, fix_deberta_mask
from .families import FAMILIES, IRRELEVANT_SETTINGS, Family

_log = logging.getLogger(__name__)

# A config has this key if its weights came in Hugging Face's layout. The model then computes what transformers does.
AS_IN_TRANSFORMERS = "computes_as_in_transformers"

_MAX_EPSILON = 1e-3  # Paddle's layer norm takes no larger one
_GPT2_MLP_RATIO = 4
_GPT2_END_TOKEN = 50256
_LLAMA_FAMILIES = ("llama", "qwen3", "ernie4_5")
_ROTARY_FAMILIES = (*_LLAMA_FAMILIES, "qwen2", "mistral", "gemma")
_T5_FAMILIES = ("t5", "mt5")
_T5_ACTIVATIONS = {"relu": "relu", "gated-gelu": "gelu_new", "gated-silu": "silu"}

_IRRELEVANT_NAME = re.compile(r"^_|drop|_token_ids?$|^unsloth|^transformers\.js")
# An unknown setting is usually a tool's harmless note. But with one of these words in its name, it may affect outputs.
_RELEVANT_NAME = re.compile(
    r"att(n|ention)|rope|rotary|alibi|window|position|embed|norm|bias|(^|_)act|scal(e|ing|ar)|multiplier|cap(ping)?$|"
    r"clip|clamp|logit|residual|expert|moe|(^|_)q?kv?_|layer|head"
)
_ROPE_SETTINGS = (
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
)
# These have the same name and meaning in both libraries.
# An export's config is in this version's terms. Without one, transformers 4.57 gives wrong advice about the tokenizer.
_CONFIG_VERSION = "4.57.0"
_SHARED_SETTINGS = (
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
    "type_vocab_size",
    "layer_norm_eps",
    "problem_type",
    # These name a reranker's activation.
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)


@contextlib.contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except QuantizationError:
        raise
    except (TypeError, ValueError, KeyError) as error:
        raise QuantizationError(f"The model's config is damaged ({error!r}). Download or copy it again.") from None


@_explaining_damage()
def translate_config(config: ModelConfig) -> ModelConfig:
    """Returns a copy of the config that PaddleNLP reads as transformers would.

    A setting that PaddleNLP lacks is refused.
    """
    config = dict(config)
    family = config.get("model_type")
    if family == "gpt2" and "n_embd" in config and not config.get("n_inner"):
        config["n_inner"] = _GPT2_MLP_RATIO * config["n_embd"]
    if family == "distilbert" and "activation" in config:
        config.setdefault("hidden_act", config["activation"])

    positions = config.get("position_embedding_type") or "absolute"
    if family in ("bert", "roberta", "ernie") and positions != "absolute":
        raise QuantizationError(
            f"The config's position_embedding_type is {positions}, which PaddleNLP lacks, so it would run wrong."
        )

    rope = _read_rope(config)
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if family not in _ROTARY_FAMILIES or scaling == "default":
        return config
    if family not in _LLAMA_FAMILIES or scaling not in ("llama3", "linear", "dynamic"):
        raise QuantizationError(
            f"PaddleNLP has no {scaling} rotary scaling for {family}, which the config's rope_scaling or "
            "rope_parameters asks for. If it only extends the trained context, remove it from a copy of config.json."
        )
    if scaling == "llama3":
        return config | {"rope_scaling": rope | {"rope_type": scaling}}
    host_scaling = "dynamic_ntk" if scaling == "dynamic" else scaling
    return config | {"rope_scaling_type": host_scaling, "rope_scaling_factor": rope["factor"]}


def _read_rope(config: ModelConfig) -> dict[str, Any]:
    return dict(config.get("rope_parameters") or config.get("rope_scaling") or {})


def _find_epsilon_name(config: ModelConfig) -> str | None:
    return next((name for name in ("layer_norm_eps", "layer_norm_epsilon") if config.get(name)), None)


def to_hugging_face_config(model: PretrainedModel, transformer: Transformer | None) -> dict[str, Any]:
    """Returns the model's config in Hugging Face's terms.

    `transformer` describes the model's blocks as they were built. Its dimensions override the config's values, some of
    which PaddleNLP ignores.
    """
    config = model.config
    settings = {name: getattr(config, name) for name in _SHARED_SETTINGS if hasattr(config, name)}
    settings["architectures"] = [type(model).__name__]
    settings["transformers_version"] = _CONFIG_VERSION
    if transformer is None:
        return settings
    settings["num_key_value_heads"] = transformer.dimensions.kv_heads
    settings["head_dim"] = transformer.dimensions.head_dim
    settings["hidden_act"] = transformer.dimensions.activation.replace("gelu_tanh", "gelu_pytorch_tanh")
    if transformer.table.rotary and getattr(config, "rope_scaling_type", None):
        scaling = config.rope_scaling_type.replace("dynamic_ntk", "dynamic")
        settings["rope_scaling"] = {"rope_type": scaling, "factor": float(config.rope_scaling_factor)}
    elif transformer.table.rotary:
        settings["rope_scaling"] = (
            getattr(config, "rope_scaling", None) if config.model_type in _LLAMA_FAMILIES else None
        )
    return settings


def mark_as_in_transformers(model: PretrainedModel, config: ModelConfig) -> None:
    """Marks a model as built from this Hugging Face `config`, and makes it compute what transformers does."""
    setattr(model.config, AS_IN_TRANSFORMERS, True)
    epsilon = _find_epsilon_name(config)
    if epsilon:
        model.config.layer_norm_eps = config[epsilon]
    if "pad_token_id" not in config and "lm_head" in model._sub_layers:
        model.config.pad_token_id = None  # PaddleNLP's default is 0, an ordinary token in most vocabularies
    compute_as_in_transformers(model)


def compute_as_in_transformers(model: PretrainedModel) -> None:
    """Changes the layers in which PaddleNLP differs from transformers, if the model's config is marked for that."""
    if not getattr(model.config, AS_IN_TRANSFORMERS, False):
        return
    if model.config.tie_word_embeddings:
        tie_heads_to_embedding(model)
    add_sliding_windows(model)
    epsilon = getattr(model.config, "layer_norm_eps", None)
    for layer in model.sublayers():
        fix_deberta_mask(layer)
        if isinstance(layer, paddle.nn.Embedding):
            layer._padding_idx = None  # for the pad id Paddle returns zeros, but PyTorch the stored row
        elif isinstance(layer, paddle.nn.LayerNorm) and epsilon:
            layer._epsilon = epsilon  # some families ignore their config's epsilon


def may_have_wrong_pad_id(config: PretrainedConfig) -> bool:
    """Returns whether a wrong pad id could go unnoticed in this config, since transformers does not use it."""
    is_marked = getattr(config, AS_IN_TRANSFORMERS, False)
    return is_marked and type(config).model_type in ("bert", "ernie", "electra", "distilbert")


def has_invented_pad_id(config: PretrainedConfig) -> bool:
    """Returns whether a pad id of 0 can only be the default that PaddleNLP filled in when it read the config.

    GPT-2's vocabulary and those derived from it have "!" at id 0, and their special tokens at the end.
    """
    if config.pad_token_id != 0:
        return False
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id or 0]
    return config.model_type == "gpt2" or min(ends, default=0) >= _GPT2_END_TOKEN


def decides_computation(name: str) -> bool:
    """Returns whether a setting of this name bears on the model's output for an input that the model accepts."""
    is_irrelevant = name == "max_position_embeddings" or name in IRRELEVANT_SETTINGS or _IRRELEVANT_NAME.search(name)
    return bool(_RELEVANT_NAME.search(name)) and not is_irrelevant


def check_settings(config: ModelConfig, config_class: type[PretrainedConfig]) -> None:
    """Raises unless every setting of a Hugging Face config is one that we implement as transformers does.

    `config_class` belongs to the model class to be built, which need not be the one that the config names.
    """
    model_type = {"gpt": "gpt2"}.get(config_class.model_type, config_class.model_type)
    model_type = model_type if model_type in FAMILIES else model_type.replace("_", "-")
    family = _find_family(config.get("model_type") or model_type)
    with _explaining_damage():
        for name, values in (*family.limited.items(), *_find_family(model_type).limited.items()):
            if name in config and config[name] not in values:
                computed = " or ".join(json.dumps(value) for value in values if value is not None)
                raise _setting_error(name, config[name], f"on Paddle, this family is computed only with {computed}")
        _check_dependent_settings(config, model_type)

    if config.get("auto_map"):
        _log.warning("The model's own code, which its auto_map names, is not run: it is computed as its model_type.")
    known = {*family.free, *family.limited, *IRRELEVANT_SETTINGS, *config_class().to_dict()}
    for name, value in config.items():
        if value and name not in known and _RELEVANT_NAME.search(name) and not _IRRELEVANT_NAME.search(name):
            raise QuantizationError(
                f"The model's config sets {name} to {json.dumps(value, default=str)[:80]}, and "
                "paddle-quant-plugin does not know what that computes. If transformers ignores it, remove it from a "
                "copy of config.json."
            )


def _find_family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise QuantizationError(
            f"paddle-quant-plugin has no reader for Hugging Face checkpoints of the model_type {model_type!r}. "
            f"It reads {', '.join(FAMILIES)}, and any model that PaddleNLP has saved."
        )
    return FAMILIES[model_type]


def _check_dependent_settings(config: ModelConfig, model_type: str) -> None:
    """Checks the settings whose allowed values are no fixed list: RoPE's, the norms' epsilon and T5's activation."""
    for name, value in _read_rope(config).items():
        if name not in _ROPE_SETTINGS and (name, value) != ("partial_rotary_factor", 1):
            raise _setting_error(f"{name} of its rope_parameters", value, "PaddleNLP has no such setting")

    epsilon = _find_epsilon_name(config)
    if model_type in _T5_FAMILIES:
        projection = config.get("feed_forward_proj", "relu")
        implied = {"dense_act_fn": _T5_ACTIVATIONS[projection], "is_gated_act": projection.startswith("gated")}
        for name, value in implied.items():
            if config.get(name, value) != value:
                raise _setting_error(name, config[name], "PaddleNLP goes by feed_forward_proj alone")
    elif epsilon and config[epsilon] > _MAX_EPSILON:
        raise _setting_error(epsilon, config[epsilon], f"Paddle's layer norm takes at most {_MAX_EPSILON}")


def check_head(config: ModelConfig, model: PretrainedModel) -> None:
    """Raises if the model's head would compute something other than the head that transformers builds."""
    if config.get("tie_word_embeddings") is False and _has_tied_head(model):
        raise _setting_error("tie_word_embeddings", False, f"PaddleNLP's {type(model).__name__} always ties its head")
    if "num_choices" in vars(model) and not config.get("num_choices"):
        raise QuantizationError(
            f"PaddleNLP's {type(model).__name__} takes the number of choices from num_choices, which this config "
            "lacks. Pass it to from_pretrained, or add it to a copy of config.json."
        )
    if config.get("model_type") in _T5_FAMILIES and model.can_generate():
        is_tied = model.config.tie_word_embeddings  # PaddleNLP scales the logits of a tied head, and of no other
        if is_tied and config["model_type"] == "mt5":
            raise _setting_error("tie_word_embeddings", True, "PaddleNLP then scales the logits, unlike transformers 5")
        if config.get("scale_decoder_outputs", is_tied) != is_tied:
            reason = "PaddleNLP goes by tie_word_embeddings alone"
            raise _setting_error("scale_decoder_outputs", config["scale_decoder_outputs"], reason)


def _has_tied_head(model: PretrainedModel) -> bool:
    """Returns whether the head shares a tensor with another layer.

    Most of PaddleNLP's LM heads share the embedding table, whatever the config says.
    """
    if model.base_model is model:
        return False
    base = f"{model.base_model_prefix}."
    for names in tensor_aliases(model):
        # A head that we wrapped in a `VocabularyHead` layer holds its own weight under two names.
        is_own_weight = len(names) == 2 and f"{HEAD}." in names[1] and not names[0].startswith(base)
        if len(names) > 1 and not all(name.startswith(base) for name in names) and not is_own_weight:
            return True
    return False


def _setting_error(name: str, value: object, reason: str) -> QuantizationError:
    return QuantizationError(
        f"The model's config sets {name} to {json.dumps(value, default=str)}, and {reason}. "
        "It would compute something else than in transformers, so paddle-quant-plugin cannot take this model."
    )
