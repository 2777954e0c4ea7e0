"""Calibrates the integer parts of a graph. One pass over the samples finds the factors, and the next all the rest."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ... import plugins
from ...graphs.equalization import ClipLimits, channel_groups, limits_of
from ...graphs.kernel_plan import KernelPlan
from ...graphs.layers import WeightedNode
from ...graphs.qdq import ActivationQuantization, Calibrated
from ...graphs.steps import CHANNEL_AXIS, size_of
from ...recipe import Recipe, algorithms
from ..moments import gram_bytes
from ..ranges import Range
from .equalizing import group_factors, matmul_factors
from .solving import SolvedLayer, solve_layer
from .statistics import ChannelSizes, Feeds, LayerInput, gram_width, watch

_DRAWN_PER_TENSOR = 1 << 18  # over all samples
_FEWEST_DRAWN = 1 << 12


class GraphCalibration(NamedTuple):
    calibrated: Calibrated
    solved: list[SolvedLayer]


@dataclass
class _Activation:
    """A tensor that is to be rounded, and what is known of it so far. A dynamic one needs no range."""

    tensor: str
    shape: tuple[int, ...]
    axis: int
    limits: ClipLimits
    is_dynamic: bool = False
    factors: np.ndarray | None = None

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    @property
    def broadcast_factors(self) -> np.ndarray | None:
        axes_after = len(self.shape) - 1 - self.axis
        return None if self.factors is None else self.factors.reshape(-1, *[1] * axes_after)


Activations = Mapping[str, _Activation]


def _of_steps(plan: KernelPlan) -> Activations:
    activations = {}
    for name in dict.fromkeys(name for step in plan.steps for name in (*step.inputs, step.output)):
        limits = limits_of(plan.network, plan.steps, name)
        activations[name] = _Activation(name, plan.shapes[name], CHANNEL_AXIS, limits)
    return activations


def _of_matmuls(plan: KernelPlan, recipe: Recipe) -> Activations:
    """A sequence's few outlying tokens carry much of its meaning, and no fixed range suits both them and the rest."""
    shapes = plan.shapes
    batch_size = max((shapes[each.name][0] for each in plan.network.inputs if shapes.get(each.name)), default=1)
    activations = {}
    for layer in plan.matmuls:
        shape = shapes[layer.input]
        reads_sequence = size_of(layer.input, shapes) > batch_size * shape[-1]
        is_dynamic = reads_sequence and not recipe.static_activations
        activations[layer.input] = _Activation(layer.input, shape, len(shape) - 1, ClipLimits(), is_dynamic)
    return activations


def _passes(layers: Sequence[WeightedNode], budget: int) -> Iterator[list[WeightedNode]]:
    """As many layers at a time as have room for their Gram matrices."""
    chosen: list[WeightedNode] = []
    for layer in layers:
        if chosen and sum(gram_bytes(gram_width(each)) for each in (*chosen, layer)) > budget:
            yield chosen
            chosen = []
        chosen.append(layer)
    yield chosen


class _Calibrator:
    def __init__(self, plan: KernelPlan, feeds: Feeds, recipe: Recipe) -> None:
        self._plan = plan
        self._feeds = feeds
        self._recipe = recipe
        self._chain = algorithms(recipe)
        self._of_steps = _of_steps(plan)
        self._of_matmuls = _of_matmuls(plan, recipe)

    def _input_of(self, layer: WeightedNode) -> _Activation:
        return (self._of_steps if layer.is_convolution else self._of_matmuls)[layer.input]

    def equalize(self) -> None:
        if not any(algorithm.rescale for algorithm in self._chain):
            return
        of_steps = {name: ChannelSizes(each.channels, each.axis, each.limits) for name, each in self._of_steps.items()}
        of_matmuls = {name: ChannelSizes(each.channels, each.axis) for name, each in self._of_matmuls.items()}
        for values in watch(self._plan.network, [*of_steps, *of_matmuls], self._feeds, "Comparing channels"):
            for name, sizes in (*of_steps.items(), *of_matmuls.items()):
                sizes.add(name, values[name])
            values.clear()

        # A shared weight must get the same integers for each of its inputs.
        unscaled = {layer.input for layer in self._plan.layers if layer.is_widely_shared}
        for group in channel_groups(self._plan.steps, {name: each.channels for name, each in self._of_steps.items()}):
            by_tensor = group_factors(group, of_steps)
            for name, factors in by_tensor.items() if unscaled.isdisjoint(by_tensor) else ():
                self._of_steps[name].factors = factors
        for name, each in self._of_matmuls.items():
            readers = [layer for layer in self._plan.matmuls if layer.input == name]
            each.factors = None if name in unscaled else matmul_factors(readers, of_matmuls[name], self._chain)

    def _ranges(self, activations: Activations) -> dict[str, Range]:
        drawn = max(_FEWEST_DRAWN, _DRAWN_PER_TENSOR // len(self._feeds))
        static = [each for each in activations.values() if not each.is_dynamic]
        return {each.tensor: Range(each.tensor, each.limits, each.broadcast_factors, drawn) for each in static}

    def _roundings(self, activations: Activations, ranges: Mapping[str, Range]) -> dict[str, ActivationQuantization]:
        observer = plugins.lookup("observers", self._recipe.observer)
        return {
            name: ActivationQuantization(
                None if each.is_dynamic else ranges[name].grid(observer), each.broadcast_factors
            )
            for name, each in activations.items()
        }

    def solve(self) -> GraphCalibration:
        step_ranges = self._ranges(self._of_steps)
        matmul_ranges = self._ranges(self._of_matmuls)
        unmeasured = [*step_ranges.items(), *matmul_ranges.items()]
        solved = []
        for chosen in _passes(self._plan.layers, self._recipe.memory_budget):
            inputs = [LayerInput(layer, len(self._feeds), self._recipe.seed) for layer in chosen]
            tensors = [*(layer.input for layer in chosen), *(name for name, _ in unmeasured)]
            for values in watch(self._plan.network, tensors, self._feeds, "Calibrating"):
                for name, tensor_range in unmeasured:
                    tensor_range.add(values[name])
                for input in inputs:
                    input.add(values[input.layer.input])
                values.clear()
            unmeasured = []
            while inputs:  # each Gram matrix is freed once it has been used
                input = inputs.pop(0)
                solved.append(solve_layer(input, self._input_of(input.layer).factors, self._chain))

        calibrated = Calibrated(
            layers={each.layer.name: each.integers for each in solved},
            tensors=self._roundings(self._of_steps, step_ranges),
            matmul_inputs=self._roundings(self._of_matmuls, matmul_ranges),
        )
        return GraphCalibration(calibrated, solved)


def calibrate(plan: KernelPlan, feeds: Feeds, recipe: Recipe) -> GraphCalibration:
    """It holds for any part of the plan too."""
    calibrator = _Calibrator(plan, feeds, recipe)
    calibrator.equalize()
    return calibrator.solve()
