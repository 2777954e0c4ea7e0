"""Reads the turns of `generate` from standard input."""

import itertools
import os
import sys
from collections.abc import Iterator

from ..errors import QuantizationError

_INVITATION = b"> "


def typed_turns() -> Iterator[str]:
    """Each line that is not blank. Call it before the session, which sends standard error to the log."""
    if sys.stdin and sys.stdin.isatty():
        return _invited(os.dup(sys.stderr.fileno()))
    turns = filter(None, map(str.strip, sys.stdin or ()))
    try:
        first = next(turns, None)
    except OSError:  # it is closed, or not readable
        first = None
    if first is None:
        raise QuantizationError("Give a prompt: after the model, with --prompt, or on standard input.")
    return itertools.chain([first], turns)


def _invited(terminal: int) -> Iterator[str]:
    with open(terminal, "wb", buffering=0) as screen:
        while screen.write(_INVITATION) and (line := sys.stdin.readline()):
            if line.strip():
                yield line.strip()
        screen.write(b"\n")
