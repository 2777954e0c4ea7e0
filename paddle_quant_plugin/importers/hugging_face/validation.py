"""Refuses a Hugging Face checkpoint unless every setting of its config is one that we compute as transformers does."""

import json
import logging
import re
from collections.abc import Collection

from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import QuantizationError
from ...nn.surgery import tensor_aliases
from ...nn.vocabulary_head import HEAD
from ..folder_kinds import ModelConfig
from .config import LARGEST_EPSILON, epsilon_setting, rope_section
from .families import FAMILIES, IDLE_SETTINGS, Family

_log = logging.getLogger(__name__)

_IDLE_NAME = re.compile(r"^_|drop|_token_ids?$|^unsloth|^transformers\.js")
# Tools leave notes of their own in a config. An unknown name with one of these words is no such note.
_COMPUTING_NAME = re.compile(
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
_T5_FAMILIES = ("t5", "mt5")
_T5_ACTIVATIONS = {"relu": "relu", "gated-gelu": "gelu_new", "gated-silu": "silu"}


def decides_computation(name: str) -> bool:
    """Whether a setting of this name bears on what the model makes of an input that it takes."""
    is_idle = name == "max_position_embeddings" or name in IDLE_SETTINGS or _IDLE_NAME.search(name)
    return bool(_COMPUTING_NAME.search(name)) and not is_idle


def _not_computed(name: str, value: object, reason: str) -> QuantizationError:
    return QuantizationError(
        f"The model's config sets {name} to {json.dumps(value, default=str)}, and {reason}. "
        "It would compute something else than in transformers, so paddle-quant-plugin cannot take this model."
    )


def _family(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise QuantizationError(
            f"paddle-quant-plugin has no reader for Hugging Face checkpoints of the model_type {model_type!r}. "
            f"It reads {', '.join(FAMILIES)}, and any model that PaddleNLP has saved."
        )
    return FAMILIES[model_type]


def require_understood(config: ModelConfig, config_class: type[PretrainedConfig]) -> None:
    """`config_class` is that of the class to be built, which need not be the one that the config names."""
    own_type = {"gpt": "gpt2"}.get(config_class.model_type, config_class.model_type)
    own_type = own_type if own_type in FAMILIES else own_type.replace("_", "-")
    family = _family(config.get("model_type") or own_type)
    try:
        for each in (family, _family(own_type)):
            _require_limits(config, each)
        _require_dependent_values(config, own_type)
    except QuantizationError:
        raise
    except (TypeError, ValueError, KeyError) as error:
        raise QuantizationError(f"The model's config is damaged ({error!r}). Download or copy it again.") from None
    known_to_host = config_class().to_dict()
    _require_known_names(config, {*family.free, *family.limited, *IDLE_SETTINGS, *known_to_host})


def _require_limits(config: ModelConfig, family: Family) -> None:
    for name, values in family.limited.items():
        if name in config and config[name] not in values:
            computed = " or ".join(json.dumps(value) for value in values if value is not None)
            raise _not_computed(name, config[name], f"on Paddle, this family is computed only with {computed}")


def _require_dependent_values(config: ModelConfig, model_type: str) -> None:
    """The settings whose right values follow from others."""
    for name, value in rope_section(config).items():
        if name not in _ROPE_SETTINGS and (name, value) != ("partial_rotary_factor", 1):
            raise _not_computed(f"{name} of its rope_parameters", value, "PaddleNLP has no such setting")

    epsilon = epsilon_setting(config)
    if epsilon and model_type not in _T5_FAMILIES and config[epsilon] > LARGEST_EPSILON:
        raise _not_computed(epsilon, config[epsilon], f"Paddle's layer norm takes at most {LARGEST_EPSILON}")

    if model_type in _T5_FAMILIES:
        projection = config.get("feed_forward_proj", "relu")
        implied = {"dense_act_fn": _T5_ACTIVATIONS[projection], "is_gated_act": projection.startswith("gated")}
        for name, value in implied.items():
            if config.get(name, value) != value:
                raise _not_computed(name, config[name], "PaddleNLP goes by feed_forward_proj alone")


def _require_known_names(config: ModelConfig, known: Collection[str]) -> None:
    if config.get("auto_map"):
        _log.warning("The model's own code, which its auto_map names, is not run: it is computed as its model_type.")
    unknown = [name for name, value in config.items() if value and name not in known and not _IDLE_NAME.search(name)]
    for name in unknown:
        if _COMPUTING_NAME.search(name):
            raise QuantizationError(
                f"The model's config sets {name} to {json.dumps(config[name], default=str)[:80]}, and "
                "paddle-quant-plugin does not know what that computes. If transformers ignores it, remove it from a "
                "copy of config.json."
            )


def require_same_head(config: ModelConfig, model: PretrainedModel) -> None:
    _require_same_ties(config, model)
    if "num_choices" in vars(model) and not config.get("num_choices"):
        raise QuantizationError(
            f"PaddleNLP's {type(model).__name__} takes the number of choices from num_choices, which this config "
            "lacks. Pass it to from_pretrained, or add it to a copy of config.json."
        )
    if config.get("model_type") in _T5_FAMILIES and model.can_generate():
        _require_same_logit_scale(config, model)


def _require_same_logit_scale(config: ModelConfig, model: PretrainedModel) -> None:
    """PaddleNLP scales the logits of a T5 whose head is tied, and of no other."""
    is_tied = model.config.tie_word_embeddings
    if is_tied and config["model_type"] == "mt5":
        raise _not_computed("tie_word_embeddings", True, "PaddleNLP then scales the logits, unlike transformers 5")
    if config.get("scale_decoder_outputs", is_tied) != is_tied:
        reason = "PaddleNLP goes by tie_word_embeddings alone"
        raise _not_computed("scale_decoder_outputs", config["scale_decoder_outputs"], reason)


def _require_same_ties(config: ModelConfig, model: PretrainedModel) -> None:
    """Most of PaddleNLP's heads use the embedding's table, whatever the config says."""
    if config.get("tie_word_embeddings") is not False or model.base_model is model:
        return
    base = f"{model.base_model_prefix}."
    for names in tensor_aliases(model):
        is_only_lent = len(names) == 2 and f"{HEAD}." in names[1] and not names[0].startswith(base)
        reaches_outside_base = not all(name.startswith(base) for name in names)
        if len(names) > 1 and reaches_outside_base and not is_only_lent:
            reason = f"PaddleNLP's {type(model).__name__} always ties its head"
            raise _not_computed("tie_word_embeddings", False, reason)
