"""Quantization of an ONNX graph for our own kernels, which run its convolutions and give each pixel its own scale."""

import math
from collections.abc import Sequence

import numpy as np

from ...calibration.static.per_pixel import calibrate_per_pixel
from ...engines.engine import NATIVE, load_onnx
from ...engines.native.graph import NativeGraph
from ...engines.native.matching import layer_axes
from ...engines.native.partitions import KernelPartition
from ...evaluation.outputs import squared_error
from ...graphs.kernel_plan import KernelPlan, Shapes, count_multiply_adds
from ...graphs.layers import BIAS, WEIGHT, WeightedNode, find_layers
from ...graphs.network import Network
from ...graphs.qdq import GraphWriter
from ...graphs.sessions import Feed
from ...graphs.stored_weights import store_input_means
from ...kernels.threads import thread_count
from ...recipe import Recipe
from .graph import MAX_FLOAT_ERROR
from .integers import MIN_WORK_TO_PLAN, IntegerQuantizer

_MIN_INPUT_CHANNELS = 8  # a stem on an image's three channels is fragile, and no faster in int8
_MIN_USES = 17  # of each input value, or rounding it costs as much as int8 saves
_CROSSING_COST = 50  # the multiply-adds in int8 that pay for moving a value to or from ONNX Runtime's layout
_MAX_MATMULS = 16  # each one cuts the rest of the graph into one more session of ONNX Runtime


def suits_our_kernels(network: Network, shapes: Shapes) -> bool:
    """Returns whether most of a graph's multiply-adds are in convolutions that our kernels speed up.

    They must also pay for each call from Python, and for the values that enter and leave it. That rules out a tiny
    graph, and one with a foreign node in each small block, such as ShuffleNet.
    """
    layers = find_layers(network)
    ours = [layer for layer in layers if layer.is_convolution and layer_axes(layer) and not _is_narrow(layer)]
    work_of_ours, work = (sum(count_multiply_adds(layer, shapes) for layer in each) for each in (ours, layers))
    if 2 * work_of_ours <= work:
        return False
    partitions = _kernel_partitions(network)
    crossing = sum(math.prod(shapes[name]) for each in partitions for name in (*each.inputs, *each.outputs))
    return work_of_ours >= MIN_WORK_TO_PLAN * len(partitions) + _CROSSING_COST * crossing


def _kernel_partitions(network: Network) -> list[KernelPartition]:
    partitions = NativeGraph(network.model(), in_float=True).partitions
    return [each for each in partitions if isinstance(each, KernelPartition)]


def _find_gates(layers: Sequence[WeightedNode], shapes: Shapes) -> list[WeightedNode]:
    """Returns the layers of squeeze-excite gates: convolutions on one pixel, that come before some on many."""
    convolutions = [layer for layer in layers if layer.is_convolution]
    is_pooled = [math.prod(shapes[layer.output][2:]) == 1 for layer in convolutions]
    return [layer for index, layer in enumerate(convolutions) if is_pooled[index] and not all(is_pooled[index:])]


def _is_narrow(layer: WeightedNode) -> bool:
    if not layer.is_convolution or layer.is_depthwise:
        return False
    return layer.input_channels < _MIN_INPUT_CHANNELS or layer.weight[:, 0].size < _MIN_USES


class NativeQuantizer(IntegerQuantizer):
    engine = NATIVE

    def find_mismatch(self, feed: Feed) -> str | None:
        """Describes how a partition on our kernels departs from the same nodes on ONNX Runtime, if one does.

        The kernels do not round the activations for this, so that a fault cannot hide in their noise. Each partition
        gets ONNX Runtime's inputs, since a recognizer's attention can blow the least difference up.
        """
        network = self._quantize(self.layers)
        ours = _kernel_partitions(network)
        names = list({name for each in ours for name in (*each.inputs, *each.outputs)})
        plain = dict(zip(names, load_onnx(network.model(names))(feed), strict=True))
        for partition in ours:
            try:
                outputs = partition.run([plain[name] for name in partition.inputs], thread_count())
            except ValueError as error:
                return str(error)
            for name, output in zip(partition.outputs, outputs, strict=True):
                if squared_error([plain[name]], [output]).value > MAX_FLOAT_ERROR**2:
                    return f"its tensor {name} differs, even in float"
        return None

    def _plan_kernels(self, recipe: Recipe, layers: list[WeightedNode]) -> KernelPlan:
        dense = [layer for layer in layers if layer.groups == 1 and layer_axes(layer) and not layer.is_widely_shared]
        if not recipe.include:
            delicate = [*_find_gates(dense, self._shapes), *filter(_is_narrow, dense)]
            matmuls = [layer for layer in dense if not layer.is_convolution]
            matmuls.sort(key=lambda layer: -count_multiply_adds(layer, self._shapes))
            self._delicate = {layer.name for layer in delicate}
            dense = [layer for layer in dense if layer not in (*delicate, *matmuls[_MAX_MATMULS:])]
        return KernelPlan(self._network, self._shapes, standalone=dense)

    def _solve(self, recipe: Recipe) -> None:
        solved = calibrate_per_pixel(self._network, self._plan.layers, self._feeds, recipe)
        self._solved = {name: layer for name, (layer, _) in solved.items()}
        self._balances = {name: balance for name, (_, balance) in solved.items()}

    def _has_static_input(self, layer: WeightedNode) -> bool:
        return False

    def _rewrite(self, plan: KernelPlan) -> Network:
        network = self._network.copy()
        writer = GraphWriter(network)
        layers = {layer.output: layer for layer in plan.layers}
        for node in network.nodes:
            if layer := layers.get(node.output[0]):
                solved = self._solved[layer.name]
                codes = layer.reshape_to_weight(solved.codes)
                scales = _along(solved.scales, layer.output_axis, codes.ndim)
                input_factors = _along(1 / self._balances[layer.name].factors, 1 - layer.output_axis, codes.ndim)
                node.input[WEIGHT] = writer.store_weight(node.input[WEIGHT], codes, scales, input_factors)
                if node.op_type != "MatMul":
                    network.set_operand(node, BIAS, solved.bias)
            writer.nodes.append(node)
        store_input_means(network, {layer.output: self._balances[layer.name].means for layer in plan.layers})
        return writer.finish()


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return np.expand_dims(vector, [each for each in range(rank) if each != axis])
