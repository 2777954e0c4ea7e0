"""Runs a float model with little of it in memory, to calibrate it and to get the outputs that evaluation compares with.

A stream holds all samples' activations between two transformer blocks. The fused stream computes each block in one call
of our kernels, and is used if that matches the layers of the host (PaddleNLP or PaddleX). Otherwise the host stream
runs the model's own layers.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from paddle.nn import Layer

from ...architectures.tables import standard_inputs, table_inputs
from ...calibration.block_layout import trace_layout
from ...calibration.fused_stream import FusedStream, InputBatch
from ...calibration.host_stream import HostStream
from ...calibration.stream import BlockWeights, CalibrationBlock, Spill, Stream, batches_of_equal_length
from ...checkpoints.float_model import FloatModel
from ...datasets.samples import TokenSample
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import LANGUAGE_MODEL, TEXT_TO_TEXT, Answer
from ...nn.fused.change_detection import Snapshot
from ...nn.fused.check import check_against_host
from ...nn.fused.transformer import NotFusable, TextTransformer, Transformer
from ...runtime.progress import track
from ...runtime.threads import paddle_threads
from .adapter import get_adapter
from .runner import Runner
from .text_runner import TextRunner

WHOLE_FLOAT_BYTES = 1_000_000_000  # a larger float model is loaded in parts where possible

AnswerMaker = Callable[[Any, list[np.ndarray]], Answer]


class StreamFactory:
    """A float model with its adapter and runner, which opens streams that take samples through it block by block.

    Activations past `memory_budget` go to the scratch folder that each stream is given.
    """

    def __init__(
        self, float_model: FloatModel, memory_budget: int, companions: Mapping[str, Path] | None = None
    ) -> None:
        self._companions = companions or {}
        self._memory_budget = memory_budget
        self.float_model = float_model
        self.adapter = get_adapter(float_model.model)
        self.runner = self.make_runner(float_model.model)
        self.is_language_model = self.runner.task is LANGUAGE_MODEL
        self.why_not_fused = ""

    def make_runner(self, model: Layer) -> Runner:
        """Returns the runner of the float model, or of a quantized model that is to take the same samples."""
        return get_adapter(model).runner(self._companions)

    @functools.cached_property
    def transformer(self) -> Transformer | None:
        """Returns the model's description for our kernels, or None unless they compute what the host's layers do."""
        try:
            return self._check_against_host(self.adapter.transformer())
        except NotFusable as reason:
            self.why_not_fused = str(reason)
            return None

    def _check_against_host(self, transformer: Transformer) -> Transformer:
        """Compares the first block on our kernels and on the host. Returns the transformer, or raises NotFusable."""
        in_base = set(self.float_model.names_within(transformer.base_path))
        with self.float_model.loaded(in_base - set(self.float_model.names_within(*transformer.block_names[1:]))):
            check_against_host(transformer)
        return transformer

    def can_run_fused(self) -> bool:
        """Returns whether the fused stream gives the model's outputs. It would skip a user's hooks and own code."""
        transformer = self.transformer
        if not (isinstance(transformer, TextTransformer) and transformer.can_stream):
            return False
        return not (transformer.snapshot().fallback_reason() or transformer.find_unlike_block())

    def can_calibrate_fused(self) -> bool:
        """Returns whether the fused stream also exposes every layer input that the architecture table names.

        It exposes only the four standard inputs of a transformer block.
        """
        if self.transformer is None or not self.can_run_fused():
            return False
        return table_inputs(self.transformer.table) == standard_inputs(self.transformer.table)

    def open_fused_stream(self, samples: Sequence, scratch: Path | None) -> Stream:
        """Opens the fused stream. No other stream can measure static KV scales."""
        transformer = self.transformer
        if not isinstance(transformer, TextTransformer):
            raise QuantizationError("Static KV scales cannot be measured on input batches. Leave static_kv out.")
        stream = FusedStream(self.float_model, transformer, self._memory_budget, scratch)
        with self.float_model.loaded(self.float_model.names_within(*transformer.embedding_paths())):
            for indices in batches_of_equal_length(samples):
                stream.enter([InputBatch(indices, transformer.make_inputs([samples[index] for index in indices]))])
        return stream

    def open_host_stream(self, samples: Sequence, scratch: Path | None, share: slice = slice(None)) -> HostStream:
        """Opens a stream through the host's layers, for this rank's `share` of the samples."""
        new_spill = functools.partial(Spill, self._memory_budget, scratch)
        layout = trace_layout(self.float_model, self.adapter.tables(), self.runner.probes(samples), new_spill)
        return HostStream(self.float_model, layout, self.runner.batches(samples[share]), new_spill())


def is_large(float_model: FloatModel) -> bool:
    return float_model.float32_bytes > WHOLE_FLOAT_BYTES


def open_reference(
    streams: StreamFactory, samples: Sequence, scratch: Path | None, make_answer: AnswerMaker | None = None
) -> Reference:
    """Returns the float model's outputs for the samples, computed in the cheapest way that the model allows.

    `make_answer` turns a sample's outputs into its answer, in place of the runner's method of that name.
    """
    float_model = streams.float_model
    runner = streams.runner
    make_answer = make_answer or runner.make_answer
    if isinstance(runner, TextRunner) and runner.task is TEXT_TO_TEXT:
        # An encoder-decoder generates token by token, so it is whole in memory. Its output becomes the target.
        with float_model.loaded(float_model.tensors), paddle_threads():
            samples = [replace(each, target=runner.generate_text(each)) for each in track(samples, "Writing in float")]
        return _WholeReference(float_model, samples, lambda sample: runner.answer_with_text(sample, sample.target))
    transformer = streams.transformer
    if transformer and streams.can_run_fused():
        around_blocks = Snapshot(transformer.surroundings(), transformer.table_packages)
        if around_blocks.fallback_reason() is None:
            return _FusedReference(streams, samples, scratch, make_answer)
    if float_model.is_live or not is_large(float_model):
        return _WholeReference(float_model, samples, lambda sample: make_answer(sample, runner.run([sample])))
    return _HostReference(streams, samples, scratch, make_answer)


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
    """A reference whose blocks run once, on our kernels.

    Each iteration runs the head again, since its outputs are too large to keep.
    """

    def __init__(
        self, streams: StreamFactory, samples: Sequence[TokenSample], scratch: Path | None, make_answer: AnswerMaker
    ) -> None:
        super().__init__(samples, streams.runner.answer)
        self._make_answer = make_answer
        self._float_model = streams.float_model
        self._runner = cast(TextRunner, streams.runner)
        self._stream = cast(FusedStream, streams.open_fused_stream(samples, scratch))
        run_blocks(self._stream, self._stream.blocks)

    def __iter__(self) -> Iterator[tuple[TokenSample, Answer]]:
        with self._float_model.loaded(self._float_model.names_outside(*self._stream.transformer.block_names)):
            for batch, indices in enumerate(self._stream.batches):
                for index, hidden in zip(indices, self._stream.hidden_states(batch), strict=True):
                    yield self.samples[index], self._run_head(self.samples[index], hidden)

    def _run_head(self, sample: TokenSample, hidden: np.ndarray) -> Answer:
        output = cast(TextTransformer, self._stream.transformer).output_from_hidden(sample, hidden[None])
        return self._make_answer(sample, self._runner.select_outputs(output))

    def close(self) -> None:
        self._stream.close()


class _HostReference(Reference):
    """A reference whose blocks run once, on the host's layers. Each iteration runs the layers after the last block."""

    def __init__(
        self, streams: StreamFactory, samples: Sequence, scratch: Path | None, make_answer: AnswerMaker
    ) -> None:
        super().__init__(samples, streams.runner.answer)
        self._make_answer = make_answer
        self._stream = streams.open_host_stream(samples, scratch)
        layout = self._stream.layout
        end = layout.paths.index(layout.listed[-1]) + 1 if layout.listed else 0
        run_blocks(self._stream, layout.blocks[:end])

    def __iter__(self) -> Iterator[tuple[object, Answer]]:
        for indices, outputs in self._stream.model_outputs():
            for row, index in enumerate(indices):
                own_outputs = outputs if len(indices) == 1 else [output[row : row + 1] for output in outputs]
                yield self.samples[index], self._make_answer(self.samples[index], own_outputs)

    def close(self) -> None:
        self._stream.close()
