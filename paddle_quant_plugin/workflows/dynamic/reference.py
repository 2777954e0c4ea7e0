"""A dynamic float model's answers, computed with little of it in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...calibration.fused_stream import FusedStream
from ...calibration.stream import BlockWeights, CalibrationBlock, Stream
from ...checkpoints.float_model import FloatModel
from ...datasets.samples import TokenSample
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import TEXT_TO_TEXT, Answer
from ...nn.fused.change_detection import Snapshot
from ...nn.fused.transformer import TextTransformer
from ...runtime.progress import track
from ...runtime.threads import paddle_threads
from .streams import Streams
from .text_runner import TextRunner

WHOLE_FLOAT_BYTES = 1_000_000_000  # a larger float model is never in memory at once


def is_large(float_model: FloatModel) -> bool:
    return float_model.float32_bytes > WHOLE_FLOAT_BYTES


def open_reference(streams: Streams, samples: Sequence, scratch: Path | None) -> Reference:
    """Returns the float model's answers to the samples, by the cheapest way that the model allows."""
    float_model = streams.float_model
    runner = streams.runner
    if isinstance(runner, TextRunner) and runner.task is TEXT_TO_TEXT:
        # An encoder-decoder generates token by token, so it is whole in memory. Its texts become the targets.
        with float_model.loaded(float_model.tensors), paddle_threads():
            samples = [replace(each, target=runner.generate_text(each)) for each in track(samples, "Writing in float")]
        return _WholeReference(float_model, samples, lambda sample: runner.answer_with_text(sample, sample.target))
    transformer = streams.transformer
    if transformer and streams.can_run_fused():
        around_blocks = Snapshot(transformer.surroundings(), transformer.table_packages)
        if around_blocks.obstacle() is None:
            return _FusedReference(streams, samples, scratch)
    if float_model.is_live or not is_large(float_model):
        return _WholeReference(float_model, samples, runner.answer)
    return _HostReference(streams, samples, scratch)


def run_blocks(stream: Stream, blocks: Sequence[CalibrationBlock]) -> None:
    """Takes a stream past these blocks, in float."""
    for block in track(blocks, "Running the float model"):
        stream.advance(block, BlockWeights())


class _WholeReference(Reference):
    """A reference that loads the whole float model for each iteration."""

    def __init__(self, float_model: FloatModel, samples: Sequence, answer: Callable[[Any], Answer]) -> None:
        super().__init__(samples, answer)
        self._float_model = float_model

    def __iter__(self) -> Iterator[tuple[object, Answer]]:
        with self._float_model.loaded(self._float_model.tensors):
            yield from super().__iter__()


class _FusedReference(Reference[TokenSample]):
    """A reference whose blocks run once, fused. Each iteration runs the head, whose outputs are too large to keep."""

    def __init__(self, streams: Streams, samples: Sequence[TokenSample], scratch: Path | None) -> None:
        super().__init__(samples, streams.runner.answer)
        self._float_model = streams.float_model
        self._runner = cast(TextRunner, streams.runner)
        self._stream = cast(FusedStream, streams.fused_for_calibration(samples, scratch))
        run_blocks(self._stream, self._stream.blocks)

    def __iter__(self) -> Iterator[tuple[TokenSample, Answer]]:
        with self._float_model.loaded(self._float_model.names_outside(*self._stream.transformer.block_names)):
            for batch, indices in enumerate(self._stream.batches):
                for index, hidden in zip(indices, self._stream.hidden_states(batch), strict=True):
                    yield self.samples[index], self._run_head(self.samples[index], hidden)

    def _run_head(self, sample: TokenSample, hidden: np.ndarray) -> Answer:
        output = cast(TextTransformer, self._stream.transformer).finish(sample, hidden[None])
        return self._runner.answer_from(sample, self._runner.select_outputs(output))

    def close(self) -> None:
        self._stream.close()


class _HostReference(Reference):
    """A reference whose blocks run once, on the host's layers. Each iteration runs what comes after them."""

    def __init__(self, streams: Streams, samples: Sequence, scratch: Path | None) -> None:
        super().__init__(samples, streams.runner.answer)
        self._runner = streams.runner
        self._stream = streams.open_host_stream(samples, scratch)
        layout = self._stream.layout
        end = layout.paths.index(layout.listed[-1]) + 1 if layout.listed else 0
        run_blocks(self._stream, layout.blocks[:end])

    def __iter__(self) -> Iterator[tuple[object, Answer]]:
        for indices, outputs in self._stream.model_outputs():
            for row, index in enumerate(indices):
                own_outputs = outputs if len(indices) == 1 else [output[row : row + 1] for output in outputs]
                yield self.samples[index], self._runner.answer_from(self.samples[index], own_outputs)

    def close(self) -> None:
        self._stream.close()
