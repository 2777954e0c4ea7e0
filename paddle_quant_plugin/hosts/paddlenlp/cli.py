"""Adds `quantize` and `quant` to the `paddlenlp` script."""

import typer

# Every argument, even --help, goes on to our own parser, so that the host's other commands need not import it.
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def add_commands(app: typer.Typer) -> typer.Typer:
    @app.command(context_settings=_PASS_THROUGH)
    def quantize(context: typer.Context) -> None:
        """Make a model smaller and faster, and prove it."""
        from ...cli.app import script

        script(["quantize", *context.args], program="paddlenlp")

    @app.command(context_settings=_PASS_THROUGH)
    def quant(context: typer.Context) -> None:
        """Work with quantized models: eval, generate, inspect, doctor."""
        from ...cli.app import script

        script(context.args, program="paddlenlp quant")

    return app
