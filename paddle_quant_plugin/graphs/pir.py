"""`inference.json`, the program format of Paddle 3."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..checkpoints.documents import read_json
from .program import OPERATORS, SCALES, Program, Use, channel_axis, operator_kind

_TYPES = {"int8": "0.t_i8", "int16": "0.t_i16", "float32": "0.t_f32"}
Op = dict[str, Any]


def _blocks(owner: dict[str, Any]) -> Iterator[list[Op]]:
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            yield block["ops"]
            for op in block["ops"]:
                yield from _blocks(op)


def _results(op: Op) -> list[Op]:
    return [op["O"]] if op["#"] == "p" else op.get("O", [])


def _attribute(op: Op, name: str) -> Any:
    return next((each["AT"]["D"] for each in op["A"] if each["N"] == name), None)


def _value(number: int, dtype: str, shape: tuple[int, ...]) -> Op:
    return {"%": number, "TT": {"#": "0.t_dtensor", "D": [{"#": _TYPES[dtype]}, list(shape), "NCHW", [], 0]}}


def _op(name: str, operands: list[int], result: Op, *attributes: Op) -> Op:
    frozen = {"AT": {"#": "0.a_array", "D": [{"#": "0.a_bool", "D": True}]}, "N": "stop_gradient"}
    return {"#": name, "A": list(attributes), "I": [{"%": each} for each in operands], "O": [result], "OA": [frozen]}


class PirProgram(Program):
    suffix = ".json"

    def __init__(self, path: Path) -> None:
        self._document = read_json(path)
        self._blocks = list(_blocks(self._document["program"]))
        self._last_value = max(result["%"] for op in self._ops() for result in _results(op))

    def _ops(self) -> Iterator[Op]:
        return (op for block in self._blocks for op in block)

    def _declared(self) -> dict[int, str]:
        return {op["O"]["%"]: op["A"][3] for op in self._ops() if op["#"] == "p"}

    def parameter_shapes(self) -> dict[str, list[int]]:
        return {op["A"][3]: op["O"]["TT"]["D"][1] for op in self._ops() if op["#"] == "p"}

    def inputs(self) -> dict[str, tuple[list[int], str]]:
        names = {"f32": "float32", "f64": "float64", "f16": "float16", "i64": "int64", "i32": "int32", "ui8": "uint8"}
        feeds = {_attribute(op, "name"): op["O"][0]["TT"]["D"] for op in self._ops() if op["#"] in ("1.data", "1.feed")}
        return {name: (shape, names.get(kind["#"][4:], kind["#"][4:])) for name, (kind, shape, *_) in feeds.items()}

    def uses(self) -> Iterator[Use]:
        declared = self._declared()
        for op in self._ops():
            if (kind := operator_kind(op["#"].partition(".")[2])) in OPERATORS:
                for operand in (0, 1) if kind == "matmul" else (1,):
                    if name := declared.get(op["I"][operand]["%"]):
                        transposed = _attribute(op, f"transpose_{'xy'[operand]}") or _attribute(op, "transpose_weight")
                        yield Use(name, kind, channel_axis(kind, operand, bool(transposed)))

    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        self.parameters |= {name: codes, name + SCALES: scales}
        for block in self._blocks:
            for index in reversed([at for at, op in enumerate(block) if op["#"] == "p" and op["A"][3] == name]):
                op, (integers, steps, floats) = block[index], range(self._last_value + 1, self._last_value + 4)
                self._last_value = floats
                to_float = {"AT": {"#": "1.a_dtype", "D": "float32"}, "N": "dtype"}
                block[index : index + 1] = [
                    op | {"O": _value(integers, codes.dtype.name, codes.shape)},
                    op | {"A": [*op["A"][:3], name + SCALES], "O": _value(steps, "float32", scales.shape)},
                    _op("1.cast", [integers], _value(floats, "float32", codes.shape), to_float),
                    _op("1.multiply", [floats, steps], op["O"]),  # its readers keep the value that they had
                ]

    def operators(self) -> set[str]:
        return {op["#"][2:] for op in self._ops() if op["#"].startswith("1.")}

    def retag_interpolation(self) -> None:
        """Paddle 3.3 writes an interpolation's scale as doubles, and paddle2onnx reads only floats there."""
        for op in self._ops():
            for factor in (op["#"].endswith("_interp") and _attribute(op, "scale")) or ():
                factor["#"] = "0.a_f32"

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self._document, separators=(",", ":"), ensure_ascii=False), "utf-8")
