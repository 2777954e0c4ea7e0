"""What Paddle's two static-graph formats, PIR and legacy, have in common: an interface, and the parameter files.

A parameter file holds dense tensors one after another, in the order of their names.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from google.protobuf.message import DecodeError
from paddle.base.proto.framework_pb2 import VarType

from ..errors import QuantizationError
from .files import DeclaredInputs

SCALES = "@scales"  # ends the name of the parameter that holds a weight's scales
FREE_SIZE = -1  # of an axis whose size is known only at run time
CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv2d_transpose")
OPERATORS = (*CONVOLUTIONS, "matmul", "embedding")
_KIND_OF_ALIAS = {
    "depthwise_conv2d_transpose": "conv2d_transpose",
    "mul": "matmul",
    "matmul_v2": "matmul",
    "matmul_with_flatten": "matmul",
    "legacy_matmul": "matmul",
    "linear_v2": "matmul",
    "lookup_table": "embedding",
    "lookup_table_v2": "embedding",
}
TYPE_CODES: dict[np.dtype, int] = {
    np.dtype("bool"): VarType.BOOL,
    np.dtype("int8"): VarType.INT8,
    np.dtype("uint8"): VarType.UINT8,
    np.dtype("int16"): VarType.INT16,
    np.dtype("int32"): VarType.INT32,
    np.dtype("int64"): VarType.INT64,
    np.dtype("float16"): VarType.FP16,
    np.dtype("uint16"): VarType.BF16,
    np.dtype("float32"): VarType.FP32,
    np.dtype("float64"): VarType.FP64,
}
DTYPES = {code: dtype for dtype, code in TYPE_CODES.items()}
# A stored tensor is this header, a TensorDesc message, and the values. The header has a version, the number of
# sequence levels (LoD), another version, and the length of the message. We write 0 for all but the last.
_HEADER = struct.Struct("<IQII")


def operator_kind(name: str) -> str:
    """Returns the name in OPERATORS that an operator's name is an alias of, or else the name itself."""
    return _KIND_OF_ALIAS.get(name, name)


def channel_axis(kind: str, operand: int, transposed: bool) -> int:
    """Returns the axis of a weight that indexes its operator's output channels. For an embedding, it is the rows.

    Only for a matmul does it matter whether the weight is `operand` 0 or 1, and whether it is read `transposed`.
    """
    if kind != "matmul":
        return 1 if kind == "conv2d_transpose" else 0
    if operand == 1:
        return -2 if transposed else -1
    return -1 if transposed else -2


class WeightUse(NamedTuple):
    """An operator that reads a parameter as its weight. `axis` is the weight's `channel_axis`."""

    parameter: str
    kind: str
    axis: int


class Program(Protocol):
    """A program file and its parameters. It is edited without running Paddle, which can crash on a damaged file."""

    suffix: str
    parameters: dict[str, np.ndarray]

    def parameter_shapes(self) -> dict[str, list[int]]:
        """Returns the shape that the program declares for each parameter."""

    def inputs(self) -> DeclaredInputs:
        """Returns the inputs, in the program's order."""

    def weight_uses(self) -> Iterator[WeightUse]:
        """Yields the uses of weights in every block, including control-flow bodies."""

    def operators(self) -> set[str]:
        """Returns the names of the operators in every block."""

    def output_count(self) -> int:
        """Returns how many outputs the program has."""

    def name_outputs(self, names: Sequence[str]) -> None:
        """Names the first outputs. Any others keep their names."""

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        """Replaces a parameter by integer codes × scales. Paddle Inference folds that product as it loads."""

    def write(self, path: Path) -> None:
        """Writes the program without its parameters."""


def _read_tensor(content: bytes, offset: int) -> tuple[np.ndarray, int]:
    """Returns a view of the tensor that is stored at `offset`, and the offset of the next one."""
    _, sequence_levels, _, length = _HEADER.unpack_from(content, offset)
    if sequence_levels:
        raise ValueError("a parameter has sequence levels")
    start = offset + _HEADER.size + length
    description = VarType.TensorDesc.FromString(content[offset + _HEADER.size : start])
    shape = tuple(description.dims)
    if any(size < 0 for size in shape):
        raise ValueError("a parameter has a negative size")
    values = np.frombuffer(content, DTYPES[description.data_type], count=math.prod(shape), offset=start)
    return values.reshape(shape), start + values.nbytes


def read_parameters(path: Path, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Reads a parameter file. It holds no names, so `names` must be all that the program declares."""
    tensors = {}
    offset = 0
    try:
        content = path.read_bytes()
        for name in sorted(names):
            tensors[name], offset = _read_tensor(content, offset)
        if offset != len(content):
            raise ValueError("it holds more than the program names")
    except (OSError, ValueError, KeyError, OverflowError, struct.error, DecodeError) as error:
        raise QuantizationError(
            f"{path} is truncated, damaged or another program's ({error}). Download or export the model again."
        ) from None
    return tensors


def write_parameters(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with path.open("wb") as file:
        for name in sorted(tensors):
            tensor = tensors[name]
            message = VarType.TensorDesc(data_type=TYPE_CODES[tensor.dtype], dims=tensor.shape).SerializeToString()
            file.write(_HEADER.pack(0, 0, 0, len(message)) + message)
            file.write(tensor.tobytes())
