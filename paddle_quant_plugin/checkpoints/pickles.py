"""Unpickling that runs no code: each allowed global is a stand-in of ours that only records its arguments."""

import os
import pickle
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any, ClassVar


class ForbiddenGlobal(pickle.UnpicklingError):
    pass


@dataclass(frozen=True)
class Skipped:
    """A large byte string that stays in the file."""

    offset: int
    size: int


class Table(dict):
    """Stands in for OrderedDict. PyTorch's carries attributes, which are dropped."""

    def __setstate__(self, state: object) -> None:
        pass


class _WithinFile:
    """A damaged length would otherwise be allocated before it is found to be wrong."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.tell()
        self._file, self._size, self.readline = file, file.seek(0, os.SEEK_END), file.readline
        file.seek(start)

    def read(self, size: int) -> bytes:
        return self._file.read(min(size, self._size))


class AllowListUnpickler(pickle._Unpickler):
    # The pure-Python unpickler is the one whose opcodes can be replaced.
    dispatch: ClassVar[dict[int, Callable]] = dict(pickle._Unpickler.dispatch)

    def __init__(
        self, file: IO[bytes], allowed: Mapping[str, object], persistent: Callable[[Any], object] | None = None
    ) -> None:
        super().__init__(_WithinFile(file), encoding="latin1")
        self._file, self._allowed, self._persistent = file, {"collections.OrderedDict": Table, **allowed}, persistent

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if key not in self._allowed:
            raise ForbiddenGlobal(key)
        return self._allowed[key]

    def persistent_load(self, pid: Any) -> object:
        if self._persistent is None:
            raise pickle.UnpicklingError("it refers to data outside the file")
        return self._persistent(pid)

    def _load_bytes(self: Any, length: struct.Struct) -> None:
        (size,) = length.unpack(self.read(length.size))
        if self._unframer.current_frame:
            self.append(self.read(size))
        else:
            self.append(Skipped(self._file.tell(), size))
            self._file.seek(size, os.SEEK_CUR)

    def _load_state(self: Any) -> None:
        # The stock opcode sets attributes on anything, our stand-ins included.
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, type) or not hasattr(target, "__setstate__"):
            raise pickle.UnpicklingError("it sets the state of something that has none")
        target.__setstate__(state)

    def _refuse(self) -> None:
        raise pickle.UnpicklingError("it holds a bytearray, which no checkpoint does")

    dispatch[pickle.BINBYTES[0]] = lambda self: self._load_bytes(struct.Struct("<I"))
    dispatch[pickle.BINBYTES8[0]] = lambda self: self._load_bytes(struct.Struct("<Q"))
    dispatch[pickle.BUILD[0]] = _load_state
    dispatch[pickle.BYTEARRAY8[0]] = _refuse
