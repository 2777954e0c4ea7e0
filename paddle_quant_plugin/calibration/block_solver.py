"""Calibrates and solves one block, on whichever stream."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from paddle.nn import Layer

from ..algorithms.chain import find_scales
from ..algorithms.two_sided import two_sided
from ..checkpoints import encoding
from ..checkpoints.assemble import cache_format, input_step
from ..checkpoints.encoding import Tensors
from ..checkpoints.float_model import FloatModel
from ..checkpoints.manifest import Manifest
from ..kernels.memory import release_unused
from ..kernels.operands import Matrix
from ..nn.convolution import channels_first, window_of
from ..nn.surgery import join_path, relative_path, sublayer
from ..nn.weights import matrix_to_weight, weight_to_matrix
from ..numerics.patches import sample_patches
from ..numerics.weight import QuantizedWeight
from ..recipe import Recipe, algorithms
from ..runtime.ranks import Ranks, Work
from . import folding, solving
from .aiming import Miss, Targets
from .moments import Moments, gram_bytes, patches_per_batch
from .parts import Part
from .static_steps import StaticSteps
from .stream import Block, BlockWeights, Input, Stream, mean_relative_error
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
    """Layers and tensors go by their paths in the block, until they are stored."""

    def __init__(self, calibration: Calibration, block: Block) -> None:
        self.block = block
        self._calibration = calibration
        self._float_model = calibration.float_model
        self._recipe = calibration.recipe
        self._stream = calibration.stream
        self._ranks = calibration.ranks
        self._chain = algorithms(calibration.recipe)
        self._folded: Tensors = {}
        self._solved: dict[str, solving.Solved] = {}
        self._steps: Tensors = {}
        self._search_notes: list[str] = []

        planned = calibration.manifest.layers
        layers = (layer for input in block.inputs for layer in input.readers)
        self._specs = {layer: planned[self._full(layer)] for layer in layers if self._full(layer) in planned}
        self._untied = {layer: spec for layer, spec in self._specs.items() if not spec.tied_to}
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
        is_small_block = self.block.name != OUTSIDE and 0 < len(self._wanted()) <= _MOST_AIMED_INPUTS
        return are_linear and is_small_block and all(input.is_read_once for input in self._wanted())

    def solve(self, targets: Targets | None = None) -> Part:
        """With `targets`, its layers are solved in turn, each for what the float model computed."""
        if targets is None:
            for inputs in self._passes():
                self._solve_inputs(inputs, BlockWeights())
            self._steps = self._static.of_inputs(self.block.inputs, BlockWeights(self._folded))
            self._find_cache_steps()
        else:
            self._solve_in_turn(targets)

        part = self._part()
        if self._calibration.finds_sensitivities and self._ranks.rank == 0:
            part.sensitivities = self._sensitivities(part)
        self._folded = {}
        self._solved = {}
        return part

    def advance_float(self, aims: bool) -> Targets | None:
        """Takes the float stream past the block. If it `aims`, it keeps what `solve` needs for that."""
        targets = Targets(self._stream, self.block, self._wanted() if aims else ())
        return targets if aims else None

    def advance(self, part: Part) -> None:
        """Hands the next block this one's quantized output."""
        self._stream.advance(self.block, self._stored_weights(part, self._untied))
        release_unused()

    def _solve_in_turn(self, targets: Targets) -> None:
        for input in self.block.inputs:
            if input is self.block.mlp_input:  # the attention is final, so no later pass need repeat it
                self._find_cache_steps()
                self._stream.advance_to_mlp(self.block, self._stored_weights(self._part(), self._solved))
            if self._by_format(input):
                self._solve_inputs([input], self._weights_so_far(), targets)
            self._steps |= self._static.of_inputs([input], self._weights_so_far(before=input))

    def _find_cache_steps(self) -> None:
        if self._has_static_cache:
            self._steps |= self._static.of_cache(BlockWeights(self._folded))

    def _stored_weights(self, part: Part, layers: Collection[str]) -> BlockWeights:
        """With `layers` quantized. The stream advances on stored tensors alone, as that of a resumed run must."""
        weights = BlockWeights()
        quantized = {encoding.weight_name(layer) for layer in layers}
        for full_name, tensor in part.tensors.items():
            name = relative_path(full_name, self.block.name)
            if full_name in self._float_model.tensors and name not in quantized:
                weights.arrays[name] = np.asarray(tensor, np.float32)
        for layer in layers:
            self._add_quantized(weights, layer, part)
        if self.block.attention:
            manifest = self._calibration.manifest
            weights.cache = cache_format(
                manifest, self.block.attention, self._stream.kv_heads, part.tensors.__getitem__
            )
        return weights

    def _part(self) -> Part:
        """Of what is solved so far."""
        part = Part(notes=list(self._search_notes))
        for layer in filter(self._solved.__contains__, self._untied):
            float_copy = self._tensor(encoding.weight_name(layer)) if self._calibration.keeps_float_copies else None
            solving.record(part, self._full(layer), self._specs[layer], self._solved[layer], float_copy)
        for name, array in self._folded.items():
            if name.removesuffix(".weight") not in self._solved:
                part.tensors[self._full(name)] = encoding.encode_float(array)
        part.tensors |= self._steps
        return part

    def _weights_so_far(self, before: Input | None = None) -> BlockWeights:
        """The solved layers run on integers, but for the readers of `before`, which still lack any static scale."""
        weights = BlockWeights(dict(self._folded))
        for layer, solved in self._solved.items():
            if before is None or layer not in before.readers:
                self._add_matrix(weights, layer, solved.weight, self._steps)
        return weights

    def _full(self, name: str) -> str:
        return join_path(self.block.name, name)

    def _layer(self, name: str) -> Layer:
        return sublayer(self._float_model.model, self._full(name))

    def _tensor(self, name: str) -> np.ndarray:
        """With any scales folded in."""
        return self._folded[name] if name in self._folded else self._float_model.read(self._full(name))

    def _matrix(self, layer: str) -> np.ndarray:
        """A copy."""
        weight = self._tensor(encoding.weight_name(layer))
        is_shared = encoding.weight_name(layer) in self._folded
        return weight_to_matrix(self._layer(layer), self._specs[layer], weight.copy() if is_shared else weight)

    def _by_format(self, input: Input) -> list[list[str]]:
        """The input's readers that are to be solved, in groups of one format, the narrowest first."""
        layers = [layer for layer in input.readers if layer in self._untied]
        formats = dict.fromkeys(self._specs[layer].format for layer in layers)
        return [
            [layer for layer in layers if self._specs[layer].format == format]
            for format in sorted(formats, key=lambda format: format.bits)
        ]

    def _width(self, input: Input) -> int:
        return self._specs[self._by_format(input)[0][0]].inputs

    def _wanted(self) -> list[Input]:
        return list(filter(self._by_format, self.block.inputs))

    def _solve_inputs(self, inputs: Sequence[Input], weights: BlockWeights, targets: Targets | None = None) -> None:
        moments = {input: Moments(self._full(input.readers[0]), self._width(input)) for input in inputs}
        matrices = {layer: self._matrix(layer) for input in inputs for layer in input.readers if layer in self._untied}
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
            self._solved |= solutions

    def _aimed(
        self, input: Input, moments: Moments, weights: BlockWeights, targets: Targets, matrices: Matrices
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
        gradients = {layer: self._calibration.gradients.get(self._full(layer)) for layer in layers}
        if not any(gradients.values()):
            return self._solve_together(layers, matrices, moments)
        solved: dict[str, solving.Solved] = {}
        for layer, own in gradients.items():
            chain = [*self._chain, two_sided(own.gram, own.tokens)] if own else self._chain
            solved |= solving.solve_together(chain, {layer: matrices[layer]}, self._specs[layer], moments)
        return solved

    def _takes_scales(self, input: Input) -> bool:
        return input.producer is not None and any(algorithm.rescale for algorithm in self._chain)

    def _passes(self) -> Iterator[list[Input]]:
        """As many inputs at a time as have room for their Gram matrices. A fold changes weights, so all come first."""
        budget = self._ranks.broadcast(self._recipe.memory_budget)
        wanted = self._wanted()
        inputs = list(filter(self._takes_scales, wanted))
        room = budget - sum(gram_bytes(self._width(input)) for input in inputs)
        for input in itertools.filterfalse(self._takes_scales, wanted):
            needed = gram_bytes(self._width(input))
            if inputs and needed > room:
                yield inputs
                inputs = []
                room = budget
            inputs.append(input)
            room -= needed
        if inputs:
            yield inputs

    def _gather(self, moments: Mapping[Input, Moments], weights: BlockWeights) -> None:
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
        layer = self._layer(reader)
        most = patches_per_batch(self._stream.batch_count)
        return sample_patches(channels_first(layer, values), window_of(layer), most, random)

    def _fold_scales(self, inputs: Sequence[Input], moments: Mapping[Input, Moments], matrices: Matrices) -> None:
        """Into the block's float tensors, into the `matrices` that are about to be solved, and into solved ones."""
        inputs = [input for input in inputs if moments[input].tokens]
        searches = [
            Work(self._width(input) ** 2, partial(self._find_scales, input, moments[input], matrices))
            for input in inputs
        ]
        for input, (scales, notes) in zip(inputs, self._ranks.share(searches), strict=True):
            producer = input.producer
            assert producer
            self._search_notes += [f"{self._full(input.readers[0])}: {note}" for note in notes]
            for name in folding.folded_names(input.readers, producer):
                if self._full(name) in self._float_model.tensors:
                    self._folded[name] = self._tensor(name)
            folding.fold(self._folded, input.readers, producer, scales)
            moments[input].divide_input(scales)
            for layer in matrices.keys() & input.readers:
                matrices[layer] *= scales[:, None]
            if producer.layer in matrices:
                matrices[producer.layer] /= folding.divisors(self._specs[producer.layer].outputs, producer, scales)
            elif producer.layer in self._solved:
                solved = self._solved[producer.layer]
                solved.weight = folding.fold_into_grid(solved.weight, producer, scales)

    def _find_scales(self, input: Input, moments: Moments, matrices: Matrices) -> _Search:
        assert input.producer
        narrowest = self._by_format(input)[0]
        own = [matrices[layer] for layer in narrowest]
        problem = solving.problem_of(own, self._specs[narrowest[0]], moments, input.producer.sources)
        return _Search(find_scales(self._chain, problem), problem.notes)

    def _add_quantized(self, weights: BlockWeights, layer: str, part: Part) -> None:
        spec = self._specs[layer]
        weight = encoding.decode(self._full(layer), spec, part.tensors.__getitem__)
        if spec.kind == "convolution":
            values = matrix_to_weight(self._layer(layer), spec, weight.dequantize())
            weights.arrays[encoding.weight_name(layer)] = values
        else:
            self._add_matrix(weights, layer, weight, part.tensors)

    def _add_matrix(self, weights: BlockWeights, layer: str, weight: QuantizedWeight, steps: Tensors) -> None:
        spec = self._specs[layer]
        bias_name = join_path(layer, "bias")
        bias = weights.arrays.get(bias_name)
        if bias is None and self._full(bias_name) in self._float_model.tensors:
            bias = self._tensor(bias_name)
        step = input_step(self._full(layer), spec, steps.__getitem__)
        weights.matrices[layer] = Matrix.packed(weight, bias, spec.activations, step, spec.rotated)

    def _sensitivities(self, part: Part) -> dict[str, float]:
        sensitivities: dict[str, float] = {}
        if not self._untied:
            return sensitivities
        exact = self._stream.trial_output(self.block, BlockWeights(self._folded))
        for layer in self._untied:
            weights = BlockWeights(dict(self._folded))
            self._add_quantized(weights, layer, part)
            rounded = self._stream.trial_output(self.block, weights)
            is_comparable = rounded.shape == exact.shape
            sensitivities[self._full(layer)] = mean_relative_error(rounded, exact) if is_comparable else 1.0
        return sensitivities
