"""Paddle's distributed runtime can abort as it is torn down, which would turn a finished job into a failed one."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def skipping_teardown() -> Iterator[None]:
    """In a distributed job, SystemExit ends the process at once. Only for code that owns the process."""
    try:
        yield
    except SystemExit as ended:
        distributed = sys.modules.get("paddle.distributed")
        if isinstance(ended.code, int) and distributed and distributed.is_initialized():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ended.code)
        raise
