"""Rewrites a float ONNX graph in QDQ form, so that the ops and matmuls of a `KernelPlan` run on integer kernels.

The QuantizeLinear and DequantizeLinear nodes are written in the patterns that ONNX Runtime fuses. "Codes" are a
tensor's integer values, and a `ByteGrid` is the scale (`step`) and zero point of a uint8 tensor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..numerics.activations import ByteGrid
from .gates import MAX_CODE, Gate
from .kernel_plan import IntegerOp, KernelPlan, OpKind
from .layers import WEIGHT, WeightedNode, batch_norm_terms
from .network import Network, subgraphs
from .stored_weights import store_weight

_MAX_BIAS_CODE = 2**30  # half of int32's range, which leaves the other half for the sum of products
_MIN_SCALE = np.float32(1e-15)
# ONNX Runtime removes these beside a QuantizeLinear or a DequantizeLinear, or moves that node across them.
_TRANSPARENT = ("Identity", "Relu", "Clip", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


class ByteTensor(NamedTuple):
    """A uint8 tensor of the graph, with its scale and zero point."""

    name: str
    grid: ByteGrid


def _scale_and_zero_point(grid: ByteGrid) -> list[np.ndarray]:
    return [np.array(grid.step, np.float32), np.array(grid.zero, np.uint8)]


class GraphWriter:
    """Collects new `nodes`, which `finish` swaps in for the network's nodes.

    A method that adds nodes returns the names of their outputs.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.nodes: list[NodeProto] = []

    def finish(self) -> Network:
        self.network.nodes = self.nodes
        self.network.reindex()
        return self.network

    def add(
        self, op_type: str, inputs: Sequence[str], output: str, constants: Sequence[np.ndarray] = (), **attributes: Any
    ) -> str:
        """Appends a new node that reads `inputs` and then `constants`."""
        names = [self.network.add_constant(f"{output}.{index}", value) for index, value in enumerate(constants)]
        self.nodes.append(helper.make_node(op_type, [*inputs, *names], [output], name=output, **attributes))
        return output

    def add_like(self, node: NodeProto, inputs: Sequence[str], output: str) -> str:
        """Appends a copy of `node` that has other inputs and another output."""
        self.nodes.append(helper.make_node(node.op_type, inputs, [output], name=output, domain=node.domain))
        self.nodes[-1].attribute.extend(node.attribute)
        return output

    def quantize(self, values: str, grid: ByteGrid, name: str) -> ByteTensor:
        return ByteTensor(self.add("QuantizeLinear", [values], f"{name}@uint8", _scale_and_zero_point(grid)), grid)

    def dequantize(self, codes: ByteTensor, output: str) -> str:
        """Appends a DequantizeLinear. ONNX Runtime fuses it into one reader, so each reader needs its own."""
        return self.add("DequantizeLinear", [codes.name], output, _scale_and_zero_point(codes.grid))

    def store_weight(self, name: str, codes: np.ndarray, *factors: np.ndarray, output: str | None = None) -> str:
        """Stores the weight of a layer that ONNX Runtime computes in float, as `codes` times the `factors`."""
        self.nodes += store_weight(self.network, name, codes, *factors)
        self.nodes[-1].output[0] = output or self.nodes[-1].output[0]
        return self.nodes[-1].output[0]

    def add_layer_operands(
        self,
        layer: WeightedNode,
        codes: np.ndarray,
        scales: np.ndarray,
        bias: np.ndarray,
        input_scale: float,
    ) -> list[str]:
        """Adds the weight of a layer's integer kernel, and the bias unless the layer is a MatMul.

        `codes` are int8 [inputs, outputs]. `scales` and `bias` are per output.
        """
        codes = layer.reshape_to_weight(codes)
        if layer.node.op_type == "MatMul":
            return [self._add_weight(layer.name, codes, scales, layer.output_axis)]
        return self.add_weight_and_bias(layer.name, codes, scales, bias, input_scale, layer.output_axis)

    def add_weight_and_bias(
        self,
        name: str,
        codes: np.ndarray,
        scales: np.ndarray,
        bias: np.ndarray,
        input_scale: float,
        axis: int = 0,
    ) -> list[str]:
        """Adds an integer kernel's weight, with its outputs along `axis`, and its bias."""
        # The bias is int32, with the scale input_scale × scale. Raise any scale too small for the bias to fit.
        scales_to_fit_bias = np.abs(bias) / np.float32(input_scale * _MAX_BIAS_CODE)
        new_scales = np.maximum(np.maximum(scales, scales_to_fit_bias), _MIN_SCALE)
        shrinking = (scales / new_scales).reshape(-1, *[1] * (codes.ndim - 1 - axis))
        weight = self._add_weight(name, np.rint(codes * shrinking).astype(np.int8), new_scales, axis)

        bias_scales = new_scales * np.float32(input_scale)
        bias_codes = np.rint(bias / bias_scales.astype(np.float64)).astype(np.int32)
        stored = self.network.add_constant(f"{name}.bias@int32", bias_codes)
        return [weight, self.add("DequantizeLinear", [stored], f"{stored}.float", [bias_scales], axis=0)]

    def _add_weight(self, name: str, codes: np.ndarray, scales: np.ndarray, axis: int) -> str:
        zeros = np.zeros(len(scales), codes.dtype)
        stored = self.network.add_constant(f"{name}@{codes.dtype}", codes)
        return self.add("DequantizeLinear", [stored], f"{stored}.float", [scales, zeros], axis=axis)


def shield_float_layers(network: Network) -> Network:
    """Keeps ONNX Runtime from quantizing float layers by itself, in place. Returns the network.

    As it loads a graph, it quantizes the weight of any layer between a DequantizeLinear and a QuantizeLinear, with one
    scale for the whole tensor. A layer is left in float precisely because quantizing it causes too much error.
    """
    for node in list(network.nodes):
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or _is_dequantized(network, node.input[WEIGHT]):
            continue
        if _is_dequantized(network, node.input[0]) and _is_quantized_next(network, node):
            _copy_input(network, node)
    # ONNX Runtime aborts if it moves a DequantizeLinear up to a tensor that a loop or a branch takes from outside.
    for tensor, producer in list(network.producers.items()):
        is_read_by_subgraph = any(subgraphs(network.readers[tensor]))
        if is_read_by_subgraph and producer.op_type in _TRANSPARENT and _is_dequantized(network, tensor):
            _copy_input(network, producer)
    return network


def _copy_input(network: Network, node: NodeProto) -> None:
    """Puts a one-input Sum before a node. No pass removes it, so it hides a DequantizeLinear from ONNX Runtime."""
    name = f"{node.output[0]}@float input"
    copy = helper.make_node("Sum", [node.input[0]], [name], name=name)
    node.input[0] = name
    network.insert_before(node, copy)


def _is_dequantized(network: Network, tensor: str) -> bool:
    while producer := network.producer(tensor, *_TRANSPARENT):
        tensor = producer.input[0]
    return network.producer(tensor, "DequantizeLinear") is not None


def _is_quantized_next(network: Network, node: NodeProto) -> bool:
    return any(
        reader.op_type == "QuantizeLinear" or (reader.op_type in _TRANSPARENT and _is_quantized_next(network, reader))
        for reader in network.readers[node.output[0]]
    )


@dataclass(frozen=True)
class IntegerLayer:
    """A layer's int8 `codes` [inputs, outputs], with a scale and a bias per output.

    The factors that equalize the input's channels are folded into the weight. `error` is the relative error of the
    weight, and `notes` are the algorithms' warnings.
    """

    codes: np.ndarray
    scales: np.ndarray
    bias: np.ndarray
    error: float
    notes: list[str]


@dataclass(frozen=True)
class ActivationQuantization:
    """How a tensor becomes uint8: each channel is divided by its factor, and quantized with the `grid`.

    Without a grid, the scale and zero point are dynamic. `factors` broadcast against the tensor.
    """

    grid: ByteGrid | None
    factors: np.ndarray | None

    @property
    def channel_factors(self) -> np.ndarray:
        return np.ones(1, np.float32) if self.factors is None else self.factors.ravel()


def input_key(layer: WeightedNode) -> str:
    """Returns the key of a layer's quantized input.

    A matmul reads its channels last, so its input is quantized separately from the same tensor as a convolution reads
    it.
    """
    return layer.input if layer.is_convolution else f"{layer.input}@rows"


class QdqWriter(GraphWriter):
    """Writes the QDQ graph of a `KernelPlan`.

    `activations` has an entry for each of the plan's `tensors`, and for each matmul's input under its `input_key`.
    """

    def __init__(
        self, plan: KernelPlan, layers: Mapping[str, IntegerLayer], activations: Mapping[str, ActivationQuantization]
    ) -> None:
        super().__init__(plan.network.copy())
        self._plan = plan
        self._layers = layers
        self._activations = activations
        self._codes: dict[str, ByteTensor] = {}
        self._dynamic_inputs: set[str] = set()

    def rewrite(self) -> Network:
        """Returns a copy of the graph in which the plan's ops and matmuls run in integers."""
        ops = {op.output: op for op in self._plan.ops}
        replaced = {node.output[0] for op in self._plan.ops for node in op.nodes}
        matmuls = {layer.output: layer for layer in self._plan.standalone}
        for node in self.network.nodes:
            output = node.output[0]
            if output in ops:
                self._add_op(ops[output])
            elif output in matmuls:
                self._add_matmul(matmuls[output])
            elif output not in replaced:
                self.nodes.append(node)
        return shield_float_layers(self.finish())

    def _equalize(self, tensor: str, key: str) -> str:
        """Divides a float tensor's channels by their factors, if it has any."""
        factors = self._activations[key].factors
        return tensor if factors is None else self.add("Mul", [tensor], f"{key}@equalized", [1 / factors])

    def _get_codes(self, tensor: str, key: str | None = None) -> ByteTensor:
        """Returns a tensor in uint8. Unless an integer op produced it, it is quantized once for all its readers."""
        key = key or tensor
        if key not in self._codes:
            grid = self._activations[key].grid
            assert grid
            self._codes[key] = self.quantize(self._equalize(tensor, key), grid, key)
        return self._codes[key]

    def _add_op(self, op: IntegerOp) -> None:
        """Adds an op, and its float output under the old name, which is dropped later if nothing reads it."""
        codes = self._codes[op.output] = self._compute_codes(op)
        factors = self._activations[op.output].factors
        if factors is None:
            self.dequantize(codes, op.output)
        else:
            self.add("Mul", [self.dequantize(codes, f"{op.output}@rounded")], op.output, [factors])

    def _compute_codes(self, op: IntegerOp) -> ByteTensor:
        """Adds an op's operator between DequantizeLinear and QuantizeLinear nodes, and returns its output."""
        node = op.nodes[0]
        name = op.output
        grid = self._activations[name].grid
        assert grid
        output_factors = self._activations[name].channel_factors
        inputs = [self._get_codes(tensor) for tensor in op.inputs]
        if op.kind is OpKind.DATA_MOVEMENT:
            return inputs[0]._replace(name=self.add_like(node, [inputs[0].name, *node.input[1:]], f"{name}@uint8"))
        if terms := batch_norm_terms(self.network, node):
            slopes, offsets = terms
            return self._add_affine(op.inputs[0], slopes / output_factors, offsets / output_factors, grid, name)
        if op.layer:
            solved = self._layers[op.layer.name]
            scales = solved.scales / output_factors
            bias = solved.bias / output_factors
            operands = self.add_layer_operands(op.layer, solved.codes, scales, bias, inputs[0].grid.step)
            result = self.add_like(node, [self.dequantize(inputs[0], f"{name}@input"), *operands], f"{name}@exact")
            return self.quantize(result, grid, name)

        if op.activation:
            gate = self._add_gate(op.activation.gate, op.inputs[0], f"{name}@gate")
            inputs.append(_rescale(gate, op.activation.factor))
        operands = [self.dequantize(codes, f"{name}@input{index}") for index, codes in enumerate(inputs)]
        if op.activation:
            return self.quantize(self.add("Mul", operands, f"{name}@exact"), grid, name)
        return self.quantize(self.add_like(node, operands, f"{name}@exact"), grid, name)

    def _add_affine(
        self, tensor: str, slopes: np.ndarray, offsets: np.ndarray, grid: ByteGrid, name: str
    ) -> ByteTensor:
        """Computes slopes × tensor + offsets. A depthwise 1 × 1 convolution does that exactly, as fast as an Add."""
        source = self._get_codes(tensor)
        _, channels, *spatial = self._plan.shapes[tensor]
        slopes = np.broadcast_to(slopes * self._activations[tensor].channel_factors, channels).astype(np.float32)
        signs = np.sign(slopes).astype(np.int8).reshape(channels, 1, *[1] * len(spatial))
        bias = np.broadcast_to(offsets, channels).astype(np.float32)
        operands = self.add_weight_and_bias(name, signs, np.abs(slopes), bias, source.grid.step)
        values = self.dequantize(source, f"{name}@input")
        result = self.add("Conv", [values, *operands], f"{name}@exact", group=channels)
        return self.quantize(result, grid, name)

    def _add_gate(self, gate: Gate, tensor: str, name: str) -> ByteTensor:
        """Adds gate(x) in uint8, for an activation x × gate(x) such as GELU, swish or hard swish."""
        if gate.sigmoid_slope is None:  # a hard sigmoid is a line, which saturation clips
            slope = np.array([1 / (2 * gate.reach)])
            return self._add_affine(tensor, slope, np.array([0.5]), ByteGrid.spanning(0, 1), name)

        source = self._get_codes(tensor)
        lowest = -source.grid.zero * source.grid.step
        passes_reach = gate.trimmed > 0 and lowest < -gate.reach - source.grid.step
        if passes_reach or self._activations[tensor].factors is not None:
            within_reach = ByteGrid.spanning(-gate.reach, gate.reach)
            source = self._add_affine(tensor, np.ones(1), np.zeros(1), within_reach, f"{name}.x")
        values = self.dequantize(_rescale(source, gate.sigmoid_slope), f"{name}@input")
        # Saturation trims the sigmoid's upper end as it is written, and a zero point its lower end as it is read.
        written_grid = ByteGrid(1 / (MAX_CODE + gate.trimmed), 0)
        written = self.quantize(self.add("Sigmoid", [values], f"{name}@exact"), written_grid, name)
        return ByteTensor(written.name, ByteGrid(1 / (MAX_CODE - gate.trimmed), gate.trimmed))

    def _add_matmul(self, layer: WeightedNode) -> None:
        solved = self._layers[layer.name]
        if self._activations[input_key(layer)].grid is None:
            self._add_dynamic_matmul(layer, solved)
            return
        rows = self._get_codes(layer.input, input_key(layer))
        operands = self.add_layer_operands(layer, solved.codes, solved.scales, solved.bias, rows.grid.step)
        self.add_like(layer.node, [self.dequantize(rows, f"{layer.output}@input"), *operands], layer.output)

    def _add_dynamic_matmul(self, layer: WeightedNode, solved: IntegerLayer) -> None:
        """Adds the standard operators that ONNX Runtime fuses into one DynamicQuantizeMatMul, with any bias."""
        key = input_key(layer)
        codes, scale, zero = f"{key}@uint8", f"{key}@step", f"{key}@zero"
        if key not in self._dynamic_inputs:
            self._dynamic_inputs.add(key)
            values = self._equalize(layer.input, key)
            self.nodes.append(helper.make_node("DynamicQuantizeLinear", [values], [codes, scale, zero], name=codes))

        name = layer.output
        weight = self.network.add_constant(f"{layer.name}@int8", np.ascontiguousarray(solved.codes))
        weight_zeros = np.zeros(len(solved.scales), np.int8)
        sums = self.add("MatMulInteger", [codes, weight, zero], f"{name}@int32", [weight_zeros])
        cast = self.add("Cast", [sums], f"{name}@cast", to=TensorProto.FLOAT)
        scales = self.add("Mul", [scale], f"{name}@steps", [solved.scales])
        if layer.node.op_type == "MatMul":
            self.add("Mul", [cast, scales], name)
        else:
            self.add("Add", [self.add("Mul", [cast, scales], f"{name}@product")], name, [solved.bias])


def _rescale(codes: ByteTensor, factor: float) -> ByteTensor:
    """Multiplies a uint8 tensor by a factor for free, by reading it with another scale."""
    return ByteTensor(codes.name, replace(codes.grid, step=codes.grid.step * factor))
