"""The stream that needs no kernel: every block runs through the host's own layers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import paddle

from ..checkpoints.float_model import FloatModel
from ..nn.layers import multiply
from ..nn.surgery import join_path, replacing_forward, sublayer, watching
from ..nn.tensors import flat_outputs, to_array
from ..runtime.threads import paddle_threads
from .batches import SampleBatch, blaming_the_batch
from .inputs import as_rows
from .replay import Replay
from .residuals import first_tensor
from .spill import Spill
from .stream import BLOCK_OUTPUT, TRIAL_TOKENS, BlockWeights, CalibrationBlock, Observation, SharedInput, Stream
from .survey import OUTSIDE, BlockLayout

_MOST_TRIAL_BATCHES = 4


class _PastLastWatched(BaseException):
    """Leaves a block whose further layers nobody watches."""


class HostStream(Stream):
    """It holds each block's outputs for as long as a later block depends on them."""

    def __init__(
        self,
        float_model: FloatModel,
        layout: BlockLayout,
        batches: Sequence[SampleBatch],
        memory_budget: int,
        scratch: Path | None,
    ) -> None:
        self.blocks = layout.blocks
        self.batch_count = len(batches)
        self._float_model = float_model
        self._layout = layout
        self._batches = batches
        self._spill = Spill(memory_budget, scratch)
        self._replay = Replay(float_model, layout.paths, self._spill)
        self._float_replay = Replay(float_model, layout.paths, self._spill)
        self._finished: list[str] = []

    @property
    def spill(self) -> Spill:
        return self._spill

    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        stops_early = len(inputs) == 1 and inputs[0].is_read_once
        with self._running(block, weights):
            for number in range(self.batch_count):
                observation, _ = self._observed(self._replay, block, number, inputs, stops_early)
                yield observation

    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        with self._running(block, BlockWeights()):
            for number in range(self.batch_count):
                observation, outputs = self._observed(self._float_replay, block, number, inputs, stops_early=False)
                for output in outputs:
                    self._float_replay.record(block.name, number, output)
                yield observation
        self._forget_before(self._float_replay, block)

    def _observed(
        self, replay: Replay, block: CalibrationBlock, number: int, inputs: Sequence[SharedInput], stops_early: bool
    ) -> tuple[Observation, list[object]]:
        """With the block's output, if the batch got that far."""
        batch = self._batches[number]
        layer = sublayer(self._float_model.model, block.name)
        observation = Observation(batch.samples, {}, {})
        outputs: list[object] = []
        with contextlib.ExitStack() as watchers, contextlib.suppress(_PastLastWatched):
            for input in inputs:
                for path, keep in _keepers(input, observation, batch, stops_early).items():
                    watchers.enter_context(watching({sublayer(layer, path): keep}))
            outputs = self._run(block, number, replay)
        for input in inputs:
            if input.sum_reader == BLOCK_OUTPUT:
                for output in outputs:
                    _keep(observation.sums[input.readers[0]], batch, False, first_tensor(output))
        return observation, outputs

    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        outputs: list[np.ndarray] = []
        with self._running(block, weights):
            for number in range(self.batch_count)[::-1][:_MOST_TRIAL_BATCHES]:
                rows = [as_rows(each) for each in flat_outputs(self._run(block, number, self._replay))[:1]]
                outputs += [each for each in rows if not outputs or each.shape[1] == outputs[0].shape[1]]
                if sum(map(len, outputs)) >= TRIAL_TOKENS:
                    break
        return np.concatenate(outputs, dtype=np.float32) if outputs else np.zeros((1, 1), np.float32)

    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        with self._running(block, weights):
            for number in range(self.batch_count):
                for output in self._run(block, number, self._replay):
                    self._replay.record(block.name, number, output)
        self._finished.append(block.name)
        self._forget_before(self._replay, block)

    def _forget_before(self, replay: Replay, block: CalibrationBlock) -> None:
        for path, last_reader in self._layout.last_readers.items():
            if last_reader == block.name:
                replay.forget(path)

    def model_outputs(self) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Each batch's samples, and what the rest of the float model makes of the finished blocks' outputs."""
        with self._running(self.blocks[-1], BlockWeights()):
            for number, batch in enumerate(self._batches):
                yield batch.samples, self._replay.run(number, batch.forward)

    def close(self) -> None:
        self._spill.close()

    @contextlib.contextmanager
    def _running(self, block: CalibrationBlock, weights: BlockWeights) -> Iterator[None]:
        """Loads the block, and the few tensors that lie between blocks."""
        float_model = self._float_model
        others = self._finished if block.name == OUTSIDE else set(self._layout.paths) - {block.name}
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

    def _run(self, block: CalibrationBlock, number: int, replay: Replay) -> list[object]:
        forward = self._batches[number].forward
        with blaming_the_batch(number + 1):
            if block.name == OUTSIDE:
                return [replay.run(number, forward)]
            return replay.run_block(block.name, number, forward)


def _keepers(
    input: SharedInput, observation: Observation, batch: SampleBatch, stops_early: bool
) -> dict[str, Callable]:
    """By the layer to watch, what adds its input to the `observation`. No layer reads the block's own output."""
    reader = input.readers[0]
    calls = observation.inputs.setdefault(reader, [])
    keepers: dict[str, Callable] = {reader: partial(_keep, calls, batch, stops_early and input.sum_reader is None)}
    if input.sum_reader is not None:
        sums = observation.sums.setdefault(reader, [])
        if input.sum_reader != BLOCK_OUTPUT:
            keepers[input.sum_reader] = partial(_keep, sums, batch, stops_early)
    return keepers


def _keep(calls: list[np.ndarray], batch: SampleBatch, is_last: bool, input: paddle.Tensor) -> None:
    values = to_array(input, "a layer's input", integers=False)
    if batch.visible is not None and values.shape[:-1] == batch.visible.shape:
        values = values[batch.visible]
    if values.size:
        calls.append(values)
    if is_last:
        raise _PastLastWatched
