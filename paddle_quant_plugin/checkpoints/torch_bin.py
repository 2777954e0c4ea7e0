"""PyTorch's `.bin`, as a zip archive or in the older plain form, without PyTorch."""

import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from .pickles import AllowListUnpickler
from .stored import BFLOAT16, Stored, in_file

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES = {
    "Float": "f4",
    "Half": "f2",
    "Double": "f8",
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "b1",
}


@dataclass(frozen=True)
class _Tensor:
    key: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild(key: str, start: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: object) -> _Tensor:
    return _Tensor(key, start, tuple(shape), tuple(strides))


_ALLOWED = {
    "torch._utils._rebuild_tensor": _rebuild,
    "torch._utils._rebuild_tensor_v2": _rebuild,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch.BFloat16Storage": "bfloat16",
    **{f"torch.{name}Storage": code for name, code in _STORAGES.items()},
}


def open_torch(path: Path) -> dict[str, Stored]:
    dtypes: dict[str, np.dtype] = {}

    def note_storage(reference: tuple) -> str:
        _, code, key = reference[:3]
        if code not in (*_STORAGES.values(), "bfloat16"):
            raise ValueError("a tensor has an unknown type")
        dtypes[key] = BFLOAT16 if code == "bfloat16" else np.dtype(code)
        return key

    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        content, offsets = _read_archive(file, note_storage) if is_archive else _read_legacy(file, note_storage, dtypes)
    return {
        name: in_file(
            path, offsets[each.key] + each.start * dtypes[each.key].itemsize, dtypes[each.key], each.shape, each.strides
        )
        for name, each in content.items()
        if isinstance(each, _Tensor)
    }


def _read_archive(file: IO[bytes], note_storage: Any) -> tuple[dict, dict[str, int]]:
    offsets = {}
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it was compressed again after PyTorch wrote it")
        (index,) = (member for member in members if member.filename.endswith("data.pkl"))
        with archive.open(index) as pickled:
            content = AllowListUnpickler(pickled, _ALLOWED, note_storage).load()
        for member in members:
            file.seek(member.header_offset + 26)  # the lengths of the local header's name and extra field
            offsets[member.filename.rpartition("data/")[2]] = (
                member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            )
    return content, offsets


def _read_legacy(file: IO[bytes], note_storage: Any, dtypes: dict[str, np.dtype]) -> tuple[dict, dict[str, int]]:
    def load() -> Any:
        return AllowListUnpickler(file, _ALLOWED, note_storage).load()

    if load() != _LEGACY_MAGIC:
        raise ValueError("it is no PyTorch checkpoint")
    _, _, content, keys = load(), load(), load(), load()
    offsets = {}
    for key in keys:
        (count,) = struct.unpack("<Q", file.read(8))
        offsets[key] = file.tell()
        file.seek(offsets[key] + count * dtypes[key].itemsize)
    return content, offsets
