"""Adds the flag `--quantize` to the hosts' own commands that run a model."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import yaml

from ...errors import QuantizationError
from ...recipe import as_recipe

_FLAG_HELP = (
    "Run a quantized model, which is made once and cached: a scheme such as w8a8, "
    'or a recipe such as "{scheme: w8a8, calib: pages.pdf}".'
)


def with_our_flag(original: Callable) -> Callable:
    """Adds `--quantize` to the `paddlex` command, which then passes it to its `create_pipeline`."""

    def args_cfg() -> tuple[argparse.ArgumentParser, Any]:
        given = list(sys.argv)
        sys.argv[1:] = [each for each in given[1:] if each not in ("-h", "--help")]  # its help would lack our flag
        try:
            parser, pipeline_arguments = original()
        finally:
            sys.argv[:] = given
        add_quantize_flag(parser)
        quantize = parser.parse_known_args()[0].quantize
        if quantize is not None:
            script = original.__globals__
            script["create_pipeline"] = partial(script["create_pipeline"], quantize=quantize)
        return parser, pipeline_arguments

    return args_cfg


def _parse_quantize_flag(text: str) -> object:
    """Returns the flag's value as `quantize=` takes it. A mistake ends the command before any model is fetched."""
    try:
        value = yaml.safe_load(text)
        if value is not False:
            as_recipe(text if value is None else value)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no scheme, and no recipe in YAML: {error}") from None
    except QuantizationError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return value


def add_quantize_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quantize", type=_parse_quantize_flag, metavar="SCHEME", help=_FLAG_HELP)
