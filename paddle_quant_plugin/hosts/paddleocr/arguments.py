"""Teaches paddleocr `quantize`. All its classes and commands share three functions for their common arguments.

It hands the keyword on to PaddleX, where the rest is done. Everything heavy waits for its first use.
"""

import argparse
import copy
from collections.abc import Callable
from typing import Any

from ...workflows.keyword import KEY
from ...workflows.pipeline.config import as_written
from ..paddlex.flag import add_flag


def accepting(original: Callable) -> Callable:
    def parse_common_args(kwargs: dict[str, Any], **options: object) -> dict[str, Any]:
        others = {name: value for name, value in kwargs.items() if name != KEY}
        return original(others, **options) | {KEY: kwargs.get(KEY)}

    return parse_common_args


def passing_on(original: Callable) -> Callable:
    def prepare_common_init_args(model_name: str | None, common_args: dict[str, Any]) -> dict[str, Any]:
        arguments = original(model_name, common_args)
        return arguments if common_args.get(KEY) is None else arguments | {KEY: common_args[KEY]}

    return prepare_common_init_args


def with_our_flag(original: Callable) -> Callable:
    def add_common_cli_opts(parser: argparse.ArgumentParser, **options: object) -> None:
        original(parser, **options)
        add_flag(parser)

    return add_common_cli_opts


def config_exporter(original: Callable) -> Callable:
    def export_paddlex_config_to_yaml(self: Any, yaml_path: object) -> None:
        asked = self._common_args.get(KEY)
        if asked is not None:
            self = copy.copy(self)
            self._merged_paddlex_config = {**self._merged_paddlex_config, KEY: as_written(asked)}
        original(self, yaml_path)

    return export_paddlex_config_to_yaml
