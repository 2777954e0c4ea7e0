"""Works around Paddle's distributed runtime, which can abort as it is torn down and so fail a finished job."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def skipping_teardown() -> Iterator[None]:
    """Makes SystemExit end a distributed job's process at once. Only code that owns the process may use this."""
    try:
        yield
    except SystemExit as ended:
        distributed = sys.modules.get("paddle.distributed")  # not imported here, since `--help` must not load Paddle
        if isinstance(ended.code, int) and distributed is not None and distributed.is_initialized():
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(ended.code)
        raise
