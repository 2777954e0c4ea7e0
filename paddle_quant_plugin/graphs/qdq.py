"""Rewrites an ONNX graph so that chosen steps run from uint8 to uint8, and chosen matmuls on a uint8 input."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto, TensorProto

from ..numerics.activations import ByteGrid
from .integer_gates import HARD_SIGMOID_REACH, SIGMOIDS, UNIT_GRID
from .kernel_plan import KernelPlan
from .layers import WeightedNode
from .network import Network
from .shielding import shield_float_layers
from .steps import IntegerOp, OpKind, affine_terms
from .writer import DynamicCodes, Writer


@dataclass(frozen=True)
class IntegerLayer:
    """int8 `codes` [inputs, outputs], with a scale and a bias per output. They hold the factors of the input."""

    codes: np.ndarray
    scales: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class ActivationQuantization:
    """How a tensor becomes uint8: each channel is divided by its factor, and rounded to the grid.

    Without a grid, one is fitted to each input as the graph runs. `factors` broadcast against the tensor.
    """

    grid: ByteGrid | None
    factors: np.ndarray | None = None


@dataclass
class Calibrated:
    """`layers` are by name, `tensors` has those of the steps, and `matmul_inputs` is by the tensor that they read."""

    layers: dict[str, IntegerLayer] = field(default_factory=dict)
    tensors: dict[str, ActivationQuantization] = field(default_factory=dict)
    matmul_inputs: dict[str, ActivationQuantization] = field(default_factory=dict)


@dataclass(frozen=True)
class _Codes:
    """A uint8 tensor of the new graph."""

    name: str
    grid: ByteGrid


def _factors(rounding: ActivationQuantization) -> np.ndarray:
    return np.ones(1, np.float32) if rounding.factors is None else rounding.factors.ravel()


class _Rewriter:
    def __init__(self, plan: KernelPlan, calibrated: Calibrated) -> None:
        self.writer = Writer(plan.network.copy())
        self._shapes = plan.shapes
        self._calibrated = calibrated
        self._codes: dict[str, _Codes] = {}
        self._static_rows: dict[str, _Codes] = {}
        self._dynamic_rows: dict[str, DynamicCodes] = {}

    def _divided(self, tensor: str, rounding: ActivationQuantization, name: str) -> str:
        if rounding.factors is None:
            return tensor
        return self.writer.add("Mul", [tensor], f"{name}@equalized", [1 / rounding.factors])

    def _quantize(self, values: str, grid: ByteGrid, name: str) -> _Codes:
        return _Codes(self.writer.quantize(values, grid, f"{name}@uint8"), grid)

    def _dequantize(self, codes: _Codes, name: str) -> str:
        """Each reader needs a node of its own, to be fused with."""
        return self.writer.dequantize(codes.name, codes.grid, name)

    def _codes_of(self, tensor: str) -> _Codes:
        if tensor not in self._codes:
            rounding = self._calibrated.tensors[tensor]
            assert rounding.grid
            values = self._divided(tensor, rounding, tensor)
            self._codes[tensor] = self._quantize(values, rounding.grid, tensor)
        return self._codes[tensor]

    def _fused(self, node: NodeProto, inputs: Sequence[_Codes], grid: ByteGrid, name: str) -> _Codes:
        """The node between a DequantizeLinear and a QuantizeLinear. Its further inputs stay."""
        operands = [self._dequantize(codes, f"{name}@input{index}") for index, codes in enumerate(inputs)]
        result = self.writer.add_like(node, [*operands, *node.input[len(operands) :]], f"{name}@exact")
        return self._quantize(result, grid, name)

    def _affine(self, tensor: str, factors: np.ndarray, offsets: np.ndarray, grid: ByteGrid, name: str) -> _Codes:
        """Of the tensor's true values. A depthwise convolution with one tap does it exactly, and as fast as a sum."""
        source = self._codes_of(tensor)
        _, channels, *spatial = self._shapes[tensor]
        slopes = np.broadcast_to(factors * _factors(self._calibrated.tensors[tensor]), channels).astype(np.float32)
        signs = np.sign(slopes).astype(np.int8).reshape(channels, 1, *[1] * len(spatial))
        bias = np.broadcast_to(offsets, channels).astype(np.float32)
        operands = self.writer.kernel_operands(name, signs, np.abs(slopes), bias, source.grid.step, axis=0)
        inputs = [self._dequantize(source, f"{name}@input"), *operands]
        result = self.writer.add("Conv", inputs, f"{name}@exact", group=channels)
        return self._quantize(result, grid, name)

    def _gate(self, step: IntegerOp) -> _Codes:
        assert step.activation
        (tensor,) = step.inputs
        name = f"{step.output}@gate"
        sigmoid = SIGMOIDS.get(step.activation.gate)
        if sigmoid is None:  # a hard sigmoid is a line, which the ends of the grid clip
            slope = np.array([1 / (2 * HARD_SIGMOID_REACH)])
            return self._affine(tensor, slope, np.array([0.5]), UNIT_GRID, name)

        source = self._codes_of(tensor)
        lowest = -source.grid.zero * source.grid.step
        passes_reach = sigmoid.trimmed > 0 and lowest < -sigmoid.reach - source.grid.step
        if passes_reach or self._calibrated.tensors[tensor].factors is not None:
            within_reach = ByteGrid.spanning(-sigmoid.reach, sigmoid.reach)
            source = self._affine(tensor, np.ones(1), np.zeros(1), within_reach, f"{name}.x")
        steeper = replace(source.grid, step=source.grid.step * sigmoid.slope)
        values = self._dequantize(_Codes(source.name, steeper), f"{name}@input")
        result = self.writer.add("Sigmoid", [values], f"{name}@exact")
        written = self._quantize(result, sigmoid.written_on, name)
        return _Codes(written.name, sigmoid.read_on)

    def _gated(self, step: IntegerOp, grid: ByteGrid) -> _Codes:
        assert step.activation
        gate = self._gate(step)
        gate = _Codes(gate.name, replace(gate.grid, step=gate.grid.step * step.activation.factor))
        operands = [
            self._dequantize(self._codes_of(step.inputs[0]), f"{step.output}@input0"),
            self._dequantize(gate, f"{step.output}@input1"),
        ]
        result = self.writer.add("Mul", operands, f"{step.output}@exact")
        return self._quantize(result, grid, step.output)

    def _convolution(self, step: IntegerOp, grid: ByteGrid) -> _Codes:
        layer = step.layer
        assert layer
        source = self._codes_of(layer.input)
        solved = self._calibrated.layers[layer.name]
        output_factors = _factors(self._calibrated.tensors[step.output])
        scales = solved.scales / output_factors
        bias = solved.bias / output_factors
        codes = layer.as_weight(solved.codes)
        operands = self.writer.kernel_operands(layer.name, codes, scales, bias, source.grid.step, axis=0)
        inputs = [self._dequantize(source, f"{step.output}@input"), *operands]
        result = self.writer.add_like(layer.node, inputs, f"{step.output}@exact")
        return self._quantize(result, grid, step.output)

    def _output_codes(self, step: IntegerOp) -> _Codes:
        node = step.nodes[0]
        rounding = self._calibrated.tensors[step.output]
        assert rounding.grid
        if step.kind is OpKind.CONVOLUTION:
            return self._convolution(step, rounding.grid)
        if step.kind is OpKind.GATED:
            return self._gated(step, rounding.grid)
        if step.kind is OpKind.AFFINE:
            factors, offsets = affine_terms(self.writer.network, node)
            own = _factors(rounding)
            return self._affine(step.inputs[0], factors / own, offsets / own, rounding.grid, step.output)
        inputs = [self._codes_of(name) for name in step.inputs]
        if step.kind is OpKind.SELECTION:
            name = self.writer.add_like(node, [inputs[0].name, *node.input[1:]], f"{step.output}@uint8")
            return _Codes(name, inputs[0].grid)
        return self._fused(node, inputs, rounding.grid, step.output)

    def add_step(self, step: IntegerOp) -> None:
        """It also gives the float tensor under its old name. That is dropped if nothing reads it."""
        codes = self._output_codes(step)
        self._codes[step.output] = codes
        factors = self._calibrated.tensors[step.output].factors
        if factors is None:
            self._dequantize(codes, step.output)
        else:
            rounded = self._dequantize(codes, f"{step.output}@rounded")
            self.writer.add("Mul", [rounded], step.output, [factors])

    def _round_rows(self, tensor: str) -> None:
        """A matmul's input is rounded once, for all the matmuls that read it."""
        if tensor in self._static_rows or tensor in self._dynamic_rows:
            return
        rounding = self._calibrated.matmul_inputs[tensor]
        name = f"{tensor}@rows"
        values = self._divided(tensor, rounding, name)
        if rounding.grid:
            self._static_rows[tensor] = self._quantize(values, rounding.grid, name)
        else:
            self._dynamic_rows[tensor] = self.writer.quantize_dynamically(values, name)

    def add_matmul(self, layer: WeightedNode) -> None:
        self._round_rows(layer.input)
        if layer.input in self._static_rows:
            self._static_matmul(layer, self._static_rows[layer.input])
        else:
            self._dynamic_matmul(layer, self._dynamic_rows[layer.input])

    def _static_matmul(self, layer: WeightedNode, rows: _Codes) -> None:
        solved = self._calibrated.layers[layer.name]
        step = rows.grid.step
        bias = None if layer.node.op_type == "MatMul" else solved.bias
        weight = layer.as_weight(solved.codes)
        operands = self.writer.kernel_operands(layer.name, weight, solved.scales, bias, step, layer.output_axis)
        values = self._dequantize(rows, f"{layer.output}@input")
        self.writer.add_like(layer.node, [values, *operands], layer.output)

    def _dynamic_matmul(self, layer: WeightedNode, rows: DynamicCodes) -> None:
        """In the standard operators that ONNX Runtime fuses into one kernel, with any bias."""
        writer = self.writer
        name = layer.output
        solved = self._calibrated.layers[layer.name]
        weight = writer.network.add_constant(f"{layer.name}@int8", np.ascontiguousarray(solved.codes))
        weight_zeros = np.zeros(len(solved.scales), np.int8)
        sums = writer.add("MatMulInteger", [rows.codes, weight, rows.zero], f"{name}@int32", [weight_zeros])
        cast = writer.add("Cast", [sums], f"{name}@cast", to=TensorProto.FLOAT)
        steps = writer.add("Mul", [rows.step], f"{name}@steps", [solved.scales])
        if layer.node.op_type == "MatMul":
            writer.add("Mul", [cast, steps], name)
        else:
            product = writer.add("Mul", [cast, steps], f"{name}@product")
            writer.add("Add", [product], name, [solved.bias])


def with_integers(plan: KernelPlan, calibrated: Calibrated) -> Network:
    """A copy of the plan's network, in which its steps and matmuls run on integer kernels."""
    rewriter = _Rewriter(plan, calibrated)
    by_last_node = {step.output: step for step in plan.steps}
    replaced = {node.output[0] for step in plan.steps for node in step.nodes}
    by_output = {layer.output: layer for layer in plan.matmuls}
    for node in rewriter.writer.network.nodes:
        output = node.output[0]
        if output in by_last_node:
            rewriter.add_step(by_last_node[output])
        elif output in by_output:
            rewriter.add_matmul(by_output[output])
        elif output not in replaced:
            rewriter.writer.keep(node)
    return shield_float_layers(rewriter.writer.finish())
