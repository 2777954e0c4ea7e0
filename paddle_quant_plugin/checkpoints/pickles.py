"""Reads the pickled checkpoints of Paddle and PyTorch, lazily and without running any code from them.

Each allowed global is replaced by a stand-in that only records its arguments. A `.pdparams` file is a pickled dict of
NumPy arrays. PyTorch's `.bin` is a zip archive, or has an older plain form. It holds a pickled dict of tensors, each a
strided view of a storage. The storages' bytes are outside the pickle.
"""

import math
import os
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

import numpy as np

from .lazy_tensors import BFLOAT16, LazyTensor, tensor_in_file

# Under old pickle protocols Paddle saves a large tensor as flat slices, and lists them under this key.
_SLICED_TENSORS = "UnpackBigParamInfor@@"
_NUMPY_TYPE_CODES = ("f2", "f4", "f8", "u2", "u1", "i1", "i2", "i4", "i8", "b1")

_ZIP_MAGIC = b"PK"
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and extra field that follow it
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TORCH_STORAGES: dict[str, np.dtype] = {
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


class ForbiddenGlobal(pickle.UnpicklingError):
    """The error for a pickle that asks for a global that is not allowed. Its message is the global's name."""


@dataclass(frozen=True)
class _SkippedBytes:
    """A large byte string that stays in the file."""

    offset: int
    size: int


class _OrderedDict(dict):
    """Stands in for `OrderedDict`, and drops the attributes that PyTorch puts on its state dicts."""

    def __setstate__(self, state: object) -> None:
        pass


class _BoundedFile:
    """A file that reads no more than it holds. A damaged length would otherwise be allocated before it fails."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.tell()
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        file.seek(start)

    def read(self, size: int) -> bytes:
        return self._file.read(min(size, self._size))

    def readline(self) -> bytes:
        return self._file.readline()


class _AllowListUnpickler(pickle._Unpickler):
    """An unpickler with a stand-in for each `allowed` global. `persistent` resolves references to outside data.

    Its base is the pure-Python unpickler, since the C unpickler's opcodes cannot be replaced.
    """

    # The base class has these attributes, but does not declare them.
    stack: list[Any]
    read: Callable[[int], bytes]
    _unframer: Any

    def __init__(
        self, file: IO[bytes], allowed: Mapping[str, object], persistent: Callable[[tuple], object] | None = None
    ) -> None:
        super().__init__(_BoundedFile(file), encoding="latin1")
        self._file = file
        self._allowed = {"collections.OrderedDict": _OrderedDict, **allowed}
        self._persistent = persistent

    def find_class(self, module: str, name: str) -> object:
        dotted_name = f"{module}.{name}"
        dotted_name = dotted_name.replace("numpy._core", "numpy.core")  # as NumPy 2 writes it
        dotted_name = dotted_name.replace("__builtin__", "builtins")  # as protocol 2 writes it
        if dotted_name not in self._allowed:
            raise ForbiddenGlobal(dotted_name)
        return self._allowed[dotted_name]

    def persistent_load(self, pid: tuple) -> object:
        if self._persistent is None:
            raise pickle.UnpicklingError("it refers to data outside the file")
        return self._persistent(pid)

    def _load_bytes(self, length: struct.Struct) -> None:
        """Loads a byte string, or skips it if it lies outside a frame, where pickle writes the large ones."""
        (size,) = length.unpack(self.read(length.size))
        if self._unframer.current_frame:
            self.stack.append(self.read(size))
        else:
            self.stack.append(_SkippedBytes(self._file.tell(), size))
            self._file.seek(size, os.SEEK_CUR)

    def _load_state(self) -> None:
        # The stock opcode sets attributes on anything, our stand-ins included.
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, type) or not hasattr(target, "__setstate__"):
            raise pickle.UnpicklingError("it sets the state of something that has none")
        target.__setstate__(state)

    def _refuse_bytearray(self) -> None:
        raise pickle.UnpicklingError("it holds a bytearray, which no checkpoint does")

    dispatch: ClassVar[dict[int, Callable]] = {
        **pickle._Unpickler.dispatch,
        ord(pickle.BINBYTES): partial(_load_bytes, length=struct.Struct("<I")),
        ord(pickle.BINBYTES8): partial(_load_bytes, length=struct.Struct("<Q")),
        ord(pickle.BUILD): _load_state,
        ord(pickle.BYTEARRAY8): _refuse_bytearray,
    }


class _PickledDtype:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple) -> None:
        byte_order = state[1]
        if byte_order == ">":
            raise ValueError("it is big-endian")


class _PickledArray:
    """Stands in for `numpy.ndarray`, which is pickled empty and then given its state."""

    def __init__(self, *placeholders: object) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def to_lazy_tensor(self, path: Path) -> LazyTensor:
        _version, shape, element_type, is_column_major, content = self.state
        if element_type.code not in _NUMPY_TYPE_CODES:
            raise ValueError(f"a tensor has the type {element_type.code}")
        dtype = BFLOAT16 if element_type.code == "u2" else np.dtype(element_type.code)  # as Paddle saves bfloat16
        if isinstance(content, str):  # as Python 2 wrote bytes
            content = content.encode("latin1")
        byte_count = content.size if isinstance(content, _SkippedBytes) else len(content)
        if byte_count != math.prod(shape) * dtype.itemsize:
            raise ValueError("a tensor's size does not match its shape")
        if isinstance(content, _SkippedBytes):
            strides = (math.prod(shape[:axis] if is_column_major else shape[axis + 1 :]) for axis in range(len(shape)))
            return tensor_in_file(path, content.offset, dtype, shape, tuple(strides))
        order: Literal["F", "C"] = "F" if is_column_major else "C"
        return LazyTensor(shape, lambda: np.frombuffer(content, dtype).reshape(shape, order=order))


def _unwrap_dense_tensor(expression: str, variables: dict[str, _PickledArray]) -> _PickledArray:
    """Stands in for `eval`, since Paddle pickles a dense tensor as eval("data", {"data": array})."""
    if expression != "data":
        raise ValueError("it asks to evaluate code")
    return variables["data"]


_PADDLE_STAND_INS = {
    "numpy.core.multiarray._reconstruct": _PickledArray,
    "numpy.core.multiarray.scalar": lambda *arguments: None,  # a scalar is no weight
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    "numpy.dtype": _PickledDtype,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),  # as protocol 2 pickles bytes
    "builtins.tuple": lambda name_and_array: name_and_array[1],  # Paddle pickles a tensor as tuple((name, array))
    "builtins.eval": _unwrap_dense_tensor,
}


def _join_slices(slices: list[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(shape, lambda: np.concatenate([each.read() for each in slices]).reshape(shape))


def open_pdparams(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors of a `.pdparams` file by name. Whatever else it holds is left out."""
    with path.open("rb") as file:
        content = _AllowListUnpickler(file, _PADDLE_STAND_INS).load()
    tensors = {}
    for name, value in content.items():
        if isinstance(value, tuple) and len(value) == 2:  # a parameter's own name, and its array
            value = value[1]
        if isinstance(value, _PickledArray):
            tensors[name] = value.to_lazy_tensor(path)
    for name, sliced in content.get(_SLICED_TENSORS, {}).items():
        slices = [tensors.pop(slice_name) for slice_name in sliced["slices"]]
        tensors[name] = _join_slices(slices, tuple(sliced["OriginShape"]))
    return tensors


class _TorchTensor:
    """Stands in for PyTorch's function that rebuilds a tensor. `start` and `strides` count elements of the storage."""

    def __init__(self, storage_key: str, start: int, shape: tuple, strides: tuple, *gradient_settings: object) -> None:
        self.storage_key = storage_key
        self.start = start
        self.shape = tuple(shape)
        self.strides = tuple(strides)


_TORCH_STAND_INS = {
    "torch._utils._rebuild_tensor": _TorchTensor,
    "torch._utils._rebuild_tensor_v2": _TorchTensor,
    "torch._utils._rebuild_parameter": lambda tensor, *gradient_settings: tensor,
    # A storage class is replaced by its name, and not by its dtype, because a pickle could set a dtype's state.
    **{name: name for name in _TORCH_STORAGES},
}


def _unpickle_torch(file: IO[bytes], dtypes: dict[str, np.dtype]) -> Any:
    """Loads one of PyTorch's pickles, and records in `dtypes` the type of each storage that it names."""

    def note_storage(reference: tuple) -> str:
        _, storage_class, key = reference[:3]
        if storage_class not in _TORCH_STORAGES:
            raise ValueError("a tensor has an unknown type")
        dtypes[key] = _TORCH_STORAGES[storage_class]
        return key

    return _AllowListUnpickler(file, _TORCH_STAND_INS, note_storage).load()


def _read_torch_archive(file: IO[bytes], dtypes: dict[str, np.dtype]) -> tuple[dict[str, object], dict[str, int]]:
    """Returns the state dict in a zip archive, and the offset of each storage in the file."""
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it was compressed again after PyTorch wrote it")
        (pickle_member,) = (member for member in members if member.filename.endswith("data.pkl"))
        with archive.open(pickle_member) as pickled:
            state_dict = _unpickle_torch(pickled, dtypes)
    offsets = {}
    for member in members:
        # zipfile does not tell where the content begins. PyTorch pads the local header, so the zip's index cannot.
        file.seek(member.header_offset)
        name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
        offsets[member.filename.rpartition("data/")[2]] = file.tell() + name_length + extra_length
    return state_dict, offsets


def _read_legacy_torch(file: IO[bytes], dtypes: dict[str, np.dtype]) -> tuple[dict[str, object], dict[str, int]]:
    """Returns the state dict and each storage's offset in the older form: five pickles in a row, then the storages."""
    if _unpickle_torch(file, dtypes) != _LEGACY_TORCH_MAGIC:
        raise ValueError("it is no PyTorch checkpoint")
    _version, _writers_platform, state_dict, storage_keys = (_unpickle_torch(file, dtypes) for _ in range(4))
    offsets = {}
    for key in storage_keys:
        (count,) = struct.unpack("<Q", file.read(8))
        offsets[key] = file.tell()
        file.seek(offsets[key] + count * dtypes[key].itemsize)
    return state_dict, offsets


def open_torch(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors of a PyTorch checkpoint by name. Whatever else it holds is left out."""
    dtypes: dict[str, np.dtype] = {}
    with path.open("rb") as file:
        read = _read_torch_archive if file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC else _read_legacy_torch
        file.seek(0)
        state_dict, offsets = read(file, dtypes)
    tensors = {}
    for name, tensor in state_dict.items():
        if isinstance(tensor, _TorchTensor):
            dtype = dtypes[tensor.storage_key]
            offset = offsets[tensor.storage_key] + tensor.start * dtype.itemsize
            tensors[name] = tensor_in_file(path, offset, dtype, tensor.shape, tensor.strides)
    return tensors
