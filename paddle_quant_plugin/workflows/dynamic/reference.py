"""A dynamic float model's answers, computed with little of it in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...calibration.stream import BlockWeights, CalibrationBlock, Stream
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


def open_reference(streams: Streams, samples: Sequence, scratch: Path | None) -> Reference:
    if streams.runner.task is TEXT_TO_TEXT:
        return _WritingReference(streams, samples)
    if streams.can_run_fused() and not _has_users_surroundings(streams):
        return _FusedReference(streams, samples, scratch)
    if streams.float_model.is_live or streams.float_model.float32_bytes <= WHOLE_FLOAT_BYTES:
        return _WholeReference(streams, samples)
    return _HostReference(streams, samples, scratch)


def _has_users_surroundings(streams: Streams) -> bool:
    assert streams.transformer
    return Snapshot(streams.transformer.surroundings(), streams.transformer.table_packages).obstacle() is not None


def run_blocks(stream: Stream, blocks: Sequence[CalibrationBlock]) -> None:
    for block in track(blocks, "Running the float model"):
        stream.advance(block, BlockWeights())


class _WholeReference(Reference):
    def __init__(self, streams: Streams, samples: Sequence) -> None:
        super().__init__(samples, streams.runner.answer)
        self._float_model = streams.float_model

    def __iter__(self) -> Iterator[tuple[object, Answer]]:
        with self._float_model.loaded(self._float_model.tensors):
            yield from super().__iter__()


class _WritingReference(Reference[TokenSample]):
    """An encoder-decoder writes token by token, so it is whole in memory. What it wrote becomes each target."""

    def __init__(self, streams: Streams, samples: Sequence[TokenSample]) -> None:
        assert isinstance(streams.runner, TextRunner)
        self._runner = streams.runner
        self._float_model = streams.float_model
        with self._float_model.loaded(self._float_model.tensors), paddle_threads():
            written = [replace(each, target=self._runner.write(each)) for each in track(samples, "Writing in float")]
        super().__init__(written, self._runner.answer)

    def __iter__(self) -> Iterator[tuple[TokenSample, Answer]]:
        with self._float_model.loaded(self._float_model.tensors):
            for sample in self.samples:
                assert sample.target is not None
                yield sample, self._runner.written_answer(sample, sample.target)


class _FusedReference(Reference[TokenSample]):
    """The blocks run once. Each iteration then runs only the head, whose outputs would be too large to keep."""

    def __init__(self, streams: Streams, samples: Sequence[TokenSample], scratch: Path | None) -> None:
        super().__init__(samples, streams.runner.answer)
        self._streams = streams
        self._stream = streams.fused(samples, scratch)
        run_blocks(self._stream, self._stream.blocks)

    def __iter__(self) -> Iterator[tuple[TokenSample, Answer]]:
        float_model = self._streams.float_model
        transformer = self._streams.transformer
        assert transformer
        with float_model.loaded(float_model.names_outside(*transformer.block_names)):
            for number, batch in enumerate(self._stream.batches):
                for place, hidden in zip(batch, self._stream.hidden_states(number), strict=True):
                    sample = self.samples[place]
                    yield sample, self._finish(sample, hidden)

    def _finish(self, sample: TokenSample, hidden: np.ndarray) -> Answer:
        transformer = self._streams.transformer
        runner = self._streams.runner
        assert isinstance(transformer, TextTransformer) and isinstance(runner, TextRunner)
        output = transformer.finish(sample, hidden[None])
        return runner.answer_from(sample, runner.outputs_in(output))

    def close(self) -> None:
        self._stream.close()


class _HostReference(Reference):
    """The same, through the host's own layers."""

    def __init__(self, streams: Streams, samples: Sequence, scratch: Path | None) -> None:
        super().__init__(samples, streams.runner.answer)
        self._runner = streams.runner
        layout = streams.survey(samples, scratch)
        self._stream = streams.through_host(layout, samples, scratch)
        end = layout.paths.index(layout.listed[-1]) + 1 if layout.listed else 0
        run_blocks(self._stream, layout.blocks[:end])

    def __iter__(self) -> Iterator[tuple[object, Answer]]:
        for places, outputs in self._stream.model_outputs():
            for row, place in enumerate(places):
                own_outputs = outputs if len(places) == 1 else [output[row : row + 1] for output in outputs]
                yield self.samples[place], self._runner.answer_from(self.samples[place], own_outputs)

    def close(self) -> None:
        self._stream.close()
