"""The patches that add the subcommands `quantize` and `quant` to the `paddlenlp` and `paddlex` scripts."""

import sys
from collections.abc import Callable

import typer

# Every argument, even --help, is passed on to our own parser. So PaddleNLP's other commands need not import our parser.
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def add_paddlenlp_commands(app: typer.Typer) -> typer.Typer:
    """Adds our subcommands to PaddleNLP's Typer app."""

    @app.command(context_settings=_PASS_THROUGH)
    def quantize(context: typer.Context) -> None:
        """Make a model smaller and faster, and prove it."""
        from .app import script

        script(["quantize", *context.args], program="paddlenlp")

    @app.command(context_settings=_PASS_THROUGH)
    def quant(context: typer.Context) -> None:
        """Work with quantized models: eval, generate, inspect, doctor."""
        from .app import script

        script(context.args, program="paddlenlp quant")

    return app


def add_paddlex_commands(original: Callable) -> Callable:
    """Wraps the `main` of PaddleX's script, so that our subcommands never reach its parser."""

    def main() -> None:
        if sys.argv[1:2] not in (["quantize"], ["quant"]):
            return original()
        from .app import script

        if sys.argv[1] == "quantize":
            script(sys.argv[1:], program="paddlex")
        else:
            script(sys.argv[2:], program="paddlex quant")

    return main
