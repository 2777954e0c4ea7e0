"""Reads the token samples of a text model, runs them through it, and decodes its outputs for the report.

An answer is a model's output in the form that its task's metric compares. The host is the model's library, such as
PaddleNLP.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from paddle.nn import Layer

from ...calibration.stream import SampleBatch, batches_of_equal_length
from ...datasets import samples as token_samples
from ...datasets.records import Columns
from ...datasets.samples import LabelledPassage, SamplePurpose, TextEncoder, TokenAnnotation, TokenRange, TokenSample
from ...errors import ForwardError, QuantizationError
from ...evaluation import tasks
from ...evaluation.metrics import GeneratedTokens
from ...evaluation.report import Caveat
from ...evaluation.tasks import Answer
from ...nn.tensors import flatten_outputs
from ...recipe import Recipe, needs_calibration
from ...runtime.extras import require_extra
from ..data import Purpose, SampleReader
from .runner import NO_TOKEN, Runner, TokenNotifier
from .text_model import PROMPT_TOKENS, SHORT_TOKENS, SHOWN_TOKENS, LabelList, TextModel, text_answer

_CORPUS = Path(token_samples.__file__).parent / "corpus"
BUILT_IN_CALIBRATION = _CORPUS / "calibration.txt"
_BUILT_IN_EVALUATION = _CORPUS / "evaluation.txt"

_WINDOW = 512
CALIBRATION_TOKENS = 32 * _WINDOW
_CAUSAL_TOKENS = {Purpose.CALIBRATION: CALIBRATION_TOKENS, Purpose.EVALUATION: 16 * _WINDOW}
_ENCODER_TOKENS = {Purpose.CALIBRATION: CALIBRATION_TOKENS, Purpose.EVALUATION: math.inf}
_MAX_SAMPLES = 2000
_MAX_GENERATED_SAMPLES = tasks.ENOUGH_VECTORS  # both encoder-decoders generate a text for each
_NOISE_SAMPLES = 8
_TOLERATED_SHARE = 0.1  # of the samples that lack a prompt, or of the labels that are cut off
_SAMPLE_PURPOSES = {
    tasks.INFORMATION_EXTRACTION: SamplePurpose.EXTRACTION,
    tasks.ENTITIES: SamplePurpose.TAGGING,
    tasks.TOKEN_CLASSIFICATION: SamplePurpose.TAGGING,
    tasks.TEXT_EMBEDDING: SamplePurpose.EMBEDDING,
    tasks.RANKING: SamplePurpose.RANKING,
    tasks.SPAN_EXTRACTION: SamplePurpose.ANSWERING,
    tasks.TEXT_TO_TEXT: SamplePurpose.TEXT_TO_TEXT,
}

_MAX_GENERATED_TOKENS = 32
# The model's generation config would otherwise decide these options.
_GREEDY = {"decode_strategy": "greedy_search", "min_length": 0, "num_return_sequences": 1, "pad_token_id": 0}


class TextReader(SampleReader[TokenSample]):
    """Reads token samples from the data of a recipe or, without any, from a built-in text."""

    holds_out = False
    noise_name = "random tokens (the model has no tokenizer)"

    def __init__(self, recipe: Recipe, model: TextModel, tokenizer: TextEncoder | None) -> None:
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
        from ...datasets.built_in import read_pairs
        from ...datasets.sampler import Sampler  # a process that only runs a model needs none of the parsers

        model = self._model
        recipe = self.recipe
        is_evaluation = purpose is Purpose.EVALUATION
        length = recipe.eval_seqlen if is_evaluation else recipe.calib_seqlen
        is_built_in = self.is_built_in(purpose)
        if is_evaluation and is_built_in and self._tokenizer is None:
            raise QuantizationError(
                "--max-drop needs data to evaluate on, and the model came without a tokenizer for the built-in text. "
                "Give token ids as --eval, or pass tokenizer=."
            )
        sampler = Sampler(
            tokenizer=self._tokenizer,
            causal=model.causal,
            vocab_size=model.vocabulary,
            max_length=min(length, model.context_limit or length),
            pad_id=None if model.ends_with_pad else model.pad_id,
            columns=Columns() if is_built_in else Columns(recipe.text_column, recipe.label_column),
            has_token_types=model.has_token_types,
            encoding=None if is_built_in else recipe.encoding,
            purpose=_SAMPLE_PURPOSES.get(model.task),
        )
        data = self.data(purpose)
        if (
            is_built_in
            and isinstance(data, Path)
            and sampler.purpose in (SamplePurpose.EXTRACTION, SamplePurpose.RANKING, SamplePurpose.ANSWERING)
        ):
            data = read_pairs(data, sampler.purpose, several=is_evaluation)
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
        """Takes `count` samples or, without a count, enough to reach the purpose's number of tokens."""
        model = self._model
        tokens = _CAUSAL_TOKENS if model.causal else _ENCODER_TOKENS
        writes = model.task is tasks.TEXT_TO_TEXT and purpose is not Purpose.CALIBRATION
        taken = token_samples.take_samples(
            samples, count, tokens[purpose], _MAX_GENERATED_SAMPLES if writes else _MAX_SAMPLES
        )
        if self._are_multi_label(taken):
            return [replace(sample, label=LabelList(sample.label)) for sample in taken]
        return taken

    def take_spare(self, samples: Iterator[TokenSample]) -> list[TokenSample]:
        """Takes further samples of the calibration data, without their labels, which nothing has checked."""
        task = self._model.task
        if task is tasks.LANGUAGE_MODEL:
            taken = self.take(samples, Purpose.EVALUATION, self.recipe.eval_samples)
            is_enough = sum(len(sample.ids) - 1 for sample in taken) >= tasks.ENOUGH_TOKENS
        else:
            taken = self.take(samples, Purpose.EVALUATION, self.recipe.eval_samples or task.enough_samples)
            is_enough = len(taken) >= task.enough_samples
        return [replace(sample, label=None) for sample in taken] if is_enough else []

    def _are_multi_label(self, samples: Sequence[TokenSample]) -> bool:
        """Returns whether the data is multi-label. PaddleNLP's own scripts leave that out of the config."""
        model = self._model
        if model.task is tasks.MULTI_LABEL:
            return any(sample.label is not None for sample in samples)
        return model.is_classifier and any(map(model.has_several_labels, samples))

    def seen_in(self, samples: Sequence[TokenSample]) -> Callable[[TokenSample], bool]:
        """Returns a function that tells whether a sample has the tokens of one of these, or overlaps it in a file."""
        has_same_tokens = super().seen_in(samples)
        spans: dict[str, list[TokenRange]] = defaultdict(list)
        for sample in samples:
            if sample.span:
                spans[sample.span.source].append(sample.span)

        def is_seen(sample: TokenSample) -> bool:
            span = sample.span
            return has_same_tokens(sample) or bool(span and any(map(span.overlaps, spans.get(span.source, ()))))

        return is_seen

    def doubts(self, evaluation: Sequence[TokenSample]) -> list[Caveat]:
        """Returns why the evaluation is weak: many samples lack a prompt, or truncation cut off many labelled spans."""
        doubts: list[Caveat] = []
        if sum(sample.lacks_prompt for sample in evaluation) > _TOLERATED_SHARE * len(evaluation):
            doubts.append("no prompts")
        labels = [sample.label for sample in evaluation if isinstance(sample.label, TokenAnnotation)]
        kept = sum(len(label.spans) for label in labels)
        cut_off = sum(label.cut_off for label in labels)
        passages = [sample.label for sample in evaluation if isinstance(sample.label, LabelledPassage)]
        kept += sum(passage.holds_an_answer for passage in passages)
        cut_off += sum(not passage.holds_an_answer for passage in passages)
        if cut_off > _TOLERATED_SHARE * (kept + cut_off):
            doubts.append("long texts")
        return doubts

    def noise(self) -> list[TokenSample]:
        random = np.random.default_rng(self.recipe.seed)
        rows = random.integers(self._model.vocabulary, size=(_NOISE_SAMPLES, self._model.short_length))
        return [TokenSample(ids, np.zeros_like(ids), where=self.noise_name) for ids in rows]


class TextCodec(TextEncoder, Protocol):
    """A tokenizer that also turns ids back into text."""

    def decode(self, ids: list[int]) -> str: ...


class TextRunner(Runner[TokenSample]):
    """Runs token samples through a text model. A host subclasses it to say how the model is called."""

    def __init__(self, model: Layer, text_model: TextModel) -> None:
        super().__init__(model)
        self.text_model = text_model
        self.task = text_model.task

    @abstractmethod
    def tokenizer(self, given: Any) -> TextCodec:
        """Wraps one of the host's own tokenizers."""

    @abstractmethod
    def call(self, samples: Sequence[TokenSample]) -> object:
        """Returns the model's output for samples of one length."""

    @abstractmethod
    def padded(self, samples: Sequence[TokenSample]) -> dict[str, np.ndarray]:
        """Returns the model's arguments for samples of any lengths, including `input_ids` and `attention_mask`."""

    @abstractmethod
    def call_generate(self, prompt: np.ndarray, **options: Any) -> np.ndarray:
        """Returns the new tokens that the host's `generate` gives for one prompt, with one beam and these options."""

    def generate(self, prompt: np.ndarray, count: int, on_token: Callable[[], None] | None = None) -> np.ndarray:
        """Generates greedily. Given `on_token`, it does not stop before `count` tokens."""
        timing = {"streamer": TokenNotifier(on_token), "eos_token_id": NO_TOKEN} if on_token else {}
        return self.call_generate(prompt, max_new_tokens=count, **_GREEDY, **timing)

    def reader(self, recipe: Recipe, tokenizer: Any = None) -> TextReader:
        return TextReader(recipe, self.text_model, None if tokenizer is None else self.tokenizer(tokenizer))

    def run(self, samples: Sequence[TokenSample]) -> list[np.ndarray]:
        with self._explaining_failure("Its forward pass"):
            output = self.call(samples)
        return self.select_outputs(output)

    @contextmanager
    def _explaining_failure(self, what: str) -> Iterator[None]:
        """Turns an unexpected error of the model into a ForwardError. `what` names the call that failed."""
        try:
            yield
        except (QuantizationError, OSError, MemoryError):
            raise
        except Exception as error:  # whatever a model raises that wants other inputs than a text's
            raise ForwardError(
                f"paddle-quant-plugin cannot run this {type(self.model).__name__} on a text's tokens, so it can "
                f"neither calibrate nor check it. {what} raises {error!r}. "
                "--algorithm rtn --no-verify quantizes it without running it."
            ) from error

    def select_outputs(self, output: object) -> list[np.ndarray]:
        """Returns the logits or the features. A span extractor has two outputs, for the starts and for the ends."""
        parts = list(output.values()) if isinstance(output, dict) else output
        count = 2 if self.task in (tasks.SPAN_EXTRACTION, tasks.INFORMATION_EXTRACTION) else 1
        return flatten_outputs(parts[:count] if isinstance(parts, list | tuple) else parts)

    def batches(self, samples: Sequence[TokenSample]) -> list[SampleBatch]:
        return [
            SampleBatch(indices, partial(self.run, [samples[index] for index in indices]))
            for indices in batches_of_equal_length(samples)
        ]

    def quick_sample(self, samples: Sequence[TokenSample]) -> TokenSample:
        longest = max(samples, key=lambda sample: len(sample.ids))
        return TokenSample(longest.ids[:SHORT_TOKENS], longest.token_type_ids[:SHORT_TOKENS])

    def make_answer(self, sample: TokenSample, outputs: list[np.ndarray]) -> Answer:
        return text_answer(self.text_model, sample, outputs)

    def answer(self, sample: TokenSample) -> Answer:
        """Returns the model's answer. For an encoder-decoder, the sample's target is what the float model generated."""
        if self.task is tasks.TEXT_TO_TEXT:
            return self.answer_with_text(sample, self.generate_text(sample))
        return super().answer(sample)

    def generate_text(self, sample: TokenSample) -> np.ndarray:
        """Returns the first tokens that an encoder-decoder generates for the sample."""
        with self._explaining_failure("Its `generate`"):
            return self.generate(sample.ids, min(_MAX_GENERATED_TOKENS, self.text_model.short_length))

    def answer_with_text(self, sample: TokenSample, written: np.ndarray) -> Answer:
        """Returns an encoder-decoder's answer: the `written` tokens, and its teacher-forced logits for the target."""
        (logits,) = self.run([sample])
        tokens = tuple(written.tolist())
        return Answer(self.task, GeneratedTokens(tokens, logits[0]), brief=tokens)

    def describe_input(self, sample: TokenSample, tokenizer: TextCodec | None) -> str:
        shown = PROMPT_TOKENS if self.task is tasks.LANGUAGE_MODEL else SHOWN_TOKENS
        return decode_tokens(sample.ids[:shown], tokenizer)

    def describe_answer(self, sample: TokenSample, brief: Any, tokenizer: TextCodec | None) -> str:
        """Returns an answer's short form, `brief`, as text for the report's examples."""

        def span_text(first: int, last: int) -> str:
            return decode_tokens(sample.ids[first : last + 1], tokenizer)

        if self.task is tasks.RANKING:
            return brief
        if self.task is tasks.SPAN_EXTRACTION:
            return span_text(*brief)
        if self.task is tasks.INFORMATION_EXTRACTION:
            return "; ".join(span_text(*span) for span in brief)
        if self.task is tasks.ENTITIES:
            return "; ".join(f"{span_text(first, last)} ({kind})" for first, last, kind in brief)
        if self.text_model.predicts_tokens:
            return decode_tokens(np.array(brief), tokenizer)
        return " ".join(self.text_model.class_names.get(index, str(index)) for index in brief)


def decode_tokens(ids: np.ndarray, tokenizer: TextCodec | None) -> str:
    return tokenizer.decode(ids.tolist()) if tokenizer else " ".join(map(str, ids))
