"""Memory for weights and caches: aligned, on huge pages where possible, and apart from the heap."""

import bisect
import contextlib
import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

_ARENA_BYTES = 64 << 20
_MAX_BYTES_IN_ARENA = _ARENA_BYTES // 4
_ALIGNMENT = 64
_NO_BYTES = np.empty(0, np.uint8)
_SCRATCH_HEADROOM = 2
_MAX_SPARE_SCRATCH_BYTES = 256 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
_spare_scratch: list[np.ndarray] = []


class _Arena(threading.local):
    """The huge pages that small matrices share, in the order in which a forward pass reads them."""

    free = _NO_BYTES


_arena = _Arena()


def zero_pages(size: int, huge: bool = False) -> np.ndarray:
    """Returns `size` zeroed bytes that cost nothing until they are touched. `huge` asks for huge pages."""
    pages = mmap.mmap(-1, max(size, 1), access=mmap.ACCESS_COPY)  # private, so a forked child writes to its own
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not in every build
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns a zeroed array for a weight, which starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _MAX_BYTES_IN_ARENA:
        return zero_pages(size, huge=True).view(dtype).reshape(shape)
    if size > len(_arena.free):
        _arena.free = zero_pages(_ARENA_BYTES, huge=True)
    taken = _arena.free[:size]
    padding = -size % _ALIGNMENT
    _arena.free = _arena.free[size + padding :]
    return taken.view(dtype).reshape(shape)


def release_unused() -> None:
    """Returns freed heap memory to the system, and stops allocating from this thread's current arena.

    That arena is then freed together with the last weight in it.
    """
    _arena.free = _NO_BYTES
    _call_glibc("malloc_trim", 0)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keeps freed memory on the heap, for work that allocates the same gigabytes again in every step.

    Otherwise glibc returns it to the system, and a training step spends a third of its time on page faults.
    """
    _call_glibc("mallopt", _M_MMAP_MAX, 0)
    _call_glibc("mallopt", _M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The thresholds no longer adapt once any option was set, so they get the values at which adapting ends.
        _call_glibc("mallopt", _M_MMAP_MAX, 65536)
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
        _call_glibc("mallopt", _M_TRIM_THRESHOLD, 64 << 20)
        release_unused()


def _call_glibc(function: str, *arguments: int) -> None:
    """Calls one of the allocator's functions, and does nothing under a C library that lacks it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), function):
        getattr(libc, function)(*arguments)


@contextlib.contextmanager
def scratch_bytes(size: int) -> Iterator[np.ndarray]:
    """Lends at least `size` bytes of any content. Fresh pages are slow to touch, so all but huge loans are reused."""
    try:
        pages = _spare_scratch.pop()  # the largest, so that only one ever grows for large loans
    except IndexError:
        pages = _NO_BYTES
    if len(pages) < size:
        del pages
        pages = zero_pages(_SCRATCH_HEADROOM * size, huge=True)  # what is never touched costs nothing
    yield pages
    if size <= _MAX_SPARE_SCRATCH_BYTES:
        bisect.insort(_spare_scratch, pages, key=len)
