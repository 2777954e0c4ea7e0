"""Keeps the terminal for our own output while a verb runs. The hosts' noise, C++ included, goes to a log."""

import contextlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, TypeVar

from ..errors import QuantizationError
from ..hosts import startup
from ..runtime import progress
from ..runtime.disks import explaining_temporary_space
from ..runtime.shell import command_text

T = TypeVar("T")
_QUIET_SECONDS = 10  # between two lines of progress
_STDOUT = 1
_STDERR = 2


class Session:
    """`out` and `err` lead to where stdout and stderr did before they were diverted to the log."""

    def __init__(self, command: Sequence[str], out: IO[str], err: IO[str], log: IO[str]) -> None:
        self.out = out
        self.err = err
        self._command = command
        self._log = log

    def log(self) -> str:
        """Everything so far, after the command that reproduces it."""
        sys.stdout.flush()
        sys.stderr.flush()
        self._log.seek(0)
        return f"{command_text(self._command)}\n{self._log.read()}"

    def track(self, items: progress.Steps[T], description: str) -> Iterator[T]:
        """Shows progress through the items: as a bar on a terminal, and else as lines."""
        if self.err.isatty():
            return _with_progress_bar(items, description, self.err)
        return _with_progress_lines(items, description, self.err)


def _with_progress_bar(items: progress.Steps[T], description: str, terminal: IO[str]) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=terminal)
    with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bars:
        yield from bars.track(items, description=description)


def _with_progress_lines(items: progress.Steps[T], description: str, stream: IO[str]) -> Iterator[T]:
    print(f"{description} ...", file=stream, flush=True)
    last_shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_shown > _QUIET_SECONDS:
            print(f"{description}: {done} of {len(items)}", file=stream, flush=True)
            last_shown = time.monotonic()
        yield item


@contextlib.contextmanager
def _diverted(descriptor: int, log: IO[str]) -> Iterator[IO[str]]:
    """Points a standard descriptor at the log, and gives a stream to where it pointed before."""
    stream = sys.stdout if descriptor == _STDOUT else sys.stderr
    stream.flush()
    with open(os.dup(descriptor), "w", encoding=stream.encoding, errors="replace") as terminal:
        os.dup2(log.fileno(), descriptor)
        try:
            yield terminal
        finally:
            with contextlib.suppress(OSError):  # the log's disk is full, and the terminal must come back to say so
                stream.flush()
            os.dup2(terminal.fileno(), descriptor)


@contextlib.contextmanager
def _our_messages(terminal: IO[str], log: IO[str]) -> Iterator[None]:
    """This package's messages go to the log, and its warnings to the terminal as well."""
    to_terminal = logging.StreamHandler(terminal)
    to_terminal.setLevel(logging.WARNING)
    logger = logging.getLogger("paddle_quant_plugin")
    old_level = logger.level
    old_propagate = logger.propagate
    old_handlers = logger.handlers

    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [logging.StreamHandler(log), to_terminal]
    try:
        yield
    finally:
        logger.setLevel(old_level)
        logger.propagate = old_propagate
        logger.handlers = old_handlers


@contextlib.contextmanager
def session(command: Sequence[str], threads: int | None = None) -> Iterator[Session]:
    """What a verb that needs Paddle runs inside.

    Args:
        command: The words of the command line, which head the log.
        threads: How many to compute on. None is the cores that this process may use.
    """
    try:
        startup.require_paddle()
    except ModuleNotFoundError as error:
        raise QuantizationError(str(error)) from None
    startup.activate()
    with (
        explaining_temporary_space(),
        tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace") as log,
        _diverted(_STDOUT, log) as out,
        _diverted(_STDERR, log) as err,
        _our_messages(err, log),
    ):
        from ..runtime.threads import computing

        current = Session(command, out, err, log)
        with progress.reporting(current.track), computing(threads):
            yield current
