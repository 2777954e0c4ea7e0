"""Turns the fake-quantized ONNX graph of a traced dynamic-graph model into a graph on ONNX Runtime's integer kernels.

The traced graph holds dequantized float weights. Each is recognized by its values, and replaced by its integers.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash
from onnx import NodeProto, TensorProto, helper

from ..kernels.operands import Matrix
from ..numerics.activations import ByteGrid
from ..numerics.weight import has_4_bit_codes, pack_kernel
from .gates import MAX_CODE
from .layers import BIAS, WEIGHT, WeightedNode, find_layers
from .matmuls import Arithmetic, MatmulWriter, Rows
from .network import Network, attribute
from .qdq import shield_float_layers

_SMALL_MATRIX = 1 << 14  # weights


@dataclass(frozen=True)
class TracedWeight:
    """A quantized weight, as integer `codes` and `scales`. `digest` is `digest_weight` of its dequantized values.

    A linear layer also has its `matrix`.
    """

    digest: str
    codes: np.ndarray
    scales: np.ndarray
    matrix: Matrix | None = None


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


class LoweringWriter(MatmulWriter):
    """Writes a traced graph with these `weights` in integers. `lowered` has the digests of the weights found."""

    def __init__(self, network: Network, weights: Iterable[TracedWeight], arithmetic: Arithmetic) -> None:
        super().__init__(network.copy(), arithmetic, "linear")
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
        self._pack_kernels()
        return shield_float_layers(self.finish())

    def _pack_kernels(self) -> None:
        """Stores two 4-bit codes of a convolution in each byte. ONNX Runtime unpacks them as it loads the graph."""
        layers, self.nodes = self.nodes, []
        for name, codes in list(self.network.constants.items()):
            if not has_4_bit_codes(codes):
                continue
            packed, offsets = pack_kernel(codes)
            pairs = self.op("Cast", packed[:, None], to=TensorProto.INT32)
            nibbles = self.op(
                "Concat", self.op("Mod", pairs, np.int32(16)), self.op("Div", pairs, np.int32(16)), axis=1
            )
            flat = self.op("Slice", self.op("Reshape", nibbles, [-1]), [0], [codes.size])
            kernel = self.op("Reshape", flat, list(codes.shape))
            signed = self.op("Add", kernel, self.op("Cast", offsets, to=TensorProto.INT32))
            del self.network.constants[name]
            self.add("Cast", [signed], name, to=TensorProto.INT8)
        self.nodes += layers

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
        if layer and weight.matrix:
            self._add_linear(layer, weight.matrix)
            return
        if layer and grid:
            codes = weight.codes.reshape(len(weight.codes), -1).T
            node.input[WEIGHT:] = self.add_layer_operands(layer, codes, weight.scales.ravel(), layer.bias, grid.step)
        else:
            node.input[WEIGHT] = self.store_weight(node.input[WEIGHT], weight.codes, weight.scales)
        self.nodes.append(node)

    def _add_linear(self, layer: WeightedNode, matrix: Matrix) -> None:
        """Adds a linear layer that quantizes its own input, which may have any number of axes.

        It keeps its integers if it is too small to take any time, or has a static scale, which training may have set.
        """
        rows = Rows(self.op("Reshape", layer.input, [-1, matrix.inputs]))
        is_small = matrix.inputs * matrix.outputs <= _SMALL_MATRIX
        product = self.multiply(rows, matrix, keeps_integers=is_small or matrix.precision == "static")
        if len(layer.node.input) > BIAS:
            product = self.op("Add", product, layer.bias)
        shape = self.op("Concat", self.op("Shape", layer.input, end=-1), [matrix.outputs], axis=0)
        self.add("Reshape", [product, shape], layer.output)
