"""Calibrates and quantizes one block of a model, usually a transformer block.

A `Stream` holds the samples' activations before the block. The "readers" of an input are the layers that multiply it,
and to "solve" a layer is to choose its integers and scales. An "asymmetric" solve also makes up for the errors of
earlier layers, by comparing with the float model's activations (see asymmetric.py).
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .. import plugins
from ..algorithms.gptq import two_sided_gptq
from ..algorithms.problem import find_scales
from ..checkpoints import encoding
from ..checkpoints.float_model import FloatModel
from ..kernels.memory import release_unused
from ..manifest import Manifest
from ..nn.convolution import convolution_window, to_channels_first
from ..numerics.patches import sample_patches
from ..numerics.rotation import rotate_inputs
from ..recipe import Recipe, algorithms
from ..runtime.ranks import Ranks, Work
from .asymmetric import AsymmetricCorrection, advance_reference
from .folding import output_divisors
from .moments import Moments, gram_bytes, patches_per_batch
from .ranges import MagnitudeHistogram
from .solved_tensors import BlockTensors, SolvedPart, SolvedWeight, make_problem, solve_layers
from .stream import OUTSIDE, BlockWeights, CalibrationBlock, SharedInput, Stream, mean_relative_error

_MAX_ASYMMETRIC_INPUTS = 8

Matrices = dict[str, np.ndarray]  # float weights [inputs, outputs], by layer


@dataclass(frozen=True)
class SolveContext:
    """What all blocks of one quantization job share.

    Attributes:
        sample_count: The number of samples over all ranks. A rank's stream holds every `ranks.size`th of them.
        gradients: The moments of the gradients at some layers' outputs. Under asymmetric calibration, those layers
            are rounded by two-sided GPTQ.
        keeps_float_copies: The float weights are stored too, so that a layer can later get more bits or stay in
            float, to meet the user's limit on loss or size.
        finds_sensitivities: Each layer's effect on its block's output is measured, to rank the layers for that.
    """

    float_model: FloatModel
    recipe: Recipe
    manifest: Manifest
    ranks: Ranks
    sample_count: int
    gradients: Mapping[str, Moments]
    keeps_float_copies: bool
    finds_sensitivities: bool


class BlockSolver:
    """Gathers one block's statistics from a stream and solves its layers. Layer names are relative to the block."""

    def __init__(self, context: SolveContext, stream: Stream, block: CalibrationBlock) -> None:
        self.block = block
        self._context = context
        self._stream = stream
        self._ranks = context.ranks
        self._chain = algorithms(context.recipe)
        self._tensors = BlockTensors(context.float_model, context.manifest, block, stream.kv_heads)
        self._specs = self._tensors.specs
        self._inputs = list(filter(self._group_by_format, block.inputs))  # those with a reader to solve
        self._has_static_cache = context.manifest.kv_cache.get(block.attention or "") == "static"
        self.has_work = bool(self._specs) or self._has_static_cache

    @property
    def supports_asymmetric(self) -> bool:
        """Returns whether this block can be solved asymmetrically.

        That takes one pass over the samples for each input, which is too many in a mixture of experts.
        """
        are_linear = all(spec.kind == "linear" for spec in self._specs.values())
        is_small_block = self.block.name != OUTSIDE and 0 < len(self._inputs) <= _MAX_ASYMMETRIC_INPUTS
        return are_linear and is_small_block and all(input.is_read_once for input in self._inputs)

    def advance_float(self, asymmetric: bool) -> None:
        """Takes the float model's activations past the block, and keeps those that an `asymmetric` solve needs."""
        advance_reference(self._stream, self.block, self._inputs if asymmetric else ())

    def solve(self, asymmetric: bool) -> SolvedPart:
        """Quantizes the block's layers, and measures its static scales. The stream stays before the block."""
        if asymmetric:
            for input in self.block.inputs:
                self._solve_asymmetrically(input)
        else:
            for inputs in self._split_into_passes():
                self._solve_inputs(inputs)
            self._measure_input_scales(self.block.inputs, self._tensors.float_weights())
            self._measure_cache_scales()

        part = self._tensors.encode(self._context.keeps_float_copies)
        if self._context.finds_sensitivities and self._ranks.rank == 0 and self._inputs:
            self._measure_sensitivities(part)
        self._tensors.release()
        return part

    def advance(self, part: SolvedPart) -> None:
        """Runs the samples through the block as `part` quantizes it, which gives the next block's input."""
        self._stream.advance(self.block, self._tensors.stored_weights(part, self._tensors.untied))
        release_unused()

    def _solve_asymmetrically(self, input: SharedInput) -> None:
        """Solves one input's readers, on the activations that the earlier, already quantized layers produce."""
        if input is self.block.mlp_input:  # the attention is final, so no later pass need repeat it
            self._measure_cache_scales()
            self._advance_to_mlp()
        if input in self._inputs:
            self._solve_inputs([input], asymmetric=True)
        # The readers cannot run on integers before they have their static scale.
        self._measure_input_scales([input], self._tensors.current_weights(in_float=input.readers))

    def _advance_to_mlp(self) -> None:
        """Runs the samples through the quantized attention, so that later passes start at the MLP."""
        part = self._tensors.encode(self._context.keeps_float_copies)
        self._stream.advance_to_mlp(self.block, self._tensors.stored_weights(part, self._tensors.solved))

    def _group_by_format(self, input: SharedInput) -> list[list[str]]:
        """Returns the input's readers that are to be solved, in groups of one format, the fewest bits first."""
        groups = defaultdict(list)
        for layer in filter(self._tensors.untied.get, input.readers):
            groups[self._specs[layer].format].append(layer)
        return [groups[format] for format in sorted(groups, key=lambda format: format.bits)]

    def _width(self, input: SharedInput) -> int:
        return self._specs[self._group_by_format(input)[0][0]].inputs

    def _is_rescaled(self, input: SharedInput) -> bool:
        """Returns whether an algorithm such as AWQ or SmoothQuant will rescale this input's channels."""
        return input.producer is not None and any(algorithm.rescale for algorithm in self._chain)

    def _split_into_passes(self) -> Iterator[list[SharedInput]]:
        """Yields the inputs in groups whose Gram matrices fit in the memory budget, one group for each pass.

        Folding scales changes weights, so all inputs that AWQ or SmoothQuant rescales are in the first pass.
        """
        budget = self._ranks.broadcast(self._context.recipe.memory_budget)
        inputs = list(filter(self._is_rescaled, self._inputs))
        room = budget - sum(gram_bytes(self._width(input)) for input in inputs)
        for input in itertools.filterfalse(self._is_rescaled, self._inputs):
            needed = gram_bytes(self._width(input))
            if inputs and needed > room:
                yield inputs
                inputs = []
                room = budget
            inputs.append(input)
            room -= needed
        if inputs:
            yield inputs

    def _solve_inputs(self, inputs: Sequence[SharedInput], asymmetric: bool = False) -> None:
        """Solves the readers of some inputs from one pass over the samples. The ranks share the solves."""
        tensors = self._tensors
        moments = {input: Moments(tensors.full_path(input.readers[0]), self._width(input)) for input in inputs}
        readers = [layer for input in inputs for layer in input.readers if layer in tensors.untied]
        matrices = {layer: tensors.read_matrix(layer) for layer in readers}
        if asymmetric:
            (input,) = inputs
            self._gather_and_correct(input, moments[input], matrices)
        else:
            self._gather(moments)
        self._search_and_fold_scales(moments, matrices)

        solves = []
        for input in inputs:
            for layers in self._group_by_format(input):
                group = {layer: matrices[layer] for layer in layers}
                cost = sum(matrix.size for matrix in group.values())
                solves.append(Work(cost, partial(self._solve_group, group, moments[input], asymmetric)))
        for solved in self._ranks.share(solves):
            tensors.solved |= solved

    def _gather(self, moments: Mapping[SharedInput, Moments]) -> None:
        """Fills the moments of some inputs, with the block in float."""
        generators = {input: np.random.default_rng(self._context.recipe.seed) for input in moments}
        for observation in self._stream.observe(self.block, BlockWeights(), list(moments)):
            for input, each in moments.items():
                for values in observation.inputs[input.readers[0]]:
                    each.add(self._to_rows(input.readers[0], values, generators[input]))
        for each in moments.values():
            each.finish(self._ranks)

    def _to_rows(self, reader: str, values: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Returns the vectors that a layer's matrix multiplies: for a convolution, a draw of its patches."""
        if reader not in self._specs or self._specs[reader].kind != "convolution":
            return values
        layer = self._tensors.layer(reader)
        max_count = patches_per_batch(self._stream.batch_count)
        return sample_patches(to_channels_first(layer, values), convolution_window(layer), max_count, random)

    def _gather_and_correct(self, input: SharedInput, moments: Moments, matrices: Matrices) -> None:
        """Fills an input's moments with the block quantized so far, and corrects its readers' `matrices`."""
        inputs, outputs = next(iter(matrices.values())).shape
        correction = AsymmetricCorrection(input, moments, inputs if input.sum_reader is None else outputs)
        for batch, observation in enumerate(self._stream.observe(self.block, self._tensors.current_weights(), [input])):
            correction.add(observation, self._stream.spill, batch)
        correction.apply(matrices, self._ranks)

    def _search_and_fold_scales(self, moments: Mapping[SharedInput, Moments], matrices: Matrices) -> None:
        """Finds AWQ's or SmoothQuant's scales, and folds them into the block, the `moments` and the `matrices`."""
        inputs = [input for input in moments if self._is_rescaled(input) and moments[input].tokens]
        searches = [
            Work(self._width(input) ** 2, partial(self._search_scales, input, moments[input], matrices))
            for input in inputs
        ]
        for input, (scales, notes) in zip(inputs, self._ranks.share(searches), strict=True):
            producer = input.producer
            assert producer
            self._tensors.notes += [f"{moments[input].name}: {note}" for note in notes]
            self._tensors.fold_scales(input.readers, producer, scales)
            moments[input].divide_input(scales)
            for layer in matrices.keys() & input.readers:
                matrices[layer] *= scales[:, None]
            if producer.layer in matrices:
                matrices[producer.layer] /= output_divisors(self._specs[producer.layer].outputs, producer, scales)

    def _search_scales(self, input: SharedInput, moments: Moments, matrices: Matrices) -> tuple[np.ndarray, list[str]]:
        """Returns the scales that suit the input's readers with the fewest bits, and the search's warnings."""
        assert input.producer
        narrowest = self._group_by_format(input)[0]
        problem = make_problem([matrices[layer] for layer in narrowest], self._specs[narrowest[0]], moments)
        return find_scales(self._chain, replace(problem, sources=input.producer.sources)), problem.notes

    def _solve_group(self, matrices: Matrices, moments: Moments, asymmetric: bool) -> dict[str, SolvedWeight]:
        """Solves layers of one input and one format: jointly, or one by one if their gradients are known."""
        gradients = {layer: self._context.gradients.get(self._tensors.full_path(layer)) for layer in matrices}
        # Folding scales into a layer's outputs invalidates its gradients. Only an asymmetric solve precedes that fold.
        if not (asymmetric and any(gradients.values())):
            return solve_layers(self._chain, matrices, self._specs[next(iter(matrices))], moments)
        solved: dict[str, SolvedWeight] = {}
        for layer, gradient in gradients.items():
            chain = [*self._chain, two_sided_gptq(gradient.gram, gradient.tokens)] if gradient else self._chain
            solved |= solve_layers(chain, {layer: matrices[layer]}, self._specs[layer], moments)
        return solved

    def _static_readers(self, input: SharedInput) -> list[str]:
        """Returns the linear readers that need a static scale. Convolutions are measured after all blocks."""
        specs = {layer: self._specs[layer] for layer in input.readers if layer in self._specs}
        return [layer for layer, spec in specs.items() if spec.activations == "static" and spec.kind == "linear"]

    def _measure_input_scales(self, inputs: Sequence[SharedInput], weights: BlockWeights) -> None:
        """Measures the static activation scales of any of these inputs that need one."""
        histograms = {input: self._new_histogram() for input in inputs if self._static_readers(input)}
        if not histograms:
            return
        for observation in self._stream.observe(self.block, weights, list(histograms)):
            for input, histogram in histograms.items():
                is_rotated = self._specs[self._static_readers(input)[0]].rotated
                for values in observation.inputs[input.readers[0]]:
                    histogram.add(rotate_inputs(values) if is_rotated else values, observation.samples)
        for input, histogram in histograms.items():
            layers = [self._tensors.full_path(layer) for layer in self._static_readers(input)]
            scale = histogram.choose_scale(layers[0])
            for layer in layers:
                self._tensors.static_scales[encoding.input_scale_name(layer)] = np.array([scale], np.float32)

    def _measure_cache_scales(self) -> None:
        """Measures a static scale for each head's keys and then for each head's values, if the block needs them."""
        attention = self.block.attention
        if not (attention and self._has_static_cache):
            return
        histograms = [self._new_histogram() for _ in range(2 * self._stream.kv_heads)]
        for observation in self._stream.observe(self.block, self._tensors.float_weights(), self.block.inputs):
            assert observation.cache
            by_head = np.concatenate(observation.cache.read(observation.tokens), 1).swapaxes(0, 1)
            for values, histogram in zip(by_head, histograms, strict=True):
                histogram.add(values, observation.samples)
        scales = np.array([histogram.choose_scale(attention) for histogram in histograms], np.float32)
        self._tensors.static_scales[encoding.cache_scales_name(attention)] = scales.reshape(2, -1)

    def _new_histogram(self) -> MagnitudeHistogram:
        observer = plugins.lookup("observers", self._context.recipe.observer)
        return MagnitudeHistogram(observer, self._context.sample_count, self._ranks)

    def _measure_sensitivities(self, part: SolvedPart) -> None:
        """Records in `part` how far each layer, quantized alone, moves the block's output."""
        reference = self._stream.trial_output(self.block, self._tensors.float_weights())
        for layer in self._tensors.untied:
            weights = self._tensors.float_weights()
            self._tensors.add_stored_layer(weights, layer, part)
            quantized = self._stream.trial_output(self.block, weights)
            error = mean_relative_error(quantized, reference) if quantized.shape == reference.shape else 1.0
            part.sensitivities[self._tensors.full_path(layer)] = error
