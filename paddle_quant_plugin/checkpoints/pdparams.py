"""Paddle's `.pdparams`: a pickled dict of NumPy arrays."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from .pickles import AllowListUnpickler, Skipped
from .stored import BFLOAT16, Stored, in_file

_SPLIT_TENSORS = "UnpackBigParamInfor@@"


class _Dtype:
    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple) -> None:
        if state[1] == ">":
            raise ValueError("it is big-endian")

    def resolve(self) -> np.dtype:
        if self.code not in ("f2", "f4", "f8", "u2", "u1", "i1", "i2", "i4", "i8", "b1"):
            raise ValueError(f"a tensor has the type {self.code}")
        return BFLOAT16 if self.code == "u2" else np.dtype(self.code)  # Paddle saves bfloat16 as uint16


class _Array:
    def __init__(self, *placeholder: object) -> None:
        self.state: tuple = ()

    def __setstate__(self, state: tuple) -> None:
        self.state = state

    def stored(self, path: Path) -> Stored:
        _, shape, kind, fortran, data = self.state
        dtype = kind.resolve()
        data = data.encode("latin1") if isinstance(data, str) else data
        if (data.size if isinstance(data, Skipped) else len(data)) != math.prod(shape) * dtype.itemsize:
            raise ValueError("a tensor's size does not match its shape")
        if not isinstance(data, Skipped):
            return Stored(shape, lambda: np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C"))
        strides = (math.prod(shape[:axis] if fortran else shape[axis + 1 :]) for axis in range(len(shape)))
        return in_file(path, data.offset, dtype, shape, tuple(strides))


def _evaluate(expression: str, names: dict[str, Any]) -> Any:
    """Paddle pickles a dense tensor as eval("data", {"data": array})."""
    if expression != "data":
        raise ValueError("it asks to evaluate code")
    return names["data"]


_ALLOWED = {
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda *parts: None,
    "numpy.ndarray": None,
    "numpy.dtype": _Dtype,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "builtins.tuple": lambda named: named[1],  # Paddle pickles a tensor as tuple((name, array))
    "builtins.eval": _evaluate,
}


def open_pdparams(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        content = AllowListUnpickler(file, _ALLOWED).load()
    values = {
        name: value[1] if isinstance(value, tuple) and len(value) == 2 else value for name, value in content.items()
    }
    tensors = {name: value.stored(path) for name, value in values.items() if isinstance(value, _Array)}
    for name, split in content.get(_SPLIT_TENSORS, {}).items():
        tensors[name] = _joined([tensors.pop(part) for part in split["slices"]], tuple(split["OriginShape"]))
    return tensors


def _joined(parts: list[Stored], shape: tuple[int, ...]) -> Stored:
    return Stored(shape, lambda: np.concatenate([part.read() for part in parts]).reshape(shape))
