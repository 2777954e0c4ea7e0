"""Threads and devices for one run."""

import contextlib
import logging
import os
from collections.abc import Iterator

import paddle
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before it can be limited)
from threadpoolctl import threadpool_limits

from ..errors import QuantizationError
from ..kernels.threads import thread_count, using_threads


@contextlib.contextmanager
def computing(threads: int | None = None) -> Iterator[None]:
    """Gives BLAS the kernels' thread count; importing Paddle leaves it with one."""
    with using_threads(threads), threadpool_limits(thread_count(), "blas"), paddle.no_grad():
        yield


@contextlib.contextmanager
def paddle_threads() -> Iterator[None]:
    """The same for Paddle's own operators, so that float is timed fairly."""
    paddle.base.core.set_num_threads(thread_count())
    try:
        yield
    finally:
        paddle.base.core.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
    from paddlenlp.utils import device_guard
    from paddlenlp.utils.tools import get_env_device

    if device not in ("auto", "cpu"):
        raise QuantizationError(
            f"The device {device!r} is not supported: quantized models run on the CPU. Use --device cpu."
        )
    if device == "auto" and (built_for := get_env_device()) != "cpu":
        logging.getLogger(__name__).warning("Paddle is built for %s, but quantized models run on the CPU.", built_for)
    with device_guard("cpu"):
        yield
