"""Adds the verbs `quantize` and `quant` to the `paddlex` script, and the flag `--quantize` to its pipelines."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

from .flag import add_flag


def with_our_verbs(original: Callable) -> Callable:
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


def with_our_flag(original: Callable) -> Callable:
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
            script = original.__globals__
            script["create_pipeline"] = functools.partial(script["create_pipeline"], quantize=quantize)
        return parser, pipeline_arguments

    return args_cfg
