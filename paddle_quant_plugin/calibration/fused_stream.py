"""The fast calibration stream, which runs each transformer block in one call of our C++ kernels.

It serves the models whose architecture table describes the whole block. A `Stack` is the kernels' object for a list of
blocks, here always one, and a `Tap` is a point in the block at which the kernels copy activations out.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..architectures.tables import MLP_OUTPUT, standard_inputs
from ..checkpoints.float_model import FloatModel
from ..kernels.cache import CacheFormat
from ..kernels.interface import Pass, Stack, Tap
from ..kernels.operands import Matrix
from ..kernels.portable import PortableStack
from ..nn.fused.check import build_stack
from ..nn.fused.transformer import Transformer, TransformerInputs
from ..nn.surgery import join_path
from ..numerics.algebra import ON_CPU, current_algebra
from .folding import find_producer
from .stream import BLOCK_OUTPUT, TRIAL_TOKENS, BlockWeights, CalibrationBlock, Observation, SharedInput, Spill, Stream

_INPUT_TAPS = (Tap.QKV, Tap.OUTPUT, Tap.UP, Tap.DOWN)
_SUM_TAPS = {Tap.OUTPUT: Tap.ATTENTION_SUM, Tap.DOWN: Tap.MLP_SUM}


class InputBatch(NamedTuple):
    """The indices of a batch's samples among the stream's, and their input to the first block."""

    samples: list[int]
    inputs: TransformerInputs


class FusedStream(Stream):
    """Takes calibration batches through a transformer block by block, and holds each batch's hidden states."""

    def __init__(
        self, float_model: FloatModel, transformer: Transformer, memory_budget: int, scratch: Path | None
    ) -> None:
        self.transformer = transformer
        self.blocks = [_describe_block(float_model, transformer, name) for name in transformer.block_names]
        self.spill = Spill(memory_budget, scratch)
        self.kv_heads = transformer.dimensions.kv_heads
        self.batches: list[list[int]] = []
        self.start_successor: Callable[[], None] | None = None
        self._float_model = float_model
        self._positions: list[np.ndarray] = []
        self._waits_at_mlp = False

    def enter(self, batches: Iterable[InputBatch]) -> None:
        """Puts batches before the first block."""
        for samples, inputs in batches:
            self.spill[self.batch_count] = inputs.hidden
            self._positions.append(inputs.positions)
            self.batches.append(samples)
            self.batch_count += 1

    def hidden_states(self, batch: int) -> np.ndarray:
        """Returns a copy of a batch's current hidden states, [samples, tokens, width]."""
        return self.spill[batch]

    def final_states(self) -> Iterator[np.ndarray]:
        """Yields each batch's states after the final norm, once the stream is past its last block."""
        transformer = self.transformer
        norms = [join_path(transformer.base_path, transformer.table.final_norm)] if transformer.table.final_norm else []
        with self._float_model.loaded(self._float_model.names_within(*norms)):
            for batch in range(self.batch_count):
                yield transformer.final_norm(self.spill[batch])

    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        """Yields each batch's values of these inputs and of their residual sums, without advancing the stream."""
        stack = self._build_stack(block, weights)
        for batch in range(self.batch_count):
            job = self._make_pass(stack, batch, self.spill[batch], weights.cache, ends_at_taps=True)
            yield self._run_with_taps(block, inputs, stack, batch, job)

    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        """Takes the float model's hidden states, which are kept separately, past the block. Observes `inputs`."""
        stack = self._build_stack(block, BlockWeights())
        for batch in range(self.batch_count):
            key = ("float", batch)
            hidden = self.spill[batch if block is self.blocks[0] else key]  # both models start from the same states
            job = self._make_pass(stack, batch, hidden, CacheFormat())
            observation = self._run_with_taps(block, inputs, stack, batch, job)
            self.spill[key] = hidden
            yield observation

    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        """Returns the block's output for the last few batches, as [tokens, width], without advancing the stream."""
        stack = self._build_stack(block, weights)
        outputs: list[np.ndarray] = []
        for batch in reversed(range(self.batch_count)):  # the longest samples first
            hidden = self.spill[batch]
            stack.run(self._make_pass(stack, batch, hidden, weights.cache))
            outputs.append(hidden.reshape(-1, stack.width))
            if sum(map(len, outputs)) >= TRIAL_TOKENS:
                break
        return np.concatenate(outputs)

    def advance_to_mlp(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """Takes every batch through the block's attention. Until `advance`, later passes start at the MLP."""
        self._advance(block, weights, block.mlp_input)

    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """Takes every batch to the end of the block. After the last block, it fills any successor stream."""
        self._advance(block, weights, None)
        if self.start_successor and block is self.blocks[-1]:
            self.start_successor()
            self.spill.close()

    def _advance(self, block: CalibrationBlock, weights: BlockWeights, stop: SharedInput | None) -> None:
        """Takes every batch to the input `stop`, or else to the end of the block."""
        stack = self._build_stack(block, weights)
        for batch in range(self.batch_count):
            job = self._make_pass(stack, batch, self.spill[batch], weights.cache, ends_at_taps=stop is not None)
            self._run_with_taps(block, [stop] if stop else [], stack, batch, job)
            self.spill[batch] = job.hidden
        self._waits_at_mlp = stop is not None

    def _build_stack(self, block: CalibrationBlock, weights: BlockWeights) -> Stack:
        """Returns the kernels' stack of this one block."""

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

        operands = self.transformer.block(self.transformer.block_names.index(block.name), matrix, array)
        # With an accelerator, the NumPy version of the block runs, and sends its matmuls to the device.
        return build_stack(operands) if current_algebra() is ON_CPU else PortableStack([operands])

    def _make_pass(
        self, stack: Stack, batch: int, hidden: np.ndarray, cache: CacheFormat, ends_at_taps: bool = False
    ) -> Pass:
        """Returns the job that takes a batch's `hidden` states through one block, in place."""
        rows, tokens, _ = hidden.shape
        rotary = self.transformer.rotary(self._positions[batch], tokens)
        store = stack.new_cache([cache], rows, tokens)
        return Pass(hidden, store, rotary=rotary, ends_at_taps=ends_at_taps, starts_at_mlp=self._waits_at_mlp)

    def _run_with_taps(
        self, block: CalibrationBlock, inputs: Sequence[SharedInput], stack: Stack, batch: int, job: Pass
    ) -> Observation:
        """Runs the job, and returns the values that the kernels copied out for these inputs."""
        rows, tokens, _ = job.hidden.shape
        arrays: dict[Tap, np.ndarray] = {}

        def allocate(tap: Tap) -> list[np.ndarray]:
            arrays[tap] = np.empty((rows * tokens, stack.tap_width(tap)), np.float32)
            return [arrays[tap].reshape(rows, tokens, -1)]

        taps = {input.readers[0]: _INPUT_TAPS[block.inputs.index(input)] for input in inputs}
        seen = {reader: allocate(tap) for reader, tap in taps.items()}
        sums = {reader: allocate(_SUM_TAPS[tap]) for reader, tap in taps.items() if tap in _SUM_TAPS}
        job.taps = arrays
        stack.run(job)
        return Observation(self.batches[batch], seen, sums, job.cache.layers[0], tokens)


def _describe_block(float_model: FloatModel, transformer: Transformer, name: str) -> CalibrationBlock:
    """Describes a block from its architecture table, with the inputs of the QKV, output, up and down projections."""
    shapes = float_model.shapes_within(name)
    projections = transformer.projections
    table = transformer.table

    # A scale passes through the MLP's activation only if that is a ReLU, or bypasses it in a gated MLP (GLU).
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
        producer = find_producer(described, width, shapes, transformer.dimensions.heads, table)
        if input_name == MLP_OUTPUT and not passes_scales:
            producer = None
        inputs.append(SharedInput(readers, producer, sum_readers.get(readers[0])))
    return CalibrationBlock(name, tuple(inputs), join_path(name, table.attention), inputs[_INPUT_TAPS.index(Tap.UP)])


def chain_streams(first: FusedStream, second: FusedStream, make_batches: Callable[[], Iterable[InputBatch]]) -> Stream:
    """Returns `first`, set up so that after its last block the batches of `make_batches` enter `second`.

    The float model's activations in `second` therefore start from the output of the quantized `first`.
    """
    first.successor = second
    first.start_successor = lambda: second.enter(make_batches())
    return first
