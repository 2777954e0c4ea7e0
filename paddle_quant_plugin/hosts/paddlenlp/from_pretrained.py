"""Teaches `from_pretrained` quantized folders and `quantize=`. Every other call goes to the host untouched."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Container
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlenlp.transformers import AutoConfig, PretrainedModel

from ...context import set_context
from ...errors import QuantizationError
from ...importers import qwen3_ernie
from ...importers.folder_kinds import ModelName, config_setting, is_foreign, is_fused_export, is_marked, is_quantized
from ...workflows.keyword import recipe_asked_for
from .loading import find_files, load_model, load_tokenizer, recipe_of_task

if TYPE_CHECKING:
    from paddlenlp.quantization.quantization_config import QuantizationConfig
    from paddlenlp.transformers.auto.modeling import _BaseAutoModelClass
    from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase


_LAYERS_MODULE = "paddle_quant_plugin.nn.layers"  # a float model's process need not import it
_host_is_loading: ContextVar[bool] = ContextVar("host_is_loading", default=False)


class _FoundQuantized(BaseException):
    """Leaves the host's loader as soon as it reads a quantized config, which spares a float model any extra request.

    It is no Exception, so that no handler of the host's stops it on the way.
    """


def model_loader(original: Callable) -> Callable:
    def from_pretrained(
        cls: type[PretrainedModel],
        pretrained_model_name_or_path: ModelName,
        *args: object,
        quantize: object = None,
        **kwargs: Any,
    ) -> PretrainedModel:
        name = pretrained_model_name_or_path
        subfolder = kwargs.get("subfolder")
        if is_fused_export(name, subfolder) and "Inference" not in cls.__name__:
            raise QuantizationError(
                f"{name} is for PaddleNLP's fused GPU inference. Load the folder that it came from."
            )
        recipe = recipe_asked_for(quantize) or recipe_of_task.get()
        if recipe is None and not is_quantized(name, subfolder) and not qwen3_ernie.is_our_class(cls):
            # A model on a hub is known to be quantized only once its config is downloaded.
            with set_context(_host_is_loading, True), contextlib.suppress(_FoundQuantized):
                return original(cls, name, *args, **kwargs)
        return load_model(cls, name, args, kwargs, recipe)

    return from_pretrained


def auto_loader(original: Callable) -> Callable:
    def _from_pretrained(
        cls: type[_BaseAutoModelClass],
        pretrained_model_name_or_path: ModelName,
        task: str | None = None,
        *args: object,
        **kwargs: Any,
    ) -> PretrainedModel:
        name = pretrained_model_name_or_path
        quantize = kwargs.get("quantize") or recipe_of_task.get()
        if task or not (quantize or is_quantized(name, kwargs.get("subfolder"))):
            return original(cls, name, task, *args, **kwargs)
        if quantize:
            recipe_asked_for(quantize)  # a typo should not wait for a download
        files = find_files(name, kwargs)
        if files.built_in:  # the host knows the classes of its own names
            return original(cls, name, task, *args, **kwargs)
        kwargs["from_hf_hub"] = files.hub == "huggingface"
        model_class = cls._get_model_class_from_config(files.name, config_file_path=None, config=dict(files.config))
        return model_class.from_pretrained(name, *args, **kwargs)

    return _from_pretrained


def class_finder(original: Callable) -> Callable:
    def _get_model_class_from_config(
        cls: type[_BaseAutoModelClass], pretrained_model_name_or_path: Any, config_file_path: Any, config: Any = None
    ) -> type[PretrainedModel]:
        if config is None:
            model_type = config_setting(Path(config_file_path), "model_type")
        else:
            model_type = config.get("model_type")
        if str(model_type).removesuffix("_moe") not in qwen3_ernie.FAMILIES:
            return original(cls, pretrained_model_name_or_path, config_file_path, config)
        if model_type not in qwen3_ernie.FAMILIES:
            raise qwen3_ernie.no_experts(model_type)
        classes = qwen3_ernie.FAMILIES[model_type]._asdict()
        if cls.__name__ not in classes:
            raise QuantizationError(f"A {model_type} model loads with {' or '.join(classes)}, not {cls.__name__}.")
        return classes[cls.__name__]

    return _get_model_class_from_config


def config_reader(original: Callable) -> Callable:
    def from_dict(cls: type, config_dict: object, *args: object, **kwargs: object) -> QuantizationConfig:
        if _host_is_loading.get() and (is_marked(config_dict) or is_foreign(config_dict)):
            raise _FoundQuantized
        if is_marked(config_dict):
            config_dict = {}
        return original(cls, config_dict, *args, **kwargs)

    return from_dict


def tokenizer_loader(original: Callable) -> Callable:
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: ModelName, *args: object, **kwargs: Any
    ) -> PretrainedTokenizerBase:
        name = pretrained_model_name_or_path
        load = functools.partial(original, cls, name, *args)
        subfolder = kwargs.get("subfolder")
        model_type = config_setting(Path(str(name), subfolder or "", "config.json"), "model_type")
        if is_quantized(name, subfolder) or str(model_type) in qwen3_ernie.FAMILIES:
            return load_tokenizer(name, kwargs, load)
        return load(**kwargs)

    return from_pretrained


def saver(original: Callable) -> Callable:
    def save_pretrained(self: PretrainedModel, save_dir: ModelName, *args: Any, **kwargs: Any) -> None:
        if _LAYERS_MODULE not in sys.modules:
            original(self, save_dir, *args, **kwargs)
            return
        from . import saving

        is_quantized = any(type(layer).__module__ == _LAYERS_MODULE for layer in self.sublayers())
        save = saving.save_pretrained if is_quantized else original
        save(self, save_dir, *args, **kwargs)
        saving.save_training_plan(self, save_dir)

    return save_pretrained


def register_configs(known: Container[str]) -> Container[str]:
    for model_type, family in qwen3_ernie.FAMILIES.items():
        if model_type not in known:
            AutoConfig.register(model_type, family.AutoModel.config_class)
    return known
