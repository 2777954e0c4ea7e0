"""The parameter files of a static program: dense tensors one after another, in the order of their names."""

import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from paddle.base.proto.framework_pb2 import VarType

from ..errors import QuantizationError

TYPE_CODES = {
    np.dtype(name): code
    for name, code in (
        ("bool", VarType.BOOL),
        ("int8", VarType.INT8),
        ("uint8", VarType.UINT8),
        ("int16", VarType.INT16),
        ("int32", VarType.INT32),
        ("int64", VarType.INT64),
        ("float16", VarType.FP16),
        ("uint16", VarType.BF16),
        ("float32", VarType.FP32),
        ("float64", VarType.FP64),
    )
}
_TYPES = {code: dtype for dtype, code in TYPE_CODES.items()}


def _tensor_at(data: bytes, at: int) -> tuple[np.ndarray, int]:
    _, levels = struct.unpack_from("<IQ", data, at)
    if levels:
        raise ValueError("a parameter has sequence levels")
    _, size = struct.unpack_from("<II", data, at + 12)
    at += 20
    description = VarType.TensorDesc.FromString(data[at : at + size])
    dtype, shape = _TYPES[description.data_type], tuple(description.dims)
    if min(shape, default=0) < 0:
        raise ValueError("a parameter has a negative size")
    tensor = np.frombuffer(data, dtype, math.prod(shape), at + size).reshape(shape)
    return tensor, at + size + tensor.nbytes


def read_parameters(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    tensors, at = {}, 0
    try:
        data = path.read_bytes()
        for name in sorted(names):
            tensors[name], at = _tensor_at(data, at)
        if at != len(data):
            raise ValueError("it holds more than the program names")
    except (OSError, ValueError, KeyError, OverflowError, struct.error, DecodeError) as error:
        raise QuantizationError(
            f"{path} is truncated, damaged or another program's ({error}). Download or export the model again."
        ) from None
    return tensors


def write_parameters(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with path.open("wb") as file:
        for _, tensor in sorted(tensors.items()):
            description = VarType.TensorDesc(data_type=TYPE_CODES[tensor.dtype], dims=tensor.shape).SerializeToString()
            file.write(struct.pack("<IQII", 0, 0, 0, len(description)) + description + tensor.tobytes())
