"""Serves the calls of `from_pretrained` that are ours. Everything heavy waits for the first of them."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import QuantizationError
from ...importers.folder_kinds import ModelName, foreign_settings

if TYPE_CHECKING:
    from paddlenlp.transformers import PretrainedConfig, PretrainedModel
    from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase

    from ...importers.folder_kinds import ModelConfig
    from ...importers.locate import ModelFiles
    from ...recipe import Recipe

_log = logging.getLogger(__name__)

# A task of Taskflow calls `from_pretrained` itself, and has no way to pass `quantize=`.
recipe_of_task: ContextVar[Recipe | None] = ContextVar("recipe_of_task", default=None)

Options = Mapping[str, Any]  # the keyword arguments of `from_pretrained`

# These say how to find and read the files, and mean nothing to a constructor.
_LOADER_OPTIONS = (
    "convert_from_torch",
    "low_cpu_mem_usage",
    "use_safetensors",
    "load_state_as_np",
    "force_download",
    "from_hf_hub",
    "from_aistudio",
    "subfolder",
    "cache_dir",
)
_FLOAT_ONLY_OPTIONS = ("state_dict", "variant", "ignore_mismatched_sizes")
_NOT_FOR_THE_MODEL = (*_LOADER_OPTIONS, *_FLOAT_ONLY_OPTIONS, "config", "dtype")
_NOT_FOR_THE_TOKENIZER = (*_LOADER_OPTIONS, "config", "use_fast")


def find_files(name: ModelName, options: Options, config: ModelConfig | None = None) -> ModelFiles:
    """Looks where the options say. `config` stands in for the model's config file."""
    from ...importers.locate import locate

    return locate(name, options.get("subfolder") or "", _hub_of(options), options.get("cache_dir"), config)


def _hub_of(options: Options) -> str:
    from ...importers.hubs import MODELSCOPE_VARIABLE

    if options.get("from_hf_hub"):
        return "huggingface"
    if options.get("from_aistudio"):
        return "aistudio"
    if os.environ.get(MODELSCOPE_VARIABLE):
        return "modelscope"
    return "auto"


def load_model(
    model_class: type[PretrainedModel], name: ModelName, args: Sequence[object], options: Options, recipe: Recipe | None
) -> PretrainedModel:
    """Loads a quantized model or a supplied class's float one, or with a `recipe` quantizes a float one.

    The other arguments are as `from_pretrained` got them.
    """
    from ...importers.qwen3_ernie import is_our_class
    from ...workflows.dynamic.building import build_on_current_device
    from .checkpoint import Construction, PaddleNLPCheckpoint

    _refuse_float_only(options)
    config = options.get("config")
    if isinstance(config, ModelName):
        config = model_class.config_class.from_pretrained(config)
    _refuse_tensor_parallel(options, config)
    dtype = options.get("dtype")
    if dtype and "32" not in str(dtype):
        _log.warning("paddle-quant-plugin builds this model in float32, so dtype=%s has no effect.", dtype)

    files = _files_with_config(name, options, config) if config else find_files(name, options)
    overrides = {key: value for key, value in options.items() if key not in _NOT_FOR_THE_MODEL}
    checkpoint = PaddleNLPCheckpoint(files, construction=Construction(model_class, args, overrides))
    if recipe is None and is_our_class(model_class) and not checkpoint.is_quantized:
        return checkpoint.load_float()
    if recipe is None:
        return build_on_current_device(checkpoint.load)
    if checkpoint.learned_scales:
        from ...recipe import with_chosen_options

        recipe = with_chosen_options(checkpoint.own_recipe(), recipe, recipe.model_fields_set)
        return checkpoint.learned_scales.finish(checkpoint, recipe)
    from ...workflows.dynamic.in_memory import quantize_in_memory

    return quantize_in_memory(checkpoint, recipe)


def _refuse_float_only(options: Options) -> None:
    for option in _FLOAT_ONLY_OPTIONS:
        if options.get(option):
            raise QuantizationError(
                f"A quantized model cannot be loaded with {option}. "
                "Load it in float, then call paddle_quant_plugin.quantize on it."
            )


def _refuse_tensor_parallel(options: Options, config: PretrainedConfig | None) -> None:
    configured = getattr(config, "tensor_parallel_degree", 1)
    if options.get("tensor_parallel_degree", configured) > 1:
        raise QuantizationError("Quantized models do not run tensor-parallel. Leave tensor_parallel_degree out.")


def _files_with_config(name: ModelName, options: Options, config: PretrainedConfig) -> ModelFiles:
    files = find_files(name, options, config.to_dict())
    if not files.manifest:
        # The host's config object has dropped most of another tool's settings, so they come from the file.
        settings = foreign_settings(name, options.get("subfolder"))
        if settings:
            files.config["quantization_config"] = settings
    return files


def load_tokenizer(name: ModelName, options: Options, by_host: Callable) -> PretrainedTokenizerBase:
    """Loads that of a local folder as data: `by_host` if that can, and else by the kind of its vocabulary."""
    from ...importers import companions
    from ...importers.paddlenlp_tokenizer import tokenizer_from_vocabulary
    from ...importers.tokenizer_settings import paths_in, try_templates
    from ...runtime.json_io import read_json
    from ...runtime.unpickling import data_only_pickles

    folder = Path(name, options.get("subfolder") or "")
    files = companions.in_folder(folder) if folder.is_dir() else {}
    try_templates(files)
    settings = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    with data_only_pickles(folder), contextlib.suppress(Exception):  # it fails in many ways on Hugging Face's folders
        return by_host(**dict.fromkeys(paths_in(settings)) | dict(options))
    for_tokenizer = {key: value for key, value in options.items() if key not in _NOT_FOR_THE_TOKENIZER}
    return tokenizer_from_vocabulary(folder, **for_tokenizer)
