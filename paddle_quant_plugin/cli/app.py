"""The `paddle-quant` command."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from .. import __version__, plugins
from ..errors import BudgetError, QuantizationError

BAD_INPUT, BUDGET_NOT_MET = 2, 3


def _show_version(asked: bool) -> None:
    if asked:
        print(f"paddle-quant-plugin {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Make a Paddle model smaller and faster, and prove it."""


def _end(status: int) -> None:
    """Paddle's distributed runtime can abort as it is torn down, which would turn a finished job into a failed one."""
    if "paddle.distributed" in sys.modules and sys.modules["paddle.distributed"].is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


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
        _end(BUDGET_NOT_MET if isinstance(error, BudgetError) else BAD_INPUT)
    except SystemExit as ended:
        if not isinstance(ended.code, int):
            raise
        _end(ended.code)
