"""Lets a quantized folder bring its model's name.

paddleocr fills in its default names, even over those of a config, and PaddleX then refuses any other model's folder.
A name that the user gives still stands, and so does the refusal if it is wrong.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...importers.paddlex_config import name_in
from ...result_files import has_manifest
from ...workflows.keyword import KEY, is_asked_for
from ...workflows.pipeline.config import PipelineConfig, to_plain, walk
from ..paddlex.catalog import can_stand_for

_TAKES_DEFAULT_NAMES = "_paddle_quant_takes_default_names"


def _own_name(folder: str, default_name: str) -> str:
    """A model for another job keeps the default name, and so is refused."""
    name = name_in(folder)
    return name if name and can_stand_for(name, default_name) else default_name


def model_constructor(original: Callable) -> Callable:
    def __init__(self: Any, *, model_name: str | None = None, model_dir: str | None = None, **options: Any) -> None:
        if model_name is None and model_dir and (is_asked_for(options.get(KEY)) or has_manifest(model_dir)):
            model_name = _own_name(model_dir, self.default_model_name)
        original(self, model_name=model_name, model_dir=model_dir, **options)

    return __init__


def default_names(original: Callable) -> Callable:
    def _get_ocr_model_names(self: object, lang: str | None, ocr_version: str | None) -> object:
        setattr(self, _TAKES_DEFAULT_NAMES, lang is None and ocr_version is None)
        return original(self, lang, ocr_version)

    return _get_ocr_model_names


def _ready_float_stage(module: PipelineConfig) -> None:
    """Beside a quantized stage, it must not bring the pipeline down."""
    module.setdefault(KEY, False)
    folder = module.get("model_dir")
    if folder and module.get("engine") == "onnxruntime" and not Path(folder, "inference.onnx").exists():
        del module["engine"]  # it was that of the quantized folder which the user has replaced


def merged_config(original: Callable) -> Callable:
    def _get_merged_paddlex_config(self: Any) -> PipelineConfig:
        merged = original(self)
        config = to_plain(merged)
        modules = {path: part for path, part in walk(config) if "model_name" in part}
        quantized = [
            path for path, part in modules.items() if part.get("model_dir") and has_manifest(part["model_dir"])
        ]
        keys = [self._common_args.get(KEY), *(part.get(KEY) for _, part in walk(config))]
        is_quantizing = any(map(is_asked_for, keys))
        if not (quantized or is_quantizing):
            return merged

        chosen = {path for path, part in walk(self._get_paddlex_config_overrides()) if "model_name" in part}
        if getattr(self, _TAKES_DEFAULT_NAMES, False):
            chosen -= {("TextDetection",), ("TextRecognition",)}
        for path, module in modules.items():
            if module.get("model_dir") and path not in chosen:
                module["model_name"] = _own_name(module["model_dir"], module["model_name"])
            if not is_quantizing and path not in quantized:
                _ready_float_stage(module)
        return config

    return _get_merged_paddlex_config
