"""Manages the terminal while a command runs: its input, progress and log.

Whatever Paddle, PaddleNLP and PaddleX print is dropped, even from C++.
"""

import contextlib
import io
import itertools
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple, TextIO

from ..errors import QuantizationError
from ..hosts import startup
from ..result_files import YOUR_DATA
from ..runtime import progress
from ..runtime.shell import command_text

_PROGRESS_LINE_SECONDS = 10
_DATA_FLAGS = ("--calib", "--calib-dataset", "--eval", "--train", "--data")
_DATA_READERS = "paddle_quant_plugin.datasets"  # this logger's warnings name and quote the user's files


class Session(NamedTuple):
    """The output channels of a running command.

    Attributes:
        out: The real standard output.
        log: Returns the command line and our messages so far. They are saved in the quantized folder, so they name
            none of the user's data.
    """

    out: IO[str]
    log: Callable[[], str]


@contextlib.contextmanager
def open_session(command: Sequence[str], threads: int | None = None) -> Iterator[Session]:
    """Sets up the process for a command that needs Paddle: our patches, the standard streams, the log and the threads.

    Args:
        command: The words of the command line, which head the log.
        threads: How many threads to compute on. None means one for each core that this process may use.
    """
    from ..runtime.staging import explaining_temporary_space

    try:
        startup.require_paddle()
    except ModuleNotFoundError as error:
        raise QuantizationError(str(error)) from None
    startup.activate()
    heading = command_text(list(_redact_data(command)))
    with (
        explaining_temporary_space(),
        _silencing(1, sys.stdout) as out,
        _silencing(2, sys.stderr) as err,
        _capturing_log(err) as log,
    ):
        from ..runtime.threads import compute_context

        show_progress = _show_progress_bar if err.isatty() else _show_progress_lines
        with progress.reporting(partial(show_progress, err)), compute_context(threads):
            yield Session(out, lambda: f"{heading}\n{log.getvalue()}")


def _redact_data(command: Sequence[str]) -> Iterator[str]:
    """Yields the words of a command line, with a placeholder for each path of the user's data."""
    for previous, word in itertools.pairwise(["", *command]):
        flag, equals, _ = word.partition("=")
        if previous in _DATA_FLAGS:
            yield YOUR_DATA
        else:
            yield f"{flag}={YOUR_DATA}" if equals and flag in _DATA_FLAGS else word


def _show_progress_bar(terminal: IO[str], items: progress.Steps, description: str) -> Iterator:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(file=terminal), transient=True, redirect_stdout=False, redirect_stderr=False) as bars:
        yield from bars.track(items, description=description)


def _show_progress_lines(stream: IO[str], items: progress.Steps, description: str) -> Iterator:
    """Yields the items, and reports progress in occasional plain lines, for output that is not a terminal."""
    print(f"{description} ...", file=stream, flush=True)
    start = last_shown = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_shown > _PROGRESS_LINE_SECONDS:
            minutes = math.ceil((time.monotonic() - start) / max(done, 1) * (len(items) - done) / 60)
            print(f"{description}: {done} of {len(items)}, about {minutes} min left", file=stream, flush=True)
            last_shown = time.monotonic()
        yield item


@contextlib.contextmanager
def _silencing(descriptor: int, stream: TextIO) -> Iterator[IO[str]]:
    """Points a standard stream's descriptor at the null device, and yields a stream to where it pointed before."""
    stream.flush()
    encoding = stream.encoding
    with open(os.devnull, "w") as null, open(os.dup(descriptor), "w", encoding=encoding, errors="replace") as terminal:
        os.dup2(null.fileno(), descriptor)
        try:
            yield terminal
        finally:
            stream.flush()
            os.dup2(terminal.fileno(), descriptor)


@contextlib.contextmanager
def _capturing_log(terminal: IO[str]) -> Iterator[io.StringIO]:
    """Yields a buffer that collects this package's messages. Warnings go to the terminal as well.

    The data readers' messages are kept out of the buffer.
    """
    log = io.StringIO()
    to_log = logging.StreamHandler(log)
    to_log.addFilter(lambda record: not record.name.startswith(_DATA_READERS))
    to_terminal = logging.StreamHandler(terminal)
    to_terminal.setLevel(logging.WARNING)
    logger = logging.getLogger("paddle_quant_plugin")
    old_level = logger.level
    old_propagate = logger.propagate
    old_handlers = logger.handlers

    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.handlers = [to_log, to_terminal]
    try:
        yield log
    finally:
        logger.setLevel(old_level)
        logger.propagate = old_propagate
        logger.handlers = old_handlers


def read_turns() -> Iterator[str]:
    """Returns the user's turns of a chat, which are the lines of standard input that are not blank.

    Call it before `open_session` silences standard error, where a terminal shows the prompt.
    """
    if sys.stdin and sys.stdin.isatty():
        return _prompt_for_turns(os.dup(sys.stderr.fileno()))
    turns = filter(None, map(str.strip, sys.stdin or ()))
    try:
        return itertools.chain([next(turns)], turns)
    except (StopIteration, OSError):  # the input is empty, closed or not readable
        raise QuantizationError("Give a prompt: after the model, with --prompt, or on standard input.") from None


def _prompt_for_turns(terminal: int) -> Iterator[str]:
    with open(terminal, "wb", buffering=0) as screen:
        while screen.write(b"> ") and (line := sys.stdin.readline()):
            if line.strip():
                yield line.strip()
        screen.write(b"\n")
