"""Builds a PaddleNLP model without its weights."""

import copy
import json
from collections.abc import Iterable

import numpy as np
import paddle
import paddlenlp.transformers as zoo
from paddlenlp.taskflow.models import SkepSequenceModel
from paddlenlp.transformers import PretrainedConfig, PretrainedModel

from ...errors import QuantizationError
from ...nn.tensors import fill
from ..lazy_building import require_buildable, set_up_for_one_cpu, without_weights
from ..patches import LAZY_PADDLENLP, PADDLENLP_ROTARY
from . import supplied
from .attention import resize_heads
from .bare_heads import expose_heads
from .generation_settings import require_usable
from .hugging_face_config import AS_IN_TRANSFORMERS, compute_as_in_transformers, in_host_terms
from .locate import ModelConfig
from .marks import CONFIG_MARKER

# Hugging Face's classes whose counterparts are not found by writing GPT for GPT2.
_CLASS_NAMES = {"GPT2LMHeadModel": "GPTForCausalLM", "BertForPreTraining": "BertModel"}
_OUTSIDE_THE_ZOO = {"SkepSequenceModel": SkepSequenceModel, **supplied.CLASSES}  # the first is Taskflow's own
_ACCELERATOR_OPTIONS = (
    "use_flash_attention",
    "use_flash_attention_for_generation",
    "use_fused_rms_norm",
    "use_fused_rope",
    "use_fused_linear",
    "use_fused_dropout_add",
    "use_fused_linear_cross_entropy",
    "use_fast_layer_norm",
)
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
        return supplied.no_experts(name)
    return QuantizationError(
        f"PaddleNLP has no model class {name!r}, so paddle-quant-plugin cannot build this model from its files. "
        "If you have a Paddle class for it, load the model with that, and call paddle_quant_plugin.quantize."
    )


def build_skeleton(
    owner: type[PretrainedModel], settings: ModelConfig, tensor_names: Iterable[str], *args: object, **overrides: object
) -> PretrainedModel:
    """The model in float32 and eval mode, its parameters not yet allocated.

    Args:
        owner: The class to build.
        settings: The checkpoint's config.
        tensor_names: Those of the checkpoint, which show whether its projections are fused.
        args: For the constructor, after the config.
        overrides: Changes to the config. Those that it has no place for go to the constructor.
    """
    require_buildable(settings)
    settings = copy.deepcopy(settings)
    settings.pop("quantization_config", None)
    settings.pop("torch_dtype", None)
    try:
        require_usable(settings, "The model's config")
        settings = in_host_terms(settings)
        config, keywords = owner.config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
        config.architectures = [owner.__name__]
        set_up_for_one_cpu(config, _ACCELERATOR_OPTIONS)
        _fuse_as_stored(config, tensor_names)
        args = args or config["init_args"] or ()
        model = without_weights(
            lambda: _with_own_heads(owner(config, *args, **keywords), settings), LAZY_PADDLENLP, PADDLENLP_ROTARY
        )
    except QuantizationError:
        raise
    except Exception as error:  # whatever a config's values make the host's constructors raise
        raise QuantizationError(
            f"PaddleNLP cannot build a {owner.__name__} from this config ({error!r}). "
            "Either the config is damaged, or PaddleNLP lacks this form of the model."
        ) from None
    _set_norm_epsilons(model)
    _drop_unused_biases(model)
    expose_heads(model)
    compute_as_in_transformers(model)
    model.eval()
    return model


def _with_own_heads(model: PretrainedModel, settings: ModelConfig) -> PretrainedModel:
    """A model that PaddleNLP made has the heads that it gave it, whatever `head_dim` its config carries along."""
    if settings.get(AS_IN_TRANSFORMERS) or "paddlenlp_version" not in settings:
        resize_heads(model)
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
