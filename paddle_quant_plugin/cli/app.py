"""The `paddle-quant` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from .. import __version__, plugins
from ..errors import BudgetError, QuantizationError
from ..hosts.paddle_teardown import skipping_teardown

BAD_INPUT, BUDGET_NOT_MET = 2, 3


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paddle-quant-plugin {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Make a Paddle model smaller and faster, and prove it."""


def main(arguments: Sequence[str] | None = None, program: str = "paddle-quant") -> None:
    """Ends with SystemExit."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name, command in plugins.provided("commands").items():
        app.command(name)(command)
    try:
        app(arguments, prog_name=program, obj=[*program.split(), *arguments], help_option_names=["-h", "--help"])
    except QuantizationError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(BUDGET_NOT_MET if isinstance(error, BudgetError) else BAD_INPUT)


def script(arguments: Sequence[str] | None = None, program: str = "paddle-quant") -> None:
    """`main`, as all that the process does."""
    with skipping_teardown():
        main(arguments, program)
