"""The `paddle-quant` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from .. import plugins
from ..errors import BudgetError, QuantizationError
from ..hosts.paddle_teardown import skipping_teardown
from ..version import __version__

# Exit statuses.
BAD_INPUT = 2
BUDGET_NOT_MET = 3  # the model misses --max-drop or --max-size, or is too far from float to be of use


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paddle-quant-plugin {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Make a Paddle model smaller and faster, and prove it."""


def main(arguments: Sequence[str] | None = None, program: str = "paddle-quant") -> None:
    """Runs a subcommand, and ends with SystemExit.

    Args:
        arguments: The subcommand and its options. By default, this process's arguments.
        program: What the user typed before them, for the help and the log.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command_line = [*program.split(), *arguments]  # a subcommand finds it in `context.obj`
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name, command in plugins.registry("commands").items():
        app.command(name)(command)
    try:
        app(arguments, prog_name=program, obj=command_line, help_option_names=["-h", "--help"])
    except QuantizationError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BUDGET_NOT_MET if isinstance(error, BudgetError) else BAD_INPUT)


def script(arguments: Sequence[str] | None = None, program: str = "paddle-quant") -> None:
    """Runs `main` in a process that ends with it, and skips Paddle's teardown at exit."""
    with skipping_teardown():
        main(arguments, program)
