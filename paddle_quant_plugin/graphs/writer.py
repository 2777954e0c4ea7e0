"""Writes QuantizeLinear and DequantizeLinear nodes in the patterns that ONNX Runtime fuses into integer kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..numerics.activations import ByteGrid
from .layers import WEIGHT, WeightedNode
from .network import Network

_UINT8_ZERO = 128
_LARGEST_BIAS_CODE = 2**30  # half of int32's range, which leaves the other half for the sum of products
_SMALLEST_SCALE = np.float32(1e-15)


class DynamicCodes(NamedTuple):
    """The names of a uint8 tensor, and of the step and the zero point that are fitted to it as the graph runs."""

    codes: str
    step: str
    zero: str


def _step_and_zero(grid: ByteGrid) -> list[np.ndarray]:
    return [np.array(grid.step, np.float32), np.array(grid.zero, np.uint8)]


class Writer:
    """Collects a new list of nodes for a network. `grids` say how each activation is rounded, by its name."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.grids: dict[str, ByteGrid] = {}
        self._nodes: list[NodeProto] = []

    def keep(self, node: NodeProto) -> None:
        """Appends one of the network's own nodes."""
        self._nodes.append(node)

    def add(
        self, op_type: str, inputs: Sequence[str], output: str, constants: Sequence[np.ndarray] = (), **attributes: Any
    ) -> str:
        """Appends a new node that reads `inputs` and then `constants`. Returns `output`."""
        names = list(inputs)
        for index, constant in enumerate(constants):
            names.append(self.network.add_constant(f"{output}.{index}", constant))
        self._nodes.append(helper.make_node(op_type, names, [output], name=output, **attributes))
        return output

    def add_like(self, node: NodeProto, inputs: Sequence[str], output: str) -> str:
        """Appends the node's operator, with its attributes, on other tensors. Returns `output`."""
        self._nodes.append(helper.make_node(node.op_type, inputs, [output], name=output, domain=node.domain))
        self._nodes[-1].attribute.extend(node.attribute)
        return output

    def finish(self) -> Network:
        """The network, with the collected nodes in place of its own."""
        self.network.nodes = self._nodes
        self.network.reindex()
        return self.network

    def quantize(self, values: str, grid: ByteGrid, output: str) -> str:
        return self.add("QuantizeLinear", [values], output, _step_and_zero(grid))

    def dequantize(self, codes: str, grid: ByteGrid, output: str) -> str:
        return self.add("DequantizeLinear", [codes], output, _step_and_zero(grid))

    def quantize_dynamically(self, values: str, name: str) -> DynamicCodes:
        outputs = DynamicCodes(f"{name}@uint8", f"{name}@step", f"{name}@zero")
        self._nodes.append(helper.make_node("DynamicQuantizeLinear", [values], outputs, name=outputs.codes))
        return outputs

    def store_weight(self, node: NodeProto, codes: np.ndarray, scales: np.ndarray) -> None:
        """Makes the node's weight `codes` × `scales`, for a float kernel.

        ONNX Runtime folds a cast and a product as it loads, and never a DequantizeLinear.
        """
        stored = self.network.add_constant(f"{node.input[WEIGHT]}@{codes.dtype}", codes)
        cast = self.add("Cast", [stored], f"{stored}.cast", to=TensorProto.FLOAT)
        node.input[WEIGHT] = self.add("Mul", [cast], f"{stored}.float", [scales])

    def store_constant(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        """Computes a constant in that way for all its readers, which must come later."""
        del self.network.constants[name]
        stored = self.network.add_constant(f"{name}@{codes.dtype}", codes)
        cast = self.add("Cast", [stored], f"{stored}.cast", to=TensorProto.FLOAT)
        self.add("Mul", [cast], name, [scales])

    def quantize_weight(
        self, layer: WeightedNode, codes: np.ndarray, scales: np.ndarray, bias: np.ndarray, unsigned: bool = False
    ) -> None:
        """Gives the layer the operands of an integer kernel. Its input must have a grid.

        `codes` are int8 [inputs, outputs], and are stored as uint8 if `unsigned`. `scales` and `bias` are per output.
        """
        own_bias = None if layer.node.op_type == "MatMul" else bias
        step = self.grids[layer.input].step
        weight = layer.as_weight(codes)
        operands = self.kernel_operands(layer.name, weight, scales, own_bias, step, layer.output_axis, unsigned)
        layer.node.input[WEIGHT:] = operands

    def kernel_operands(
        self,
        name: str,
        codes: np.ndarray,
        scales: np.ndarray,
        bias: np.ndarray | None,
        input_step: float,
        axis: int,
        unsigned: bool = False,
    ) -> list[str]:
        """The weight of an integer kernel, with its outputs along `axis`, and its bias if it takes one."""
        if bias is None:
            return [self._dequantized_weight(name, codes, scales, axis, unsigned)]

        # The bias is int32, in steps of input step × scale. A channel of zeros has no scale on which it would fit.
        scales_to_fit_bias = np.abs(bias) / np.float32(input_step * _LARGEST_BIAS_CODE)
        new_scales = np.maximum(np.maximum(scales, scales_to_fit_bias), _SMALLEST_SCALE)
        shrinking = (scales / new_scales).reshape(-1, *[1] * (codes.ndim - 1 - axis))
        new_codes = np.rint(codes * shrinking).astype(np.int8)
        weight_name = self._dequantized_weight(name, new_codes, new_scales, axis, unsigned)

        bias_steps = new_scales * np.float32(input_step)
        bias_codes = np.rint(bias / bias_steps.astype(np.float64)).astype(np.int32)
        return [weight_name, self._dequantized(f"{name}.bias", bias_codes, [bias_steps], axis=0)]

    def _dequantized_weight(self, name: str, codes: np.ndarray, scales: np.ndarray, axis: int, unsigned: bool) -> str:
        if unsigned:
            codes = codes.view(np.uint8) ^ _UINT8_ZERO  # flipping the sign bit adds 128
        zeros = np.full(len(scales), _UINT8_ZERO if unsigned else 0, codes.dtype)
        return self._dequantized(name, codes, [scales, zeros], axis)

    def _dequantized(self, name: str, codes: np.ndarray, grid: Sequence[np.ndarray], axis: int) -> str:
        """`grid` is the scales along `axis`, and the zero points if there are any."""
        stored = self.network.add_constant(f"{name}@{codes.dtype}", codes)
        return self.add("DequantizeLinear", [stored], f"{stored}.float", grid, axis=axis)
