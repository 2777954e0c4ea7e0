"""Converts between quantized weights and the tensors that store them. docs/format.md describes those tensors."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ..errors import QuantizationError
from ..nn.convolution import ActivationGrids
from ..numerics.activations import ByteGrid
from ..numerics.schemes import LayerSpec
from ..numerics.weight import Grid, QuantizedWeight, pack_codes, packed_length, unpack_codes
from .lazy_tensors import BFLOAT16

# What follows a weight's name in the names of its tensors.
_CODES = ""  # the integer codes are stored under the weight's own name
SCALES = "@scales"
ZERO_POINTS = "@zero_points"

_SIGN_BIT = 0x80

Tensors = dict[str, np.ndarray]
TensorReader = Callable[[str], np.ndarray]  # reads a tensor by its name

_GRIDS = "@activation_grids"


def weight_name(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")  # a model that is one layer has no name for it


def input_scale_name(layer: str) -> str:
    return f"{layer}.input{SCALES}"


def cache_scales_name(attention: str) -> str:
    return f"{attention}.kv_cache{SCALES}"


def unsigned_codes(codes: np.ndarray) -> np.ndarray:
    """Returns int8 codes plus 128, as uint8."""
    return codes.view(np.uint8) ^ _SIGN_BIT


def _narrow(values: np.ndarray, *dtypes: DTypeLike) -> np.ndarray:
    """Returns the values in the first of `dtypes` that holds them exactly, or else as they are."""
    for dtype in dtypes:
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        if np.array_equal(narrow.astype(np.float32), values):
            return narrow
    return values


def encode_float(values: np.ndarray) -> np.ndarray:
    """Returns an unquantized tensor as it is stored. A matrix takes 16 bits if that loses nothing."""
    if values.dtype == np.float32 and values.ndim > 1:
        values = _narrow(values, np.float16, BFLOAT16)
    return np.require(values, requirements="C")


def encode(layer: str, spec: LayerSpec, weight: QuantizedWeight) -> Tensors:
    """Returns the tensors that store the weight of the layer of this name."""
    if spec.format.bits < 8:
        codes = pack_codes(weight.codes, spec.format.bits)
    elif spec.format.symmetric:
        codes = (weight.codes ^ _SIGN_BIT).view(np.int8)  # the codes minus 128
    else:
        codes = weight.codes
    parts = {_CODES: codes, SCALES: _narrow(weight.grid.scales, np.float16)}
    if not spec.format.symmetric:
        parts[ZERO_POINTS] = weight.grid.zeros
    name = weight_name(layer)
    return {name + suffix: np.ascontiguousarray(part.T if spec.transposed else part) for suffix, part in parts.items()}


def decode(layer: str, spec: LayerSpec, read: TensorReader) -> QuantizedWeight:
    """Undoes `encode`, and checks each tensor against the layer."""

    def read_part(suffix: str, rows: int, *dtypes: type[np.number]) -> np.ndarray:
        name = weight_name(layer) + suffix
        tensor = read(name).T if spec.transposed else read(name)
        if tensor.shape != (rows, spec.outputs) or tensor.dtype not in dtypes:
            raise damaged_error(f"{name} is {tensor.dtype} {list(tensor.shape)}, which does not fit its layer")
        return tensor

    format = spec.format
    bits = format.bits
    if bits < 8:
        codes = unpack_codes(read_part(_CODES, packed_length(spec.inputs, bits), np.uint8), spec.inputs, bits)
    elif format.symmetric:
        codes = unsigned_codes(read_part(_CODES, spec.inputs, np.int8))
    else:
        codes = read_part(_CODES, spec.inputs, np.uint8)

    groups = format.group_count(spec.inputs)
    scales = read_part(SCALES, groups, np.float16, np.float32).astype(np.float32)
    if not np.isfinite(scales).all():
        raise damaged_error(f"{layer}.weight{SCALES} is not finite")
    if format.symmetric:
        return QuantizedWeight(codes, Grid(scales, np.full(scales.shape, 2 ** (bits - 1), np.uint8)), format)
    return QuantizedWeight(codes, Grid(scales, read_part(ZERO_POINTS, groups, np.uint8)), format)


def decode_scales(name: str, shape: tuple[int, ...], read: TensorReader) -> np.ndarray:
    """Reads the static scales of activations or of a KV cache from the tensor `name`, which must have this shape."""
    scales = np.array(read(name), np.float32, order="C")
    are_valid = np.isfinite(scales) & (scales > 0)
    if scales.shape != shape or not are_valid.all():
        raise damaged_error(f"{name} must hold positive scales of shape {list(shape)}")
    return scales


def damaged_error(cause: str) -> QuantizationError:
    return QuantizationError(f"The quantized model is damaged: {cause}. Copy it again or quantize its source again.")


def encode_grids(layer: str, grids: ActivationGrids) -> Tensors:
    """Returns the tensor that stores the scales and zero points of a convolution's input and output."""
    rows = [(grid.step, grid.zero) for grid in (grids.input, grids.output)]
    return {layer + _GRIDS: np.array(rows, np.float32)}


def decode_grids(layer: str, read: TensorReader) -> ActivationGrids:
    """Undoes `encode_grids`."""
    input_grid, output_grid = (ByteGrid(float(scale), int(zero)) for scale, zero in read(layer + _GRIDS))
    return ActivationGrids(input_grid, output_grid)
