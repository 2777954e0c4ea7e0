"""Keeps the terminal for our own output while a verb runs. The hosts' noise, C++ included, is dropped."""

import contextlib
import io
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, TypeVar

from ..errors import QuantizationError
from ..hosts import startup
from ..result_files import YOUR_DATA
from ..runtime import progress
from ..runtime.disks import explaining_temporary_space
from ..runtime.shell import command_text

T = TypeVar("T")
_QUIET_SECONDS = 10  # between two lines of progress
_STDOUT = 1
_STDERR = 2
_DATA_FLAGS = ("--calib", "--calib-dataset", "--eval", "--train", "--data")
_DATA_READERS = "paddle_quant_plugin.datasets"  # their warnings name the user's files, and quote them


class Session:
    """`out` and `err` lead to where stdout and stderr did before they were diverted."""

    def __init__(self, command: Sequence[str], out: IO[str], err: IO[str], log: io.StringIO) -> None:
        self.out = out
        self.err = err
        self._command = command
        self._log = log

    def log(self) -> str:
        """Our messages so far, after the command. A result keeps this, so it names none of the user's data."""
        return f"{command_text(list(_without_data(self._command)))}\n{self._log.getvalue()}"

    def track(self, items: progress.Steps[T], description: str) -> Iterator[T]:
        """Shows progress through the items: as a bar on a terminal, and else as lines."""
        if self.err.isatty():
            return _with_progress_bar(items, description, self.err)
        return _with_progress_lines(items, description, self.err)


def _without_data(command: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *command], command, strict=False):
        flag, equals, _ = word.partition("=")
        if before in _DATA_FLAGS:
            yield YOUR_DATA
        else:
            yield f"{flag}={YOUR_DATA}" if equals and flag in _DATA_FLAGS else word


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
def _diverted(descriptor: int, sink: IO[str]) -> Iterator[IO[str]]:
    """Points a standard descriptor at the sink, and gives a stream to where it pointed before."""
    stream = sys.stdout if descriptor == _STDOUT else sys.stderr
    stream.flush()
    with open(os.dup(descriptor), "w", encoding=stream.encoding, errors="replace") as terminal:
        os.dup2(sink.fileno(), descriptor)
        try:
            yield terminal
        finally:
            stream.flush()
            os.dup2(terminal.fileno(), descriptor)


@contextlib.contextmanager
def _our_messages(terminal: IO[str], log: IO[str]) -> Iterator[None]:
    """This package's messages go to the log, and its warnings to the terminal as well."""
    to_terminal = logging.StreamHandler(terminal)
    to_terminal.setLevel(logging.WARNING)
    to_log = logging.StreamHandler(log)
    to_log.addFilter(lambda record: not record.name.startswith(_DATA_READERS))
    logger = logging.getLogger("paddle_quant_plugin")
    old_level = logger.level
    old_propagate = logger.propagate
    old_handlers = logger.handlers

    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [to_log, to_terminal]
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
        io.StringIO() as log,
        open(os.devnull, "w") as nowhere,
        _diverted(_STDOUT, nowhere) as out,
        _diverted(_STDERR, nowhere) as err,
        _our_messages(err, log),
    ):
        from ..runtime.threads import compute_context

        current = Session(command, out, err, log)
        with progress.reporting(current.track), compute_context(threads):
            yield current
