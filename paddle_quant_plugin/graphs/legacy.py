"""`inference.pdmodel` and `__model__`, the program format before Paddle 3."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from paddle.base.proto import framework_pb2 as proto

from .parameters import TYPE_CODES
from .program import CONVOLUTIONS, OPERATORS, SCALES, Program, Use, channel_axis, operator_kind

_TYPE_NAMES = {code: dtype.name for dtype, code in TYPE_CODES.items()}
_TRANSPOSES = (("trans_x", "transpose_X"), ("trans_y", "transpose_Y"))


def _tensor(variable: Any) -> Any:
    return variable.type.dense_tensor.tensor


def _op(kind: str, inputs: dict[str, str], output: str, **numbers: int) -> Any:
    return proto.OpDesc(
        type=kind,
        inputs=[{"parameter": slot, "arguments": [name]} for slot, name in inputs.items()],
        outputs=[{"parameter": "Out", "arguments": [output]}],
        attrs=[{"name": name, "type": proto.INT, "i": value} for name, value in numbers.items()],
    )


class LegacyProgram(Program):
    suffix = ".pdmodel"

    def __init__(self, path: Path) -> None:
        self._description = proto.ProgramDesc.FromString(path.read_bytes())
        self._top = self._description.blocks[0]

    def _ops(self) -> Iterator[Any]:
        return (op for block in self._description.blocks for op in block.ops)

    def parameter_shapes(self) -> dict[str, list[int]]:
        variables = (each for block in self._description.blocks for each in block.vars)
        return {
            each.name: list(_tensor(each).dims)
            for each in variables
            if each.persistable and each.type.type == proto.VarType.DENSE_TENSOR
        }

    def inputs(self) -> dict[str, tuple[list[int], str]]:
        tensors = {each.name: _tensor(each) for each in self._top.vars}
        names = [op.outputs[0].arguments[0] for op in self._top.ops if op.type == "feed"]
        return {name: (list(tensors[name].dims), _TYPE_NAMES[tensors[name].data_type]) for name in names}

    def uses(self) -> Iterator[Use]:
        for op in self._ops():
            if (kind := operator_kind(op.type)) in OPERATORS:
                operands = {"Filter": 1} if kind in CONVOLUTIONS else {"X": 0, "Y": 1, "W": 1}
                for slot in op.inputs:
                    if slot.parameter in operands and slot.arguments and slot.arguments[0] in self.parameters:
                        operand = operands[slot.parameter]
                        transposed = any(each.b for each in op.attrs if each.name in _TRANSPOSES[operand])
                        yield Use(slot.arguments[0], kind, channel_axis(kind, operand, transposed))

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        self.parameters |= {name: codes, name + SCALES: scales}
        cast, restored = f"{name}@cast", f"{name}@float"
        for op in self._ops():
            for slot in op.inputs:
                slot.arguments[:] = [restored if each == name else each for each in slot.arguments]
        for block in self._description.blocks:
            for index in reversed([at for at, each in enumerate(block.vars) if each.name == name]):
                del block.vars[index]
        self._declare(name, codes.dtype, codes.shape, True)
        self._declare(name + SCALES, scales.dtype, scales.shape, True)
        for each in (cast, restored):
            self._declare(each, scales.dtype, codes.shape, False)
        start = sum(op.type == "feed" for op in self._top.ops)
        types = {"in_dtype": TYPE_CODES[codes.dtype], "out_dtype": proto.VarType.FP32}
        self._top.ops.insert(start, _op("elementwise_mul", {"X": cast, "Y": name + SCALES}, restored, axis=-1))
        self._top.ops.insert(start, _op("cast", {"X": name}, cast, **types))

    def _declare(self, name: str, dtype: np.dtype, shape: tuple[int, ...], stored: bool) -> None:
        tensor = {"tensor": {"data_type": TYPE_CODES[dtype], "dims": shape}}
        kind = {"type": proto.VarType.DENSE_TENSOR, "dense_tensor": tensor}
        self._top.vars.add(name=name, type=kind, persistable=stored, is_parameter=stored, stop_gradient=True)

    def write(self, path: Path) -> None:
        path.write_bytes(self._description.SerializeToString())
