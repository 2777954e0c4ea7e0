"""Adds the flag `--quantize` to the hosts' own commands that run a model."""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

_HELP = (
    "Run a quantized model, which is made once and cached: a scheme such as w8a8, "
    'or a recipe such as "{scheme: w8a8, calib: pages.pdf}".'
)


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


def _recipe(text: str) -> object:
    """A mistake ends the command here, before any model is fetched."""
    import yaml

    from ...errors import QuantizationError
    from ...recipe import as_recipe

    try:
        value = yaml.safe_load(text)
        if value is not False:
            as_recipe(text if value is None else value)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no scheme, and no recipe in YAML: {error}") from None
    except QuantizationError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return value


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quantize", type=_recipe, metavar="SCHEME", help=_HELP)
