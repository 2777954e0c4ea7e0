"""The calibration stream that needs no kernel: every block runs through the host's own layers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle

from ..checkpoints.float_model import FloatModel
from ..nn.layers import multiply
from ..nn.surgery import join_path, replacing_forward, sublayer, watching
from ..nn.tensors import flat_outputs, to_array
from ..runtime.threads import paddle_threads
from .batches import SampleBatch, explaining_batch_failure
from .replay import Replay
from .spill import Spill
from .stream import (
    BLOCK_OUTPUT,
    OUTSIDE,
    TRIAL_TOKENS,
    BlockWeights,
    CalibrationBlock,
    Observation,
    SharedInput,
    Stream,
)

_MAX_TRIAL_BATCHES = 4


@dataclass
class BlockLayout:
    """How a model divides into blocks that can be calibrated one after another.

    Attributes:
        blocks: The blocks in the order of their calls. The last is `OUTSIDE`.
        listed: The paths of the blocks that are members of a list, unlike an embedding or a head.
        last_readers: For each block, the last one whose input depends on its output.
    """

    blocks: list[CalibrationBlock]
    listed: list[str]
    last_readers: dict[str, str]
    notes: list[str]

    @property
    def paths(self) -> list[str]:
        return [block.name for block in self.blocks if block.name != OUTSIDE]


class _PastLastWatched(BaseException):
    """Leaves a block whose further layers nobody watches."""


class HostStream(Stream):
    """A stream that holds each block's outputs for as long as a later block depends on them."""

    def __init__(
        self, float_model: FloatModel, layout: BlockLayout, batches: Sequence[SampleBatch], spill: Spill
    ) -> None:
        self.blocks = layout.blocks
        self.spill = spill
        self.batch_count = len(batches)
        self._float_model = float_model
        self.layout = layout
        self._batches = batches
        self._replay = Replay(float_model, layout.paths, spill)
        self._float_replay = Replay(float_model, layout.paths, spill)
        self._finished: list[str] = []

    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        stops_early = len(inputs) == 1 and inputs[0].is_read_once
        with self._running(block, weights):
            for index in range(self.batch_count):
                observation, _ = self._run_and_observe(self._replay, block, index, inputs, stops_early)
                yield observation

    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        return self._advance(self._float_replay, block, BlockWeights(), inputs)

    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        list(self._advance(self._replay, block, weights, ()))
        self._finished.append(block.name)

    def _advance(
        self, replay: Replay, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        """Records the block's outputs in `replay`, and then frees those of earlier blocks that nothing else reads."""
        with self._running(block, weights):
            for index in range(self.batch_count):
                observation, outputs = self._run_and_observe(replay, block, index, inputs, stops_early=False)
                for output in outputs:
                    replay.record(block.name, index, output)
                yield observation
        for path, last_reader in self.layout.last_readers.items():
            if last_reader == block.name:
                replay.forget(path)

    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        outputs: list[np.ndarray] = []
        with self._running(block, weights):
            for index in range(self.batch_count)[::-1][:_MAX_TRIAL_BATCHES]:
                rows = [to_rows(each) for each in flat_outputs(self._run(self._replay, block, index))[:1]]
                outputs += [each for each in rows if not outputs or each.shape[1] == outputs[0].shape[1]]
                if sum(map(len, outputs)) >= TRIAL_TOKENS:
                    break
        return np.concatenate(outputs, dtype=np.float32) if outputs else np.zeros((1, 1), np.float32)

    def model_outputs(self) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Yields each batch's samples, and what the rest of the float model makes of the finished blocks' outputs."""
        with self._running(self.blocks[-1], BlockWeights()):
            for index, batch in enumerate(self._batches):
                yield batch.samples, self._replay.run(index, batch.forward)

    @contextlib.contextmanager
    def _running(self, block: CalibrationBlock, weights: BlockWeights) -> Iterator[None]:
        """Gives the block these `weights`, and loads the rest of it and the few tensors that lie between blocks."""
        float_model = self._float_model
        others = self._finished if block.name == OUTSIDE else set(self.layout.paths) - {block.name}
        arrays = {join_path(block.name, name): array for name, array in weights.arrays.items()}
        layer = sublayer(float_model.model, block.name)
        kernels = {sublayer(layer, name): partial(multiply, matrix) for name, matrix in weights.matrices.items()}
        with (
            float_model.holding(arrays),
            float_model.loaded(float_model.names_outside(*others)),
            replacing_forward(kernels),
            paddle_threads(),
        ):
            yield

    def _run(self, replay: Replay, block: CalibrationBlock, index: int) -> list[object]:
        """Runs one batch through the block. Returns a list of its output, empty if the batch does not reach it."""
        forward = self._batches[index].forward
        with explaining_batch_failure(index + 1):
            if block.name == OUTSIDE:
                return [replay.run(index, forward)]
            return replay.run_block(block.name, index, forward)

    def _run_and_observe(
        self, replay: Replay, block: CalibrationBlock, index: int, inputs: Sequence[SharedInput], stops_early: bool
    ) -> tuple[Observation, list[object]]:
        """Runs one batch while it watches these inputs. Returns them, and the block's output if the run got so far."""
        batch = self._batches[index]
        layer = sublayer(self._float_model.model, block.name)
        observation = Observation(batch.samples, {}, {})
        outputs: list[object] = []
        with contextlib.ExitStack() as watchers, contextlib.suppress(_PastLastWatched):
            for input in inputs:
                for path, keep in _make_watchers(input, observation, batch, stops_early).items():
                    watchers.enter_context(watching({sublayer(layer, path): keep}))
            outputs = self._run(replay, block, index)
        for input in inputs:
            if input.sum_reader == BLOCK_OUTPUT:
                for output in outputs:
                    _keep(observation.sums[input.readers[0]], batch, False, first_tensor(output))
        return observation, outputs


def _make_watchers(
    input: SharedInput, observation: Observation, batch: SampleBatch, stops_early: bool
) -> dict[str, Callable]:
    """Returns, for the layers that read an input and its residual sum, a function that adds it to the observation."""
    reader = input.readers[0]
    calls = observation.inputs.setdefault(reader, [])
    watchers: dict[str, Callable] = {reader: partial(_keep, calls, batch, stops_early and input.sum_reader is None)}
    if input.sum_reader is not None:
        sums = observation.sums.setdefault(reader, [])
        if input.sum_reader != BLOCK_OUTPUT:  # no layer of the block reads its output
            watchers[input.sum_reader] = partial(_keep, sums, batch, stops_early)
    return watchers


def _keep(calls: list[np.ndarray], batch: SampleBatch, is_last: bool, input: paddle.Tensor) -> None:
    """Appends a tensor to `calls`, without its padding. If it `is_last` to be watched, the block is left."""
    values = to_array(input, "a layer's input", integers=False)
    if batch.visible is not None and values.shape[:-1] == batch.visible.shape:
        values = values[batch.visible]
    if values.size:
        calls.append(values)
    if is_last:
        raise _PastLastWatched


def first_tensor(output: Any) -> Any:
    while isinstance(output, tuple | list) and output:
        output = output[0]
    return output


def to_rows(values: np.ndarray) -> np.ndarray:
    """Reshapes a block's output to a row for each token, or for each image."""
    if values.ndim > 3:
        return values.reshape(len(values), -1)
    return np.atleast_2d(values).reshape(-1, values.shape[-1] if values.ndim else 1)
