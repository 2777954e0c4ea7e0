"""A quantized dynamic-graph (eager) model, reloaded from its folder to be evaluated and timed."""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from ...calibration.block_layout import find_listed_blocks
from ...checkpoints.float_model import FloatModel
from ...datasets.samples import TokenSample
from ...errors import QuantizationError
from ...evaluation.fidelity import Comparison
from ...evaluation.report import Example, Report, Runtime, Size, Speed
from ...evaluation.speed import describe_slowdown, samples_per_second, time_generation
from ...evaluation.tasks import LANGUAGE_MODEL, TEXT_TO_TEXT, Answer
from ...kernels.memory import release_unused
from ...kernels.threads import thread_count
from ...manifest import Manifest, read_manifest
from ...nn.fused.generation import plain_decoding
from ...nn.surgery import join_path
from ...nn.tensors import borrowing
from ...runtime.threads import paddle_threads
from ..backend import ReloadedModel, Timing
from ..data import SampleReader, choose_data
from .building import describe_manifest, describe_runtime
from .runner import Runner, UserBatch
from .source import Checkpoint
from .streams import StreamFactory, is_large
from .text_model import PROMPT_TOKENS
from .text_runner import TextRunner, decode_tokens

_TIMED_SAMPLES = 14
_TIMED_PROMPT_TOKENS = 64
_NEW_TOKENS = 32
_NEW_FLOAT_TOKENS = 8
_EXAMPLES = 2
_EXAMPLE_TOKENS = 12
_BLAS_SPIN_SECONDS = 0.25  # BLAS threads keep spinning for a while after their last job


class DynamicResult(ReloadedModel):
    """A quantized model, reloaded from its folder. It and the float model are never both whole in memory."""

    _runner: Runner

    def __init__(self, checkpoint: Checkpoint, streams: StreamFactory, float_bytes: int) -> None:
        self._checkpoint = checkpoint
        self._streams = streams
        self._float_bytes = float_bytes

    def facts(self) -> Report:
        manifest = read_manifest(self._checkpoint.manifest_path(), Manifest)
        return describe_manifest(manifest, Size.from_bytes(self._checkpoint.weight_bytes, self._float_bytes))

    def load(self) -> Runtime:
        model = self._checkpoint.load()
        self._runner = self._streams.make_runner(model)
        return describe_runtime(model)

    def answer(self, sample: object) -> Answer:
        return self._runner.answer(sample)

    def make_examples(self, comparisons: Sequence[Comparison]) -> list[Example]:
        runner = self._runner
        if not (comparisons and isinstance(runner, TextRunner)):
            return []
        tokenizer = self._checkpoint.tokenizer()
        return [
            Example(
                input=runner.describe_input(each.sample, tokenizer),
                float=runner.describe_answer(each.sample, each.reference, tokenizer),
                quantized=runner.describe_answer(each.sample, each.quantized, tokenizer),
            )
            for each in comparisons
        ]

    def time(self, samples: Sequence) -> Timing:
        """Times the quantized model, frees it, and times the float model. A language model also generates examples."""
        failure = try_generation(self._runner, samples)
        speed = measure_speed(self._runner, samples, generates=not failure, is_float=False)
        examples = [] if failure else generate_examples(self._runner, samples)
        self._free_model()

        float_runner = self._streams.runner
        with loading_float_for_timing(self._streams) as is_whole:
            float_failure = try_generation(float_runner, samples)
            if failure and not float_failure:
                raise failure
            float_speed = measure_speed(float_runner, samples, generates=not failure, is_float=True)
            float_examples = generate_examples(float_runner, samples) if examples and is_whole else []
        result = compare_speeds(speed, float_speed, self._streams.adapter.host_name)
        if failure:
            note = "The model's `generate` fails on plain tokens, in float too, so whole passes were timed."
            result.notes.append(note)
        if float_examples:
            to_text = partial(decode_tokens, tokenizer=self._checkpoint.tokenizer())
            result.examples = [
                Example(input=to_text(prompt), float=to_text(reference), quantized=to_text(quantized))
                for (prompt, reference), (_, quantized) in zip(float_examples, examples, strict=True)
            ]
        return result

    def _free_model(self) -> None:
        del self._runner
        gc.collect()
        release_unused()


def _as_generator(runner: Runner) -> TextRunner | None:
    """Returns the runner if its model generates text, or else None."""
    return runner if isinstance(runner, TextRunner) and runner.task in (LANGUAGE_MODEL, TEXT_TO_TEXT) else None


def _half_context(runner: TextRunner) -> int:
    return (runner.text_model.context_limit or 2 * _TIMED_PROMPT_TOKENS) // 2


def _time_generation(runner: TextRunner, prompt: np.ndarray, new_tokens: int) -> Speed:
    """Measures the speed of prefill and of decoding, through the model's own `generate`."""
    with plain_decoding():
        return time_generation(partial(runner.generate, prompt, new_tokens), len(prompt), thread_count())


def try_generation(runner: Runner, samples: Sequence) -> Exception | None:
    """Warms up the model's `generate`, and returns its error if it fails, as it does on plain ids for some classes."""
    generator = _as_generator(runner)
    try:
        if generator:
            _time_generation(generator, np.resize(samples[0].ids, min(4, _half_context(generator))), 2)
    except Exception as error:
        return error
    return None


def measure_speed(runner: Runner, samples: Sequence, generates: bool, is_float: bool) -> Speed:
    """Times generation if `generates` is set and the model generates text, and else whole forward passes."""
    if not is_float:
        time.sleep(_BLAS_SPIN_SECONDS)
    generator = _as_generator(runner)
    if generator is None or not generates:
        return _time_passes(runner, samples[:_TIMED_SAMPLES])
    max_length = _half_context(generator)
    prompt = np.resize(samples[0].ids, min(_TIMED_PROMPT_TOKENS, max_length))
    return _time_generation(generator, prompt, max(2, min(_NEW_FLOAT_TOKENS if is_float else _NEW_TOKENS, max_length)))


def _time_passes(runner: Runner, samples: Sequence) -> Speed:
    rate = samples_per_second({"": lambda sample: runner.run([sample])}, samples)[""]
    sizes = [sample.size if isinstance(sample, UserBatch) else 1 for sample in samples]
    speed = Speed.of_samples(thread_count(), rate.times(float(np.mean(sizes))))
    speed.batch_size = max(sizes)
    lengths = [len(sample.ids) for sample in samples if isinstance(sample, TokenSample)]
    speed.sample_tokens = round(np.mean(lengths)) if lengths else None
    return speed


def generate_examples(runner: Runner, samples: Sequence[TokenSample]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns a few prompts, each with the tokens that a language model generates after it."""
    if not (isinstance(runner, TextRunner) and runner.task is LANGUAGE_MODEL):
        return []
    max_length = _half_context(runner)
    prompts = [sample.ids[: min(PROMPT_TOKENS, max_length)] for sample in samples[:_EXAMPLES]]
    return [(prompt, runner.generate(prompt, min(_EXAMPLE_TOKENS, max_length))) for prompt in prompts]


def compare_speeds(speed: Speed, float_speed: Speed, host_name: str) -> Timing:
    speed = speed.compare_with(f"float {host_name}", float_speed)
    note = describe_slowdown(speed, "float")
    return Timing(speed, [note] if note else [])


def time_alone(runner: Runner, reader: SampleReader) -> Speed:
    """Times a quantized model on the reader's evaluation data."""
    samples = choose_data(reader, verify=True, calibrate=False).evaluation
    if not samples:
        raise QuantizationError("There is no data to time this model on. Give --eval.")
    return measure_speed(runner, samples, generates=not try_generation(runner, samples), is_float=False)


@contextlib.contextmanager
def loading_float_for_timing(streams: StreamFactory) -> Iterator[bool]:
    """Loads the float model to be timed, and yields whether it has all of its own weights.

    To save memory in a large model, each transformer block shares the weights of the first block with the same shapes.
    The outputs are then wrong, but take the same time to compute.
    """
    float_model = streams.float_model
    substitutes = {}
    if is_large(float_model):
        substitutes = _find_substitutes(float_model, find_listed_blocks(float_model.model, streams.adapter.tables()))
    state = float_model.model.state_dict()
    with (
        float_model.loaded(name for name in float_model.tensors if name not in substitutes),
        borrowing(
            (state[name], state[substitute])
            for name, substitute in substitutes.items()
            if state[name] is not state[substitute]
        ),
        paddle_threads(),
    ):
        yield not substitutes


def _find_substitutes(float_model: FloatModel, blocks: Sequence[str]) -> dict[str, str]:
    """Maps each tensor of a block to its counterpart in the first block that has the same shapes."""
    first_with_shapes: dict[tuple, str] = {}
    substitutes: dict[str, str] = {}
    for block in blocks:
        shapes = float_model.shapes_within(block)
        first = first_with_shapes.setdefault(tuple(shapes.items()), block)
        if first != block:
            substitutes |= {join_path(block, name): join_path(first, name) for name in shapes}
    return substitutes
