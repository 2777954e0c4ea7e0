"""Memory for weights and caches: aligned, on huge pages where possible, and apart from the heap."""

import contextlib
import ctypes
import math
import mmap
import sys
import threading

import numpy as np
from numpy.typing import DTypeLike

_ARENA_BYTES = 64 << 20
_ALIGNMENT = 64


def zero_pages(size: int, huge: bool = False) -> np.ndarray:
    """Zeroed bytes that cost nothing until they are touched."""
    if sys.platform == "win32":
        return np.zeros(size, np.uint8)
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


class _Arena(threading.local):
    """Small matrices share huge pages, in the order in which a forward pass reads them."""

    free = np.empty(0, np.uint8)


_arena = _Arena()


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > _ARENA_BYTES // 4:
        return zero_pages(size, huge=True).view(dtype).reshape(shape)
    if size > len(_arena.free):
        _arena.free = zero_pages(_ARENA_BYTES, huge=True)
    taken, _arena.free = _arena.free[:size], _arena.free[size + -size % _ALIGNMENT :]
    return taken.view(dtype).reshape(shape)


def release_unused() -> None:
    """Ends the current arena, so that it goes with its weights, and hands freed heap back to the system."""
    _arena.free = _Arena.free
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
