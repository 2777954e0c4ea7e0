"""Holds the samples' activations between blocks."""

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class _OnDisk(NamedTuple):
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]


class Spill:
    """Arrays by key: in memory up to a budget of bytes, and past it in temporary files within `folder`."""

    def __init__(self, budget: int, folder: Path | None) -> None:
        self._room = budget
        self._parent = folder
        self._folder: tempfile.TemporaryDirectory | None = None
        self._entries: dict[Hashable, np.ndarray | _OnDisk] = {}
        self._files_written = 0

    def __getitem__(self, key: Hashable) -> np.ndarray:
        """Returns a copy of the array."""
        entry = self._entries[key]
        if isinstance(entry, _OnDisk):
            return np.fromfile(entry.path, entry.dtype).reshape(entry.shape)
        return entry.copy()

    def __setitem__(self, key: Hashable, array: np.ndarray) -> None:
        self.discard(key)
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            self._entries[key] = array
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="spill-", dir=self._parent)
        self._files_written += 1
        path = Path(self._folder.name, str(self._files_written))
        path.write_bytes(np.ascontiguousarray(array).data)  # NumPy's own writers do not say that the disk is full
        self._entries[key] = _OnDisk(path, array.dtype, array.shape)

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if isinstance(entry, _OnDisk):
            entry.path.unlink()
        elif entry is not None:
            self._room += entry.nbytes

    def close(self) -> None:
        self._entries.clear()
        if self._folder:
            self._folder.cleanup()
