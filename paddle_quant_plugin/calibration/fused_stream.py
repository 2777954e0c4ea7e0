"""The fast stream: blocks with a fused description run on the native kernels."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..architectures.tables import MLP_OUTPUT, inputs_of, standard_inputs
from ..checkpoints.float_model import FloatModel
from ..datasets.samples import TokenSample
from ..kernels.cache import CacheFormat
from ..kernels.interface import Pass, Stack, Tap
from ..kernels.operands import Matrix
from ..kernels.portable import PortableStack
from ..nn.fused.check import stack_of
from ..nn.fused.transformer import TextTransformer, Transformer, TransformerInputs
from ..nn.surgery import join_path
from ..numerics.algebra import ON_CPU, algebra
from .batches import batches_of_equal_length
from .folding import producer_of
from .spill import Spill
from .stream import BLOCK_OUTPUT, TRIAL_TOKENS, BlockWeights, CalibrationBlock, Observation, SharedInput, Stream

_INPUT_TAPS = (Tap.QKV, Tap.OUTPUT, Tap.UP, Tap.DOWN)
_SUM_TAPS = {Tap.OUTPUT: Tap.ATTENTION_SUM, Tap.DOWN: Tap.MLP_SUM}


class EnteringBatch(NamedTuple):
    """`samples` are the places of its samples among the stream's."""

    samples: list[int]
    entrance: TransformerInputs


def token_batches(
    float_model: FloatModel, transformer: TextTransformer, samples: Sequence[TokenSample]
) -> Iterator[EnteringBatch]:
    with float_model.loaded(float_model.names_within(*transformer.embedding_paths())):
        for places in batches_of_equal_length(samples):
            yield EnteringBatch(places, transformer.enter([samples[place] for place in places]))


class FusedStream(Stream):
    """It holds one array of hidden states for each batch that has entered it."""

    def __init__(
        self, float_model: FloatModel, transformer: Transformer, memory_budget: int, scratch: Path | None
    ) -> None:
        self._float_model = float_model
        self._transformer = transformer
        self._states = Spill(memory_budget, scratch)
        self._positions: list[np.ndarray] = []
        self._waits_at_mlp = False
        self.batches: list[list[int]] = []
        self.batch_count = 0
        self.kv_heads = transformer.dimensions.kv_heads
        self.blocks = [_describe(float_model, transformer, name) for name in transformer.block_names]

    def enter(self, batches: Iterable[EnteringBatch]) -> None:
        for samples, entrance in batches:
            self._states[self.batch_count] = entrance.hidden
            self._positions.append(entrance.positions)
            self.batches.append(samples)
            self.batch_count += 1

    def hidden_states(self, batch_number: int) -> np.ndarray:
        return self._states[batch_number]

    @property
    def is_causal(self) -> bool:
        return self._transformer.table.causal

    def final_states(self) -> Iterator[np.ndarray]:
        """Of each batch, once it is past the last block."""
        transformer = self._transformer
        norms = [join_path(transformer.base_path, transformer.table.final_norm)] if transformer.table.final_norm else []
        with self._float_model.loaded(self._float_model.names_within(*norms)):
            for number in range(self.batch_count):
                yield transformer.final_norm(self._states[number])

    @property
    def spill(self) -> Spill:
        return self._states

    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        stack = self._stack(block, weights)
        for number in range(self.batch_count):
            job = self._pass(stack, number, self._states[number], weights.cache)
            job.ends_at_taps = True
            yield self._observed(block, inputs, stack, number, job)

    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        stack = self._stack(block, BlockWeights())
        for number in range(self.batch_count):
            key = ("float", number)
            hidden = self._states[number if block is self.blocks[0] else key]  # both streams start from the same states
            observation = self._observed(block, inputs, stack, number, self._pass(stack, number, hidden, CacheFormat()))
            self._states[key] = hidden
            yield observation

    def _observed(
        self, block: CalibrationBlock, inputs: Sequence[SharedInput], stack: Stack, number: int, job: Pass
    ) -> Observation:
        """Runs the job with the taps of these inputs."""
        rows, tokens, _ = job.hidden.shape
        arrays: dict[Tap, np.ndarray] = {}

        def tapped(tap: Tap) -> list[np.ndarray]:
            arrays[tap] = np.empty((rows * tokens, stack.tap_width(tap)), np.float32)
            return [arrays[tap].reshape(rows, tokens, -1)]

        taps = {input.readers[0]: _INPUT_TAPS[block.inputs.index(input)] for input in inputs}
        seen = {reader: tapped(tap) for reader, tap in taps.items()}
        sums = {reader: tapped(_SUM_TAPS[tap]) for reader, tap in taps.items() if tap in _SUM_TAPS}
        job.taps = arrays
        stack.run(job)
        return Observation(self.batches[number], seen, sums, job.cache.layers[0], tokens)

    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        stack = self._stack(block, weights)
        outputs: list[np.ndarray] = []
        for number in reversed(range(self.batch_count)):  # the longest samples first
            hidden = self._states[number]
            stack.run(self._pass(stack, number, hidden, weights.cache))
            outputs.append(hidden.reshape(-1, stack.width))
            if sum(map(len, outputs)) >= TRIAL_TOKENS:
                break
        return np.concatenate(outputs)

    def advance_to_mlp(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        assert block.mlp_input
        stack = self._stack(block, weights)
        for number in range(self.batch_count):
            job = self._pass(stack, number, self._states[number], weights.cache)
            job.ends_at_taps = True
            self._observed(block, [block.mlp_input], stack, number, job)
            self._states[number] = job.hidden
        self._waits_at_mlp = True

    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        stack = self._stack(block, weights)
        for number in range(self.batch_count):
            hidden = self._states[number]
            stack.run(self._pass(stack, number, hidden, weights.cache))
            self._states[number] = hidden
        self._waits_at_mlp = False

    def close(self) -> None:
        self._states.close()

    def _stack(self, block: CalibrationBlock, weights: BlockWeights) -> Stack:
        def array(name: str) -> np.ndarray | None:
            if name in weights.arrays:
                return weights.arrays[name]
            full_name = join_path(block.name, name)
            return self._float_model.read(full_name) if full_name in self._float_model.tensors else None

        def matrix(layer: str) -> Matrix:
            if layer in weights.matrices:
                return weights.matrices[layer]
            weight = array(f"{layer}.weight")
            assert weight is not None
            return Matrix(weight, array(f"{layer}.bias"))

        operands = self._transformer.block(self._transformer.block_names.index(block.name), matrix, array)
        # On an accelerator the portable block runs, and sends its matmuls there.
        return stack_of(operands) if algebra() is ON_CPU else PortableStack([operands])

    def _pass(self, stack: Stack, batch_number: int, hidden: np.ndarray, cache: CacheFormat) -> Pass:
        """It takes a batch's `hidden` states through one block, in place."""
        rows, tokens, _ = hidden.shape
        rotary = self._transformer.rotary(self._positions[batch_number], tokens)
        return Pass(hidden, stack.new_cache([cache], rows, tokens), rotary=rotary, starts_at_mlp=self._waits_at_mlp)


def can_stream_fused(transformer: Transformer) -> bool:
    """The native block shows the four standard inputs, and no others."""
    return inputs_of(transformer.table) == standard_inputs(transformer.table)


def _describe(float_model: FloatModel, transformer: Transformer, name: str) -> CalibrationBlock:
    shapes = float_model.shapes_within(name)
    projections = transformer.projections
    table = transformer.table

    # A scale passes through the MLP's activation only if that is a ReLU, or if it goes around it, by a gate.
    inner_width = shapes[f"{table.down}.weight"][0]
    is_gated = sum(shapes[f"{layer}.weight"][1] for layer in projections.up) == 2 * inner_width
    passes_scales = is_gated or transformer.dimensions.activation == "relu"

    if table.pre_norm:
        sum_readers = {table.output: table.mlp_norm, table.down: BLOCK_OUTPUT}
    else:
        sum_readers = {table.output: table.attention_norm, table.down: table.mlp_norm}

    inputs = []
    for (input_name, described), readers in zip(standard_inputs(table).items(), projections, strict=True):
        width = shapes[f"{readers[0]}.weight"][0]
        producer = producer_of(described, width, shapes, transformer.dimensions.heads, table)
        if input_name == MLP_OUTPUT and not passes_scales:
            producer = None
        inputs.append(SharedInput(readers, producer, sum_readers.get(readers[0])))
    return CalibrationBlock(name, tuple(inputs), join_path(name, table.attention), inputs[_INPUT_TAPS.index(Tap.UP)])
