"""`inference.pdmodel` and `__model__`, the program format before Paddle 3."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from paddle.base import core
from paddle.base.proto import framework_pb2 as proto

from .files import LEGACY_SUFFIX
from .parameters import DTYPES, TYPE_CODES
from .program import CONVOLUTIONS, OPERATORS, SCALES, DeclaredInput, Program, WeightUse, channel_axis, operator_kind

# The inputs that may be a weight, and which operand each is.
_CONVOLUTION_SLOTS = {"Filter": 1}
_MATRIX_SLOTS = {"X": 0, "Y": 1, "W": 1}
_TRANSPOSE_ATTRIBUTES = (("trans_x", "transpose_X"), ("trans_y", "transpose_Y"))  # by operand
_FIELD_OF_TYPE = {
    proto.INT: "i",
    proto.FLOAT: "f",
    proto.STRING: "s",
    proto.BOOLEAN: "b",
    proto.LONG: "l",
    proto.INTS: "ints",
    proto.FLOATS: "floats",
    proto.LONGS: "longs",
}


def _tensor(variable: proto.VarDesc) -> proto.VarType.TensorDesc:
    return variable.type.dense_tensor.tensor


def _is_transposed(op: proto.OpDesc, operand: int) -> bool:
    return any(each.b for each in op.attrs if each.name in _TRANSPOSE_ATTRIBUTES[operand])


def _new_op(op_type: str, inputs: dict[str, str], output: str, **attributes: int) -> proto.OpDesc:
    return proto.OpDesc(
        type=op_type,
        inputs=[{"parameter": slot, "arguments": [name]} for slot, name in inputs.items()],
        outputs=[{"parameter": "Out", "arguments": [output]}],
        attrs=[{"name": name, "type": proto.INT, "i": value} for name, value in attributes.items()],
    )


def _add_later_attributes(op: proto.OpDesc) -> None:
    """Gives an operator the defaults of attributes that are younger than it. Only Paddle's old executor does that."""
    if op.type not in _attribute_types():
        return
    present = {each.name for each in op.attrs}
    for name, value in core.get_op_attrs_default_value(op.type.encode()).items():
        attribute_type = _attribute_types()[op.type].get(name)
        if name not in present and attribute_type in _FIELD_OF_TYPE:
            op.attrs.add(name=name, type=attribute_type, **{_FIELD_OF_TYPE[attribute_type]: value})


@functools.cache
def _attribute_types() -> dict[str, dict[str, int]]:
    """By operator and name, for those that are neither generated nor extra."""
    operators = map(proto.OpProto.FromString, core.get_all_op_protos())
    return {
        op.type: {each.name: each.type for each in op.attrs if not (each.generated or each.extra)} for op in operators
    }


class LegacyProgram(Program):
    suffix = LEGACY_SUFFIX

    def __init__(self, path: Path) -> None:
        self._description = proto.ProgramDesc.FromString(path.read_bytes())
        self._main_block = self._description.blocks[0]
        for op in self._ops():
            _add_later_attributes(op)

    def _ops(self) -> Iterator[proto.OpDesc]:
        for block in self._description.blocks:
            yield from block.ops

    def _feed_ops(self) -> list[proto.OpDesc]:
        return [op for op in self._main_block.ops if op.type == "feed"]

    def operators(self) -> set[str]:
        return {op.type for op in self._ops()}

    def parameter_shapes(self) -> dict[str, list[int]]:
        shapes = {}
        for block in self._description.blocks:
            for variable in block.vars:
                if variable.persistable and variable.type.type == proto.VarType.DENSE_TENSOR:
                    shapes[variable.name] = list(_tensor(variable).dims)
        return shapes

    def inputs(self) -> dict[str, DeclaredInput]:
        variables = {variable.name: variable for variable in self._main_block.vars}
        inputs = {}
        for op in self._feed_ops():
            name = op.outputs[0].arguments[0]
            tensor = _tensor(variables[name])
            inputs[name] = DeclaredInput(list(tensor.dims), DTYPES[tensor.data_type].name)
        return inputs

    def uses(self) -> Iterator[WeightUse]:
        for op in self._ops():
            kind = operator_kind(op.type)
            if kind not in OPERATORS:
                continue
            operand_of_slot = _CONVOLUTION_SLOTS if kind in CONVOLUTIONS else _MATRIX_SLOTS
            for slot in op.inputs:
                operand = operand_of_slot.get(slot.parameter)  # Paddle calls a slot's name its "parameter"
                if operand is not None and slot.arguments and slot.arguments[0] in self.parameters:
                    yield WeightUse(slot.arguments[0], kind, channel_axis(kind, operand, _is_transposed(op, operand)))

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        scales_name = name + SCALES
        cast_name = f"{name}@cast"
        float_name = f"{name}@float"
        self.parameters[name] = codes
        self.parameters[scales_name] = scales

        self._redirect_readers(name, float_name)
        self._remove_declarations(name)
        self._declare(name, codes.dtype, codes.shape, is_parameter=True)
        self._declare(scales_name, scales.dtype, scales.shape, is_parameter=True)
        self._declare(cast_name, scales.dtype, codes.shape, is_parameter=False)
        self._declare(float_name, scales.dtype, codes.shape, is_parameter=False)

        cast = _new_op("cast", {"X": name}, cast_name, in_dtype=TYPE_CODES[codes.dtype], out_dtype=proto.VarType.FP32)
        multiply = _new_op("elementwise_mul", {"X": cast_name, "Y": scales_name}, float_name, axis=-1)
        after_feeds = len(self._feed_ops())
        self._main_block.ops.insert(after_feeds, cast)
        self._main_block.ops.insert(after_feeds + 1, multiply)

    def _redirect_readers(self, old: str, new: str) -> None:
        for op in self._ops():
            for slot in op.inputs:
                slot.arguments[:] = [new if name == old else name for name in slot.arguments]

    def _remove_declarations(self, name: str) -> None:
        for block in self._description.blocks:
            positions = [index for index, variable in enumerate(block.vars) if variable.name == name]
            for index in reversed(positions):
                del block.vars[index]

    def _declare(self, name: str, dtype: np.dtype, shape: tuple[int, ...], is_parameter: bool) -> None:
        tensor = {"data_type": TYPE_CODES[dtype], "dims": shape}
        self._main_block.vars.add(
            name=name,
            type={"type": proto.VarType.DENSE_TENSOR, "dense_tensor": {"tensor": tensor}},
            persistable=is_parameter,
            is_parameter=is_parameter,
            stop_gradient=True,
        )

    def write(self, path: Path) -> None:
        path.write_bytes(self._description.SerializeToString())
