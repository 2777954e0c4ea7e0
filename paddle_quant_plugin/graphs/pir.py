"""`inference.json`, the program format of Paddle 3.

Its keys are abbreviated:

    "#"   the name of an operator or a type, after the number of its dialect: "0." is builtin, "1." is Paddle's
    "I"   an operator's inputs
    "O"   its outputs
    "A"   its attributes, each with a name "N" and a typed value "AT"
    "OA"  attributes of its outputs
    "%"   the number of a value
    "TT"  the type of a value
    "D"   the data of a type or of a typed value

A parameter is an operator named "p". It has one output in place of a list, and its attributes are bare values.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.json_io import read_json
from .files import PIR_SUFFIX
from .program import FREE_SIZE, OPERATORS, SCALES, DeclaredInput, Program, WeightUse, channel_axis, operator_kind

JsonObject = dict[str, Any]
Op = JsonObject
Value = JsonObject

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


def _blocks(owner: JsonObject) -> Iterator[list[Op]]:
    """Of a program or of a control-flow operator, at any depth."""
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            yield block["ops"]
            for op in block["ops"]:
                yield from _blocks(op)


def _parameter_name(op: Op) -> str:
    return op["A"][_PARAMETER_NAME]


def _outputs(op: Op) -> list[Value]:
    if op["#"] == _PARAMETER:
        return [op["O"]]
    return op.get("O", [])


def _attribute(op: Op, name: str) -> Any:
    for each in op["A"]:
        if each["N"] == name:
            return each["AT"]["D"]
    return None


def _set_attribute(op: Op, name: str, value: object) -> None:
    for each in op["A"]:
        if each["N"] == name:
            each["AT"]["D"] = value


def _shape(value: Value) -> list[int]:
    return value["TT"]["D"][1]


def _dtype(value: Value) -> str:
    name = value["TT"]["D"][0]["#"].removeprefix(_TYPE_PREFIX)
    return _DTYPE_OF_TYPE.get(name, name)


def _new_op(name: str, inputs: Sequence[Value], output: Value, attributes: Sequence[JsonObject] = ()) -> Op:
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
    suffix = PIR_SUFFIX

    def __init__(self, path: Path) -> None:
        self._document = read_json(path)
        self._blocks = list(_blocks(self._document["program"]))
        self._last_value_number = max(value["%"] for op in self._ops() for value in _outputs(op))

    def _ops(self) -> Iterator[Op]:
        for block in self._blocks:
            yield from block

    def _parameter_ops(self) -> Iterator[Op]:
        return (op for op in self._ops() if op["#"] == _PARAMETER)

    def parameter_shapes(self) -> dict[str, list[int]]:
        shapes = {_parameter_name(op): _shape(op["O"]) for op in self._parameter_ops()}
        return {name: shape for name, shape in shapes.items() if _NOT_SAVED not in name}

    def inputs(self) -> dict[str, DeclaredInput]:
        inputs = {}
        for op in self._ops():
            if op["#"] in _FEEDS:
                value = op["O"][0]
                inputs[_attribute(op, "name")] = DeclaredInput(_shape(value), _dtype(value))
        return inputs

    def uses(self) -> Iterator[WeightUse]:
        parameter_of_value = {op["O"]["%"]: _parameter_name(op) for op in self._parameter_ops()}
        for op in self._ops():
            _, _, name = op["#"].partition(".")
            kind = operator_kind(name)
            if kind not in OPERATORS:
                continue
            weight_operands = (0, 1) if kind == "matmul" else (1,)
            for operand in weight_operands:
                parameter = parameter_of_value.get(op["I"][operand]["%"])
                if parameter:
                    transposed = _attribute(op, _TRANSPOSE_ATTRIBUTES[operand]) or _attribute(op, "transpose_weight")
                    yield WeightUse(parameter, kind, channel_axis(kind, operand, bool(transposed)))

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        self.parameters[name] = codes
        self.parameters[name + SCALES] = scales
        for block in self._blocks:
            positions = [
                index for index, op in enumerate(block) if op["#"] == _PARAMETER and _parameter_name(op) == name
            ]
            for index in reversed(positions):
                block[index : index + 1] = self._dequantizing_ops(block[index], codes, scales)

    def _dequantizing_ops(self, parameter: Op, codes: np.ndarray, scales: np.ndarray) -> list[Op]:
        """What replaces a parameter. The last of them yields the same value, so its readers need no change."""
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
        self._last_value_number += 1
        element_type = {"#": _TYPE_PREFIX + _TYPE_OF_DTYPE[dtype]}
        # A dense tensor's type also has a layout, sequence levels and an offset.
        tensor_type = {"#": "0.t_dtensor", "D": [element_type, list(shape), "NCHW", [], 0]}
        return {"%": self._last_value_number, "TT": tensor_type}

    def operators(self) -> set[str]:
        """The names of those in Paddle's dialect."""
        names = {op["#"] for op in self._ops()}
        return {name.removeprefix(_PADDLE_DIALECT) for name in names if name.startswith(_PADDLE_DIALECT)}

    def retag_doubles(self) -> None:
        """Paddle 3.3 writes these attributes as doubles, and paddle2onnx reads only floats there.

        It refuses an interpolation. For the others it takes whatever its memory held, and says nothing.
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
        """Paddle 3.3 crashes on any interpolation that goes to oneDNN. One in float64 stays on its own kernel."""
        for block in self._blocks:
            block[:] = [each for op in block for each in self._in_float64(op)]

    def _in_float64(self, op: Op) -> list[Op]:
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

    def _fetches(self) -> list[Op]:
        return [op for op in self._ops() if op["#"] == _FETCH]

    def output_count(self) -> int:
        return len(self._fetches())

    def keep_outputs(self, positions: Sequence[int]) -> None:
        """In this order. Paddle Inference drops what only the others need, as it loads."""
        fetches = self._fetches()
        kept = [fetches[position] for position in dict.fromkeys(positions)]
        for column, op in enumerate(kept):
            _set_attribute(op, "col", column)
        main_block = self._blocks[0]
        main_block[:] = [op for op in main_block if op["#"] != _FETCH] + kept

    def name_outputs(self, names: Sequence[str]) -> None:
        """The first ones. Any others keep their names."""
        for op, name in zip(self._fetches(), names, strict=False):
            _set_attribute(op, "name", name)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self._document, separators=(",", ":"), ensure_ascii=False), "utf-8")
