"""Teaches PaddleX `quantize`, which it would ignore in silence, and the engine of a quantized folder.

PaddleX refuses to import if Paddle is loaded meanwhile, so everything heavy waits for its first use.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...context import set_context
from ...errors import QuantizationError
from ...result_files import has_manifest
from ...workflows.keyword import KEY, is_asked_for
from ...workflows.pipeline.config import STAND_IN
from .documents import batching
from .documents.models import series_of
from .engine_options import PredictorOptions, around_onednn, for_quantized_folder
from .from_pretrained import quantizing
from .model_files import convertible, model_options, static_model

if TYPE_CHECKING:
    from paddlex.inference.models import BasePredictor
    from paddlex.inference.pipelines.base import BasePipeline

    from ...recipe import Recipe
    from ...workflows.pipeline.config import PipelineConfig
# Whether the keyword has chosen the folders that are being opened. Else the user has named them.
_is_from_cache: ContextVar[bool] = ContextVar("is_from_cache", default=False)


def _require_device(recipe: Recipe, device: object) -> None:
    """Or the long work would end in an error about ONNX Runtime's providers."""
    from paddlex.utils.device import get_default_device

    from ...runtime.extras import require_extra
    from ...workflows.static.backend import needs_data

    device = str(device or get_default_device())
    if device.startswith("cpu") or not needs_data(recipe):
        return
    require_extra("onnx")
    import onnxruntime

    if not device.startswith("gpu") or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        raise QuantizationError(
            f"A static model in {recipe.scheme} runs on ONNX Runtime, which cannot use the device {device} here. "
            'Pass device="cpu", or use the scheme w8a16.'
        )


def _open(original: Callable, name: str, options: PredictorOptions) -> BasePredictor:
    """Has PaddleX build a predictor that quantization has a part in. A folder of the user's is only data."""
    from ...importers.paddlex_config import opening_as_data

    if not options.get("model_dir") or not os.path.isdir(options["model_dir"]):
        return original(name, **options)
    folder = Path(options["model_dir"])
    is_static_result = has_manifest(folder) and not series_of(name)
    if is_static_result:
        _verify(folder)
    with opening_as_data(folder):
        return original(name, **for_quantized_folder(name, options, folder) if is_static_result else options)


def _verify(folder: Path) -> None:
    from ...graphs.files import find_graph
    from ...graphs.integrity import verify_graph

    files = find_graph(folder)
    if files:
        verify_graph(files)


def _quantized_predictor(original: Callable, name: str, quantize: Any, options: PredictorOptions) -> BasePredictor:
    from ...recipe import as_recipe

    recipe = as_recipe(quantize)
    options = convertible(name, options, recipe)
    files = static_model(name, options)
    if files is None:
        with quantizing(recipe, name):
            return _open(original, name, options)
    from ...runtime.disks import scratch_folder
    from ...workflows.cache import cached_result
    from .static_model import PaddleXBackend

    _require_device(recipe, options.get("device"))
    with scratch_folder() as scratch:
        backend = PaddleXBackend(files, recipe, scratch, model_options(options))
        backend.require_name(name)
        folder = cached_result(backend)
    return _open(original, name, options | {"model_dir": str(folder)})


def predictor_factory(original: Callable) -> Callable:
    def create_predictor(model_name: str, *, quantize: Any = None, **options: Any) -> BasePredictor:
        if STAND_IN in options:
            return options.pop(STAND_IN)(model_name, options)
        if series_of(model_name) and "batch_size" not in options:
            options |= batching.UNCHOSEN_BATCH_SIZE
        if is_asked_for(quantize):
            return _quantized_predictor(original, model_name, quantize, options)
        folder = options.get("model_dir")
        if folder and has_manifest(folder):
            if not _is_from_cache.get():
                from ...runtime.result_cache import pin

                pin(Path(folder))
        elif quantize is False:  # a float stage must not bring a quantized pipeline down
            files = static_model(model_name, options)
            options = around_onednn(options, files.folder) if files else options
        else:
            return original(model_name, **options)
        return _open(original, model_name, options)

    return create_predictor


def module_factory(original: Callable) -> Callable:
    def create_model(self: BasePipeline, config: PipelineConfig, **options: object) -> BasePredictor:
        ours = {key: config[key] for key in ("quantize", STAND_IN) if key in config}
        if series_of(config.get("model_name")) and "batch_size" not in config:
            ours |= batching.UNCHOSEN_BATCH_SIZE
        return original(self, config, **ours, **options)

    return create_model


def _may_ask_to_quantize(config: object) -> bool:
    """Any key that starts with a q counts, so that a misspelt `quantize` is reported rather than ignored."""
    if not isinstance(config, Mapping):
        return False
    return any(str(key).lower().startswith("q") or _may_ask_to_quantize(value) for key, value in config.items())


def _quantized_pipeline(original: Callable, config: PipelineConfig, options: Mapping[str, object]) -> BasePipeline:
    from ...workflows.pipeline.config import recipe_of, walk

    recipe = recipe_of(config)
    if recipe is None:  # any recipe is a single module's, which `create_model` passes on
        return original(config=config, **options)
    from ...runtime.disks import scratch_folder
    from ...workflows.pipeline.backend import PipelineBackend, cached_config
    from .pipeline import PaddleXPipeline, build_deferred

    if options.get("engine") is not None:  # it decides which edition of an official model is fetched
        config["engine"] = options["engine"]
    with scratch_folder() as scratch:
        backend = PipelineBackend(config, recipe, scratch, PaddleXPipeline)
        ready = cached_config(backend, partial(_require_device, recipe, options.get("device")))
    with set_context(_is_from_cache, True):
        pipeline = original(config=ready, **options)
        # By the time of their first use, another process might have dropped the result from the cache.
        build_deferred(pipeline, lambda part: any(has_manifest(each.get("model_dir") or "-") for _, each in walk(part)))
    return pipeline


def pipeline_factory(original: Callable) -> Callable:
    def create_pipeline(
        pipeline: str | None = None, *, config: PipelineConfig | None = None, quantize: object = None, **options: object
    ) -> BasePipeline:
        from paddlex.inference.pipelines import load_pipeline_config

        file = pipeline if config is None else None  # as in PaddleX, a config wins over a name or a path
        given = config if file is None else load_pipeline_config(file)
        if given is None or (quantize is None and not _may_ask_to_quantize(given)):
            return original(pipeline, config=config, **options)
        from ...workflows.pipeline.config import checked

        return _quantized_pipeline(
            original, checked(given if quantize is None else {**given, KEY: quantize}, file), options
        )

    return create_pipeline


def config_loader(original: Callable) -> Callable:
    def load_pipeline_config(pipeline: str) -> PipelineConfig:
        from ...workflows.pipeline.config import follow_move

        config = original(pipeline)
        follow_move(config, pipeline)
        return config

    return load_pipeline_config


def refusing_quantize(original: Callable) -> Callable:
    def construct(*args: object, **options: Any) -> object:
        config = options.get("config")
        if is_asked_for(options.get(KEY)) or (isinstance(config, Mapping) and is_asked_for(config.get(KEY))):
            raise QuantizationError(
                "PaddleX would ignore `quantize` in this call. Give it to create_model or create_pipeline, "
                "and import those after any call of paddle_quant_plugin.activate()."
            )
        return original(*args, **options)

    return construct
