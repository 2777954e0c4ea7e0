"""Between weights and the tensors that store them. docs/format.md describes the result."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..errors import QuantizationError
from ..nn.convolution import ActivationGrids
from ..numerics.activations import ByteGrid
from ..numerics.packing import pack_codes, packed_length, unpack_codes
from ..numerics.spec import LayerSpec
from ..numerics.weight import Grid, QuantizedWeight
from .lazy_tensors import BFLOAT16

# What follows a weight's name in the names of its tensors.
_CODES = ""
SCALES = "@scales"
ZERO_POINTS = "@zero_points"

_FLOAT16 = np.dtype(np.float16)
_SIGN_BIT = 0x80

Tensors = dict[str, np.ndarray]
TensorReader = Callable[[str], np.ndarray]  # of a tensor, by its name

_GRIDS = "@activation_grids"


def weight_name(layer: str) -> str:
    return f"{layer}.weight".lstrip(".")  # a model that is one layer has no name for it


def input_step_name(layer: str) -> str:
    return f"{layer}.input{SCALES}"


def cache_steps_name(attention: str) -> str:
    return f"{attention}.kv_cache{SCALES}"


def signed_codes(codes: np.ndarray) -> np.ndarray:
    """uint8 codes less 128, as int8."""
    return (codes ^ _SIGN_BIT).view(np.int8)


def unsigned_codes(codes: np.ndarray) -> np.ndarray:
    """int8 codes plus 128, as uint8."""
    return codes.view(np.uint8) ^ _SIGN_BIT


def _narrowed(values: np.ndarray, *dtypes: np.dtype) -> np.ndarray:
    """In the first of `dtypes` that holds them exactly, or else as they are."""
    for dtype in dtypes:
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        if np.array_equal(narrow.astype(np.float32), values):
            return narrow
    return values


def encode_float(values: np.ndarray) -> np.ndarray:
    """A matrix stays as narrow as its source, as long as that loses nothing."""
    if values.dtype == np.float32 and values.ndim > 1:
        values = _narrowed(values, _FLOAT16, BFLOAT16)
    return np.require(values, requirements="C")


def encode(layer: str, spec: LayerSpec, weight: QuantizedWeight) -> Tensors:
    """The tensors that store the weight of the layer of this name."""
    if spec.format.bits < 8:
        codes = pack_codes(weight.codes, spec.format.bits)
    elif spec.format.symmetric:
        codes = signed_codes(weight.codes)
    else:
        codes = weight.codes
    parts = {_CODES: codes, SCALES: _narrowed(weight.grid.scales, _FLOAT16)}
    if not spec.format.symmetric:
        parts[ZERO_POINTS] = weight.grid.zeros
    tensors = {}
    for suffix, part in parts.items():
        tensors[weight_name(layer) + suffix] = np.ascontiguousarray(part.T if spec.transposed else part)
    return tensors


@dataclass(frozen=True)
class _StoredWeight:
    """Reads the parts of one layer's weight, and checks each against the layer."""

    layer: str
    spec: LayerSpec
    read: TensorReader

    def _part(self, suffix: str, rows: int, *dtypes: type[np.number]) -> np.ndarray:
        """[rows, outputs]"""
        name = weight_name(self.layer) + suffix
        tensor = self.read(name)
        if self.spec.transposed:
            tensor = tensor.T
        if tensor.shape != (rows, self.spec.outputs) or tensor.dtype not in dtypes:
            raise damaged(f"{name} is {tensor.dtype} {list(tensor.shape)}, which does not fit its layer")
        return tensor

    def codes(self) -> np.ndarray:
        inputs = self.spec.inputs
        bits = self.spec.format.bits
        if bits < 8:
            return unpack_codes(self._part(_CODES, packed_length(inputs, bits), np.uint8), inputs, bits)
        if self.spec.format.symmetric:
            return unsigned_codes(self._part(_CODES, inputs, np.int8))
        return self._part(_CODES, inputs, np.uint8)

    def grid(self) -> Grid:
        format = self.spec.format
        groups = format.group_count(self.spec.inputs)
        scales = self._part(SCALES, groups, np.float16, np.float32).astype(np.float32)
        if not np.isfinite(scales).all():
            raise damaged(f"{self.layer}.weight{SCALES} is not finite")
        if format.symmetric:
            middle_code = 2 ** (format.bits - 1)
            return Grid(scales, np.full(scales.shape, middle_code, np.uint8))
        return Grid(scales, self._part(ZERO_POINTS, groups, np.uint8))


def decode(layer: str, spec: LayerSpec, read: TensorReader) -> QuantizedWeight:
    """The inverse of `encode`."""
    stored = _StoredWeight(layer, spec, read)
    return QuantizedWeight(stored.codes(), stored.grid(), spec.format)


def decode_steps(name: str, shape: tuple[int, ...], read: TensorReader) -> np.ndarray:
    """The static steps of activations or of a KV cache, from the tensor `name`, which must have this shape."""
    steps = np.array(read(name), np.float32, order="C")
    are_valid = np.isfinite(steps) & (steps > 0)
    if steps.shape != shape or not are_valid.all():
        raise damaged(f"{name} must hold positive scales of shape {list(shape)}")
    return steps


def damaged(cause: str) -> QuantizationError:
    return QuantizationError(f"The quantized model is damaged: {cause}. Copy it again or quantize its source again.")


def encode_grids(layer: str, grids: ActivationGrids) -> Tensors:
    rows = [(grid.step, grid.zero) for grid in (grids.input, grids.output)]
    return {layer + _GRIDS: np.array(rows, np.float32)}


def decode_grids(layer: str, read: TensorReader) -> ActivationGrids:
    input_grid, output_grid = (ByteGrid(float(step), int(zero)) for step, zero in read(layer + _GRIDS))
    return ActivationGrids(input_grid, output_grid)
