"""Builds a PaddleNLP model without its weights."""

import copy
import json
from collections.abc import Iterable

import numpy as np
import paddle
import paddlenlp.transformers as zoo
from paddle.nn import Layer
from paddlenlp.taskflow.models import SkepSequenceModel
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import QuantizationError
from ...importers import qwen3_ernie
from ...importers.attention import resize_heads
from ...importers.folder_kinds import CONFIG_MARKER, ModelConfig
from ...importers.generation_config import require_usable
from ...importers.hugging_face.config import AS_IN_TRANSFORMERS, compute_as_in_transformers, in_host_terms
from ...nn.tensors import fill
from ..skeleton import build_skeleton
from .bare_heads import expose_heads

# Hugging Face's classes whose counterparts are not found by writing GPT for GPT2.
_CLASS_NAMES = {"GPT2LMHeadModel": "GPTForCausalLM", "BertForPreTraining": "BertModel"}
_OUTSIDE_THE_ZOO = {"SkepSequenceModel": SkepSequenceModel, **qwen3_ernie.CLASSES}  # the first is Taskflow's own
_FUSED_LAYER_OF_OPTION = {"fuse_attention_qkv": "qkv_proj", "fuse_attention_ffn": "gate_up_fused_proj"}


def model_class(config: ModelConfig) -> type[PretrainedModel]:
    """The class that saved the checkpoint."""
    listed = config.get("architectures") or [config.get("init_class")]  # the second is in PaddleNLP's old configs
    listed = listed if isinstance(listed, list) else [listed]
    name = str(listed[0])
    name = _CLASS_NAMES.get(name, name.replace("GPT2", "GPT"))
    found = _OUTSIDE_THE_ZOO.get(name) or getattr(zoo, name, None)
    if not (isinstance(found, type) and issubclass(found, PretrainedModel)):
        raise _no_class(name if listed[0] else None)
    return found


def _no_class(name: str | None) -> QuantizationError:
    if name is None:
        return QuantizationError(
            "The config has no `architectures` that names the model's class. "
            "In Python, call from_pretrained(folder, quantize=...) on the class that saved it."
        )
    if "moe" in name.lower():
        return qwen3_ernie.no_experts(name)
    return QuantizationError(
        f"PaddleNLP has no model class {name!r}, so paddle-quant-plugin cannot build this model from its files. "
        "If you have a Paddle class for it, load the model with that, and call paddle_quant_plugin.quantize."
    )


def build_paddlenlp_skeleton(
    owner: type[PretrainedModel], settings: ModelConfig, tensor_names: Iterable[str], *args: object, **overrides: object
) -> PretrainedModel:
    """Builds the class `owner`. The checkpoint's `tensor_names` show whether its projections are fused."""

    def construct(config: PretrainedConfig, **keywords: object) -> PretrainedModel:
        config.architectures = [owner.__name__]
        _fuse_as_stored(config, tensor_names)
        model = owner(config, *(args or config["init_args"] or ()), **keywords)
        # A model that PaddleNLP made has the heads that it gave it, whatever `head_dim` its config carries along.
        if settings.get(AS_IN_TRANSFORMERS) or "paddlenlp_version" not in settings:
            resize_heads(model)
        return model

    settings = copy.deepcopy(settings)
    settings.pop("quantization_config", None)
    settings.pop("torch_dtype", None)
    require_usable(settings, "The model's config")
    model = build_skeleton(owner, in_host_terms(settings), overrides, construct)
    _set_norm_epsilons(model)
    _drop_unused_biases(model)
    expose_heads(model)
    compute_as_in_transformers(model)
    model.eval()
    return model


def _fuse_as_stored(config: PretrainedConfig, tensor_names: Iterable[str]) -> None:
    """The host's loader fuses or splits projections to suit the config. Here the config is made to suit them."""
    stored_layers = {name.split(".")[-2] for name in tensor_names if "." in name}
    for option, layer in _FUSED_LAYER_OF_OPTION.items():
        if hasattr(config, option):
            setattr(config, option, layer in stored_layers)


def _set_norm_epsilons(model: PretrainedModel) -> None:
    """The encoders set their norms' epsilon while they initialize weights, which a skeleton skips."""
    for layer in model.sublayers():
        if not (isinstance(layer, paddle.nn.LayerNorm) or type(layer).__name__ == "Norm"):  # that of RoFormerV2
            continue
        for parameter in layer.parameters():
            if not parameter._is_initialized():
                fill(parameter, np.ones(parameter.shape, np.float32))
        model._init_weights(layer)


def _drop_unused_biases(model: PretrainedModel) -> None:
    """Two families do that while they initialize weights, too."""
    if model.config.model_type in ("gau_alpha", "roformerv2") and not model.config.use_bias:
        for layer in model.sublayers():
            if isinstance(layer, paddle.nn.Linear):
                layer.bias = None


def stored_config(model: PretrainedModel) -> ModelConfig:
    """The config.json of a quantized model."""
    config = json.loads(model.config.to_json_string(saving_file=True))
    config["architectures"] = [type(model).__name__]
    config["dtype"] = "float32"
    config["quantization_config"] = CONFIG_MARKER
    return config


def switch_off(model: Layer, option: str) -> None:
    """In each of its configs. Hugging Face's encoders have `use_cache` on, and then return every key and value."""
    for layer in model.sublayers(include_self=True):
        if hasattr(getattr(layer, "config", None), option):
            setattr(layer.config, option, False)
