"""Edits `inference.json`, the static-graph program format of Paddle 3 (PIR).

Its keys are abbreviated:

    "#"   the name of an operator or a type, after the number of its dialect: "0." is builtin, "1." is pd_op
    "I"   an operator's inputs
    "O"   its outputs
    "A"   its attributes, each with a name "N" and a typed value "AT"
    "OA"  attributes of its outputs
    "%"   the number of a value
    "TT"  the type of a value
    "D"   the data of a type or of a typed value

A parameter is an operator named "p". It has one output in place of a list, and its attributes are bare values.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.model_folders import read_json
from .files import PIR_SUFFIX, DeclaredInputs
from .program import FREE_SIZE, OPERATORS, SCALES, Program, WeightUse, channel_axis, operator_kind

Op = dict[str, Any]
Value = dict[str, Any]

_PADDLE_DIALECT = "1."
_PARAMETER = "p"
_PARAMETER_NAME = 3  # its position among the attributes
_FEEDS = ("1.data", "1.feed")
_FETCH = "1.fetch"
_NOT_SAVED = "__non_persist"  # in the name of a parameter that has no values, such as an RNN's dropout state
_TRANSPOSE_ATTRIBUTES = ("transpose_x", "transpose_y")  # by operand
_TYPE_PREFIX = "0.t_"
_TYPE_OF_DTYPE = {
    "int8": "i8",
    "uint8": "ui8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
}
_DTYPE_OF_TYPE = {name: dtype for dtype, name in _TYPE_OF_DTYPE.items()}
_FLOAT_ATTRIBUTE = "0.a_f32"
_DOUBLE_ATTRIBUTE = "0.a_f64"
_READ_AS_FLOATS = ("pad3d", "leaky_relu", "softplus", "logit", "group_norm", "rms_norm")


def _blocks(owner: Op) -> Iterator[list[Op]]:
    """Yields the blocks of a program or of a control-flow operator, at any depth."""
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            yield block["ops"]
            for op in block["ops"]:
                yield from _blocks(op)


def _parameter_name(op: Op) -> str:
    return op["A"][_PARAMETER_NAME]


def _attribute(op: Op, name: str) -> Any:
    return next((each["AT"]["D"] for each in op["A"] if each["N"] == name), None)


def _set_attribute(op: Op, name: str, value: object) -> None:
    for each in op["A"]:
        if each["N"] == name:
            each["AT"]["D"] = value


def _shape(value: Value) -> list[int]:
    return value["TT"]["D"][1]


def _dtype(value: Value) -> str:
    name = value["TT"]["D"][0]["#"].removeprefix(_TYPE_PREFIX)
    return _DTYPE_OF_TYPE.get(name, name)


def _new_op(name: str, inputs: Sequence[Value], output: Value, attributes: Sequence[dict] = ()) -> Op:
    stop_gradient = {"AT": {"#": "0.a_array", "D": [{"#": "0.a_bool", "D": True}]}, "N": "stop_gradient"}
    return {
        "#": _PADDLE_DIALECT + name,
        "A": list(attributes),
        "I": [{"%": value["%"]} for value in inputs],
        "O": [output],
        "OA": [stop_gradient],
    }


def _cast(source: Value, result: Value) -> Op:
    return _new_op("cast", [source], result, [{"AT": {"#": "1.a_dtype", "D": _dtype(result)}, "N": "dtype"}])


class PirProgram(Program):
    """A PIR program, edited directly as a JSON document."""

    suffix = PIR_SUFFIX

    def __init__(self, path: Path) -> None:
        self.parameters = {}
        self._document = read_json(path)
        self._blocks = list(_blocks(self._document["program"]))
        outputs = [value for op in self._ops() for value in ([op["O"]] if op["#"] == _PARAMETER else op.get("O", []))]
        self._value_numbers = itertools.count(max(value["%"] for value in outputs) + 1)

    def _ops(self, *names: str) -> list[Op]:
        """Returns the operators of all blocks, or only those with one of these `names`."""
        return [op for block in self._blocks for op in block if not names or op["#"] in names]

    def parameter_shapes(self) -> dict[str, list[int]]:
        shapes = {_parameter_name(op): _shape(op["O"]) for op in self._ops(_PARAMETER)}
        return {name: shape for name, shape in shapes.items() if _NOT_SAVED not in name}

    def inputs(self) -> DeclaredInputs:
        return {_attribute(op, "name"): (_shape(op["O"][0]), _dtype(op["O"][0])) for op in self._ops(*_FEEDS)}

    def weight_uses(self) -> Iterator[WeightUse]:
        """Yields each use of a parameter as the weight of a convolution, a matmul or an embedding."""
        parameter_of_value = {op["O"]["%"]: _parameter_name(op) for op in self._ops(_PARAMETER)}
        for op in self._ops():
            kind = operator_kind(op["#"].partition(".")[2])
            if kind not in OPERATORS:
                continue
            weight_operands = (0, 1) if kind == "matmul" else (1,)
            for operand in weight_operands:
                parameter = parameter_of_value.get(op["I"][operand]["%"])
                if parameter:
                    transposed = _attribute(op, _TRANSPOSE_ATTRIBUTES[operand]) or _attribute(op, "transpose_weight")
                    yield WeightUse(parameter, kind, channel_axis(kind, operand, bool(transposed)))

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        """Replaces a float parameter by integer `codes` and `scales`, and adds the operators that dequantize it."""
        self.parameters[name] = codes
        self.parameters[name + SCALES] = scales
        for block in self._blocks:
            for index, op in reversed(list(enumerate(block))):
                if op["#"] == _PARAMETER and _parameter_name(op) == name:
                    block[index : index + 1] = self._dequantizing_ops(op, codes, scales)

    def _dequantizing_ops(self, parameter: Op, codes: np.ndarray, scales: np.ndarray) -> list[Op]:
        """Returns the operators that replace a parameter. The last reuses its value's number, so no reader changes."""
        codes_value = self._new_value(codes.dtype.name, codes.shape)
        scales_value = self._new_value("float32", scales.shape)
        cast_value = self._new_value("float32", codes.shape)
        scales_attributes = [*parameter["A"][:_PARAMETER_NAME], _parameter_name(parameter) + SCALES]
        return [
            parameter | {"O": codes_value},
            parameter | {"A": scales_attributes, "O": scales_value},
            _cast(codes_value, cast_value),
            _new_op("multiply", [cast_value, scales_value], parameter["O"]),
        ]

    def _new_value(self, dtype: str, shape: tuple[int, ...]) -> Value:
        element_type = {"#": _TYPE_PREFIX + _TYPE_OF_DTYPE[dtype]}
        # A dense tensor's type also has a layout, sequence levels and an offset.
        tensor_type = {"#": "0.t_dtensor", "D": [element_type, list(shape), "NCHW", [], 0]}
        return {"%": next(self._value_numbers), "TT": tensor_type}

    def operators(self) -> set[str]:
        """Returns the names of the operators in Paddle's dialect."""
        names = {op["#"] for op in self._ops()}
        return {name.removeprefix(_PADDLE_DIALECT) for name in names if name.startswith(_PADDLE_DIALECT)}

    def retag_doubles(self) -> None:
        """Marks as floats the attributes that Paddle 3.3 writes as doubles, where paddle2onnx reads only floats.

        paddle2onnx refuses an interpolation with a double. In other operators it silently reads uninitialized memory.
        """
        for op in self._ops():
            kind = op["#"].rpartition(".")[2].removesuffix("_")
            if kind.endswith("_interp"):
                for factor in _attribute(op, "scale") or []:
                    factor["#"] = _FLOAT_ATTRIBUTE
            elif kind in _READ_AS_FLOATS:
                for each in op["A"]:
                    if each["AT"]["#"] == _DOUBLE_ATTRIBUTE:
                        each["AT"]["#"] = _FLOAT_ATTRIBUTE

    def interpolate_without_onednn(self) -> None:
        """Computes interpolations in float64, so that they bypass oneDNN, whose kernel crashes in Paddle 3.3."""
        for block in self._blocks:
            block[:] = [each for op in block for each in self._in_float64(op)]

    def _in_float64(self, op: Op) -> list[Op]:
        """Returns a float32 interpolation between casts to float64 and back, and any other operator unchanged."""
        if not op["#"].endswith("_interp") or _dtype(op["O"][0]) != "float32":
            return [op]
        source, *sizes = op["I"]
        (result,) = op["O"]
        wide_source = self._new_value("float64", (FREE_SIZE,) * len(_shape(result)))
        wide_result = self._new_value("float64", tuple(_shape(result)))
        return [
            _cast(source, wide_source),
            op | {"I": [{"%": wide_source["%"]}, *sizes], "O": [wide_result]},
            _cast(wide_result, result),
        ]

    def output_count(self) -> int:
        return len(self._ops(_FETCH))

    def keep_outputs(self, positions: Sequence[int]) -> None:
        """Keeps only these outputs, in this order. Paddle Inference drops what only the others need, as it loads."""
        fetches = self._ops(_FETCH)
        kept = [fetches[position] for position in dict.fromkeys(positions)]
        for column, op in enumerate(kept):
            _set_attribute(op, "col", column)
        main_block = self._blocks[0]
        main_block[:] = [op for op in main_block if op["#"] != _FETCH] + kept

    def name_outputs(self, names: Sequence[str]) -> None:
        for op, name in zip(self._ops(_FETCH), names, strict=False):
            _set_attribute(op, "name", name)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self._document, separators=(",", ":"), ensure_ascii=False), "utf-8")
