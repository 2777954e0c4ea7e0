"""A quantized dynamic model, reloaded from its folder to be proved."""

import gc
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from paddle.nn import Layer

from ... import plugins
from ...checkpoints.manifest import Manifest, read_manifest
from ...evaluation.fidelity import Comparison
from ...evaluation.report import Example, Report, Runtime, Size
from ...evaluation.tasks import Answer
from ...kernels.memory import release_unused
from ...nn.state import state_of
from ...numerics.spec import LayerSpec
from ..backend import Result, Timing, facts_of
from ..hosts import adapter_of
from . import timing
from .runner import Runner
from .streams import Streams
from .text import TextRunner, decode

if TYPE_CHECKING:
    from .checkpoint import Checkpoint


def _in_words(spec: LayerSpec) -> str:
    format = spec.format
    scales = f"groups of {format.group_size}" if format.group_size > 0 else "per channel"
    return f"int{format.bits}, {scales}" + (", rotated" if spec.rotated else "")


def dynamic_facts(manifest: Manifest, size: Size) -> Report:
    kinds = {name: _in_words(spec) for name, spec in manifest.layers.items()}
    report = facts_of(manifest, size, kinds, {name: spec.format.bits for name, spec in manifest.layers.items()})
    report.kv_cache = dict(Counter(manifest.kv_cache.values()))
    return report


def _why_layer_by_layer(model: Layer) -> str | None:
    """It makes an ordinary call, since a config can ask every call for what only the host's layers give."""
    state = state_of(model)
    if state.why_not_fused:
        return state.why_not_fused
    for fusion in state.fusions():
        fusion.last_obstacle = "its forward pass does not reach the fused blocks"
        adapter_of(model).call_on_trial(fusion.transformer)
        if fusion.last_obstacle:
            return fusion.last_obstacle
    return None


def runtime_of(model: Layer) -> Runtime:
    obstacle = _why_layer_by_layer(model)
    if obstacle is not None:
        return Runtime(kernels=plugins.describe_kernels(), path="layer-by-layer", reason=obstacle)
    return Runtime(kernels=plugins.describe_kernels(), path="fused", reason=adapter_of(model).describe_fused_path())


class DynamicResult(Result):
    """The two models are never both whole in memory."""

    _runner: Runner

    def __init__(self, checkpoint: "Checkpoint", source: Streams, float_bytes: int) -> None:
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
