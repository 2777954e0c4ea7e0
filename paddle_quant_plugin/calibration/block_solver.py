"""Calibrates and solves one block, on whichever stream."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..algorithms.chain import find_scales
from ..algorithms.two_sided import two_sided
from ..checkpoints.float_model import FloatModel
from ..kernels.memory import release_unused
from ..manifest import Manifest
from ..nn.convolution import channels_first, window_of
from ..numerics.patches import sample_patches
from ..recipe import Recipe, algorithms
from ..runtime.ranks import Ranks, Work
from . import folding, solving
from .asymmetric import Miss, Targets
from .block_tensors import BlockTensors
from .moments import Moments, gram_bytes, patches_per_batch
from .parts import Part
from .static_steps import StaticSteps
from .stream import BlockWeights, CalibrationBlock, SharedInput, Stream, mean_relative_error
from .survey import OUTSIDE

_MOST_AIMED_INPUTS = 8

Matrices = dict[str, np.ndarray]  # [inputs, outputs], by layer


@dataclass(frozen=True)
class Calibration:
    """What all blocks of a run share. Of all `sample_count` samples, the stream holds every `ranks.size`th.

    A run `keeps_float_copies` so that a budget can promote some layers, and `finds_sensitivities` to rank them.
    Aimed layers that have `gradients`, the moments of those at their outputs, are rounded for the model's answer.
    """

    float_model: FloatModel
    recipe: Recipe
    manifest: Manifest
    stream: Stream
    ranks: Ranks
    sample_count: int
    keeps_float_copies: bool
    finds_sensitivities: bool
    gradients: Mapping[str, Moments]


class _Search(NamedTuple):
    scales: np.ndarray
    notes: list[str]


class BlockSolver:
    """Layers go by their paths in the block."""

    def __init__(self, calibration: Calibration, block: CalibrationBlock) -> None:
        self.block = block
        self._calibration = calibration
        self._recipe = calibration.recipe
        self._stream = calibration.stream
        self._ranks = calibration.ranks
        self._chain = algorithms(calibration.recipe)
        self._tensors = BlockTensors(calibration.float_model, calibration.manifest, block, calibration.stream.kv_heads)
        self._specs = self._tensors.specs
        self._untied = self._tensors.untied
        self._has_static_cache = calibration.manifest.kv_cache.get(block.attention or "") == "static"
        self._static = StaticSteps(
            self._stream, block, self._specs, self._recipe.observer, self._ranks, calibration.sample_count
        )

    @property
    def has_work(self) -> bool:
        return bool(self._specs) or self._has_static_cache

    @property
    def can_aim(self) -> bool:
        """Aiming takes a pass for each input, which a mixture of experts has too many of."""
        are_linear = all(spec.kind == "linear" for spec in self._specs.values())
        inputs = self._inputs_to_solve()
        is_small_block = self.block.name != OUTSIDE and 0 < len(inputs) <= _MOST_AIMED_INPUTS
        return are_linear and is_small_block and all(input.is_read_once for input in inputs)

    def solve(self, targets: Targets | None = None) -> Part:
        """With `targets`, its layers are solved in turn, each for what the float model computed."""
        if targets is None:
            for inputs in self._passes():
                self._solve_inputs(inputs, BlockWeights())
            self._tensors.steps = self._static.of_inputs(self.block.inputs, self._tensors.in_float())
            self._find_cache_steps()
        else:
            self._solve_in_turn(targets)

        part = self._tensors.part(self._calibration.keeps_float_copies)
        if self._calibration.finds_sensitivities and self._ranks.rank == 0:
            part.sensitivities = self._sensitivities(part)
        self._tensors.release()
        return part

    def advance_float(self, aims: bool) -> Targets | None:
        """Takes the float stream past the block. If it `aims`, it keeps what `solve` needs for that."""
        targets = Targets(self._stream, self.block, self._inputs_to_solve() if aims else ())
        return targets if aims else None

    def advance(self, part: Part) -> None:
        """Hands the next block this one's quantized output."""
        self._stream.advance(self.block, self._tensors.as_stored(part, self._untied))
        release_unused()

    def _solve_in_turn(self, targets: Targets) -> None:
        for input in self.block.inputs:
            if input is self.block.mlp_input:  # the attention is final, so no later pass need repeat it
                self._find_cache_steps()
                self._advance_to_mlp()
            if self._by_format(input):
                self._solve_inputs([input], self._tensors.so_far(), targets)
            self._tensors.steps |= self._static.of_inputs([input], self._tensors.so_far(before=input))

    def _advance_to_mlp(self) -> None:
        part = self._tensors.part(self._calibration.keeps_float_copies)
        self._stream.advance_to_mlp(self.block, self._tensors.as_stored(part, self._tensors.solved))

    def _find_cache_steps(self) -> None:
        if self._has_static_cache:
            self._tensors.steps |= self._static.of_cache(self._tensors.in_float())

    def _name_of(self, input: SharedInput) -> str:
        """For messages."""
        return self._tensors.full_path(input.readers[0])

    def _by_format(self, input: SharedInput) -> list[list[str]]:
        """The input's readers that are to be solved, in groups of one format, the narrowest first."""
        layers = [layer for layer in input.readers if layer in self._untied]
        formats = dict.fromkeys(self._specs[layer].format for layer in layers)
        return [
            [layer for layer in layers if self._specs[layer].format == format]
            for format in sorted(formats, key=lambda format: format.bits)
        ]

    def _width(self, input: SharedInput) -> int:
        return self._specs[self._by_format(input)[0][0]].inputs

    def _inputs_to_solve(self) -> list[SharedInput]:
        return list(filter(self._by_format, self.block.inputs))

    def _solve_inputs(
        self, inputs: Sequence[SharedInput], weights: BlockWeights, targets: Targets | None = None
    ) -> None:
        moments = {input: Moments(self._name_of(input), self._width(input)) for input in inputs}
        readers = [layer for input in inputs for layer in input.readers if layer in self._untied]
        matrices = {layer: self._tensors.float_matrix(layer) for layer in readers}
        if targets is None:
            self._gather(moments, weights)
        else:
            (input,) = inputs
            matrices = self._aimed(input, moments[input], weights, targets, matrices)

        self._fold_scales([input for input in inputs if self._takes_scales(input)], moments, matrices)
        solve = self._solve_together if targets is None else self._solve_aimed
        solves = [
            Work(self._weight_count(layers), partial(solve, layers, matrices, moments[input]))
            for input in inputs
            for layers in self._by_format(input)
        ]
        for solutions in self._ranks.share(solves):
            self._tensors.solved |= solutions

    def _aimed(
        self, input: SharedInput, moments: Moments, weights: BlockWeights, targets: Targets, matrices: Matrices
    ) -> Matrices:
        """It gathers the moments on the way."""
        spec = self._specs[next(iter(matrices))]
        miss = Miss(input, moments, targets, spec.inputs if input.sum_reader is None else spec.outputs)
        for batch, observation in enumerate(self._stream.observe(self.block, weights, [input])):
            miss.add(batch, observation)
        moments.finish(self._ranks)
        miss.finish(self._ranks)
        return dict(zip(matrices, miss.aimed(list(matrices.values())), strict=True))

    def _weight_count(self, layers: Sequence[str]) -> int:
        return sum(self._specs[layer].inputs * self._specs[layer].outputs for layer in layers)

    def _solve_together(self, layers: Sequence[str], matrices: Matrices, moments: Moments) -> dict[str, solving.Solved]:
        own = {layer: matrices[layer] for layer in layers}
        return solving.solve_together(self._chain, own, self._specs[layers[0]], moments)

    def _solve_aimed(self, layers: Sequence[str], matrices: Matrices, moments: Moments) -> dict[str, solving.Solved]:
        """No scale has been folded into their outputs yet, so the float model's gradients hold there."""
        gradients = {layer: self._calibration.gradients.get(self._tensors.full_path(layer)) for layer in layers}
        if not any(gradients.values()):
            return self._solve_together(layers, matrices, moments)
        solved: dict[str, solving.Solved] = {}
        for layer, own in gradients.items():
            chain = [*self._chain, two_sided(own.gram, own.tokens)] if own else self._chain
            solved |= solving.solve_together(chain, {layer: matrices[layer]}, self._specs[layer], moments)
        return solved

    def _takes_scales(self, input: SharedInput) -> bool:
        return input.producer is not None and any(algorithm.rescale for algorithm in self._chain)

    def _passes(self) -> Iterator[list[SharedInput]]:
        """As many inputs at a time as have room for their Gram matrices. A fold changes weights, so all come first."""
        budget = self._ranks.broadcast(self._recipe.memory_budget)
        to_solve = self._inputs_to_solve()
        inputs = list(filter(self._takes_scales, to_solve))
        room = budget - sum(gram_bytes(self._width(input)) for input in inputs)
        for input in itertools.filterfalse(self._takes_scales, to_solve):
            needed = gram_bytes(self._width(input))
            if inputs and needed > room:
                yield inputs
                inputs = []
                room = budget
            inputs.append(input)
            room -= needed
        if inputs:
            yield inputs

    def _gather(self, moments: Mapping[SharedInput, Moments], weights: BlockWeights) -> None:
        generators = {input: np.random.default_rng(self._recipe.seed) for input in moments}
        for observation in self._stream.observe(self.block, weights, list(moments)):
            for input, each in moments.items():
                for values in observation.inputs[input.readers[0]]:
                    each.add(self._rows(input.readers[0], values, generators[input]))
        for each in moments.values():
            each.finish(self._ranks)

    def _rows(self, reader: str, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """What the layer's matrix multiplies."""
        spec = self._specs.get(reader)
        if spec is None or spec.kind != "convolution":
            return values
        layer = self._tensors.layer(reader)
        most = patches_per_batch(self._stream.batch_count)
        return sample_patches(channels_first(layer, values), window_of(layer), most, random)

    def _fold_scales(
        self, inputs: Sequence[SharedInput], moments: Mapping[SharedInput, Moments], matrices: Matrices
    ) -> None:
        """Into the block's tensors, and into the `moments` and `matrices` that are about to be solved."""
        inputs = [input for input in inputs if moments[input].tokens]
        searches = [
            Work(self._width(input) ** 2, partial(self._find_scales, input, moments[input], matrices))
            for input in inputs
        ]
        for input, (scales, notes) in zip(inputs, self._ranks.share(searches), strict=True):
            producer = input.producer
            assert producer
            self._tensors.notes += [f"{self._name_of(input)}: {note}" for note in notes]
            self._tensors.fold(input, scales)
            moments[input].divide_input(scales)
            for layer in matrices.keys() & input.readers:
                matrices[layer] *= scales[:, None]
            if producer.layer in matrices:
                matrices[producer.layer] /= folding.divisors(self._specs[producer.layer].outputs, producer, scales)

    def _find_scales(self, input: SharedInput, moments: Moments, matrices: Matrices) -> _Search:
        assert input.producer
        narrowest = self._by_format(input)[0]
        own = [matrices[layer] for layer in narrowest]
        problem = solving.problem_of(own, self._specs[narrowest[0]], moments, input.producer.sources)
        return _Search(find_scales(self._chain, problem), problem.notes)

    def _sensitivities(self, part: Part) -> dict[str, float]:
        sensitivities: dict[str, float] = {}
        if not self._untied:
            return sensitivities
        exact = self._stream.trial_output(self.block, self._tensors.in_float())
        for layer in self._untied:
            rounded = self._stream.trial_output(self.block, self._tensors.with_only(layer, part))
            error = mean_relative_error(rounded, exact) if rounded.shape == exact.shape else 1.0
            sensitivities[self._tensors.full_path(layer)] = error
        return sensitivities
