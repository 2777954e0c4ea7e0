"""Turns the fake-quantized ONNX graph of a traced dynamic-graph model into a graph on ONNX Runtime's integer kernels.

The traced graph holds dequantized float weights. Each is recognized by its values, and replaced by its integers.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash
from onnx import NodeProto, TensorProto, helper

from ..numerics.activations import ByteGrid
from ..numerics.weight import QuantizedWeight, pack_nibbles
from .gates import MAX_CODE
from .layers import BIAS, WEIGHT, WeightedNode, find_layers
from .network import Network, attribute
from .qdq import GraphWriter, shield_float_layers

_MAX_BLOCK_SIZE = 64
# MatMulNBits's accuracy levels. Level 4 gives each block of activations an int8 scale, as our CPU kernels do.
_FLOAT_ARITHMETIC = 0
_INT8_ARITHMETIC = 4


@dataclass(frozen=True)
class TracedWeight:
    """A quantized weight, as integer `codes` and `scales`. `digest` is `digest_weight` of its dequantized values.

    A linear layer also has its `matrix`, and the precision of its `activations`.
    """

    digest: str
    codes: np.ndarray
    scales: np.ndarray
    matrix: QuantizedWeight | None = None
    activations: str = "static"


def digest_weight(values: np.ndarray) -> str:
    """Identifies a weight by its values, since converters rename constants."""
    canonical = np.ascontiguousarray(values + np.float32(0))  # the sum turns -0.0 into 0.0
    return f"{values.shape}{xxhash.xxh3_128(canonical.data).hexdigest()}"


def _match_fake_quantizer(network: Network, node: NodeProto) -> tuple[str, ByteGrid] | None:
    """Matches clip(round(x / scale), low, high) × scale, of 255 or 256 levels, at its last node. Returns x and grid."""
    clip = network.producer(node.input[0], "Clip") if node.op_type == "Mul" else None
    nearest = network.producer(clip.input[0], "Round") if clip else None
    divide = network.producer(nearest.input[0], "Div") if nearest else None
    if clip is None or divide is None:
        return None
    scale = network.scalar(node.input[1])
    bounds = network.clamp_bounds(clip)
    if scale is None or bounds is None or network.scalar(divide.input[1]) != scale:
        return None
    low, high = bounds
    spans_a_byte = high - low in (MAX_CODE - 1, MAX_CODE)
    return (divide.input[0], ByteGrid(scale, zero=round(MAX_CODE - high))) if spans_a_byte else None


def remove_fake_quantizers(network: Network) -> Network:
    """Returns a copy of a traced graph in which every activation stays in float."""
    network = network.copy()
    for node in network.nodes:
        if match := _match_fake_quantizer(network, node):
            source, _ = match
            node.CopyFrom(helper.make_node("Identity", [source], list(node.output)))
    network.reindex()
    return network


class LoweringWriter(GraphWriter):
    """Writes a traced graph with these `weights` in integers. `lowered` has the digests of the weights found."""

    def __init__(self, network: Network, weights: Iterable[TracedWeight]) -> None:
        super().__init__(network.copy())
        self._weights = {weight.digest: weight for weight in weights}
        self.lowered: set[str] = set()
        self._grids: dict[str, ByteGrid] = {}  # of the activations that have been quantized

    def rewrite(self) -> Network:
        """Returns the graph with each fake quantizer as a QDQ pair, and each recognized weight in integers."""
        layers = {layer.output: layer for layer in find_layers(self.network)}
        for node in self.network.nodes:
            layer = layers.get(node.output[0])
            weight = self._claim_weight(node, layer)
            if match := _match_fake_quantizer(self.network, node):
                self._add_qdq_pair(*match, node.output[0])
            elif weight is None:
                self.nodes.append(node)
            elif node.op_type == "Gather":
                self._add_lookup(node, weight)
            else:
                self._add_layer(node, layer, weight)
        return shield_float_layers(self.finish())

    def _claim_weight(self, node: NodeProto, layer: WeightedNode | None) -> TracedWeight | None:
        """Returns the integers of a node's weight, if it has one that can be lowered, and counts it as `lowered`."""
        values = None
        if layer:
            values = layer.weight if layer.is_convolution else layer.matrix  # as the dynamic layer lays it out
        elif node.op_type == "Gather" and attribute(node, "axis", 0) == 0:
            values = self.network.constants.get(node.input[0])
        elif node.op_type == "ConvTranspose":
            values = self.network.constants.get(node.input[WEIGHT])
        if values is None or values.dtype != np.float32:
            return None
        weight = self._weights.get(digest_weight(values))
        if weight is None or (node.op_type == "Gather" and weight.scales.shape != (len(weight.codes), 1)):
            return None
        self.lowered.add(weight.digest)
        return weight

    def _add_qdq_pair(self, source: str, grid: ByteGrid, output: str) -> None:
        """Quantizes and dequantizes a tensor, unless it has this scale and zero point already.

        A ReLU or Clip that cuts nothing off such a tensor is bypassed.
        """
        clamp = self.network.producers.get(source)
        if clamp and grid.zero == 0 and (bounds := self.network.clamp_bounds(clamp)):
            low, high = bounds
            if self._grids.get(clamp.input[0]) == grid and low == 0 and high >= (MAX_CODE - 0.5) * grid.step:
                source = clamp.input[0]
        self._grids[output] = grid
        if self._grids.get(source) == grid:
            self.add("Identity", [source], output)
        else:
            self.dequantize(self.quantize(source, grid, output), output)

    def _add_lookup(self, node: NodeProto, table: TracedWeight) -> None:
        """Adds an embedding that dequantizes only the rows that are looked up."""
        indices = node.input[1]
        output = node.output[0]
        codes = self.network.add_constant(f"{output}.table", table.codes)
        scales = self.network.add_constant(f"{output}.table", table.scales)
        row_codes = self.add("Gather", [codes, indices], f"{codes}.rows")
        row_scales = self.add("Gather", [scales, indices], f"{scales}.rows")
        cast = self.add("Cast", [row_codes], f"{row_codes}.float", to=TensorProto.FLOAT)
        self.add("Mul", [cast, row_scales], output)

    def _add_layer(self, node: NodeProto, layer: WeightedNode | None, weight: TracedWeight) -> None:
        """Adds a matmul or a convolution with the best kernel that fits. A transposed convolution has no `layer`."""
        grid = self._grids.get(node.input[0])
        matrix = weight.matrix
        if layer and matrix and not (grid and matrix.format.symmetric and len(matrix.grid.scales) == 1):
            self._add_blockwise_matmul(layer, matrix, weight.activations)
            return
        if layer and grid:
            codes = weight.codes.reshape(len(weight.codes), -1).T if layer.is_convolution else weight.codes
            # Full-range int8 weights would saturate without VNNI, and uint8 ones never do.
            unsigned = matrix is not None and matrix.format.bits == 8
            scales = weight.scales.ravel()
            node.input[WEIGHT:] = self.add_layer_operands(layer, codes, scales, layer.bias, grid.step, unsigned)
        else:
            node.input[WEIGHT] = self.store_weight(node.input[WEIGHT], weight.codes, weight.scales)
        self.nodes.append(node)

    def _add_blockwise_matmul(self, layer: WeightedNode, weight: QuantizedWeight, activations: str) -> None:
        """Adds a linear layer as a MatMulNBits, which needs no static activation scale."""
        inputs, outputs = weight.codes.shape
        has_groups = len(weight.grid.scales) > 1
        # MatMulNBits requires a power of two, and no block may straddle two groups.
        block_size = math.gcd(weight.format.group_size, _MAX_BLOCK_SIZE) if has_groups else _MAX_BLOCK_SIZE
        has_bias = len(layer.node.input) > BIAS
        product = self.add(
            "MatMulNBits",
            [layer.input],
            f"{layer.output}@product" if has_bias else layer.output,
            _blockwise_operands(weight, block_size),
            domain="com.microsoft",
            K=inputs,
            N=outputs,
            bits=weight.format.bits,
            block_size=block_size,
            accuracy_level=_FLOAT_ARITHMETIC if activations == "int16" else _INT8_ARITHMETIC,
        )
        if has_bias:
            self.add("Add", [product], layer.output, [np.array(layer.bias)])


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
