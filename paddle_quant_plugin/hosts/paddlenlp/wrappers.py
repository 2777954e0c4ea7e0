"""The wrappers that add quantized folders and `quantize=` to `from_pretrained`, `save_pretrained` and Taskflow.

Every other call goes to PaddleNLP (the *host*) untouched. This module is imported with PaddleNLP, so heavy imports wait
for the first call that needs them. `hosts/patches.py` gives each wrapper's target and reason.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paddlenlp.transformers import AutoConfig, PretrainedModel

from ...context import set_context
from ...errors import QuantizationError
from ...importers.folder_kinds import (
    ModelName,
    has_our_marker,
    is_foreign,
    is_gpu_inference_export,
    is_quantized,
    read_setting,
)
from ...importers.hugging_face import qwen3_ernie
from ...runtime.unpickling import data_only_pickles
from ...workflows.keyword import KEY, is_requested, requested_recipe

if TYPE_CHECKING:
    from ...recipe import Recipe

_LAYERS_MODULE = "paddle_quant_plugin.nn.layers"  # until this is imported, no model can be quantized

# A task of Taskflow calls `from_pretrained` itself, and cannot pass `quantize=`. This variable carries it instead.
task_recipe: ContextVar["Recipe | None"] = ContextVar("task_recipe", default=None)
_host_is_loading: ContextVar[bool] = ContextVar("host_is_loading", default=False)
_task_locks: weakref.WeakKeyDictionary[object, contextlib.AbstractContextManager] = weakref.WeakKeyDictionary()


class _FoundQuantized(BaseException):
    """The signal that aborts PaddleNLP's loader when it reads a quantized model's config.

    Detecting a quantized model this way costs a float model no extra request to its hub. The class does not derive from
    Exception, so that none of PaddleNLP's handlers catches it.
    """


def wrap_from_pretrained(original: Callable) -> Callable:
    """Makes a model class's `from_pretrained` delegate to our loader where PaddleNLP's cannot do the job.

    That is for a quantized folder, for `quantize=`, and for the classes that we add (Qwen3 and ERNIE 4.5).
    """

    def from_pretrained(cls: Any, pretrained_model_name_or_path: ModelName, *args: object, **kwargs: Any) -> object:
        name = pretrained_model_name_or_path
        subfolder = kwargs.get("subfolder")
        if is_gpu_inference_export(name, subfolder) and "Inference" not in cls.__name__:
            raise QuantizationError(
                f"{name} is for PaddleNLP's fused GPU inference. Load the folder that it came from."
            )
        recipe = requested_recipe(kwargs.pop(KEY, None)) or task_recipe.get()
        if recipe is None and not is_quantized(name, subfolder) and not qwen3_ernie.is_our_class(cls):
            # A model on a hub is known to be quantized only once its config is downloaded.
            with set_context(_host_is_loading, True), contextlib.suppress(_FoundQuantized):
                return original(cls, name, *args, **kwargs)
        from .checkpoint import load_model

        return load_model(cls, name, args, kwargs, recipe)

    return from_pretrained


def wrap_auto_from_pretrained(original: Callable) -> Callable:
    """Makes an Auto class find the config with our own lookup, if the model is or will be quantized."""

    def _from_pretrained(
        cls: Any, pretrained_model_name_or_path: ModelName, task: str | None = None, *args: object, **kwargs: Any
    ) -> object:
        name = pretrained_model_name_or_path
        quantize = kwargs.get(KEY) or task_recipe.get()
        if task or not (quantize or is_quantized(name, kwargs.get("subfolder"))):
            return original(cls, name, task, *args, **kwargs)
        from .checkpoint import find_files

        if quantize:
            requested_recipe(quantize)  # a typo should not wait for a download
        files = find_files(name, kwargs)
        if files.is_built_in:  # PaddleNLP knows the model class of each of its built-in names
            return original(cls, name, task, *args, **kwargs)
        kwargs["from_hf_hub"] = files.hub == "huggingface"
        model_class = cls._get_model_class_from_config(files.name, config_file_path=None, config=dict(files.config))
        return model_class.from_pretrained(name, *args, **kwargs)

    return _from_pretrained


def wrap_get_model_class(original: Callable) -> Callable:
    """Makes an Auto class's search for the model class also find Qwen3 and ERNIE 4.5."""

    def get_model_class(
        cls: type, pretrained_model_name_or_path: Any, config_file_path: Any, config: Any = None
    ) -> type:
        model_type = read_setting(Path(config_file_path), "model_type") if config is None else config.get("model_type")
        if str(model_type).removesuffix("_moe") not in qwen3_ernie.AUTO_CLASSES:
            return original(cls, pretrained_model_name_or_path, config_file_path, config)
        if model_type not in qwen3_ernie.AUTO_CLASSES:
            raise qwen3_ernie.mixture_of_experts_error(model_type)
        classes = qwen3_ernie.AUTO_CLASSES[model_type]
        if cls.__name__ not in classes:
            raise QuantizationError(f"A {model_type} model loads with {' or '.join(classes)}, not {cls.__name__}.")
        return classes[cls.__name__]

    return get_model_class


def register_configs(known: Container[str]) -> Container[str]:
    """Registers the configs of Qwen3 and ERNIE 4.5 with AutoConfig, unless its mapping `known` has them already.

    `known` is returned because the patcher replaces each target with what its wrapper returns.
    """
    for model_type, classes in qwen3_ernie.AUTO_CLASSES.items():
        if model_type not in known:
            AutoConfig.register(model_type, classes["AutoModel"].config_class)
    return known


def wrap_config_from_dict(original: Callable) -> Callable:
    """Makes PaddleNLP's parser of `quantization_config` cope with quantized folders.

    While PaddleNLP is loading a model, a config that we or another quantization tool wrote aborts the load, and our
    loader takes over. At any other time our marker, an algorithm name that PaddleNLP would refuse, reads as an empty
    config.
    """

    def from_dict(cls: type, config_dict: object, *args: object, **kwargs: object) -> object:
        if _host_is_loading.get() and (has_our_marker(config_dict) or is_foreign(config_dict)):
            raise _FoundQuantized
        return original(cls, {} if has_our_marker(config_dict) else config_dict, *args, **kwargs)

    return from_dict


def wrap_tokenizer_from_pretrained(original: Callable) -> Callable:
    """Makes AutoTokenizer delegate to our loader for the local folders of quantized, Qwen3 and ERNIE 4.5 models."""

    def from_pretrained(cls: type, pretrained_model_name_or_path: ModelName, *args: object, **kwargs: Any) -> object:
        name = pretrained_model_name_or_path
        folder = Path(str(name), kwargs.get("subfolder") or "")
        model_type = read_setting(folder / "config.json", "model_type")
        if not (is_quantized(name, kwargs.get("subfolder")) or str(model_type) in qwen3_ernie.AUTO_CLASSES):
            return original(cls, name, *args, **kwargs)
        from ...importers.tokenizer import load_in_place

        return load_in_place(folder, functools.partial(original, cls, name, *args), kwargs)

    return from_pretrained


def wrap_save_pretrained(original: Callable) -> Callable:
    """Makes `save_pretrained` write a quantized model as one of our quantized folders.

    A model in QAT is saved by PaddleNLP, and we add a file that records the format of each layer.
    """

    def save_pretrained(self: PretrainedModel, save_dir: ModelName, *args: Any, **kwargs: Any) -> None:
        if _LAYERS_MODULE not in sys.modules:
            original(self, save_dir, *args, **kwargs)
            return
        from .adapter import save_quantized, save_training_plan

        has_quantized_layers = any(type(layer).__module__ == _LAYERS_MODULE for layer in self.sublayers())
        save = save_quantized if has_quantized_layers else original
        save(self, save_dir, *args, **kwargs)
        save_training_plan(self, save_dir)

    return save_pretrained


def wrap_taskflow_init(original: Callable) -> Callable:
    """Makes Taskflow's constructor unpickle only data, and no code, if the task is or will be quantized."""

    def __init__(self: Any, *args: object, **options: Any) -> None:
        folder = options.get("task_path")
        is_ours = is_requested(options.get(KEY)) or is_quantized(folder)
        with data_only_pickles(folder or "the task's folder") if is_ours else contextlib.nullcontext():
            original(self, *args, **options)

    return __init__


def wrap_task_init(original: Callable) -> Callable:
    """Makes the constructor of every task's base class take `quantize=`, and set the task up for a quantized model."""

    def __init__(self: Any, *args: object, quantize: object = None, **options: Any) -> None:
        original(self, *args, **options)
        has_quantized_folder = is_quantized(options.get("task_path"))
        if has_quantized_folder or is_requested(quantize):
            from .taskflow import TaskBuilder

            TaskBuilder(self, requested_recipe(quantize), task_recipe).install(has_quantized_folder)
            _task_locks[self] = threading.RLock()

    return __init__


def wrap_taskflow_method(original: Callable) -> Callable:
    """Makes a Taskflow method hold a quantized task's lock, since a task stores a call's inputs and outputs on itself.

    The lock costs little throughput, because one call already uses every thread.
    """

    def method(self: Any, *args: object, **kwargs: object) -> object:
        with _task_locks.get(self.task_instance, contextlib.nullcontext()):
            return original(self, *args, **kwargs)

    return method
