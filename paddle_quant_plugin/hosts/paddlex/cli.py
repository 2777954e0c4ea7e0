"""Adds the verbs `quantize` and `quant` to the `paddlex` script, and the flag `--quantize` to its pipelines."""

import argparse
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..wrapping import wrapped
from .flag import add_flag


def _main(original: Callable) -> Callable:
    """It rejects any verb that it does not know."""

    def main() -> None:
        arguments = sys.argv[1:]
        verb = arguments[0] if arguments else None
        if verb not in ("quantize", "quant"):
            original()
            return
        from ...cli.app import script

        if verb == "quantize":
            script(arguments, program="paddlex")
        else:
            script(arguments[1:], program="paddlex quant")

    return main


def _args_cfg(module: ModuleType, original: Callable) -> Callable:
    """The script passes on only the flags that it knows, whether it predicts or serves."""

    def args_cfg() -> tuple[argparse.ArgumentParser, Any]:
        given = list(sys.argv)
        sys.argv[1:] = [each for each in given[1:] if each not in ("-h", "--help")]  # it would answer without our flag
        try:
            parser, pipeline_arguments = original()
        finally:
            sys.argv[:] = given
        add_flag(parser)
        quantize = parser.parse_known_args()[0].quantize
        if quantize is not None:
            vars(module)["create_pipeline"] = functools.partial(module.create_pipeline, quantize=quantize)
        return parser, pipeline_arguments

    return args_cfg


def patch(module: ModuleType) -> None:
    """`module` is `paddlex.paddlex_cli`, whose `main` the script runs."""
    vars(module)["main"] = wrapped(module.main, _main)
    vars(module)["args_cfg"] = wrapped(module.args_cfg, functools.partial(_args_cfg, module))
