"""The backend of document models: that of any dynamic model, on crops, and proved by the text that it writes."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ... import plugins
from ...evaluation.fidelity import Comparison, Reference
from ...evaluation.metrics import Reading
from ...evaluation.report import Example
from ...evaluation.speed import TokenRates, token_rates
from ...evaluation.tasks import DOCUMENT_READING, Answer
from ...kernels.memory import release_unused
from ...manifest import CalibrationFacts
from ...recipe import Recipe
from ...runtime.progress import working
from ..backend import NotComparable, Timing, Workspace, describe_calibration
from ..data import Purpose
from ..dynamic import timing
from ..dynamic.backend import DynamicBackend
from ..dynamic.result import DynamicResult
from ..dynamic.source import Checkpoint
from ..static.images import spread
from ..static.samples import GraphSample
from .crops import USUAL_COUNTS, CropReader, pixels_of, usual_share
from .resident_decoder import head_matrix, resident_decoder
from .runner import CropRunner, Processor, ReadCrop
from .streams import DocumentStreams

_TIMED_TOKENS = 16


class _FloatReadings(Reference):
    """The float model writes its texts once. Each iteration then runs only the head, whose outputs are too large."""

    def __init__(
        self, streams: DocumentStreams, crops: Sequence[GraphSample], length: int, scratch: Path | None
    ) -> None:
        super().__init__(crops, streams.runner.answer)
        self._streams = streams
        self._final_states: list[tuple[ReadCrop, np.ndarray]] = []
        prompts = streams.float_prompts(crops, scratch)
        assert streams.transformer
        in_float = resident_decoder(streams.float_model, streams.transformer, rounded=False)
        with working("Reading in float"), in_float as decoder:
            for crop, written in zip(crops, streams.continuations(decoder, prompts, length), strict=True):
                hidden, _ = decoder.read(decoder.with_its_tokens(written))
                before_each_token = hidden[written.prompt.length - 1 : -1].copy()
                self._final_states.append((ReadCrop(crop, written.tokens, written.most_tokens), before_each_token))
        del decoder
        release_unused()

    def __iter__(self) -> Iterator[tuple[ReadCrop, Answer]]:
        head = head_matrix(self._streams.float_model)
        for read, hidden in self._final_states:
            text = self._streams.runner.processor.text(read.float_tokens)
            yield read, Answer(DOCUMENT_READING, Reading(text, plugins.kernels().matmul(head, hidden)), brief=text)


class _DocumentResult(DynamicResult):
    _runner: CropRunner
    _source: DocumentStreams

    def in_words(self, comparisons: Sequence[Comparison]) -> list[Example]:
        return [Example(input=each.sample.where, float=each.exact, quantized=each.rounded) for each in comparisons]

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        """On the smallest crop. The prompt's time includes the vision encoder's."""
        crop = min(samples, key=pixels_of)
        rates = _rates(self._runner, crop)
        self._free_model()
        with timing.runnable_float(self._source):
            float_rates = _rates(self._source.runner, crop)
        return timing.compare(rates, float_rates, self._source.adapter.host_name)


def _rates(runner: CropRunner, crop: GraphSample) -> TokenRates:
    prompt_tokens = runner.processor.inputs(crop)["input_ids"].shape[1]
    return token_rates(partial(runner.generate, crop, _TIMED_TOKENS), prompt_tokens)


class DocumentBackend(DynamicBackend):
    streams: DocumentStreams

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, scratch: Path) -> None:
        self._processor: Processor = checkpoint.tokenizer()
        super().__init__(checkpoint, recipe, scratch)

    def _open_streams(self) -> DocumentStreams:
        return DocumentStreams(self.float_model, self.recipe, self._processor)

    def plan(self) -> None:
        super().plan()
        self._processor.load()  # or the result would not load either

    def reader(self, result_folder: Path | None = None) -> CropReader:
        return self.streams.runner.reader(self.recipe)

    def select_inputs(self, inputs: list[GraphSample], purpose: Purpose) -> list[GraphSample]:
        """Returns a few of the crops. Its own reader cuts better ones from the built-in pages."""
        recipe = self.recipe
        is_judging = purpose is Purpose.EVALUATION
        if recipe.calib is None and not (is_judging and recipe.eval is not None):
            return []
        asked = recipe.eval_samples if is_judging else recipe.calib_samples
        count = asked or USUAL_COUNTS[purpose]
        chosen = [inputs[place] for place in spread(len(inputs), count)]
        return chosen if asked else usual_share(chosen, count)

    def _describe(self, samples: Sequence[GraphSample]) -> CalibrationFacts | None:
        return describe_calibration(samples, [dict(crop.options) for crop in samples])

    def reload(self, folder: Path) -> DynamicResult:
        return _DocumentResult(self._checkpoint_at(folder), self.streams, self.origin.weight_bytes)

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference:
        if self.streams.transformer is None:
            raise NotComparable(f"The result loads, but it was not compared, because {self.streams.why_not_fused}.")
        return _FloatReadings(self.streams, samples, self.recipe.eval_seqlen, scratch)
