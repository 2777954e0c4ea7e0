"""The weighted nodes of an ONNX graph, each seen as a matrix [inputs, outputs]."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from ..numerics.patches import Window, sample_patches, sample_rows
from .network import Network, attribute

# Positions among the inputs of a Conv, Gemm or MatMul.
WEIGHT = 1
BIAS = 2
_BYTES_OF_FLOAT = 4
# What the converter and the constant folder wrap a parameter's name in.
_WRAPPING = re.compile(r"^((Conv|MatMul)\w*Fusion_[A-Z]_)+|(_deepcopy_\d+|_transposed|')+$")


@dataclass(frozen=True, eq=False)
class WeightedNode:
    """A Conv, Gemm or MatMul whose weight is a float constant. It is a view, so it follows the network's edits."""

    name: str
    node: NodeProto
    network: Network

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def output(self) -> str:
        return self.node.output[0]

    @property
    def weight(self) -> np.ndarray:
        """In the shape that the node takes."""
        return self.network.constants[self.node.input[WEIGHT]]

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def input_channels(self) -> int:
        """Of a convolution, in all its groups."""
        return self.groups * self.weight.shape[1]

    @property
    def taps(self) -> int:
        """The kernel's area, which is the number of the matrix's rows for each input channel."""
        return math.prod(self.weight.shape[2:])

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[:2] == (self.groups, 1)

    @property
    def is_widely_shared(self) -> bool:
        """Whether so many nodes read its weight that integers fitted to each would take as much room as the floats."""
        return len(self.network.readers[self.node.input[WEIGHT]]) >= _BYTES_OF_FLOAT

    @property
    def is_padded(self) -> bool:
        return any(attribute(self.node, "pads", ())) or attribute(self.node, "auto_pad", b"").startswith(b"SAME")

    @property
    def window(self) -> Window:
        """Of a convolution. Automatic padding counts as half the kernel on each side."""
        kernel = self.weight.shape[2:]
        rank = len(kernel)
        pads: list[int] = attribute(self.node, "pads", [])
        if pads:
            pads_before = tuple(pads[:rank])
            pads_after = tuple(pads[rank:])
        elif self.is_padded:
            pads_before = pads_after = tuple(size // 2 for size in kernel)
        else:
            pads_before = pads_after = (0,) * rank
        strides = tuple(attribute(self.node, "strides", [1] * rank))
        dilations = tuple(attribute(self.node, "dilations", [1] * rank))
        return Window(kernel, strides, dilations, pads_before, pads_after)

    @property
    def output_axis(self) -> int:
        """Of the weight."""
        return 0 if self.is_convolution or attribute(self.node, "transB", 0) else 1

    @property
    def matrix(self) -> np.ndarray:
        """The weight as [inputs, outputs]. A grouped convolution's has the inputs of one group."""
        if self.output_axis == 1:
            return self.weight
        return self.weight.reshape(len(self.weight), -1).T

    def as_weight(self, matrix: np.ndarray) -> np.ndarray:
        """The inverse of `matrix`."""
        if self.output_axis == 1:
            return np.ascontiguousarray(matrix)
        return np.ascontiguousarray(matrix.T.reshape(self.weight.shape))

    @property
    def bias(self) -> np.ndarray:
        """One for each output; zeros where the node has none."""
        outputs = self.matrix.shape[1]
        if len(self.node.input) <= BIAS or not self.node.input[BIAS]:
            return np.broadcast_to(np.float32(0), outputs)
        return np.broadcast_to(self.network.constants[self.node.input[BIAS]].ravel(), outputs)

    def set(self, matrix: np.ndarray | None = None, bias: np.ndarray | None = None) -> None:
        if matrix is not None:
            self.network.set_operand(self.node, WEIGHT, self.as_weight(matrix))
        if bias is not None:
            self.network.set_operand(self.node, BIAS, bias)

    def broadcast_to_matrix(self, by_channel: np.ndarray) -> np.ndarray:
        """For each element of a convolution's matrix, the value of the input channel that it multiplies."""
        by_group = np.broadcast_to(by_channel, self.input_channels).reshape(self.groups, -1)
        by_row = by_group.repeat(self.taps, axis=1)
        outputs_per_group = len(self.weight) // self.groups
        return by_row.repeat(outputs_per_group, axis=0).T

    def along_channels(self, by_channel: np.ndarray) -> np.ndarray:
        """A value for each input channel, in the shape that broadcasts against the node's input."""
        spatial_rank = self.weight.ndim - 2
        return by_channel.reshape(-1, *[1] * spatial_rank)

    def rows(self, values: np.ndarray, most: int, random: np.random.Generator) -> np.ndarray:
        """Up to `most` of the vectors that the matrix multiplies; for a convolution, patches of every group."""
        if self.is_convolution:
            return sample_patches(values, self.window, most, random)
        return sample_rows(values, most, random)


def _is_plain_gemm(node: NodeProto, constants: dict[str, np.ndarray]) -> bool:
    """Whether it computes input × weight + bias, with the same bias for each row."""
    if attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1:
        return False
    if attribute(node, "transA", 0):
        return False
    return all(constants[name].ndim <= 1 for name in node.input[BIAS:] if name)


def _is_weighted(node: NodeProto, constants: dict[str, np.ndarray]) -> bool:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in constants:
        return False
    parameters = [name for name in node.input[WEIGHT:] if name]
    if not all(name in constants and constants[name].dtype == np.float32 for name in parameters):
        return False
    if node.op_type == "Gemm":
        return _is_plain_gemm(node, constants)
    if node.op_type == "MatMul":
        return constants[node.input[WEIGHT]].ndim == 2
    return True


def source_name(constant: str) -> str:
    """The name that a weight had in the source model."""
    return _WRAPPING.sub("", constant)


def layers_of(network: Network) -> Iterator[WeightedNode]:
    """In the order in which they run, each under its weight's name. A weight's later readers get a number too."""
    taken: set[str] = set()
    for node in network.nodes:
        if not _is_weighted(node, network.constants):
            continue
        name = source_name(node.input[WEIGHT])
        if name in taken:
            name = f"{name}#{len(taken)}"
        taken.add(name)
        yield WeightedNode(name, node, network)
