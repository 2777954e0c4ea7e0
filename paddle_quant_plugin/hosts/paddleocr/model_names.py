"""Lets a quantized folder bring its model's name.

paddleocr fills in its default names, even over those of a config, and PaddleX then refuses any other model's folder.
A name that the user gives still stands, and so does the refusal if it is wrong.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ...marks import has_manifest
from ..paddlex.model_files import name_in
from ..paddlex.pipeline_config import KEY, Config, plain, walk
from ..wrapping import wrapped

_TAKES_DEFAULT_NAMES = "_paddle_quant_takes_default_names"


def _own_name(folder: str | None, is_quantizing: bool) -> str | None:
    return name_in(folder) if folder and (is_quantizing or has_manifest(folder)) else None


def _is_asked_for(value: object) -> bool:
    return value is not None and value is not False


def _model_init(original: Callable) -> Callable:
    def __init__(self: object, *, model_name: str | None = None, model_dir: str | None = None, **options: Any) -> None:
        name = model_name or _own_name(model_dir, _is_asked_for(options.get(KEY)))
        original(self, model_name=name, model_dir=model_dir, **options)

    return __init__


def _ocr_model_names(original: Callable) -> Callable:
    """`PaddleOCR` calls it if it was given no model."""

    def _get_ocr_model_names(self: object, lang: str | None, ocr_version: str | None) -> object:
        setattr(self, _TAKES_DEFAULT_NAMES, lang is None and ocr_version is None)
        return original(self, lang, ocr_version)

    return _get_ocr_model_names


def _merged_config(original: Callable) -> Callable:
    def _get_merged_paddlex_config(self: Any) -> Config:
        merged = original(self)
        config = plain(merged)
        parts = dict(walk(config))
        is_quantizing = _is_asked_for(self._common_args.get(KEY)) or _is_asked_for(config.get(KEY))
        names = {path: _own_name(part.get("model_dir"), is_quantizing) for path, part in parts.items()}
        if not any(names.values()):
            return merged

        chosen = {path for path, part in walk(self._get_paddlex_config_overrides()) if "model_name" in part}
        if getattr(self, _TAKES_DEFAULT_NAMES, False):
            chosen -= {("TextDetection",), ("TextRecognition",)}
        for path, part in parts.items():
            # Beside a quantized stage, one that stayed in float has a folder of its own too.
            name = names[path] or _own_name(part.get("model_dir"), is_quantizing=True)
            if name and path not in chosen:
                part["model_name"] = name
        return config

    return _get_merged_paddlex_config


def patch(module: ModuleType) -> None:
    model = import_module("paddleocr._models.base").PaddleXPredictorWrapper
    pipeline = import_module("paddleocr._pipelines.base").PaddleXPipelineWrapper
    ocr = module.PaddleOCR
    model.__init__ = wrapped(model.__init__, _model_init)
    pipeline._get_merged_paddlex_config = wrapped(pipeline._get_merged_paddlex_config, _merged_config)
    ocr._get_ocr_model_names = wrapped(ocr._get_ocr_model_names, _ocr_model_names)
