"""Writes an encoder's transformer blocks with ONNX Runtime's fused operators, in place of those that were traced.

The blocks compute only a batch's real tokens, as rows [tokens, width]. As on our fused path, the first position of each
text's padding is computed too, and the later positions repeat it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from ..kernels.operands import Block, Matrix, Norm
from .matmuls import CONTRIB_DOMAIN, Arithmetic, MatmulWriter, Rows
from .network import Network

MARKER = "Atan"  # The traced graph has this operator before its blocks, and after them.
_PREFIX = "blocks"
# The least value of each activation.
_LOWEST = {"gelu": -0.17, "gelu_tanh": -0.171, "silu": -0.279, "relu": 0.0}


class Encoder(NamedTuple):
    """The blocks to write, and the input that holds the attention `mask`.

    Attributes:
        distance_bias: What attention adds to a score, [heads, 2 × limit - 1], by the key's position less the query's.
    """

    blocks: Sequence[Block]
    mask: str
    distance_bias: np.ndarray | None


def replace_blocks(network: Network, encoder: Encoder, arithmetic: Arithmetic) -> Network:
    """Returns a copy of a traced graph with the `encoder`'s blocks between its two markers."""
    return _BlockWriter(network.copy(), encoder, arithmetic).rewrite()


def list_norm_outputs(model: ModelProto) -> list[str]:
    """Returns the outputs [rows, width] of the norms that `replace_blocks` has written, in order."""
    norms = (node.output[0] for node in model.graph.node if node.op_type == "LayerNormalization")
    return [name for name in norms if name.startswith(f"{_PREFIX}.")]


def _bias(matrix: Matrix) -> np.ndarray:
    return np.zeros(matrix.outputs, np.float32) if matrix.bias is None else matrix.bias


class _BlockWriter(MatmulWriter):
    def __init__(self, network: Network, encoder: Encoder, arithmetic: Arithmetic) -> None:
        super().__init__(network, arithmetic, _PREFIX)
        self._encoder = encoder
        self._width = encoder.blocks[0].width
        self._zero_points: dict[int, str] = {}

    def rewrite(self) -> Network:
        start, end = (node for node in self.network.nodes if node.op_type == MARKER)
        for node in self.network.nodes:
            if node is end:
                output = self._add_blocks(start.input[0], self._is_read_only_at_first_token(end))
                self.add("Identity", [output], end.output[0])
            else:
                self.nodes.append(node)
        return Network(self.finish().model())  # without the traced blocks

    def _is_read_only_at_first_token(self, node: NodeProto) -> bool:
        readers = self.network.readers[node.output[0]]
        return node.output[0] not in self.network.outputs and all(
            each.op_type == "Slice" and [*map(self.network.scalar, each.input[1:4])] == [0, 1, 1] for each in readers
        )

    def _add_blocks(self, hidden: str, only_first: bool) -> str:
        """Returns the last block's output [batch, tokens, width], with one token if only the first is read."""
        self._add_packing()
        self._distance_bias = self._add_distance_bias()
        rows = self._pack(hidden)
        for block in self._encoder.blocks:
            context = self._attend(block, rows)
            if only_first and block is self._encoder.blocks[-1]:
                firsts = self.op("Gather", self._row_of_token, np.int64(0), axis=1)
                context, rows = (self.op("Gather", each, firsts) for each in (context, rows))
                self._zero_points.clear()
            attended = self._project(Rows(context), block.output)
            rows = self._normalize(self.op("Add", rows, attended), block.attention_norm)
            rows = self._normalize(self.op("Add", rows, self._feed_forward(block, rows)), block.mlp_norm)
        return self.op("Unsqueeze", rows, [1]) if only_first else self._unpack(rows)

    def _add_packing(self) -> None:
        """Adds the indices that `_pack` and `_unpack` use."""
        mask = self._encoder.mask
        self._shape = self.op("Shape", mask)
        self._key_mask = self.op("Cast", mask, to=TensorProto.INT32)
        self._has_no_padding = self.op("Cast", self.op("ReduceMin", mask, keepdims=0), to=TensorProto.BOOL)
        tokens_left = self.op("CumSum", mask, np.int64(1), reverse=1)
        left_before = self.op("Slice", self.op("Pad", tokens_left, [0, 1, 0, 0], np.int64(1)), [0], [-1], [1])
        is_computed = self.op("Reshape", self.op("Sign", left_before), [-1])
        self._token_of_row = self.op("Reshape", self.op("NonZero", is_computed), [-1])
        rows_so_far = self.op("CumSum", is_computed, np.int64(0))
        self._row_of_token = self.op("Reshape", self.op("Sub", rows_so_far, np.int64(1)), self._shape)

    def _pack(self, padded: str) -> str:
        return self.op("Gather", self._flatten(padded), self._token_of_row)

    def _unpack(self, rows: str) -> str:
        return self.op("Gather", rows, self._row_of_token)

    def _flatten(self, padded: str) -> str:
        return self.op("Reshape", padded, [-1, self._width])

    def _add_distance_bias(self) -> list[str]:
        """Returns the attention's last input [1, heads, tokens, tokens], if it has a position bias."""
        table = self._encoder.distance_bias
        if table is None:
            return []
        positions = self.op("Range", np.int64(0), self.op("Gather", self._shape, np.int64(1)), np.int64(1))
        distances = self.op("Sub", positions, self.op("Unsqueeze", positions, [1]))
        return [self.op("Gather", table[None], self.op("Add", distances, np.int64(table.shape[1] // 2)), axis=2)]

    def _normalize(self, rows: str, norm: Norm) -> str:
        """Adds a plain LayerNormalization, which is several times as fast as SkipLayerNormalization."""
        biases = [] if norm.bias is None else [norm.bias]
        return self.op("LayerNormalization", rows, norm.weight, *biases, epsilon=float(norm.epsilon))

    def _repeat_zero_point(self, zero: int, scales: str) -> str:
        """Shares the zero points between layers, which all have as many rows."""
        if zero not in self._zero_points:
            self._zero_points[zero] = super()._repeat_zero_point(zero, scales)
        return self._zero_points[zero]

    def _project(self, rows: Rows, matrix: Matrix) -> str:
        return self.op("Add", self.multiply(rows, matrix), _bias(matrix))

    def _feed_forward(self, block: Block, rows: str) -> str:
        (up,) = block.up
        if block.activation.startswith("gelu"):
            gelu = "BiasGelu" if block.activation == "gelu" else "FastGelu"
            activated = self.op(gelu, self.multiply(Rows(rows), up), _bias(up), domain=CONTRIB_DOMAIN)
        elif block.activation == "relu":
            activated = self.op("Relu", self._project(Rows(rows), up))
        else:
            activated = self.op("QuickGelu", self._project(Rows(rows), up), alpha=1.0, domain=CONTRIB_DOMAIN)
        return self._project(Rows(activated, lowest=_LOWEST[block.activation]), block.down)

    def _attend(self, block: Block, rows: str) -> str:
        """Returns attention's output. Without padding it takes no mask, which lets it use its flash kernel."""
        projections = [self.multiply(Rows(rows), matrix) for matrix in block.qkv]
        bias = np.concatenate(list(map(_bias, block.qkv)))

        def attend(inputs: Sequence[str], mask: str) -> str:
            operands = (*inputs, bias, mask, *self._distance_bias)
            return self.op("MultiHeadAttention", *operands, num_heads=block.heads, domain=CONTRIB_DOMAIN)

        def without_padding() -> str:
            shape = self.op("Concat", self._shape, [-1], axis=0)
            return self._flatten(attend([self.op("Reshape", each, shape) for each in projections], ""))

        def with_padding() -> str:
            return self._pack(attend(list(map(self._unpack, projections)), self._key_mask))

        branches = {"then_branch": self._branch(without_padding), "else_branch": self._branch(with_padding)}
        return self.op("If", self._has_no_padding, **branches)

    def _branch(self, add_nodes: Callable[[], str]) -> GraphProto:
        """Returns the nodes that a function adds, as a subgraph."""
        first = len(self.nodes)
        output = helper.make_tensor_value_info(add_nodes(), TensorProto.FLOAT, [None, self._width])
        nodes = self.nodes[first:]
        del self.nodes[first:]
        return helper.make_graph(nodes, output.name, [], [output])
