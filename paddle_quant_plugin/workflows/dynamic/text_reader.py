"""Reads the token samples of a text model."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...datasets import samples as token_samples
from ...datasets.annotations import TokenAnnotation
from ...datasets.records import Columns
from ...datasets.samples import SamplePurpose, TextSpan, Tokenizer, TokenSample
from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.report import Doubt
from ...recipe import Recipe, needs_calibration
from ...runtime.extras import require_extra
from ..data import Purpose, SampleReader
from .text_model import LabelList, TextModel

_CORPUS = Path(token_samples.__file__).parent / "corpus"
BUILT_IN_CALIBRATION = _CORPUS / "calibration.txt"
_BUILT_IN_EVALUATION = _CORPUS / "evaluation.txt"

_WINDOW = 512
_CAUSAL_TOKENS = {Purpose.CALIBRATION: 32 * _WINDOW, Purpose.SEARCH: 8 * _WINDOW, Purpose.EVALUATION: 16 * _WINDOW}
_ENCODER_TOKENS = {Purpose.CALIBRATION: 32 * _WINDOW, Purpose.SEARCH: 16 * _WINDOW, Purpose.EVALUATION: math.inf}
_MAX_SAMPLES = 2000
_MAX_GENERATED_SAMPLES = 16  # both encoder-decoders generate a text for each
_NOISE_SAMPLES = 8
_TOLERATED_SHARE = 0.1  # of the samples that lack a prompt, or of the labels that are cut off
_SAMPLE_PURPOSES = {
    tasks.INFORMATION_EXTRACTION: SamplePurpose.EXTRACTION,
    tasks.ENTITIES: SamplePurpose.TAGGING,
    tasks.TOKEN_CLASSIFICATION: SamplePurpose.TAGGING,
    tasks.TEXT_EMBEDDING: SamplePurpose.EMBEDDING,
    tasks.RANKING: SamplePurpose.RANKING,
    tasks.TEXT_TO_TEXT: SamplePurpose.WRITING,
}


class TextReader(SampleReader[TokenSample]):
    """Reads token samples from the data of a recipe or, without any, from a built-in text."""

    holds_out = False
    noise_name = "random tokens (the model has no tokenizer)"

    def __init__(self, recipe: Recipe, model: TextModel, tokenizer: Tokenizer | None) -> None:
        super().__init__(recipe)
        self._model = model
        self._tokenizer = tokenizer

    def calibrates(self) -> bool:
        return needs_calibration(self.recipe)

    def is_built_in(self, purpose: Purpose) -> bool:
        return super().data(purpose) is None

    def data(self, purpose: Purpose) -> object:
        if not self.is_built_in(purpose):
            return super().data(purpose)
        if purpose is not Purpose.EVALUATION:
            return BUILT_IN_CALIBRATION
        can_use_noise = self._tokenizer is None and self.recipe.max_drop is None
        return None if can_use_noise else _BUILT_IN_EVALUATION

    def name(self, purpose: Purpose) -> str:
        return "built-in text" if self.is_built_in(purpose) else super().name(purpose)

    def read(self, purpose: Purpose, count: int | None) -> Generator[TokenSample, None, None]:
        require_extra("paddlenlp")
        from ...datasets.built_in_pairs import as_pairs
        from ...datasets.sampler import Sampler  # a process that only runs a model needs none of the parsers

        model = self._model
        recipe = self.recipe
        is_evaluation = purpose is Purpose.EVALUATION
        length = recipe.eval_seqlen if is_evaluation else recipe.calib_seqlen
        is_built_in = self.is_built_in(purpose)
        if is_evaluation and is_built_in and self._tokenizer is None:
            raise QuantizationError(
                "--max-drop needs data to judge on, and the model came without a tokenizer for the built-in text. "
                "Give token ids as --eval, or pass tokenizer=."
            )
        sampler = Sampler(
            tokenizer=self._tokenizer,
            causal=model.causal,
            vocabulary=model.vocabulary,
            length=min(length, model.context_limit or length),
            pad_id=None if model.ends_with_pad else model.pad_id,
            columns=Columns() if is_built_in else Columns(recipe.text_column, recipe.label_column),
            takes_segments=model.takes_segments,
            encoding=None if is_built_in else recipe.encoding,
            use=_SAMPLE_PURPOSES.get(model.task),
        )
        data = self.data(purpose)
        if is_built_in and isinstance(data, Path) and sampler.use in (SamplePurpose.EXTRACTION, SamplePurpose.RANKING):
            data = as_pairs(data, sampler.use, several=is_evaluation)
        for sample in sampler.read(data, held_out=is_evaluation):
            if is_evaluation:
                self._check_label(sample)
            yield sample

    def _check_label(self, sample: TokenSample) -> None:
        """Refuses a label that the model does not have, before the long work."""
        model = self._model
        if model.is_classifier:
            model.label_classes(sample)
        elif model.task is tasks.ENTITIES and isinstance(sample.label, TokenAnnotation):
            for tag in set(map(str, sample.label.tags or ())):
                model.class_index(tag, sample.where)

    def take(self, samples: Iterator[TokenSample], purpose: Purpose, count: int | None) -> list[TokenSample]:
        model = self._model
        tokens = _CAUSAL_TOKENS if model.causal else _ENCODER_TOKENS
        writes = model.task is tasks.TEXT_TO_TEXT and purpose is not Purpose.CALIBRATION
        taken = token_samples.take_samples(
            samples, count, tokens[purpose], _MAX_GENERATED_SAMPLES if writes else _MAX_SAMPLES
        )
        if self._are_multi_label(taken):
            return [replace(sample, label=LabelList(sample.label)) for sample in taken]
        return taken

    def _are_multi_label(self, samples: Sequence[TokenSample]) -> bool:
        """Returns whether the data is multi-label. PaddleNLP's own scripts leave that out of the config."""
        model = self._model
        if model.task is tasks.MULTI_LABEL:
            return any(sample.label is not None for sample in samples)
        return model.is_classifier and any(map(model.has_several_labels, samples))

    def seen_in(self, samples: Sequence[TokenSample]) -> Callable[[TokenSample], bool]:
        has_same_tokens = super().seen_in(samples)
        spans: dict[str, list[TextSpan]] = defaultdict(list)
        for sample in samples:
            if sample.span:
                spans[sample.span.source].append(sample.span)

        def is_seen(sample: TokenSample) -> bool:
            span = sample.span
            return has_same_tokens(sample) or bool(span and any(map(span.overlaps, spans.get(span.source, ()))))

        return is_seen

    def doubts(self, evaluation: Sequence[TokenSample]) -> list[Doubt]:
        doubts: list[Doubt] = []
        if sum(sample.lacks_prompt for sample in evaluation) > _TOLERATED_SHARE * len(evaluation):
            doubts.append("no prompts")
        labels = [sample.label for sample in evaluation if isinstance(sample.label, TokenAnnotation)]
        kept = sum(len(label.spans) for label in labels)
        cut_off = sum(label.cut_off for label in labels)
        if cut_off > _TOLERATED_SHARE * (kept + cut_off):
            doubts.append("long texts")
        return doubts

    def noise(self) -> list[TokenSample]:
        random = np.random.default_rng(self.recipe.seed)
        rows = random.integers(self._model.vocabulary, size=(_NOISE_SAMPLES, self._model.short_length))
        return [TokenSample(ids, np.zeros_like(ids), where=self.noise_name) for ids in rows]
