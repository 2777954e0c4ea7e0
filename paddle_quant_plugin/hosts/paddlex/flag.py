"""`--quantize`, for the hosts' own commands that run a model."""

import argparse

_HELP = (
    "Run a quantized model, which is made once and cached: a scheme such as w8a8, "
    'or a recipe such as "{scheme: w8a8, calib: pages.pdf}".'
)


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
