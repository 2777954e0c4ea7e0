"""Teaches PaddleX `quantize`, which it would ignore in silence, and the engine of a quantized folder.

PaddleX refuses to import if Paddle is loaded meanwhile, so everything heavy waits for its first use.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ...marks import has_manifest
from ..wrapping import wrap_everywhere, wrapped
from .documents import together
from .documents.models import series_of
from .engine_options import PredictorOptions, around_onednn, for_quantized_folder, share_cores
from .from_pretrained import quantizing
from .model_files import convertible, model_options, static_model

if TYPE_CHECKING:
    from onnxruntime import SessionOptions
    from paddlex.inference.models import BasePredictor
    from paddlex.inference.models.runners.onnxruntime_runner import ONNXRuntimeRunner
    from paddlex.inference.pipelines.base import BasePipeline

    from ...graphs.files import GraphFiles
    from ...recipe import Recipe
    from .pipeline_config import Config

# A module's config may hold a function of its model's name and options, which gives the pipeline its predictor.
STAND_IN = "_paddle_quant_stand_in"


def _require_device(recipe: Recipe, device: object) -> None:
    """Or the long work would end in an error about ONNX Runtime's providers."""
    from paddlex.utils.device import get_default_device

    from ...errors import QuantizationError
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


def _quantized_folder(name: str, files: GraphFiles, recipe: Recipe, options: PredictorOptions) -> Path:
    from .cache import cached_model

    _require_device(recipe, options.get("device"))
    return cached_model(name, files, recipe, model_options(options))


def _verify(folder: Path) -> None:
    from ...graphs.files import find_graph
    from ...graphs.integrity import verify_graph

    files = find_graph(folder)
    if files:
        verify_graph(files)


def _create_predictor(original: Callable) -> Callable:
    def create_predictor(model_name: str, *, quantize: Any = None, **options: Any) -> BasePredictor:
        if STAND_IN in options:
            return options.pop(STAND_IN)(model_name, options)
        if series_of(model_name):
            options.setdefault("batch_size", together.UNCHOSEN)
        if quantize is False:  # a float stage must not bring a quantized pipeline down
            files = static_model(model_name, options)
            options = around_onednn(options, files.folder) if files else options
        elif quantize is not None:
            from ...recipe import as_recipe

            recipe = as_recipe(quantize)
            options = convertible(model_name, options, recipe)
            files = static_model(model_name, options)
            if files is None:
                with quantizing(recipe, model_name):
                    return original(model_name, **options)
            options["model_dir"] = str(_quantized_folder(model_name, files, recipe, options))

        folder = options.get("model_dir")
        if folder and has_manifest(folder) and not series_of(model_name):
            _verify(Path(folder))
            options = for_quantized_folder(model_name, options, Path(folder))
        return original(model_name, **options)

    return create_predictor


def _create_model(original: Callable) -> Callable:
    """A pipeline passes on only the keys of a module's config that it knows."""

    def create_model(self: BasePipeline, config: Config, **options: object) -> BasePredictor:
        ours = {key: config[key] for key in ("quantize", STAND_IN) if key in config}
        if series_of(config.get("model_name")):
            config = {"batch_size": together.UNCHOSEN, **config}
        return original(self, config, **ours, **options)

    return create_model


def _may_ask_to_quantize(config: object) -> bool:
    """Any key that starts with a q counts, so that a misspelt `quantize` is reported rather than ignored."""
    if not isinstance(config, Mapping):
        return False
    return any(str(key).lower().startswith("q") or _may_ask_to_quantize(value) for key, value in config.items())


def _quantized_pipeline(config: Config, file: str | None, quantize: object, options: Mapping[str, object]) -> Config:
    """The config to run in place of this one, which was read from `file`. The rest is as `create_pipeline` got it."""
    from .pipeline_config import KEY, checked, recipe_of

    if quantize is not None:
        config = {**config, KEY: quantize}
    config = checked(config, file)
    recipe = recipe_of(config)
    if recipe is None:  # any recipe is a single module's, which `create_model` passes on
        return config
    from .cache import cached_pipeline

    if options.get("engine") is not None:  # it decides which edition of an official model is fetched
        config["engine"] = options["engine"]
    return cached_pipeline(config, recipe, partial(_require_device, recipe, options.get("device")))


def _create_pipeline(original: Callable) -> Callable:
    def create_pipeline(
        pipeline: str | None = None, *, config: Config | None = None, quantize: object = None, **options: object
    ) -> BasePipeline:
        from paddlex.inference.pipelines import load_pipeline_config

        file = pipeline if config is None else None  # as in PaddleX, a config wins over a name or a path
        given = config if file is None else load_pipeline_config(file)
        if given is None or (quantize is None and not _may_ask_to_quantize(given)):
            return original(pipeline, config=config, **options)
        return original(config=_quantized_pipeline(given, file, quantize, options), **options)

    return create_pipeline


def _load_pipeline_config(original: Callable) -> Callable:
    def load_pipeline_config(pipeline: str) -> Config:
        from .pipeline_config import follow_move

        config = original(pipeline)
        follow_move(config, pipeline)
        return config

    return load_pipeline_config


def _session_options(original: Callable) -> Callable:
    def _build_session_options(self: ONNXRuntimeRunner) -> SessionOptions:
        session = original(self)
        if has_manifest(self.model_dir):
            share_cores(session)
        return session

    return _build_session_options


def patch(module: ModuleType) -> None:
    """`module` is `paddlex`, just imported."""
    from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor
    from paddlex.inference.models.runners.onnxruntime_runner import ONNXRuntimeRunner
    from paddlex.inference.pipelines import load_pipeline_config
    from paddlex.inference.pipelines.base import BasePipeline

    # Looked up first, so that a version of the host that lacks one is left as it is.
    create_predictor = module.create_predictor
    create_pipeline = module.create_pipeline
    BasePipeline.create_model = wrapped(BasePipeline.create_model, _create_model)
    ONNXRuntimeRunner._build_session_options = wrapped(ONNXRuntimeRunner._build_session_options, _session_options)
    together.patch(DocVLMLocalPredictor)
    wrap_everywhere(create_predictor, _create_predictor)
    wrap_everywhere(create_pipeline, _create_pipeline)
    wrap_everywhere(load_pipeline_config, _load_pipeline_config)
    vars(module)["_paddle_quant_active"] = True
