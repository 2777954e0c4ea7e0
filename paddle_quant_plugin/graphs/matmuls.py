"""Writes a quantized linear layer with the operators that ONNX Runtime computes fastest."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ..kernels.operands import Matrix
from ..numerics.activations import INT8_MAX, SYMMETRIC_ZERO
from ..numerics.weight import QuantizedWeight, pack_nibbles, to_standard_format
from .gates import MAX_CODE
from .network import Network
from .qdq import GraphWriter

# How a layer with dynamic activations computes. "blocks" has an activation scale for every 64 values, as our kernels
# do, and is half as fast as "fast". "float" is the baseline for speed.
Arithmetic = Literal["fast", "blocks", "float"]

CONTRIB_DOMAIN = "com.microsoft"
_MAX_BLOCK_SIZE = 64
# MatMulNBits's accuracy levels. Level 4 gives each block of activations an int8 scale.
_FLOAT_ARITHMETIC = 0
_INT8_ARITHMETIC = 4
_LOW_ZERO_POINT = 30  # of a row that has only small negative values


class Rows(NamedTuple):
    """A linear layer's input [rows, width], and the least value that it can hold, if that is known."""

    name: str
    lowest: float | None = None


class MatmulWriter(GraphWriter):
    """A writer of graphs with linear layers. It names the nodes that `op` adds."""

    def __init__(self, network: Network, arithmetic: Arithmetic, prefix: str) -> None:
        super().__init__(network)
        self._arithmetic = arithmetic
        self._prefix = prefix
        self._count = 0
        self._quantized: dict[tuple[Rows, float], list[str]] = {}

    def op(self, op_type: str, *inputs: str | np.ndarray | np.generic | list[int], **attributes: Any) -> str:
        """Appends a node, and returns its output. An input that is no name is a constant, and a list is of int64."""
        self._count += 1
        output = f"{self._prefix}.{self._count}.{op_type}"
        names = [
            each
            if isinstance(each, str)
            else self.network.add_constant(output + ".in", np.array(each, np.int64 if isinstance(each, list) else None))
            for each in inputs
        ]
        return self.add(op_type, names, output, **attributes)

    def multiply(self, rows: Rows, matrix: Matrix, keeps_integers: bool = False) -> str:
        """Returns rows @ weight, without the bias. If it `keeps_integers`, it is slower on a CPU with VNNI."""
        if matrix.layout is None:
            return self.op("MatMul", rows.name, matrix.data)
        weight = to_standard_format(matrix.unpack())
        if self._arithmetic == "float":
            return self.op("MatMul", rows.name, weight.dequantize())
        is_per_channel = len(weight.grid.scales) == 1 and weight.format.symmetric and weight.format.bits == 8
        is_fast = matrix.precision == "static" or (matrix.precision == "int8" and self._arithmetic == "fast")
        if is_per_channel and is_fast:
            codes, scale, zero = self._quantize_rows(rows, matrix.step if matrix.precision == "static" else 0.0)
            integers, scales = (weight.codes, weight.grid.scales[0]) if keeps_integers else _avoid_saturation(weight)
            zeros: list = [zero, np.uint8(SYMMETRIC_ZERO)] if keeps_integers else [zero]
            return self.op("MatMulIntegerToFloat", codes, integers, scale, scales, *zeros, domain=CONTRIB_DOMAIN)
        if matrix.precision == "static":
            rows = Rows(self.op("DequantizeLinear", *self._quantize_rows(rows, matrix.step)))
        return self._multiply_blockwise(rows.name, weight, matrix.precision)

    def _quantize_rows(self, rows: Rows, static_scale: float) -> list[str]:
        """Returns an input in uint8, with its scale and zero point. Layers that read one input share them."""
        key = (rows, static_scale)
        if key in self._quantized:
            return self._quantized[key]
        if static_scale:
            codes = self.op("QuantizeLinear", rows.name, np.float32(static_scale), np.uint8(SYMMETRIC_ZERO))
            self._quantized[key] = [codes, *self.nodes[-1].input[1:]]
        else:
            self._quantized[key] = self._quantize_each_row(rows)
        return self._quantized[key]

    def _quantize_each_row(self, rows: Rows) -> list[str]:
        """Gives each row a scale, so that no token's size harms another. The matmul takes one zero point for all."""
        if rows.lowest is None:
            zero = SYMMETRIC_ZERO
            peaks = self.op("ReduceMax", self.op("Abs", rows.name), axes=[1], keepdims=0)
        else:
            zero = _LOW_ZERO_POINT
            floor = -rows.lowest * (MAX_CODE - zero) / zero  # so that code 0 reaches the lowest value
            peaks = self.op("Max", self.op("ReduceMax", rows.name, axes=[1], keepdims=0), np.float32(floor))
        scales = self.op("Mul", peaks, np.float32(1 / (MAX_CODE - zero)))
        codes = self.op("QuantizeLinear", rows.name, scales, self._repeat_zero_point(zero, scales), axis=0)
        zero_name = self.network.add_constant(f"{codes}.zero", np.array(zero, np.uint8))
        return [codes, self.op("Unsqueeze", scales, [1]), zero_name]

    def _repeat_zero_point(self, zero: int, scales: str) -> str:
        """Returns the zero point once for each of the `scales`."""
        return self.op("Expand", np.uint8(zero), self.op("Shape", scales))

    def _multiply_blockwise(self, rows: str, weight: QuantizedWeight, precision: str) -> str:
        inputs, outputs = weight.codes.shape
        has_groups = len(weight.grid.scales) > 1
        # MatMulNBits requires a power of two, and no block may straddle two groups.
        block_size = math.gcd(weight.format.group_size, _MAX_BLOCK_SIZE) if has_groups else _MAX_BLOCK_SIZE
        return self.op(
            "MatMulNBits",
            rows,
            *_blockwise_operands(weight, block_size),
            domain=CONTRIB_DOMAIN,
            K=inputs,
            N=outputs,
            bits=weight.format.bits,
            block_size=block_size,
            accuracy_level=_FLOAT_ARITHMETIC if precision == "int16" else _INT8_ARITHMETIC,
        )


def _avoid_saturation(weight: QuantizedWeight) -> tuple[np.ndarray, np.ndarray]:
    """Returns a per-channel weight as int8 and scales, with each channel shrunk until it is safe on any CPU.

    Without VNNI, the kernel adds the products of two neighbouring inputs in 16 bits, so their weights may sum to 128
    at most. That costs about half a bit. Weights in uint8 are always safe, but half as fast with VNNI.
    """
    codes = weight.codes.astype(np.float32) - weight.grid.zeros
    pair_sums = np.add.reduceat(codes, np.arange(0, len(codes), 2))
    shrinking = np.maximum(np.abs(pair_sums).max(0) / INT8_MAX, 1)
    return np.rint(codes / shrinking).astype(np.int8), weight.grid.scales[0] * shrinking


def _blockwise_operands(weight: QuantizedWeight, block_size: int) -> list[np.ndarray]:
    """Returns MatMulNBits's packed weight [outputs, blocks, bytes], scales [outputs, blocks], and any zero points."""
    inputs, outputs = weight.codes.shape
    group_of_block = np.arange(0, inputs, block_size) // weight.format.group_length(inputs)
    codes = np.pad(weight.codes, ((0, -inputs % block_size), (0, 0)))
    zeros = weight.grid.zeros[group_of_block]
    if weight.format.bits == 4:
        codes = pack_nibbles(codes)
        zeros = pack_nibbles(zeros)
    operands = [codes.T.reshape(outputs, len(group_of_block), -1), weight.grid.scales[group_of_block].T]
    if not weight.format.symmetric:
        operands.append(zeros.T)
    return [np.ascontiguousarray(each) for each in operands]
