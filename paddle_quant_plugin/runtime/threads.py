"""Sets the thread counts of our kernels, of BLAS and of Paddle, for the length of a `with` block."""

import contextlib
import os
from collections.abc import Iterator

import paddle
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)
from threadpoolctl import threadpool_limits

from ..kernels.threads import thread_count, using_threads


@contextlib.contextmanager
def compute_context(threads: int | None = None) -> Iterator[None]:
    """Turns gradients off, and lets our kernels and BLAS use `threads` threads.

    BLAS needs this because importing Paddle limits it to one thread.
    """
    with using_threads(threads), threadpool_limits(thread_count(), "blas"), paddle.no_grad():
        yield


@contextlib.contextmanager
def paddle_threads() -> Iterator[None]:
    """Gives Paddle's own operators as many threads as our kernels have, so that the float model is timed fairly."""
    paddle.base.core.set_num_threads(thread_count())
    try:
        yield
    finally:
        paddle.base.core.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
