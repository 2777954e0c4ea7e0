"""Edits `inference.pdmodel` and `__model__`, the static-graph program format before Paddle 3."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from paddle.base import core
from paddle.base.proto import framework_pb2 as proto

from .files import LEGACY_SUFFIX, DeclaredInputs
from .program import DTYPES, OPERATORS, SCALES, TYPE_CODES, Program, WeightUse, channel_axis, operator_kind

# The inputs that may be a weight, and which operand each is. A convolution has "Filter" and none of the others.
_WEIGHT_SLOTS = {"Filter": 1, "X": 0, "Y": 1, "W": 1}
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


def _new_op(op_type: str, inputs: dict[str, str], output: str, **attributes: int) -> proto.OpDesc:
    return proto.OpDesc(
        type=op_type,
        inputs=[{"parameter": slot, "arguments": [name]} for slot, name in inputs.items()],
        outputs=[{"parameter": "Out", "arguments": [output]}],
        attrs=[{"name": name, "type": proto.INT, "i": value} for name, value in attributes.items()],
    )


def _add_missing_attributes(op: proto.OpDesc) -> None:
    """Fills in the defaults of attributes that Paddle added after the program was saved.

    Only Paddle's old executor does that by itself.
    """
    types = _attribute_types().get(op.type)
    if types is None:
        return
    present = {each.name for each in op.attrs}
    for name, value in core.get_op_attrs_default_value(op.type.encode()).items():
        if name not in present and types.get(name) in _FIELD_OF_TYPE:
            op.attrs.add(name=name, type=types[name], **{_FIELD_OF_TYPE[types[name]]: value})


@functools.cache
def _attribute_types() -> dict[str, dict[str, int]]:
    """Returns the type of each attribute that is neither generated nor extra, by operator and name."""
    operators = map(proto.OpProto.FromString, core.get_all_op_protos())
    return {
        op.type: {each.name: each.type for each in op.attrs if not (each.generated or each.extra)} for op in operators
    }


class LegacyProgram(Program):
    """A legacy program, edited directly as a protobuf message."""

    suffix = LEGACY_SUFFIX

    def __init__(self, path: Path) -> None:
        self.parameters = {}
        self._description = proto.ProgramDesc.FromString(path.read_bytes())
        self._main_block = self._description.blocks[0]
        self._feeds = [op for op in self._main_block.ops if op.type == "feed"]
        for op in self._ops():
            _add_missing_attributes(op)

    def _ops(self) -> Iterator[proto.OpDesc]:
        return (op for block in self._description.blocks for op in block.ops)

    def operators(self) -> set[str]:
        return {op.type for op in self._ops()}

    def parameter_shapes(self) -> dict[str, list[int]]:
        variables = [each for block in self._description.blocks for each in block.vars if each.persistable]
        tensors = [each for each in variables if each.type.type == proto.VarType.DENSE_TENSOR]
        return {each.name: list(_tensor(each).dims) for each in tensors}

    def inputs(self) -> DeclaredInputs:
        tensors = {variable.name: _tensor(variable) for variable in self._main_block.vars}
        names = [op.outputs[0].arguments[0] for op in self._feeds]
        return {name: (list(tensors[name].dims), DTYPES[tensors[name].data_type].name) for name in names}

    def weight_uses(self) -> Iterator[WeightUse]:
        """Yields each use of a parameter as the weight of a convolution, a matmul or an embedding."""
        for op in self._ops():
            kind = operator_kind(op.type)
            if kind not in OPERATORS:
                continue
            for slot in op.inputs:
                operand = _WEIGHT_SLOTS.get(slot.parameter)  # Paddle calls a slot's name its "parameter"
                if operand is not None and slot.arguments and slot.arguments[0] in self.parameters:
                    transposed = any(each.b for each in op.attrs if each.name in _TRANSPOSE_ATTRIBUTES[operand])
                    yield WeightUse(slot.arguments[0], kind, channel_axis(kind, operand, transposed))

    def _outputs(self) -> list[str]:
        return [op.inputs[0].arguments[0] for op in self._main_block.ops if op.type == "fetch"]

    def output_count(self) -> int:
        return len(self._outputs())

    def name_outputs(self, names: Sequence[str]) -> None:
        renamed = dict(zip(self._outputs(), names, strict=False))
        for variable in self._main_block.vars:
            variable.name = renamed.get(variable.name, variable.name)
        for op in self._ops():
            for slot in (*op.inputs, *op.outputs):
                slot.arguments[:] = [renamed.get(name, name) for name in slot.arguments]

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        """Replaces a float parameter by integer `codes` and `scales`, and adds the operators that dequantize it."""
        scales_name = name + SCALES
        cast_name = f"{name}@cast"
        float_name = f"{name}@float"
        self.parameters[name] = codes
        self.parameters[scales_name] = scales

        for op in self._ops():
            for slot in op.inputs:
                slot.arguments[:] = [float_name if each == name else each for each in slot.arguments]
        for block in self._description.blocks:
            for variable in [each for each in block.vars if each.name == name]:
                block.vars.remove(variable)
        self._declare(name, codes.dtype, codes.shape, is_parameter=True)
        self._declare(scales_name, scales.dtype, scales.shape, is_parameter=True)
        self._declare(cast_name, scales.dtype, codes.shape, is_parameter=False)
        self._declare(float_name, scales.dtype, codes.shape, is_parameter=False)

        cast = _new_op("cast", {"X": name}, cast_name, in_dtype=TYPE_CODES[codes.dtype], out_dtype=proto.VarType.FP32)
        multiply = _new_op("elementwise_mul", {"X": cast_name, "Y": scales_name}, float_name, axis=-1)
        self._main_block.ops.insert(len(self._feeds), cast)
        self._main_block.ops.insert(len(self._feeds) + 1, multiply)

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
