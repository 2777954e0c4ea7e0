"""Quantization of an ONNX graph: integer kernels where they pay, and integer storage for the other weights.

To promote a layer is to leave it in float or, in a model of a pipeline (a stage), to store its weight in 16 bits. A
layer's harm is the output error that it causes. Its worth is its share of the time and the size that quantization
saves.
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx

from ...calibration.static.calibrate import calibrate
from ...calibration.static.sensitivity import find_harmful_layers, measure_sensitivity, sort_by_harm
from ...engines.engine import ONNX_RUNTIME, IntegerEngine
from ...graphs.files import STEM, GraphFiles
from ...graphs.kernel_plan import KernelPlan, Shapes, count_multiply_adds
from ...graphs.layers import WEIGHT, GraphWeight, WeightedNode, find_weights
from ...graphs.network import Network
from ...graphs.qdq import ActivationQuantization, GraphWriter, IntegerLayer, QdqWriter, input_key
from ...graphs.sessions import Feeds, LoadedGraph
from ...manifest import GraphLayer
from ...numerics.weight import quantize_symmetric
from ...recipe import Recipe, find_excluded_layers
from .solution import GraphQuantizer, LayerRanking

_KERNEL_BITS = 8
_MIN_STORED_WEIGHTS = 256
MIN_WORK_TO_PLAN = 5e6  # in multiply-adds. Below this, counts predict little, so all layers get integer kernels.
_WORTH_OF_SIZE = 0.2  # the weight of size in a layer's worth. Speed has the rest.
# A layer is harmful if its share of the error exceeds this many times its worth.
_HARMFUL_RATIO = 4
_HARMFUL_RATIO_IN_STAGE = 2
_SHARE_IN_FLOAT = 0.04  # of all weights, which may be promoted for their harm alone, before any search
_PROMOTED_BITS_IN_STAGE = 16


def _is_too_small_to_store(weight: GraphWeight) -> bool:
    return weight.values.size < _MIN_STORED_WEIGHTS or (weight.layer is not None and weight.layer.is_depthwise)


class IntegerQuantizer(GraphQuantizer):
    """Quantization of an ONNX graph. `feeds` give the calibration inputs, and without any it is weight-only."""

    engine: IntegerEngine = ONNX_RUNTIME

    def __init__(
        self, network: Network, shapes: Shapes, recipe: Recipe, bits: int, feeds: Feeds, is_stage: bool
    ) -> None:
        super().__init__()
        self.makes_discrete_choices = network.makes_discrete_choices
        self.promoted_bits = _PROMOTED_BITS_IN_STAGE if is_stage and feeds else None
        self._network = network
        self._shapes = shapes
        self._delicate: Collection[str] = ()
        self._feeds = feeds
        self._harmful_ratio = _HARMFUL_RATIO_IN_STAGE if is_stage else _HARMFUL_RATIO
        self._weights = find_weights(network)
        self._plan = KernelPlan(network, shapes={})
        self._solved: dict[str, IntegerLayer] = {}
        self._activations: dict[str, ActivationQuantization] = {}

        self.float_layers = find_excluded_layers(
            {name: (name, each.operator) for name, each in self._weights.items()}, recipe
        )
        for name, weight in self._weights.items():
            if weight.values.dtype != np.float32:
                self.float_layers[name] = f"it is {weight.values.dtype}, not float32"
        chosen = {name: weight for name, weight in self._weights.items() if name not in self.float_layers}
        layers = [weight.layer for weight in chosen.values() if weight.layer]
        if feeds and layers:
            self._calibrate(recipe, layers)
        for name in chosen:
            if name not in self.layers:
                self._store_without_kernel(name, _PROMOTED_BITS_IN_STAGE if name in self._delicate else bits)
        self.layers = {name: self.layers[name] for name in chosen if name in self.layers}  # in the model's order

    def _store_without_kernel(self, name: str, bits: int) -> None:
        """Stores a weight as integers for a float kernel. With calibration, a tiny or depthwise weight stays float."""
        weight = self._weights[name]
        if self._feeds and _is_too_small_to_store(weight):
            self.float_layers[name] = "int8 would make it no faster, and its weights are few"
        else:
            self._store(name, GraphLayer(operator=weight.operator, bits=bits), weight.values, weight.axis)

    def _calibrate(self, recipe: Recipe, layers: list[WeightedNode]) -> None:
        """Plans which of the `layers` get integer kernels, and solves their weights and activation ranges."""
        self._plan = self._plan_kernels(recipe, layers)
        if not self._plan.layers:
            self.notes.append("No layer is large enough to run faster in int8, so only the weights are stored as int8.")
            return

        self._solve(recipe)
        for layer in self._plan.layers:
            is_static = self._has_static_input(layer)
            self.layers[layer.name] = GraphLayer(
                operator=layer.node.op_type, bits=_KERNEL_BITS, activations="static" if is_static else "dynamic"
            )
            self.errors[layer.name] = self._solved[layer.name].error
            self.notes += [f"{layer.name}: {note}" for note in self._solved[layer.name].notes]

    def _plan_kernels(self, recipe: Recipe, layers: list[WeightedNode]) -> KernelPlan:
        work = sum(count_multiply_adds(layer, self._shapes) for layer in layers)
        forces_all_layers = bool(recipe.include) or work < MIN_WORK_TO_PLAN
        return KernelPlan.fastest(self._network, layers, self._shapes, forces_all_layers)

    def _solve(self, recipe: Recipe) -> None:
        self._solved, self._activations = calibrate(self._plan, self._feeds, recipe)

    def _has_static_input(self, layer: WeightedNode) -> bool:
        return self._activations[input_key(layer)].grid is not None

    def _rewrite(self, plan: KernelPlan) -> Network:
        """Returns a copy of the graph in which the plan's layers run in integers."""
        return QdqWriter(plan, self._solved, self._activations).rewrite()

    def _quantize(self, names: Collection[str], promoted_bits: int | None = None) -> Network:
        """Returns the graph with the named layers quantized. The others get `promoted_bits`, or stay in float."""
        stored = {name: self.stored[name] for name in names if name in self.stored}
        for name in self.layers:
            if promoted_bits and name not in names:
                stored[name] = quantize_symmetric(self._weights[name].values, promoted_bits, self._weights[name].axis)
        network = self._rewrite(self._plan.only(names))
        writer = GraphWriter(network)
        by_output = {}
        for name, integers in stored.items():
            weight = self._weights[name]
            if weight.layer:
                by_output[weight.layer.output] = integers
            else:  # it is dequantized ahead of all the nodes that read it, which may be in subgraphs
                del network.constants[weight.constant]
                writer.store_weight(weight.constant, *integers, output=weight.constant)
        for node in network.nodes:
            if node.output[0] in by_output:
                node.input[WEIGHT] = writer.store_weight(node.input[WEIGHT], *by_output[node.output[0]])
            writer.nodes.append(node)
        return writer.finish()

    def _build_model(self, names: Collection[str]) -> onnx.ModelProto:
        network = self._quantize(names, self.promoted_bits)
        network.share_equal_weights()
        return network.model()

    def _count_worth(self) -> dict[str, float]:
        """Returns each layer's share of what quantization saves, in time and in size."""
        of_speed = self._plan.shares_of_gain()
        sizes = {name: self._weights[name].values.size for name in self.layers}
        all_sizes = sum(sizes.values())
        return {
            name: (1 - _WORTH_OF_SIZE) * of_speed.get(name, 0) + _WORTH_OF_SIZE * size / all_sizes
            for name, size in sizes.items()
        }

    def _measure_harm(self, names: Sequence[str]) -> dict[str, float]:
        """Returns the output error that each layer causes. Where none is measured, its weight's error stands in."""
        measured = measure_sensitivity(
            self._network, names, lambda name: self._quantize([name]), self._feeds, self.engine
        )
        return {name: harm or self.errors[name] ** 2 for name, harm in measured.items()}

    def _take_small_layers(self, names: Iterable[str]) -> list[str]:
        """Returns as many of these layers, in their order, as can go to float without the file growing much."""
        room = _SHARE_IN_FLOAT * sum(self._weights[name].values.size for name in self.layers)
        chosen = []
        for name in names:
            weight = self._weights[name]
            if _is_too_small_to_store(weight) or weight.values.size <= room:
                chosen.append(name)
                room -= weight.values.size
        return chosen

    def rank_layers(self) -> LayerRanking:
        """Ranks the layers for promotion, with the small harmful layers first.

        A large harmful layer loses its integer kernel here but keeps its int8 weight, since mostly its activations do
        the harm.
        """
        worth = self._count_worth()
        if not self._feeds:
            return self._rank_by_error(worth)
        harm = self._measure_harm(list(self.layers))
        harmful = find_harmful_layers(harm, worth, self._harmful_ratio)
        promoted = self._take_small_layers(harmful)
        large_kernels = [name for name in harmful if name not in promoted and name not in self.stored]
        self._plan = self._plan.without(large_kernels)
        for name in large_kernels:
            self._store_without_kernel(name, _KERNEL_BITS)
        harm |= self._measure_harm(large_kernels)
        worth = self._count_worth()
        order = sort_by_harm(harm, worth)
        return LayerRanking(promoted + [name for name in order if name not in promoted], harm, worth, len(promoted))

    def write(self, folder: Path, names: Collection[str]) -> GraphFiles:
        path = folder / f"{STEM}.onnx"
        onnx.save(self._build_model(names), path)
        return GraphFiles(path)

    def load(self, names: Collection[str]) -> LoadedGraph:
        return self.engine.load_model(self._build_model(names))
