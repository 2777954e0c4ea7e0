"""Adds `quantize` to paddleocr's classes and commands, which hand it on to PaddleX."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

from ...workflows.keyword import KEY
from ...workflows.pipeline.config import dump_recipe
from ..paddlex.flag import add_quantize_flag


def accepting(original: Callable) -> Callable:
    """Makes `quantize` one of the arguments that all of paddleocr's classes take."""

    def parse_common_args(kwargs: dict[str, Any], **options: object) -> dict[str, Any]:
        others = {name: value for name, value in kwargs.items() if name != KEY}
        return original(others, **options) | {KEY: kwargs.get(KEY)}

    return parse_common_args


def passing_on(original: Callable) -> Callable:
    """Makes paddleocr pass `quantize` to PaddleX's `create_predictor` or `create_pipeline`."""

    def prepare_common_init_args(model_name: str | None, common_args: dict[str, Any]) -> dict[str, Any]:
        arguments = original(model_name, common_args)
        return arguments if common_args.get(KEY) is None else arguments | {KEY: common_args[KEY]}

    return prepare_common_init_args


def with_our_flag(original: Callable) -> Callable:
    """Adds `--quantize` to each of paddleocr's commands."""

    def add_common_cli_opts(parser: argparse.ArgumentParser, **options: object) -> None:
        original(parser, **options)
        add_quantize_flag(parser)

    return add_common_cli_opts


def config_exporter(original: Callable) -> Callable:
    """Makes an exported config hold the pipeline's `quantize`."""

    def export_paddlex_config_to_yaml(self: Any, yaml_path: object) -> None:
        quantize = self._common_args.get(KEY)
        if quantize is not None:
            self = copy.copy(self)
            self._merged_paddlex_config = {**self._merged_paddlex_config, KEY: dump_recipe(quantize)}
        original(self, yaml_path)

    return export_paddlex_config_to_yaml
