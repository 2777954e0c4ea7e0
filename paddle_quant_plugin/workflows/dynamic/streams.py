"""Chooses how a float model is streamed: on the fused block if that has earned it, else through the host's layers."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle.nn import Layer

from ...calibration.fused_stream import FusedStream, can_stream_fused, token_batches
from ...calibration.host_stream import HostStream
from ...calibration.stream import Stream
from ...calibration.survey import BlockLayout, survey
from ...checkpoints.float_model import FloatModel
from ...errors import QuantizationError
from ...evaluation.tasks import LANGUAGE_MODEL
from ...nn.fused.check import check_against_host
from ...nn.fused.transformer import NotFusable, TextTransformer, Transformer
from .adapter import adapter_of
from .runner import Runner
from .text_runner import TextRunner


class Streams:
    """Opens streams through one float model. Activations past `memory_budget` go to the folder that each is given."""

    def __init__(
        self, float_model: FloatModel, memory_budget: int, companions: Mapping[str, Path] | None = None
    ) -> None:
        self._companions = companions or {}
        self.float_model = float_model
        self.adapter = adapter_of(float_model.model)
        self.runner = self.runner_of(float_model.model)
        self.why_not_fused = ""
        self._memory_budget = memory_budget

    @property
    def is_language_model(self) -> bool:
        return isinstance(self.runner, TextRunner) and self.runner.task is LANGUAGE_MODEL

    def runner_of(self, model: Layer) -> Runner:
        """Of the float model, or of a quantized one that is to take the same samples."""
        return adapter_of(model).runner(self._companions)

    @functools.cached_property
    def transformer(self) -> Transformer | None:
        """The model as the fused block sees it, if that computes what the host does."""
        try:
            return self._checked(self.adapter.transformer())
        except NotFusable as reason:
            self.why_not_fused = str(reason)
            return None

    def _checked(self, transformer: Transformer) -> Transformer:
        in_base = set(self.float_model.names_within(transformer.base_path))
        with self.float_model.loaded(in_base - set(self.float_model.names_within(*transformer.block_names[1:]))):
            check_against_host(transformer)
        return transformer

    def fused(self, samples: Sequence, scratch: Path | None) -> FusedStream:
        transformer = self.transformer
        assert isinstance(transformer, TextTransformer)
        stream = FusedStream(self.float_model, transformer, self._memory_budget, scratch)
        stream.enter(token_batches(self.float_model, transformer, samples))
        return stream

    def fused_for_calibration(self, samples: Sequence, scratch: Path | None) -> Stream:
        """Asked for if it `can_calibrate_fused`, and for static KV scales, which no other stream can measure."""
        if not isinstance(self.transformer, TextTransformer):
            raise QuantizationError("Static KV scales cannot be measured on input batches. Leave static_kv out.")
        return self.fused(samples, scratch)

    def can_run_fused(self) -> bool:
        """A model in memory may have hooks or code of its user's, which must run."""
        transformer = self.transformer
        if not (isinstance(transformer, TextTransformer) and transformer.can_stream):
            return False
        return not (transformer.snapshot().obstacle() or transformer.unlike_blocks())

    def can_calibrate_fused(self) -> bool:
        return self.transformer is not None and self.can_run_fused() and can_stream_fused(self.transformer)

    def survey(self, samples: Sequence, scratch: Path | None) -> BlockLayout:
        probes = self.runner.probes(samples)
        return survey(self.float_model, self.adapter.tables(), probes, self._memory_budget, scratch)

    def through_host(self, layout: BlockLayout, samples: Sequence, scratch: Path | None) -> HostStream:
        return HostStream(self.float_model, layout, self.runner.batches(samples), self._memory_budget, scratch)
