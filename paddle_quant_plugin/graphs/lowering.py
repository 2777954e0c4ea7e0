"""Turns the float ONNX graph of a quantized dynamic model back into integers, for ONNX Runtime's integer kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from onnx import NodeProto, TensorProto, helper

from ..numerics.activations import ByteGrid
from ..numerics.packing import pack_nibbles
from ..numerics.weight import QuantizedWeight
from .layers import BIAS, WEIGHT, WeightedNode, layers_of
from .network import Network, attribute
from .shielding import shield_float_layers
from .writer import Writer

_FAKE_QUANTIZER = ("Div", "Round", "Clip", "Mul")
_LARGEST_CODE = 255
_LARGEST_BLOCK = 64
# MatMulNBits's accuracy levels. The second rounds activations by the block, as our kernels do.
_FLOAT_ARITHMETIC = 0
_INT8_ARITHMETIC = 4


@dataclass(frozen=True)
class TracedWeight:
    """A weight as the graph holds it is `codes` × `scales`. A linear layer also has its `matrix`."""

    codes: np.ndarray
    scales: np.ndarray
    matrix: QuantizedWeight | None = None
    activations: str = "static"


class Lowered(NamedTuple):
    network: Network
    digests: set[str]  # of the weights that it holds as integers


class _Rounding(NamedTuple):
    source: str
    grid: ByteGrid


def digest(values: np.ndarray) -> str:
    """Converters rename constants, so a weight is known by its values."""
    canonical = np.ascontiguousarray(values + np.float32(0))  # the sum turns -0.0 into 0.0
    return f"{values.shape}{xxhash.xxh3_128(canonical.data).hexdigest()}"


def _scalars(network: Network, names: Sequence[str]) -> list[float] | None:
    """The values of these tensors, if each is a constant with one element."""
    if not all(name in network.constants and network.constants[name].size == 1 for name in names):
        return None
    return [network.constants[name].item() for name in names]


def _chain_ending_at(network: Network, last: NodeProto, op_types: Sequence[str]) -> list[NodeProto] | None:
    """Nodes of these types, each of which feeds the first input of the next."""
    chain = []
    node: NodeProto | None = last
    for op_type in reversed(op_types):
        if node is None or node.op_type != op_type:
            return None
        chain.append(node)
        node = network.producers.get(node.input[0])
    return chain[::-1]


def _rounding_ending_at(network: Network, last: NodeProto) -> _Rounding | None:
    """Matches clip(round(x / step), low, high) × step, with 255 or 256 levels."""
    chain = _chain_ending_at(network, last, _FAKE_QUANTIZER)
    if chain is None:
        return None
    divide, _, clip, multiply = chain
    steps = _scalars(network, [divide.input[1], multiply.input[1]])
    bounds = _scalars(network, clip.input[1:])
    if steps is None or bounds is None or len(bounds) != 2:
        return None
    divisor, step = steps
    low, high = bounds
    if divisor != step or high - low not in (_LARGEST_CODE - 1, _LARGEST_CODE):
        return None
    return _Rounding(divide.input[0], ByteGrid(step, zero=round(_LARGEST_CODE - high)))


def _is_redundant_clamp(writer: Writer, node: NodeProto, grid: ByteGrid) -> bool:
    """Whether it is a ReLU or a Clip whose input is on this grid already, and which cuts no code of it off."""
    if node.op_type not in ("Relu", "Clip"):
        return False
    if grid.zero != 0 or writer.grids.get(node.input[0]) != grid:
        return False
    if node.op_type == "Relu":
        return True
    bounds = _scalars(writer.network, node.input[1:])
    if bounds is None or len(bounds) != 2:
        return False
    low, high = bounds
    return low == 0 and high >= (_LARGEST_CODE - 0.5) * grid.step


def _write_rounding(writer: Writer, rounding: _Rounding, target: str) -> None:
    """A ReLU between two roundings to the same unsigned grid does nothing, and neither does the second."""
    source, grid = rounding
    producer = writer.network.producers.get(source)
    if producer and _is_redundant_clamp(writer, producer, grid):
        source = producer.input[0]
    writer.grids[target] = grid
    if writer.grids.get(source) == grid:
        writer.add("Identity", [source], target)
    else:
        codes = writer.quantize(source, grid, f"{target}@uint8")
        writer.dequantize(codes, grid, target)


def _write_lookup(writer: Writer, node: NodeProto, table: TracedWeight) -> None:
    """Only the rows that are looked up are dequantized."""
    indices = node.input[1]
    output = node.output[0]
    codes = writer.network.add_constant(f"{output}.table", table.codes)
    scales = writer.network.add_constant(f"{output}.table", table.scales)
    row_codes = writer.add("Gather", [codes, indices], f"{codes}.rows")
    row_scales = writer.add("Gather", [scales, indices], f"{scales}.rows")
    cast = writer.add("Cast", [row_codes], f"{row_codes}.float", to=TensorProto.FLOAT)
    writer.add("Mul", [cast, row_scales], output)


def _block_size(weight: QuantizedWeight) -> int:
    """A power of two, as MatMulNBits requires, such that no block straddles two groups."""
    if len(weight.grid.scales) == 1:
        return _LARGEST_BLOCK
    return math.gcd(weight.format.group_size, _LARGEST_BLOCK)


def _blockwise_operands(weight: QuantizedWeight, block_size: int) -> list[np.ndarray]:
    """MatMulNBits's codes [outputs, blocks, bytes], its scales [outputs, blocks] and, if asymmetric, zero points."""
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


def _write_blockwise_matmul(writer: Writer, layer: WeightedNode, weight: QuantizedWeight, activations: str) -> None:
    inputs, outputs = weight.codes.shape
    block_size = _block_size(weight)
    has_bias = len(layer.node.input) > BIAS
    product = writer.add(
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
        writer.add("Add", [product], layer.output, [np.array(layer.bias)])


def _is_symmetric_per_channel(weight: QuantizedWeight) -> bool:
    return weight.format.symmetric and len(weight.grid.scales) == 1


def _write_layer(writer: Writer, layer: WeightedNode, weight: TracedWeight) -> None:
    has_rounded_input = layer.input in writer.grids
    matrix = weight.matrix
    if matrix and not (has_rounded_input and _is_symmetric_per_channel(matrix)):
        _write_blockwise_matmul(writer, layer, matrix, weight.activations)
        return
    if has_rounded_input:
        codes = weight.codes
        if layer.is_convolution:
            codes = codes.reshape(len(codes), -1).T
        # Full-range int8 weights would saturate without VNNI, and uint8 ones never do.
        unsigned = matrix is not None and matrix.format.bits == 8
        writer.quantize_weight(layer, codes, weight.scales.ravel(), layer.bias, unsigned)
    else:
        writer.store_weight(layer.node, weight.codes, weight.scales)
    writer.keep(layer.node)


def _is_lookup(node: NodeProto) -> bool:
    return node.op_type == "Gather" and attribute(node, "axis", 0) == 0


def _weight_digest(network: Network, node: NodeProto, layer: WeightedNode | None) -> str | None:
    """Of the node's float weight, laid out as the dynamic layer has it. None for a node without one."""
    values: np.ndarray | None = None
    if layer:
        values = layer.weight if layer.is_convolution else layer.matrix
    elif _is_lookup(node):
        values = network.constants.get(node.input[0])
    elif node.op_type == "ConvTranspose":
        values = network.constants.get(node.input[WEIGHT])
    if values is None or values.dtype != np.float32:
        return None
    return digest(values)


def _has_a_scale_per_row(table: TracedWeight) -> bool:
    return table.scales.shape == (len(table.codes), 1)


def without_roundings(network: Network) -> Network:
    """The float model that the traced one stands for, but for the values of its weights."""
    network = network.copy()
    for node in network.nodes:
        rounding = _rounding_ending_at(network, node)
        if rounding:
            node.CopyFrom(helper.make_node("Identity", [rounding.source], list(node.output)))
    network.reindex()
    return network


def lowered(network: Network, weights: Mapping[str, TracedWeight]) -> Lowered:
    """A copy in integers. `weights` are the dynamic model's, each under the `digest` of its float values."""
    network = network.copy()
    layers = {layer.output: layer for layer in layers_of(network)}
    writer = Writer(network)
    digests = set()
    for node in network.nodes:
        rounding = _rounding_ending_at(network, node)
        if rounding:
            _write_rounding(writer, rounding, node.output[0])
            continue

        layer = layers.get(node.output[0])
        key = _weight_digest(network, node, layer)
        if key is None or key not in weights or (_is_lookup(node) and not _has_a_scale_per_row(weights[key])):
            writer.keep(node)
            continue

        digests.add(key)
        weight = weights[key]
        if layer:
            _write_layer(writer, layer, weight)
        elif _is_lookup(node):
            _write_lookup(writer, node, weight)
        else:
            writer.store_weight(node, weight.codes, weight.scales)
            writer.keep(node)
    return Lowered(shield_float_layers(writer.finish()), digests)
