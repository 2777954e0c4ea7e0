"""A quantized dynamic model, reloaded from its folder to be proved."""

import gc
from collections.abc import Sequence

import numpy as np

from ...evaluation.fidelity import Comparison
from ...evaluation.report import Example, Report, Runtime, Size
from ...evaluation.tasks import Answer
from ...kernels.memory import release_unused
from ...manifest import Manifest, read_manifest
from ..backend import ReloadedModel, Timing
from . import timing
from .facts import dynamic_facts, runtime_of
from .runner import Runner
from .source import Checkpoint
from .streams import Streams
from .text_runner import TextRunner, decode


class DynamicResult(ReloadedModel):
    """The two models are never both whole in memory."""

    _runner: Runner

    def __init__(self, checkpoint: Checkpoint, source: Streams, float_bytes: int) -> None:
        self._checkpoint = checkpoint
        self._source = source
        self._float_bytes = float_bytes

    def facts(self) -> Report:
        manifest = read_manifest(self._checkpoint.manifest_path(), Manifest)
        return dynamic_facts(manifest, Size.of(self._checkpoint.weight_bytes, self._float_bytes))

    def load(self) -> Runtime:
        model = self._checkpoint.load()
        self._runner = self._source.runner_of(model)
        return runtime_of(model)

    def answer(self, sample: object) -> Answer:
        return self._runner.answer(sample)

    def in_words(self, comparisons: Sequence[Comparison]) -> list[Example]:
        runner = self._runner
        if not (comparisons and isinstance(runner, TextRunner)):
            return []
        tokenizer = self._checkpoint.tokenizer()
        return [
            Example(
                input=runner.input_in_words(each.sample, tokenizer),
                float=runner.answer_in_words(each.sample, each.exact, tokenizer),
                quantized=runner.answer_in_words(each.sample, each.rounded, tokenizer),
            )
            for each in comparisons
        ]

    def time(self, samples: Sequence) -> Timing:
        failure = timing.generation_failure(self._runner, samples)
        prompts = [] if failure else timing.example_prompts(self._runner, samples)
        rates = timing.time_quantized(self._runner, samples, generates=not failure)
        continuations = timing.continuations(self._runner, prompts)
        self._free_model()

        with timing.runnable_float(self._source) as is_whole:
            float_failure = timing.generation_failure(self._source.runner, samples)
            if failure and not float_failure:
                raise failure
            float_rates = timing.time_float(self._source.runner, samples, generates=not failure)
            float_continuations = timing.continuations(self._source.runner, prompts if is_whole else [])
        result = timing.compare(rates, float_rates, self._source.adapter.host_name, samples)
        if failure:
            result.notes.append(
                "The model's `generate` fails on plain tokens, in float too, so whole passes were timed."
            )
        if float_continuations:
            result.examples = self._examples(prompts, float_continuations, continuations)
        return result

    def _free_model(self) -> None:
        del self._runner
        gc.collect()
        release_unused()

    def _examples(self, *columns: list[np.ndarray]) -> list[Example]:
        tokenizer = self._checkpoint.tokenizer()
        texts = [[decode(ids, tokenizer) for ids in column] for column in columns]
        return [
            Example(input=prompt, float=exact, quantized=rounded) for prompt, exact, rounded in zip(*texts, strict=True)
        ]
