"""The calibration stream for any model: it runs every block through the model's own Paddle layers.

To reach a block, it runs the model's own forward pass, in which the finished blocks only replay their outputs. So the
model itself computes masks, positions and whatever else is between its blocks, and none of that needs describing.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle.utils import map_structure

from ..checkpoints.float_model import FloatModel
from ..nn.layers import quantized_matmul
from ..nn.surgery import join_path, replacing_forward, sublayer, watching
from ..nn.tensors import flatten_outputs, to_array, to_tensor
from ..runtime.threads import paddle_threads
from .stream import (
    BLOCK_OUTPUT,
    OUTSIDE,
    TRIAL_TOKENS,
    BlockWeights,
    CalibrationBlock,
    Forward,
    Observation,
    SampleBatch,
    SharedInput,
    Spill,
    Stream,
    explaining_batch_failure,
)

_MAX_TRIAL_BATCHES = 4


@dataclass(frozen=True)
class BlockCall:
    """A call of a block's own `forward`, not yet made."""

    forward: Callable
    args: tuple
    kwargs: dict[str, Any]

    def __call__(self) -> object:
        return self.forward(*self.args, **self.kwargs)

    def copy(self) -> "BlockCall":
        """Returns the call with copies of its tensors, which a block may change in place."""

        def copied(value: object) -> object:
            return value.clone() if isinstance(value, paddle.Tensor) else value

        return BlockCall(self.forward, *map_structure(copied, (self.args, self.kwargs)))


Visitor = Callable[[BlockCall], object]
Output = TypeVar("Output")


@dataclass(frozen=True)
class _Slot:
    """A placeholder for a float tensor of a recorded output, which is stored in the `Spill` under `key`."""

    key: object
    shape: tuple[int, ...]


class _Reached(BaseException):
    """Leaves the forward pass once the wanted block has run."""


class Replay:
    """Runs a model while the blocks at `paths` return their recorded outputs.

    A block with no recorded output runs in float, with its weights loaded for that call.
    """

    def __init__(self, float_model: FloatModel, paths: Collection[str], spill: Spill) -> None:
        self._float_model = float_model
        self._layers = {path: sublayer(float_model.model, path) for path in paths}
        self._spill = spill
        self._recorded: dict[str, dict[int, object]] = {path: {} for path in paths}
        self._keys: dict[str, list[object]] = {path: [] for path in paths}
        self._forgotten: set[str] = set()
        self.calls: Counter[str] = Counter()  # of each block in the latest run, in the order of their first calls

    def record(self, path: str, batch: int, output: object) -> None:
        """Stores a block's output for a batch. Its float32 tensors go to the spill, which may put them on disk."""

        def spilled(value: object) -> object:
            if not (isinstance(value, paddle.Tensor) and value.dtype == paddle.float32):
                return value
            key = object()
            self._spill[key] = value.numpy()
            self._keys[path].append(key)
            return _Slot(key, tuple(value.shape))

        self._recorded[path][batch] = map_structure(spilled, output)

    def forget(self, path: str) -> None:
        """Frees the outputs of a block that no later block depends on. From now on it returns all-ones tensors."""
        self._forgotten.add(path)
        for key in self._keys[path]:
            self._spill.discard(key)

    def restore(self, path: str, batch: int, ones: dict[tuple[int, ...], paddle.Tensor] | None = None) -> object:
        """Returns a block's recorded output.

        If `ones`, a cache of tensors by shape, is given, all-ones tensors replace the recorded values.
        """

        def restored(value: object) -> object:
            if not isinstance(value, _Slot):
                return value
            if ones is None:
                return to_tensor(self._spill[value.key])
            if value.shape not in ones:
                ones[value.shape] = paddle.ones(value.shape, "float32")
            return ones[value.shape]

        return map_structure(restored, self._recorded[path][batch])

    def run(self, batch: int, forward: Callable[[], Output], visitors: Mapping[str, Visitor] | None = None) -> Output:
        """Runs the model on a batch. A visitor intercepts the first call of its block, and supplies the output."""
        ones: dict[tuple[int, ...], paddle.Tensor] = {}
        self.calls = Counter()

        def intercept(path: str, own_forward: Callable, /, *args: Any, **kwargs: Any) -> object:
            self.calls[path] += 1
            is_first = self.calls[path] == 1
            if is_first and visitors and path in visitors:
                return visitors[path](BlockCall(own_forward, args, kwargs))
            if is_first and batch in self._recorded[path]:
                return self.restore(path, batch, ones if path in self._forgotten else None)
            with self._float_model.loaded(self._float_model.names_within(path)):
                return own_forward(*args, **kwargs)

        with replacing_forward(
            {layer: partial(intercept, path, layer.forward) for path, layer in self._layers.items()}
        ):
            return forward()

    def run_block(self, path: str, batch: int, forward: Forward) -> list[object]:
        """Runs the model as far as this block. Returns a list of its output, empty if the batch does not reach it."""
        outputs = []

        def visit(call: BlockCall) -> None:
            outputs.append(call())
            raise _Reached

        with contextlib.suppress(_Reached):
            self.run(batch, forward, {path: visit})
        return outputs


@dataclass
class BlockLayout:
    """How a model divides into blocks that can be calibrated one after another.

    Attributes:
        blocks: The blocks in the order of their calls. The last is `OUTSIDE`, which holds all layers outside them.
        listed: The paths of the blocks that are members of a list, unlike an embedding or a head.
        last_readers: For each block, the last block whose input depends on its output.
    """

    blocks: list[CalibrationBlock]
    listed: list[str]
    last_readers: dict[str, str]
    notes: list[str]

    @property
    def paths(self) -> list[str]:
        return [block.name for block in self.blocks if block.name != OUTSIDE]


class _PastLastWatched(BaseException):
    """Aborts the forward pass once the last watched tensor has been recorded."""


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
        """Yields each batch's values of these inputs and of their residual sums, without advancing the stream."""
        stops_early = len(inputs) == 1 and inputs[0].is_read_once
        with self._running(block, weights):
            for index in range(self.batch_count):
                observation, _ = self._run_and_observe(self._replay, block, index, inputs, stops_early)
                yield observation

    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        """Records the block's outputs in the float model, which has a separate replay, and observes `inputs`."""
        return self._advance(self._float_replay, block, BlockWeights(), inputs)

    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """Records the block's outputs under `weights`, to be replayed when later blocks are calibrated."""
        list(self._advance(self._replay, block, weights, ()))
        self._finished.append(block.name)

    def _advance(
        self, replay: Replay, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        """Records the block's outputs in `replay`, and then frees the recorded outputs that no later block reads."""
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
        """Returns the block's output for the last few batches, as [tokens, width], without advancing the stream."""
        outputs: list[np.ndarray] = []
        with self._running(block, weights):
            for index in range(self.batch_count)[::-1][:_MAX_TRIAL_BATCHES]:
                rows = [to_rows(each) for each in flatten_outputs(self._run(self._replay, block, index))[:1]]
                outputs += [each for each in rows if not outputs or each.shape[1] == outputs[0].shape[1]]
                if sum(map(len, outputs)) >= TRIAL_TOKENS:
                    break
        return np.concatenate(outputs, dtype=np.float32) if outputs else np.zeros((1, 1), np.float32)

    def model_outputs(self) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Yields each batch's sample indices and model outputs. Finished blocks replay, and the rest runs in float."""
        with self._running(self.blocks[-1], BlockWeights()):
            for index, batch in enumerate(self._batches):
                yield batch.samples, self._replay.run(index, batch.forward)

    @contextlib.contextmanager
    def _running(self, block: CalibrationBlock, weights: BlockWeights) -> Iterator[None]:
        """Gives the block these `weights`, and loads its other tensors and the few tensors outside all blocks."""
        float_model = self._float_model
        others = self._finished if block.name == OUTSIDE else set(self.layout.paths) - {block.name}
        arrays = {join_path(block.name, name): array for name, array in weights.arrays.items()}
        layer = sublayer(float_model.model, block.name)
        kernels = {
            sublayer(layer, name): partial(quantized_matmul, matrix) for name, matrix in weights.matrices.items()
        }
        with (
            float_model.substituting(arrays),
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
        """Runs one batch, and returns the values of these inputs and a list of the block's output.

        If `stops_early` is set, the pass ends at the last watched tensor, and the list may be empty.
        """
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
                    _record_tensor(observation.sums[input.readers[0]], batch, False, first_tensor(output))
        return observation, outputs


def _make_watchers(
    input: SharedInput, observation: Observation, batch: SampleBatch, stops_early: bool
) -> dict[str, Callable]:
    """Returns, for the layers that read an input and its residual sum, a function that adds it to the observation."""
    reader = input.readers[0]
    calls = observation.inputs.setdefault(reader, [])
    watchers: dict[str, Callable] = {
        reader: partial(_record_tensor, calls, batch, stops_early and input.sum_reader is None)
    }
    if input.sum_reader is not None:
        sums = observation.sums.setdefault(reader, [])
        if input.sum_reader != BLOCK_OUTPUT:  # no layer of the block reads its output
            watchers[input.sum_reader] = partial(_record_tensor, sums, batch, stops_early)
    return watchers


def _record_tensor(calls: list[np.ndarray], batch: SampleBatch, is_last: bool, input: paddle.Tensor) -> None:
    """Appends a tensor to `calls`, without its padding. If `is_last` is set, it then aborts the forward pass."""
    values = to_array(input, "a layer's input", integers=False)
    if batch.visible is not None and values.shape[:-1] == batch.visible.shape:
        values = values[batch.visible]
    if values.size:
        calls.append(values)
    if is_last:
        raise _PastLastWatched


def first_tensor(output: Any) -> Any:
    """Returns the first element of nested tuples and lists, which for a block's output is its hidden states."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    return output


def to_rows(values: np.ndarray) -> np.ndarray:
    """Reshapes a block's output to a row for each token, or for each image."""
    if values.ndim > 3:
        return values.reshape(len(values), -1)
    return np.atleast_2d(values).reshape(-1, values.shape[-1] if values.ndim else 1)
