"""Quantization of an ONNX graph: integer kernels where they pay, and integer storage for the other weights."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ...algorithms.error import relative_error
from ...calibration.static import sensitivity
from ...calibration.static.calibrate import calibrate
from ...calibration.static.statistics import Feeds, shapes_of
from ...engines.engine import IntegerEngine
from ...graphs import profit, qdq
from ...graphs.files import STEM, GraphFiles
from ...graphs.kernel_plan import KernelPlan
from ...graphs.layers import WEIGHT, WeightedNode, layers_of
from ...graphs.network import Network
from ...graphs.other_weights import other_weights
from ...graphs.sessions import LoadedGraph
from ...graphs.weight_only import Rounded, round_weight
from ...graphs.writer import Writer
from ...manifest import GraphLayer
from ...recipe import Recipe
from ..patterns import select
from .quantizer import GraphQuantizer, Ranking

_KERNEL_BITS = 8
_FEWEST_STORED_WEIGHTS = 256
_WORTH_OF_SIZE = 0.2  # the share of the whole gain that is size, and not speed
_GOOD_SAVING = 0.4  # of a model's multiply-adds: nearly what its layers would save if conversions cost nothing
# A layer is promoted if its share of the error is this many times its share of the gain.
_HARMFUL_RATIO = 4
_HARMFUL_RATIO_IN_STAGE = 2
_SHARE_IN_FLOAT = 0.04  # of the weights, that may be promoted without a search asking for it
_PROMOTED_BITS_IN_STAGE = 16


@dataclass(frozen=True)
class _Weight:
    """A constant of the graph, with its outputs along `axis`. Only a `layer` can get an integer kernel."""

    constant: str
    values: np.ndarray
    operator: str
    axis: int
    layer: WeightedNode | None = None

    @property
    def is_too_small_to_store(self) -> bool:
        is_depthwise = self.layer is not None and self.layer.is_depthwise
        return is_depthwise or self.values.size < _FEWEST_STORED_WEIGHTS

    def rounded(self, name: str, bits: int) -> Rounded:
        return round_weight(name, self.values, bits, self.axis)


def _weights_of(network: Network) -> dict[str, _Weight]:
    weights = {}
    for layer in layers_of(network):
        constant = layer.node.input[WEIGHT]
        weights[layer.name] = _Weight(constant, layer.weight, layer.node.op_type, layer.output_axis, layer)
    for each in other_weights(network):
        weights[each.name] = _Weight(each.constant, network.constants[each.constant], each.operator, each.axis)
    return weights


def _least_worth_first(harm: Mapping[str, float], worth: Mapping[str, float]) -> list[str]:
    return sorted(harm, key=lambda name: -harm[name] / worth[name])


class IntegerQuantizer(GraphQuantizer):
    """Without `feeds` it only stores weights as integers. A pipeline's stage promotes layers to 16 bits."""

    def __init__(
        self, engine: IntegerEngine, network: Network, recipe: Recipe, bits: int, feeds: Feeds, is_stage: bool
    ) -> None:
        self._engine = engine
        self._network = network
        self._feeds = feeds
        self.selects = sensitivity.selects(network)
        self._is_stage = is_stage and bool(feeds)
        self._weights = _weights_of(network)
        self._plan = KernelPlan(network, shapes={})
        self._calibrated = qdq.Calibrated()
        self._stored: dict[str, Rounded] = {}
        self.layers = {}
        self.errors = {}
        self.notes = []

        self.float_layers = select({name: (name, each.operator) for name, each in self._weights.items()}, recipe)
        for name, weight in self._weights.items():
            if weight.values.dtype != np.float32:
                self.float_layers[name] = f"it is {weight.values.dtype}, not float32"
        chosen = {name: weight for name, weight in self._weights.items() if name not in self.float_layers}
        layers = [weight.layer for weight in chosen.values() if weight.layer]
        if feeds and layers:
            self._calibrate(recipe, layers)
        for name, weight in chosen.items():
            if name not in self.layers:
                self._store(name, weight, bits)
        self.layers = {name: self.layers[name] for name in chosen if name in self.layers}  # in the model's order

    def _store(self, name: str, weight: _Weight, bits: int) -> None:
        if self._feeds and weight.is_too_small_to_store:
            self.float_layers[name] = "int8 would make it no faster, and its weights are few"
            return
        self._stored[name] = weight.rounded(name, bits)
        self.layers[name] = GraphLayer(operator=weight.operator, bits=bits)
        self.errors[name] = relative_error(weight.values, self._stored[name].values(), None)

    def _calibrate(self, recipe: Recipe, layers: list[WeightedNode]) -> None:
        shapes = shapes_of(self._network, self._feeds[0]())
        takes_all = bool(recipe.include) or profit.is_too_small_to_judge(layers, shapes)
        self._plan = self._engine.plan_kernels(self._network, layers, shapes, takes_all)
        if not self._plan.layers:
            self.notes.append("No layer is large enough to run faster in int8, so only the weights are stored as int8.")
            return

        self._calibrated, solved = calibrate(self._plan, self._feeds, recipe)
        work = sum(profit.multiply_adds(layer, shapes) for layer in layers)
        self.is_much_faster = takes_all or self._plan.gain() >= _GOOD_SAVING * work
        for each in solved:
            layer = each.layer
            is_dynamic = not layer.is_convolution and self._calibrated.matmul_inputs[layer.input].grid is None
            self.layers[layer.name] = GraphLayer(
                operator=layer.node.op_type, bits=_KERNEL_BITS, activations="dynamic" if is_dynamic else "static"
            )
            self.errors[layer.name] = each.error
            self.notes += [f"{layer.name}: {note}" for note in each.notes]

    def promoted_form(self, name: str) -> GraphLayer | None:
        if not self._is_stage:
            return None
        return GraphLayer(operator=self.layers[name].operator, bits=_PROMOTED_BITS_IN_STAGE)

    def _quantized(self, names: Collection[str], widened: Iterable[str] = ()) -> Network:
        stored = {name: self._stored[name] for name in names if name in self._stored}
        stored |= {name: self._weights[name].rounded(name, _PROMOTED_BITS_IN_STAGE) for name in widened}
        network = qdq.with_integers(self._plan.only(names), self._calibrated)
        writer = Writer(network)
        by_output = {}
        for name, rounded in stored.items():
            weight = self._weights[name]
            if weight.layer:
                by_output[weight.layer.output] = rounded
            else:
                writer.store_constant(weight.constant, rounded.codes, rounded.scales)
        for node in network.nodes:
            if node.output[0] in by_output:
                writer.store_weight(node, by_output[node.output[0]].codes, by_output[node.output[0]].scales)
            writer.keep(node)
        return writer.finish()

    def _model(self, names: Collection[str]) -> onnx.ModelProto:
        promoted = [name for name in self.layers if name not in names]
        network = self._quantized(names, promoted if self._is_stage else ())
        network.share_equal_weights()
        return network.model()

    def _worth(self) -> dict[str, float]:
        """Each layer's share of the gain, in speed and in size."""
        of_speed = self._plan.shares_of_gain()
        sizes = {name: self._weights[name].values.size for name in self.layers}
        all_sizes = sum(sizes.values())
        return {
            name: (1 - _WORTH_OF_SIZE) * of_speed.get(name, 0) + _WORTH_OF_SIZE * size / all_sizes
            for name, size in sizes.items()
        }

    def _harm(self, names: Sequence[str]) -> dict[str, float]:
        """Where it cannot be measured, the weight's own error stands for it."""
        measured = sensitivity.measure(self._network, names, lambda name: self._quantized([name]), self._feeds)
        return {name: harm or self.errors[name] ** 2 for name, harm in measured.items()}

    def _small_ones(self, names: Iterable[str]) -> list[str]:
        """As many of these, in their order, as can go to float without the result growing much."""
        room = _SHARE_IN_FLOAT * sum(self._weights[name].values.size for name in self.layers)
        chosen = []
        for name in names:
            weight = self._weights[name]
            if weight.is_too_small_to_store or weight.values.size <= room:
                chosen.append(name)
                room -= weight.values.size
        return chosen

    def _drop_kernels(self, names: Collection[str]) -> None:
        """These layers compute in float from now on, and keep their int8 storage."""
        self._plan = self._plan.without(names)
        for name in names:
            self._store(name, self._weights[name], _KERNEL_BITS)

    def ranking(self) -> Ranking:
        """Mostly it is the activations that do the harm, so a large layer that is harmful loses only its kernel."""
        if not self._feeds:
            return self._ranked_by_error(self._worth())
        harm = self._harm(list(self.layers))
        ratio = _HARMFUL_RATIO_IN_STAGE if self._is_stage else _HARMFUL_RATIO
        worth = self._worth()
        harmful = sensitivity.not_worth_it(_least_worth_first(harm, worth), harm, worth, ratio)
        promoted = self._small_ones(harmful)
        large_kernels = [name for name in harmful if name not in promoted and name not in self._stored]
        self._drop_kernels(large_kernels)
        harm |= self._harm(large_kernels)
        order = _least_worth_first(harm, self._worth() if large_kernels else worth)
        return Ranking(promoted + [name for name in order if name not in promoted], len(promoted))

    def write(self, folder: Path, names: Collection[str]) -> GraphFiles:
        path = folder / f"{STEM}.onnx"
        onnx.save(self._model(names), path)
        return GraphFiles(path)

    def runtime(self, names: Collection[str]) -> LoadedGraph:
        return self._engine.load_model(self._model(names))
