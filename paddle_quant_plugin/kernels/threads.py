"""How many threads the kernels use."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import QuantizationError

MOST_THREADS = 1024
_chosen: int | None = None


def thread_count() -> int:
    return _chosen or _default_count()


@contextlib.contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    global _chosen
    before, _chosen = _chosen, count or _chosen
    try:
        yield
    finally:
        _chosen = before


def _default_count() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _from_environment() or min(allowed, cgroup_limit() or allowed)


def _from_environment() -> int | None:
    text = os.environ.get("PADDLE_QUANT_THREADS")
    if text and not (text.isdecimal() and 0 < int(text) <= MOST_THREADS):
        raise QuantizationError(f"PADDLE_QUANT_THREADS is {text!r}; set it to a number from 1 to {MOST_THREADS}.")
    return int(text) if text else None


@functools.cache
def cgroup_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The whole CPUs that the tightest quota above this process grants, under cgroup v1 or v2."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {Path(own.lstrip("/")), *Path(own.lstrip("/")).parents}
    quotas = []
    for group in groups:
        for files in (
            [root / group / "cpu.max"],
            [root / "cpu" / group / f"cpu.cfs_{x}_us" for x in ("quota", "period")],
        ):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(max(1, math.floor(quota / period)))
    return min(quotas, default=None)
