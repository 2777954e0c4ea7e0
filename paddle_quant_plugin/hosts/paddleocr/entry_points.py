"""Adds `quantize` to paddleocr, which passes it on to PaddleX, and lets a quantized folder name its own model.

A model name that the user gives is kept, and PaddleX still refuses it if the folder holds another model.
`hosts/patches.py` gives each wrapper's target and reason. `KEY` is the string "quantize".
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...importers.paddlex_config import read_model_name
from ...result_files import has_manifest
from ...workflows.keyword import KEY, is_requested
from ...workflows.pipeline.config import PipelineConfig, copy_config, dump_recipe, has_quantized_model, walk
from ..paddlex.catalog import do_same_job
from ..paddlex.entry_points import add_quantize_flag

_TAKES_DEFAULT_NAMES = "_paddle_quant_takes_default_names"  # an attribute that we set on a `PaddleOCR`


def wrap_parse_common_args(original: Callable) -> Callable:
    """Makes `quantize` one of the arguments that all of paddleocr's classes take."""

    def parse_common_args(kwargs: dict[str, Any], **options: object) -> dict[str, Any]:
        others = {name: value for name, value in kwargs.items() if name != KEY}
        return original(others, **options) | {KEY: kwargs.get(KEY)}

    return parse_common_args


def wrap_prepare_common_init_args(original: Callable) -> Callable:
    """Makes paddleocr pass `quantize` to PaddleX's `create_predictor` or `create_pipeline`."""

    def prepare_common_init_args(model_name: str | None, common_args: dict[str, Any]) -> dict[str, Any]:
        arguments = original(model_name, common_args)
        return arguments if common_args.get(KEY) is None else arguments | {KEY: common_args[KEY]}

    return prepare_common_init_args


def wrap_add_common_cli_opts(original: Callable) -> Callable:
    """Adds `--quantize` to each of paddleocr's commands."""

    def add_common_cli_opts(parser: argparse.ArgumentParser, **options: object) -> None:
        original(parser, **options)
        add_quantize_flag(parser)

    return add_common_cli_opts


def wrap_export_config(original: Callable) -> Callable:
    """Makes an exported config hold the pipeline's `quantize`."""

    def export_paddlex_config_to_yaml(self: Any, yaml_path: object) -> None:
        quantize = self._common_args.get(KEY)
        if quantize is not None:
            self = copy.copy(self)
            self._merged_paddlex_config = {**self._merged_paddlex_config, KEY: dump_recipe(quantize)}
        original(self, yaml_path)

    return export_paddlex_config_to_yaml


def _choose_name(folder: str, default_name: str) -> str:
    """Returns the name of the folder's model, if it does the same job in a pipeline as the default model.

    Otherwise it returns `default_name`, so that PaddleX refuses the folder.
    """
    name = read_model_name(folder)
    return name if name and do_same_job(name, default_name) else default_name


def wrap_model_init(original: Callable) -> Callable:
    """Makes a single model take its name from its folder, if it is or will be quantized and the user gives no name."""

    def __init__(self: Any, *, model_name: str | None = None, model_dir: str | None = None, **options: Any) -> None:
        if model_name is None and model_dir and (is_requested(options.get(KEY)) or has_manifest(model_dir)):
            model_name = _choose_name(model_dir, self.default_model_name)
        original(self, model_name=model_name, model_dir=model_dir, **options)

    return __init__


def wrap_get_ocr_model_names(original: Callable) -> Callable:
    """Makes `PaddleOCR` record whether its models' names are mere defaults, or follow from the user's arguments."""

    def _get_ocr_model_names(self: object, lang: str | None, ocr_version: str | None) -> object:
        setattr(self, _TAKES_DEFAULT_NAMES, lang is None and ocr_version is None)
        return original(self, lang, ocr_version)

    return _get_ocr_model_names


def _prepare_float_stage(module: PipelineConfig) -> None:
    """Marks the config of a model that stays in float in a quantized pipeline.

    With `quantize: False` it gets our engine workarounds, without which it might not run.
    """
    module.setdefault(KEY, False)
    folder = module.get("model_dir")
    if folder and module.get("engine") == "onnxruntime" and not Path(folder, "inference.onnx").exists():
        del module["engine"]  # it was the engine of the quantized folder that the user has replaced


def wrap_get_merged_config(original: Callable) -> Callable:
    """Makes a pipeline's models take their names from their folders, if the pipeline is or will be quantized.

    A name that the user gives is kept.

    paddleocr fills in its default names, even over the names in a config, and PaddleX then refuses another model's
    folder.
    """

    def _get_merged_paddlex_config(self: Any) -> PipelineConfig:
        merged = original(self)
        config = copy_config(merged)
        keys = [self._common_args.get(KEY), *(part.get(KEY) for _, part in walk(config))]
        is_quantizing = any(map(is_requested, keys))
        if not (is_quantizing or has_quantized_model(config)):
            return merged

        modules = {path: part for path, part in walk(config) if "model_name" in part}
        named_by_user = {path for path, part in walk(self._get_paddlex_config_overrides()) if "model_name" in part}
        if getattr(self, _TAKES_DEFAULT_NAMES, False):
            named_by_user -= {("TextDetection",), ("TextRecognition",)}
        for path, module in modules.items():
            if module.get("model_dir") and path not in named_by_user:
                module["model_name"] = _choose_name(module["model_dir"], module["model_name"])
            if not (is_quantizing or has_quantized_model(module)):
                _prepare_float_stage(module)
        return config

    return _get_merged_paddlex_config
