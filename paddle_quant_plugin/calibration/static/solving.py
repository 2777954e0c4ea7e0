"""Rounds an integer layer and corrects its bias, from the moments of its input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...algorithms.chain import solve
from ...algorithms.error import relative_error, some_columns
from ...algorithms.interface import Algorithm, Problem
from ...graphs.layers import WeightedNode
from ...graphs.qdq import IntegerLayer
from ...numerics.rounding import round_to_nearest
from ...numerics.weight import GraphFormat, WeightFormat
from ...runtime.ranks import Ranks
from .statistics import LayerInput, gram_width

# Without VNNI, ONNX Runtime adds pairs of u8 × s8 products in 16 bits, which only 7-bit weights cannot overflow.
UNSATURATED = GraphFormat(7)
_DEPTHWISE = WeightFormat(8)  # its kernel widens each product
_LEAST_VARIANCE = 1e-4  # of a channel's mean square


@dataclass
class SolvedLayer:
    layer: WeightedNode
    integers: IntegerLayer
    error: float
    notes: list[str]


def solve_layer(input: LayerInput, factors: np.ndarray | None, chain: Sequence[Algorithm]) -> SolvedLayer:
    """`factors` divide the channels of its input."""
    layer = input.layer
    matrix = layer.matrix
    means = input.means()
    if factors is not None:
        by_row = factors.repeat(layer.taps).reshape(layer.groups, -1).T  # [inputs, groups], as the means are
        matrix = matrix * by_row.repeat(matrix.shape[1] // layer.groups, 1)
        means = means / by_row

    gram = None
    notes: list[str] = []
    if layer.is_widely_shared or not gram_width(layer) or not input.row_count:
        weight = round_to_nearest(matrix, _DEPTHWISE if layer.is_depthwise else UNSATURATED)
    else:
        moments = input.moments
        moments.finish(Ranks())
        if factors is not None:
            moments.divide_input(factors.repeat(layer.taps))
        gram = moments.gram
        if layer.node.op_type != "MatMul":  # the bias takes up the mean error
            _center(gram, means)
        channels = np.arange(len(matrix)) // layer.taps
        problem = Problem(matrix, UNSATURATED, gram, moments.peaks, moments.tokens, "static", channels, notes=notes)
        weight = solve(chain, problem)

    values = weight.dequantize()
    means_by_output = means.repeat(values.shape[1] // layer.groups, 1)
    bias = layer.bias + ((matrix - values) * means_by_output).sum(0)
    codes = (weight.codes.astype(np.int16) - weight.grid.zeros).astype(np.int8)
    columns = some_columns(matrix.shape[1])
    error = relative_error(matrix[:, columns], values[:, columns], gram)
    return SolvedLayer(layer, IntegerLayer(codes, weight.grid.scales[0], bias), error, notes)


def _center(gram: np.ndarray, means: np.ndarray) -> None:
    """Turns the Gram matrix into the covariance, in place."""
    floor = _LEAST_VARIANCE * gram.diagonal()
    gram -= means * means.T
    np.fill_diagonal(gram, np.maximum(gram.diagonal(), floor))
