"""Between weights and the tensors that store them. docs/format.md describes the result."""

from collections.abc import Callable

import numpy as np

from ..errors import QuantizationError
from ..numerics.packing import pack_nibbles, unpack_nibbles
from ..numerics.spec import LayerSpec
from ..numerics.weight import Grid, QuantizedWeight
from .stored import BFLOAT16

SCALES, ZERO_POINTS = "@scales", "@zero_points"
Tensors = dict[str, np.ndarray]
Reader = Callable[[str], np.ndarray]


def weight_name(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")


def input_step_name(layer: str) -> str:
    return f"{layer}.input{SCALES}"


def cache_steps_name(attention: str) -> str:
    return f"{attention}.kv_cache{SCALES}"


def _narrowest(values: np.ndarray, *dtypes: np.dtype) -> np.ndarray:
    for dtype in dtypes:
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        if np.array_equal(narrow.astype(np.float32), values):
            return narrow
    return values


def encode_float(values: np.ndarray) -> np.ndarray:
    """A matrix stays as narrow as its source, as long as that loses nothing."""
    if values.dtype == np.float32 and values.ndim > 1:
        values = _narrowest(values, np.dtype(np.float16), BFLOAT16)
    return np.require(values, requirements="C")


def encode(layer: str, spec: LayerSpec, weight: QuantizedWeight) -> Tensors:
    if spec.format.bits == 4:
        codes = pack_nibbles(weight.codes)
    else:
        codes = (weight.codes ^ 0x80).view(np.int8) if spec.format.symmetric else weight.codes
    tensors = {"": codes, SCALES: _narrowest(weight.grid.scales, np.dtype(np.float16))}
    if not spec.format.symmetric:
        tensors[ZERO_POINTS] = weight.grid.zeros
    return {
        weight_name(layer) + suffix: np.ascontiguousarray(each.T if spec.transposed else each)
        for suffix, each in tensors.items()
    }


def decode(layer: str, spec: LayerSpec, read: Reader) -> QuantizedWeight:
    format = spec.format

    def part(suffix: str, rows: int, *dtypes: type) -> np.ndarray:
        name = weight_name(layer) + suffix
        tensor = read(name).T if spec.transposed else read(name)
        if tensor.shape != (rows, spec.outputs) or tensor.dtype not in dtypes:
            raise damaged(f"{name} is {tensor.dtype} {list(tensor.shape)}, which does not fit its layer")
        return tensor

    if format.bits == 4:
        codes = unpack_nibbles(part("", -(-spec.inputs // 2), np.uint8), spec.inputs)
    else:
        codes = (
            part("", spec.inputs, np.int8).view(np.uint8) ^ 0x80
            if format.symmetric
            else part("", spec.inputs, np.uint8)
        )
    groups = format.group_count(spec.inputs)
    scales = part(SCALES, groups, np.float16, np.float32).astype(np.float32)
    if not np.isfinite(scales).all():
        raise damaged(f"{layer}.weight{SCALES} is not finite")
    zeros = (
        np.full(scales.shape, 1 << format.bits - 1, np.uint8)
        if format.symmetric
        else part(ZERO_POINTS, groups, np.uint8)
    )
    return QuantizedWeight(codes, Grid(scales, zeros), format)


def decode_steps(name: str, shape: tuple[int, ...], read: Reader) -> np.ndarray:
    steps = np.array(read(name), np.float32, order="C")
    if steps.shape != shape or not (np.isfinite(steps) & (steps > 0)).all():
        raise damaged(f"{name} must hold positive scales of shape {list(shape)}")
    return steps


def damaged(cause: str) -> QuantizationError:
    return QuantizationError(f"The quantized model is damaged: {cause}. Copy it again or quantize its source again.")
