"""The binding of the native library. ctypes releases the GIL for each call."""

import ctypes
import importlib.util
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int64, c_void_p
from functools import partial
from pathlib import Path

import numpy as np

from . import abi
from .build import BuildRecord
from .cache import CacheStore
from .interface import DecodeStep, Kernels, Packed, Pass, Stack
from .operands import Block, Matrix, Norm, are_indices, check_array
from .sampling import DRAW, Sampling
from .threads import thread_count

_BEST_PRIORITY = 50
_REBUILD = "Install GCC 11 or later, or Clang, name it in CXX, and reinstall this package"
_matrix_structs = weakref.WeakKeyDictionary[Matrix, abi.Matrix]()  # filling one takes longer than a small matmul
_norm_structs = weakref.WeakKeyDictionary[Norm, abi.Norm]()


def installed() -> list[Kernels]:
    """The kernels of the package's own library. If there are none, `why_missing` says why."""
    path = _library_path()
    try:
        return load(path) if path else []
    except OSError:
        return []


def _library_path() -> Path | None:
    spec = importlib.util.find_spec("._library", __package__)
    return Path(spec.origin) if spec and spec.origin else None


def build_record() -> BuildRecord | None:
    return BuildRecord.read(Path(__file__).parent)


def why_missing() -> str | None:
    """The cause and the remedy, unless the library has all the kernels that this CPU could run."""
    path = _library_path()
    record = build_record()
    if path is None and record and record.failure:
        by = f" with {record.compiler}" if record.compiler else ""
        return f"the kernels could not be built{by}: {record.failure}. {_REBUILD}"
    if path is None:
        return f"{Path(__file__).parent} holds no library of kernels. Install this package with pip"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"the library of kernels does not load: {error}. Reinstall this package on this machine, from its source"
    best = next(_names(library.pq_left_out_isa_name), None)
    if best is None or record is None:
        return None
    return f"{record.compiler} could not build the {best} kernels: {record.left_out.get(best)}. {_REBUILD}"


def _names(name_at: Callable[[c_int64], bytes | None]) -> Iterator[str]:
    name_at.restype = c_char_p  # type: ignore[attr-defined]
    for index in itertools.count():
        name = name_at(c_int64(index))
        if name is None:
            return
        yield name.decode()


def load(path: Path) -> list[Kernels]:
    """The kernels of each instruction set that this CPU runs, best first, from the library at `path`."""
    library = ctypes.CDLL(str(path))
    library.pq_matmul.argtypes = [c_int64, c_int64, POINTER(abi.Matrix), c_void_p, c_int64, c_void_p]
    library.pq_look_up.argtypes = library.pq_matmul.argtypes
    library.pq_normalize.argtypes = [c_int64, c_int64, POINTER(abi.Norm), c_void_p, c_int64, c_int64, c_void_p]
    library.pq_sample.argtypes = [c_int64, c_int64, POINTER(abi.Sampling), c_void_p, c_int64, c_int64, c_void_p]
    library.pq_blocks.argtypes = [c_int64, c_int64, POINTER(abi.Block), POINTER(abi.Cache), c_int64, POINTER(abi.Pass)]

    found = []
    for isa, name in enumerate(_names(library.pq_isa_name)):
        kernels = Kernels(
            name,
            _BEST_PRIORITY - isa,
            matmul=partial(_matmul, library, isa),
            _stack=partial(_NativeStack, library, isa),
            _look_up=partial(_look_up, library, isa),
            _normalize=partial(_normalize, library, isa),
            _matmul_at=partial(_matmul_at, library, isa),
            _sample=partial(_sample, library, isa),
            _rotates=True,
        )
        found.append(kernels)
    return found


def _struct_of(matrix: Matrix) -> abi.Matrix:
    struct = _matrix_structs.get(matrix)
    if struct is None:
        struct = abi.of_matrix(matrix)
        _matrix_structs[matrix] = struct
    return struct


def _matmul(library: ctypes.CDLL, isa: int, matrix: Matrix, rows: np.ndarray) -> np.ndarray:
    count = len(rows)
    check_array("a matmul's input", rows, (count, matrix.inputs))
    output = np.empty((count, matrix.outputs), np.float32)
    if count:
        _matmul_at(library, isa, matrix, rows.ctypes.data, count, output.ctypes.data)
    return output


def _matmul_at(library: ctypes.CDLL, isa: int, matrix: Matrix, input: int, count: int, output: int) -> None:
    _check(library.pq_matmul(isa, thread_count(), _struct_of(matrix), input, count, output))


def _look_up(library: ctypes.CDLL, isa: int, matrix: Matrix, columns: np.ndarray) -> np.ndarray:
    count = len(columns)
    check_array("the columns", columns, (count,), np.int64)
    if not (matrix.layout and count and are_indices(columns, matrix.outputs)):
        raise ValueError("a look-up needs a quantized matrix, and some columns that it has")
    output = np.empty((count, matrix.inputs), np.float32)
    _check(library.pq_look_up(isa, thread_count(), _struct_of(matrix), columns.ctypes.data, count, output.ctypes.data))
    return output


def _normalize(library: ctypes.CDLL, isa: int, norm: Norm, rows: np.ndarray) -> np.ndarray:
    width = len(norm.weight)
    check_array("a norm's input", rows, (*rows.shape[:-1], width))
    struct = _norm_structs.get(norm)
    if struct is None:
        norm.check(width)
        struct = abi.of_norm(norm)
        _norm_structs[norm] = struct
    output = np.empty_like(rows)
    if rows.size:
        count = rows.size // width
        _check(library.pq_normalize(isa, thread_count(), struct, rows.ctypes.data, count, width, output.ctypes.data))
    return output


def _sample(library: ctypes.CDLL, isa: int, sampling: Sampling, logits: np.ndarray, draws: np.ndarray) -> None:
    rows, width = logits.shape
    check_array("the logits", logits, (rows, width))
    check_array("the draws", draws, (rows,), DRAW)
    if logits.size:
        struct = abi.Sampling(sampling.temperature, min(sampling.top_k, width), sampling.top_p)
        _check(library.pq_sample(isa, thread_count(), struct, logits.ctypes.data, rows, width, draws.ctypes.data))


class _NativeStack(Stack):
    def __init__(self, library: ctypes.CDLL, isa: int, blocks: Sequence[Block]) -> None:
        super().__init__(blocks)
        self._library = library
        self._isa = isa
        self._block_structs = abi.of_blocks(self.blocks)
        # Decoding comes back with the same cache for every token.
        self._cache_structs = weakref.WeakKeyDictionary[CacheStore, ctypes.Array[abi.Cache]]()

    def _run(self, job: Pass) -> None:
        self._call(self._structs_of(job.cache), abi.of_pass(job))

    def _encode(self, job: Packed) -> None:
        self._call(None, abi.of_packed(job))

    def _step(self, step: DecodeStep) -> None:
        self._call(abi.by_block([self._structs_of(cache) for cache in step.caches]), abi.of_step(step))

    def _structs_of(self, cache: CacheStore) -> ctypes.Array[abi.Cache]:
        structs = self._cache_structs.get(cache)
        if structs is None:
            structs = abi.of_cache(cache)
            self._cache_structs[cache] = structs
        return structs

    def _call(self, caches: ctypes.Array[abi.Cache] | None, job: abi.Pass) -> None:
        blocks = self._block_structs
        status = self._library.pq_blocks(self._isa, thread_count(), blocks, caches, len(blocks), job)
        _check(status)


def _check(status: int) -> None:
    if status:
        raise MemoryError("the native kernels could not get their memory or threads")
