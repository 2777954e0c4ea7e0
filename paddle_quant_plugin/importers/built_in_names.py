"""PaddleNLP's own model names, whose configs are in its code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import paddlenlp.transformers as zoo

from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import open_weights
from ..errors import QuantizationError
from .hubs import Repository

_DECODER_BASES = ("GPTModel", "LlamaModel", "Qwen2Model", "MistralModel", "GemmaModel")


class _Head(NamedTuple):
    """A name that matches `pattern`, and whose weights hold `tensor`, is of the class `owner`."""

    pattern: str
    tensor: str
    owner: str


# The host lists every name under a base model, even where the weights have a head. {} is that model's family.
_HEADS = (
    _Head("^uie-m", "linear_start.weight", "UIEM"),
    _Head("^uie-x", "linear_start.weight", "UIEX"),
    _Head("^uie-", "linear_start.weight", "UIE"),
    _Head("^utc-", "linear_q.weight", "UTC"),
    _Head("-finetuned-(squad|dureader)", "classifier.weight", "{}ForQuestionAnswering"),
    _Head("cross-encoder|-mnli$", "classifier.weight", "{}ForSequenceClassification"),
)


class BuiltIn(NamedTuple):
    config: dict[str, Any]
    weights: Path


def base_class_name(name: str) -> str | None:
    """None unless it is one of PaddleNLP's own names."""
    return next((owner for names, owner in zoo.AutoModel._pretrained_model_dict.items() if name in names), None)


def download_built_in(name: str, base_name: str, cache_dir: str | None) -> BuiltIn:
    base = getattr(zoo, base_name, None)
    settings = base.pretrained_init_configuration.get(name) if base else None
    url = base.pretrained_resource_files_map.get("model_state", {}).get(name) if base else None
    weights = None
    if url and isinstance(settings, dict):
        weights = Repository(name, "bos", cache_dir=cache_dir).download([url])
    if not (base and settings and weights):
        raise QuantizationError(
            f"PaddleNLP knows the name {name}, but has no weights to download for it. "
            "Save such a model with save_pretrained, and give that folder."
        )
    head = _head_settings(name, base_name, open_weights([weights]).tensors)
    return BuiltIn({"model_type": base.config_class.model_type, **settings, **head}, weights)


def _head_settings(name: str, base_name: str, tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    family = base_name.removesuffix("Model")
    if base_name in _DECODER_BASES:
        return {"architectures": [f"{family}ForCausalLM"]}
    for head in _HEADS:
        if re.search(head.pattern, name) and head.tensor in tensors:
            settings: dict[str, Any] = {"architectures": [head.owner.format(family)]}
            if head.tensor == "classifier.weight":
                settings["num_labels"] = tensors[head.tensor].shape[1]
            return settings
    return {"architectures": [base_name]}
