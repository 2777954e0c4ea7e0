"""Chooses how samples stream through a float model: on the fused block if that passes its check, else on the host's."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from paddle.nn import Layer

from ...architectures.tables import inputs_of, standard_inputs
from ...calibration.batches import batches_of_equal_length
from ...calibration.block_layout import trace_layout
from ...calibration.fused_stream import EnteringBatch, FusedStream
from ...calibration.host_stream import HostStream
from ...calibration.spill import Spill
from ...calibration.stream import Stream
from ...checkpoints.float_model import FloatModel
from ...errors import QuantizationError
from ...evaluation.tasks import LANGUAGE_MODEL
from ...nn.fused.check import check_against_host
from ...nn.fused.transformer import NotFusable, TextTransformer, Transformer
from .adapter import adapter_of
from .runner import Runner


class Streams:
    """A float model with its adapter and runner, which opens streams that take samples through it block by block.

    Activations past `memory_budget` go to the scratch folder that each stream is given.
    """

    def __init__(
        self, float_model: FloatModel, memory_budget: int, companions: Mapping[str, Path] | None = None
    ) -> None:
        self._companions = companions or {}
        self._memory_budget = memory_budget
        self.float_model = float_model
        self.adapter = adapter_of(float_model.model)
        self.runner = self.runner_of(float_model.model)
        self.is_language_model = self.runner.task is LANGUAGE_MODEL
        self.why_not_fused = ""

    def runner_of(self, model: Layer) -> Runner:
        """Returns the runner of the float model, or of a quantized one that is to take the same samples."""
        return adapter_of(model).runner(self._companions)

    @functools.cached_property
    def transformer(self) -> Transformer | None:
        """Returns the model as the fused block sees it, or None unless that computes what the host does."""
        try:
            return self._checked(self.adapter.transformer())
        except NotFusable as reason:
            self.why_not_fused = str(reason)
            return None

    def _checked(self, transformer: Transformer) -> Transformer:
        """Compares the first fused block with the host's. Returns the transformer, or raises NotFusable."""
        in_base = set(self.float_model.names_within(transformer.base_path))
        with self.float_model.loaded(in_base - set(self.float_model.names_within(*transformer.block_names[1:]))):
            check_against_host(transformer)
        return transformer

    def can_run_fused(self) -> bool:
        """Returns whether the fused stream gives the model's outputs. It would skip a user's hooks and own code."""
        transformer = self.transformer
        if not (isinstance(transformer, TextTransformer) and transformer.can_stream):
            return False
        return not (transformer.snapshot().obstacle() or transformer.unlike_blocks())

    def can_calibrate_fused(self) -> bool:
        """Returns whether the fused stream can also show all inputs of the model's table. It has the standard four."""
        if self.transformer is None or not self.can_run_fused():
            return False
        return inputs_of(self.transformer.table) == standard_inputs(self.transformer.table)

    def fused_for_calibration(self, samples: Sequence, scratch: Path | None) -> Stream:
        """Opens the fused stream, which is the only one that can measure static KV scales."""
        transformer = self.transformer
        if not isinstance(transformer, TextTransformer):
            raise QuantizationError("Static KV scales cannot be measured on input batches. Leave static_kv out.")
        stream = FusedStream(self.float_model, transformer, self._memory_budget, scratch)
        with self.float_model.loaded(self.float_model.names_within(*transformer.embedding_paths())):
            for indices in batches_of_equal_length(samples):
                stream.enter([EnteringBatch(indices, transformer.enter([samples[index] for index in indices]))])
        return stream

    def open_host_stream(self, samples: Sequence, scratch: Path | None, share: slice = slice(None)) -> HostStream:
        """Opens a stream through the host's layers, for this rank's `share` of the samples."""
        new_spill = functools.partial(Spill, self._memory_budget, scratch)
        layout = trace_layout(self.float_model, self.adapter.tables(), self.runner.probes(samples), new_spill)
        return HostStream(self.float_model, layout, self.runner.batches(samples[share]), new_spill())
