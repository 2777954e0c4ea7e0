"""Teaches paddleocr `quantize`. All its classes and commands share three functions for their common arguments.

It hands the keyword on to PaddleX, where the rest is done. Everything heavy waits for its first use.
"""

import argparse
import copy
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from ..paddlex.flag import add_flag
from ..paddlex.pipeline_config import KEY, as_written
from ..wrapping import wrap_everywhere, wrapped
from . import model_names


def _parse_common_args(original: Callable) -> Callable:
    """It rejects a keyword that it does not know."""

    def parse_common_args(kwargs: dict[str, Any], **options: object) -> dict[str, Any]:
        others = {name: value for name, value in kwargs.items() if name != KEY}
        return original(others, **options) | {KEY: kwargs.get(KEY)}

    return parse_common_args


def _prepare_common_init_args(original: Callable) -> Callable:
    def prepare_common_init_args(model_name: str | None, common_args: dict[str, Any]) -> dict[str, Any]:
        arguments = original(model_name, common_args)
        return arguments if common_args.get(KEY) is None else arguments | {KEY: common_args[KEY]}

    return prepare_common_init_args


def _add_common_cli_opts(original: Callable) -> Callable:
    def add_common_cli_opts(parser: argparse.ArgumentParser, **options: object) -> None:
        original(parser, **options)
        add_flag(parser)

    return add_common_cli_opts


def _export_config(original: Callable) -> Callable:
    """The keyword is no part of the merged config, so the file would load the float models."""

    def export_paddlex_config_to_yaml(self: Any, yaml_path: object) -> None:
        asked = self._common_args.get(KEY)
        if asked is not None:
            self = copy.copy(self)
            self._merged_paddlex_config = {**self._merged_paddlex_config, KEY: as_written(asked)}
        original(self, yaml_path)

    return export_paddlex_config_to_yaml


def patch(module: ModuleType) -> None:
    """`module` is `paddleocr`, just imported."""
    common = import_module("paddleocr._common_args")
    # Looked up first, so that a version of the host that lacks one is left as it is.
    wraps = {
        common.parse_common_args: _parse_common_args,
        common.prepare_common_init_args: _prepare_common_init_args,
        common.add_common_cli_opts: _add_common_cli_opts,
    }
    pipeline = import_module("paddleocr._pipelines.base").PaddleXPipelineWrapper
    export = wrapped(pipeline.export_paddlex_config_to_yaml, _export_config)
    model_names.patch(module)
    pipeline.export_paddlex_config_to_yaml = export
    for original, wrap in wraps.items():
        wrap_everywhere(original, wrap)
