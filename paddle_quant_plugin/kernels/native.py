"""The binding of the native library. ctypes releases the GIL for each call."""

import ctypes
import itertools
import logging
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_int64, c_void_p
from functools import partial
from pathlib import Path

import numpy as np

from . import abi
from .cache import CacheStore
from .interface import Kernels, Pass, Stack
from .operands import Block, Matrix, check_array
from .threads import thread_count


def _check(status: int) -> None:
    if status:
        raise MemoryError("the native kernels could not get their memory or threads")


def _matmul(library: ctypes.CDLL, isa: int, matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    check_array("a matmul's input", rows, (len(rows), matrix.inputs))
    output = np.empty((len(rows), matrix.outputs), np.float32)
    if len(rows):
        _check(
            library.pq_matmul(
                isa, thread_count(), abi.of_matrix(matrix), rows.ctypes.data, len(rows), output.ctypes.data
            )
        )
    return output


class _NativeStack(Stack):
    def __init__(self, library: ctypes.CDLL, isa: int, blocks: Sequence[Block]) -> None:
        super().__init__(blocks)
        self._call = partial(library.pq_blocks, isa)
        self._structs = (abi.Block * len(blocks))(*map(abi.of_block, blocks))
        self._caches: weakref.WeakKeyDictionary[CacheStore, ctypes.Array] = weakref.WeakKeyDictionary()

    def _run(self, job: Pass) -> None:
        if (caches := self._caches.get(job.cache)) is None:
            caches = self._caches[job.cache] = abi.of_cache(job.cache)
        _check(self._call(thread_count(), self._structs, caches, len(self.blocks), abi.of_pass(job)))


def load(path: Path) -> list[Kernels]:
    """The kernels of each instruction set that this CPU runs, best first."""
    library = ctypes.CDLL(str(path))
    library.pq_isa_name.argtypes, library.pq_isa_name.restype = [c_int64], ctypes.c_char_p
    library.pq_matmul.argtypes = [c_int64, c_int64, POINTER(abi.Matrix), c_void_p, c_int64, c_void_p]
    library.pq_blocks.argtypes = [c_int64, c_int64, POINTER(abi.Block), POINTER(abi.Cache), c_int64, POINTER(abi.Pass)]
    names = itertools.takewhile(bool, map(library.pq_isa_name, itertools.count()))
    return [
        Kernels(name.decode(), 50 - isa, partial(_matmul, library, isa), partial(_NativeStack, library, isa))
        for isa, name in enumerate(names)
    ]


def installed() -> list[Kernels]:
    """Nothing if the package was installed without a compiler."""
    for path in Path(__file__).parent.glob("_library*.so"):
        try:
            return load(path)
        except OSError as error:
            logging.getLogger(__name__).warning("The native kernels do not load: %s", error)
    return []
