"""How token samples go through a text model, and its answers in words."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import numpy as np
from paddle.nn import Layer

from ...calibration.batches import SampleBatch, batches_of_equal_length
from ...datasets.samples import Tokenizer, TokenSample
from ...errors import ForwardError, QuantizationError
from ...evaluation import tasks
from ...evaluation.tasks import Answer
from ...evaluation.text_metrics import Written
from ...nn.tensors import flat_outputs
from ...recipe import Recipe
from .runner import NO_TOKEN, Runner, TokenNotifier
from .text_answers import PROMPT_TOKENS, SHOWN_TOKENS, text_answer
from .text_model import SHORT_TOKENS, TextModel
from .text_reader import TextReader

_MAX_GENERATED_TOKENS = 32
# A config's own defaults would otherwise decide these.
_GREEDY = {"decode_strategy": "greedy_search", "min_length": 0, "num_return_sequences": 1, "pad_token_id": 0}


class DecodingTokenizer(Tokenizer, Protocol):
    def decode(self, ids: list[int]) -> str: ...


class TextRunner(Runner[TokenSample]):
    """Runs token samples through a text model. A host subclasses it to say how the model is called."""

    def __init__(self, model: Layer, text_model: TextModel) -> None:
        super().__init__(model)
        self.text_model = text_model
        self.task = text_model.task

    @abstractmethod
    def tokenizer(self, given: Any) -> DecodingTokenizer:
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
        """Returns the logits or the features. A span has an output for its start and one for its end."""
        parts = list(output.values()) if isinstance(output, dict) else output
        count = 2 if self.task in (tasks.SPAN_EXTRACTION, tasks.INFORMATION_EXTRACTION) else 1
        return flat_outputs(parts[:count] if isinstance(parts, list | tuple) else parts)

    def batches(self, samples: Sequence[TokenSample]) -> list[SampleBatch]:
        return [
            SampleBatch(indices, partial(self.run, [samples[index] for index in indices]))
            for indices in batches_of_equal_length(samples)
        ]

    def quick_sample(self, samples: Sequence[TokenSample]) -> TokenSample:
        longest = max(samples, key=lambda sample: len(sample.ids))
        return TokenSample(longest.ids[:SHORT_TOKENS], longest.segments[:SHORT_TOKENS])

    def answer_from(self, sample: TokenSample, outputs: list[np.ndarray]) -> Answer:
        return text_answer(self.text_model, sample, outputs)

    def answer(self, sample: TokenSample) -> Answer:
        """Returns the model's answer. An encoder-decoder's sample has the float model's text as its target."""
        if self.task is tasks.TEXT_TO_TEXT:
            return self.answer_with_text(sample, self.generate_text(sample))
        return super().answer(sample)

    def generate_text(self, sample: TokenSample) -> np.ndarray:
        """Returns the first tokens that an encoder-decoder generates for the sample."""
        with self._explaining_failure("Its `generate`"):
            return self.generate(sample.ids, min(_MAX_GENERATED_TOKENS, self.text_model.short_length))

    def answer_with_text(self, sample: TokenSample, written: np.ndarray) -> Answer:
        """Returns an encoder-decoder's answer: the text that it has `written`, and its logits along the target."""
        (logits,) = self.run([sample])
        tokens = tuple(written.tolist())
        return Answer(self.task, Written(tokens, logits[0]), brief=tokens)

    def describe_input(self, sample: TokenSample, tokenizer: DecodingTokenizer | None) -> str:
        shown = PROMPT_TOKENS if self.task is tasks.LANGUAGE_MODEL else SHOWN_TOKENS
        return decode(sample.ids[:shown], tokenizer)

    def describe_answer(self, sample: TokenSample, brief: Any, tokenizer: DecodingTokenizer | None) -> str:
        """Returns the `brief` of an answer as text, for the report's examples."""

        def span_text(first: int, last: int) -> str:
            return decode(sample.ids[first : last + 1], tokenizer)

        if self.task is tasks.RANKING:
            return brief
        if self.task is tasks.SPAN_EXTRACTION:
            return span_text(*brief)
        if self.task is tasks.INFORMATION_EXTRACTION:
            return "; ".join(span_text(*span) for span in brief)
        if self.task is tasks.ENTITIES:
            return "; ".join(f"{span_text(first, last)} ({kind})" for first, last, kind in brief)
        if self.text_model.predicts_tokens:
            return decode(np.array(brief), tokenizer)
        return " ".join(self.text_model.class_names.get(index, str(index)) for index in brief)


def decode(ids: np.ndarray, tokenizer: DecodingTokenizer | None) -> str:
    return tokenizer.decode(ids.tolist()) if tokenizer else " ".join(map(str, ids))
