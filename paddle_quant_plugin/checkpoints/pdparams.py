"""Paddle's `.pdparams`: a pickled dict of NumPy arrays."""

import math
from pathlib import Path

import numpy as np

from .lazy_tensors import BFLOAT16, LazyTensor, in_file
from .pickles import AllowListUnpickler, Skipped

# Under old pickle protocols Paddle saves a large tensor as flat slices, and lists them under this key.
_SLICED_TENSORS = "UnpackBigParamInfor@@"
_TYPE_CODES = ("f2", "f4", "f8", "u2", "u1", "i1", "i2", "i4", "i8", "b1")


class _Dtype:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple) -> None:
        byte_order = state[1]
        if byte_order == ">":
            raise ValueError("it is big-endian")

    def resolve(self) -> np.dtype:
        if self.code not in _TYPE_CODES:
            raise ValueError(f"a tensor has the type {self.code}")
        if self.code == "u2":  # Paddle saves bfloat16 as uint16
            return BFLOAT16
        return np.dtype(self.code)


def _dense_strides(shape: tuple[int, ...], is_column_major: bool) -> tuple[int, ...]:
    if is_column_major:
        return tuple(math.prod(shape[:axis]) for axis in range(len(shape)))
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Array:
    """Stands in for `numpy.ndarray`, which is pickled empty and then given its state."""

    def __init__(self, *placeholders: object) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def stored(self, path: Path) -> LazyTensor:
        _version, shape, element_type, is_column_major, content = self.state
        dtype = element_type.resolve()
        if isinstance(content, str):  # as Python 2 wrote bytes
            content = content.encode("latin1")
        byte_count = content.size if isinstance(content, Skipped) else len(content)
        if byte_count != math.prod(shape) * dtype.itemsize:
            raise ValueError("a tensor's size does not match its shape")
        if isinstance(content, Skipped):
            return in_file(path, content.offset, dtype, shape, _dense_strides(shape, is_column_major))

        def read() -> np.ndarray:
            return np.frombuffer(content, dtype).reshape(shape, order="F" if is_column_major else "C")

        return LazyTensor(shape, read)


def _drop_scalar(*arguments: object) -> None:
    """A NumPy scalar is no weight."""


def _encode_bytes(text: str, encoding: str) -> bytes:
    """Protocol 2 pickles bytes as encode(text, "latin1")."""
    return text.encode("latin1")


def _drop_name(name_and_array: tuple[str, _Array]) -> _Array:
    """Paddle pickles a tensor as tuple((name, array))."""
    return name_and_array[1]


def _evaluate(expression: str, variables: dict[str, _Array]) -> _Array:
    """Paddle pickles a dense tensor as eval("data", {"data": array})."""
    if expression != "data":
        raise ValueError("it asks to evaluate code")
    return variables["data"]


_STAND_INS = {
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _drop_scalar,
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
    "numpy.dtype": _Dtype,
    "_codecs.encode": _encode_bytes,
    "builtins.tuple": _drop_name,
    "builtins.eval": _evaluate,
}


def _joined(slices: list[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    def read() -> np.ndarray:
        return np.concatenate([each.read() for each in slices]).reshape(shape)

    return LazyTensor(shape, read)


def open_pdparams(path: Path) -> dict[str, LazyTensor]:
    """The file's tensors by name. Whatever else it holds is left out."""
    with path.open("rb") as file:
        content = AllowListUnpickler(file, _STAND_INS).load()
    tensors = {}
    for name, value in content.items():
        if isinstance(value, tuple) and len(value) == 2:
            value = _drop_name(value)
        if isinstance(value, _Array):
            tensors[name] = value.stored(path)
    for name, sliced in content.get(_SLICED_TENSORS, {}).items():
        slices = [tensors.pop(slice_name) for slice_name in sliced["slices"]]
        tensors[name] = _joined(slices, tuple(sliced["OriginShape"]))
    return tensors
