"""PyTorch's `.bin`, as a zip archive or in the older plain form, without PyTorch.

Either form holds a pickled dict of tensors, each a strided view of a storage, and apart from it the storages' bytes.
"""

import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from .lazy_tensors import BFLOAT16, LazyTensor, in_file
from .pickles import AllowListUnpickler

_ZIP_MAGIC = b"PK"
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and extra field that follow it
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_STORAGE_HEADER = struct.Struct("<Q")  # the number of elements
_DTYPE_OF_STORAGE: dict[str, np.dtype] = {
    "torch.FloatStorage": np.dtype("float32"),
    "torch.HalfStorage": np.dtype("float16"),
    "torch.BFloat16Storage": BFLOAT16,
    "torch.DoubleStorage": np.dtype("float64"),
    "torch.LongStorage": np.dtype("int64"),
    "torch.IntStorage": np.dtype("int32"),
    "torch.ShortStorage": np.dtype("int16"),
    "torch.CharStorage": np.dtype("int8"),
    "torch.ByteStorage": np.dtype("uint8"),
    "torch.BoolStorage": np.dtype("bool"),
}


@dataclass(frozen=True)
class _Tensor:
    """`start` and `strides` count elements of the storage."""

    storage_key: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(
    storage_key: str, start: int, shape: tuple[int, ...], strides: tuple[int, ...], *gradient_settings: object
) -> _Tensor:
    return _Tensor(storage_key, start, tuple(shape), tuple(strides))


def _rebuild_parameter(tensor: _Tensor, *gradient_settings: object) -> _Tensor:
    return tensor


_STAND_INS = {
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    # A storage class stands as its name, and not as its dtype, whose state a pickle could set.
    **{name: name for name in _DTYPE_OF_STORAGE},
}


class _Reader:
    """Reading the state dict also finds each storage's type and place in the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.dtypes: dict[str, np.dtype] = {}
        self.offsets: dict[str, int] = {}

    def state_dict(self) -> dict[str, object]:
        is_archive = self._file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        self._file.seek(0)
        return self._read_archive() if is_archive else self._read_legacy()

    def _unpickle(self, file: IO[bytes]) -> Any:
        return AllowListUnpickler(file, _STAND_INS, self._note_storage).load()

    def _note_storage(self, reference: tuple) -> str:
        _, storage_class, key = reference[:3]
        if storage_class not in _DTYPE_OF_STORAGE:
            raise ValueError("a tensor has an unknown type")
        self.dtypes[key] = _DTYPE_OF_STORAGE[storage_class]
        return key

    def _read_archive(self) -> dict[str, object]:
        with zipfile.ZipFile(self._file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if any(member.compress_type != zipfile.ZIP_STORED for member in members):
                raise ValueError("it was compressed again after PyTorch wrote it")
            (pickle_member,) = (member for member in members if member.filename.endswith("data.pkl"))
            with archive.open(pickle_member) as pickled:
                state_dict = self._unpickle(pickled)
        for member in members:
            _, _, key = member.filename.rpartition("data/")
            self.offsets[key] = self._content_offset(member)
        return state_dict

    def _content_offset(self, member: zipfile.ZipInfo) -> int:
        """zipfile does not tell it. PyTorch pads the local header, so the archive's index cannot either."""
        self._file.seek(member.header_offset)
        name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(self._file.read(_ZIP_LOCAL_HEADER.size))
        return self._file.tell() + name_length + extra_length

    def _read_legacy(self) -> dict[str, object]:
        """Five pickles in a row, and then the storages."""
        file = self._file
        if self._unpickle(file) != _LEGACY_MAGIC:
            raise ValueError("it is no PyTorch checkpoint")
        self._unpickle(file)  # the format's version
        self._unpickle(file)  # the writer's byte order and sizes of integers
        state_dict = self._unpickle(file)
        storage_keys = self._unpickle(file)
        for key in storage_keys:
            (count,) = _LEGACY_STORAGE_HEADER.unpack(file.read(_LEGACY_STORAGE_HEADER.size))
            self.offsets[key] = file.tell()
            file.seek(self.offsets[key] + count * self.dtypes[key].itemsize)
        return state_dict


def open_torch(path: Path) -> dict[str, LazyTensor]:
    """The file's tensors by name. Whatever else it holds is left out."""
    with path.open("rb") as file:
        reader = _Reader(file)
        state_dict = reader.state_dict()
    tensors = {}
    for name, tensor in state_dict.items():
        if isinstance(tensor, _Tensor):
            dtype = reader.dtypes[tensor.storage_key]
            offset = reader.offsets[tensor.storage_key] + tensor.start * dtype.itemsize
            tensors[name] = in_file(path, offset, dtype, tensor.shape, tensor.strides)
    return tensors
