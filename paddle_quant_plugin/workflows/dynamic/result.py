"""A quantized dynamic model, reloaded from its folder to be evaluated and timed."""

import gc
from collections.abc import Sequence
from functools import partial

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
    """A reloaded result. It and the float model are never both whole in memory."""

    _runner: Runner

    def __init__(self, checkpoint: Checkpoint, streams: Streams, float_bytes: int) -> None:
        self._checkpoint = checkpoint
        self._source = streams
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
                input=runner.describe_input(each.sample, tokenizer),
                float=runner.describe_answer(each.sample, each.exact, tokenizer),
                quantized=runner.describe_answer(each.sample, each.rounded, tokenizer),
            )
            for each in comparisons
        ]

    def time(self, samples: Sequence) -> Timing:
        failure = timing.try_generation(self._runner, samples)
        rates = timing.measure_rates(self._runner, samples, generates=not failure, is_float=False)
        examples = [] if failure else timing.generate_examples(self._runner, samples)
        self._free_model()

        float_runner = self._source.runner
        with timing.runnable_float(self._source) as is_whole:
            float_failure = timing.try_generation(float_runner, samples)
            if failure and not float_failure:
                raise failure
            float_rates = timing.measure_rates(float_runner, samples, generates=not failure, is_float=True)
            float_examples = timing.generate_examples(float_runner, samples) if examples and is_whole else []
        result = timing.compare(rates, float_rates, self._source.adapter.host_name, samples)
        if failure:
            note = "The model's `generate` fails on plain tokens, in float too, so whole passes were timed."
            result.notes.append(note)
        if float_examples:
            to_text = partial(decode, tokenizer=self._checkpoint.tokenizer())
            result.examples = [
                Example(input=to_text(prompt), float=to_text(reference), quantized=to_text(quantized))
                for (prompt, reference), (_, quantized) in zip(float_examples, examples, strict=True)
            ]
        return result

    def _free_model(self) -> None:
        del self._runner
        gc.collect()
        release_unused()
