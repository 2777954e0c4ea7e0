"""Runs a model's chat template and regular expressions in a process that has limits on its time and memory.

Jinja's own sandbox keeps a template from reaching Python, but not from looping or allocating without end.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import re
import subprocess
import sys
import threading
from datetime import datetime
from typing import Any, NoReturn

from ..errors import QuantizationError
from .shell import PACKAGE_PARENT

SECONDS = 5
_MAX_BYTES = 1 << 30
_MAX_CHARACTERS = 32_000_000
_TEMPLATE_DATE = datetime(2025, 1, 1)  # some templates print today's date, which would change the samples every day
_TRIAL_CONTENTS = ("OCR:", [{"type": "image", "image": ""}, {"type": "text", "text": "OCR:"}])

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[str]] = {}  # by parent pid, since a forked process needs a worker of its own


class SandboxError(Exception):
    """The template or the expression raised an error, which the message gives."""


class _LimitExceeded(Exception):
    """The worker ran out of time or memory."""


def render_template(source: str, variables: dict[str, Any], keeps_last_newline: bool = False) -> str:
    """Renders a chat template in the worker process. Raises SandboxError if the template raises an error."""
    try:
        return _call_worker("render", source, variables, keeps_last_newline)
    except _LimitExceeded:
        raise QuantizationError(
            f"The model's chat template needs over {SECONDS} seconds or {_MAX_BYTES >> 30} GB for one conversation. "
            "Remove it from the tokenizer's files."
        ) from None


def check_template(source: str) -> None:
    """Refuses a template that exceeds the limits on a trial chat.

    PaddleNLP and PaddleX render templates in the user's own process, which such a template would hang.
    """
    for content in _TRIAL_CONTENTS:
        with contextlib.suppress(SandboxError):  # PaddleNLP or PaddleX reports a template's errors itself
            render_template(source, {"messages": [{"role": "user", "content": content}], "add_generation_prompt": True})


def first_match(patterns: list[str], text: str) -> int | None:
    """Returns the index of the first regular expression that matches the whole text."""
    try:
        return _call_worker("match", patterns, text)
    except (SandboxError, _LimitExceeded) as error:
        cause = str(error) or f"it takes over {SECONDS} seconds"
        raise QuantizationError(f"A pattern in the model's config cannot be matched: {cause}. Simplify it.") from None


def _call_worker(function: str, *arguments: object) -> Any:
    """Calls "render" or "match" in the worker process, which it starts if needed, and returns the value."""
    with _lock:
        worker = _workers.get(os.getpid()) or _start_worker()
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([function, *arguments], default=str), file=worker.stdin, flush=True)
            result, failure = json.loads(worker.stdout.readline())
        except BaseException as error:
            stop_worker()  # otherwise its late reply would be taken for the reply to the next request
            if isinstance(error, ValueError | BrokenPipeError):
                raise _LimitExceeded from None
            raise
    if failure:
        raise SandboxError(failure)
    return result


def _start_worker() -> subprocess.Popen[str]:
    _workers[os.getpid()] = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=PACKAGE_PARENT,
        text=True,
    )
    return _workers[os.getpid()]


@atexit.register
def stop_worker() -> None:
    worker = _workers.pop(os.getpid(), None)
    if worker:
        with contextlib.suppress(OSError), worker:
            worker.kill()


def _reject_messages(cause: str) -> NoReturn:
    """Serves as `raise_exception`, which a template calls to refuse a conversation."""
    raise ValueError(cause)


@functools.cache
def _compile_template(source: str, keeps_last_newline: bool) -> Any:
    """Compiles a template with the settings that Hugging Face's templates expect."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=keeps_last_newline,
        extensions=["jinja2.ext.loopcontrols"],
    )
    return environment.from_string(
        source, {"raise_exception": _reject_messages, "strftime_now": _TEMPLATE_DATE.strftime}
    )


def _render(source: str, variables: dict[str, Any], keeps_last_newline: bool) -> str:
    text = _compile_template(source, keeps_last_newline).render(variables)
    if len(text) > _MAX_CHARACTERS:
        raise MemoryError
    return text


def _match(patterns: list[str], text: str) -> int | None:
    return next((index for index, pattern in enumerate(patterns) if re.fullmatch(pattern, text)), None)


def _serve() -> None:
    """Runs the worker's main loop, with one JSON request or reply on each line.

    It exits without a reply if a request exceeds a limit.
    """
    with contextlib.suppress(ImportError, ValueError):  # Windows has no such limit, and macOS refuses it
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MAX_BYTES, _MAX_BYTES))
    functions: dict[str, Any] = {"render": _render, "match": _match}
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        faulthandler.dump_traceback_later(SECONDS, exit=True)  # its timer also ends a long call into C
        try:
            answer = [functions[function](*arguments), None]
        except MemoryError:
            return
        except Exception as error:  # a template can raise anything
            answer = [None, str(error) or type(error).__name__]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve()
