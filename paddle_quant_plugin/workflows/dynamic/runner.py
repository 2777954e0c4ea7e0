"""Runners, which take samples through a dynamic-graph (eager) model. `BatchRunner` serves any `paddle.nn.Layer`."""

import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.stream import Forward, SampleBatch
from ...errors import QuantizationError
from ...evaluation.tasks import ENOUGH_VECTORS, FEATURES, Answer, Task
from ...nn.tensors import flatten_outputs
from ...recipe import Recipe, needs_calibration
from ..data import Purpose, Sample, SampleReader

_LABELS = ("label", "labels")

NO_TOKEN = -1  # given as the EOS token, it keeps generation from stopping early


def call_model(model: Layer, inputs: object) -> object:
    """Calls a model on a dict of keyword arguments, a tuple of positional ones or a lone input, without any labels."""
    parameters = inspect.signature(model.forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if isinstance(inputs, Mapping):
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        names = [name for name in inputs if name in parameters or (takes_any and name not in _LABELS)]
        return model(**{name: to_model_input(inputs[name]) for name in names})
    arguments = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        arguments = arguments[: len(parameters)]
    return model(*map(to_model_input, arguments))


def find_labels(model: Layer, inputs: object) -> np.ndarray | None:
    """Returns the class labels that `call_model` leaves out of a batch, if it has one for each sample."""
    if isinstance(inputs, Mapping):
        spare = [inputs[name] for name in _LABELS if name in inputs]
    else:
        arguments = list(inputs) if isinstance(inputs, list | tuple) else []
        spare = arguments[len(inspect.signature(model.forward).parameters) :]
    labels = np.asarray(spare[0]) if len(spare) == 1 else np.zeros(0)
    are_classes = labels.dtype.kind in "iu" and labels.shape[1:] in ((), (1,))
    return labels if are_classes else None


def to_model_input(value: object) -> object:
    """Converts a NumPy array to a tensor, in float32 if it holds floats. Any other value is returned as it is."""
    if not isinstance(value, np.ndarray):
        return value
    return paddle.to_tensor(value.astype(np.float32) if value.dtype.kind == "f" else value)


class Runner(ABC, Generic[Sample]):
    """Knows what samples a model takes, how to batch and run them, and what its outputs mean for its task."""

    task: Task = FEATURES

    def __init__(self, model: Layer) -> None:
        self.model = model

    @abstractmethod
    def reader(self, recipe: Recipe, tokenizer: Any = None) -> SampleReader[Sample]:
        """Returns the reader that turns the recipe's data into this model's samples."""

    @abstractmethod
    def run(self, samples: Sequence[Sample]) -> list[np.ndarray]:
        """Returns the outputs that are evaluated, for the samples of one of the `batches`."""

    @abstractmethod
    def batches(self, samples: Sequence[Sample]) -> list[SampleBatch]:
        """Groups the samples into batches, each with a function that runs the model on it."""

    def quick_sample(self, samples: Sequence[Sample]) -> Sample:
        """Returns a sample that is quick to run, and still shows how the model's layers are connected."""
        return samples[0]

    def probes(self, samples: Sequence[Sample]) -> list[Forward]:
        """Returns quick forward passes for `trace_layout`: on one sample, and on a different sample if there is one."""
        first = self.quick_sample(samples)
        candidates = (self.quick_sample([sample]) for sample in samples)
        others = itertools.islice((sample for sample in candidates if sample.key != first.key), 1)
        return [partial(self.run, [sample]) for sample in (first, *others)]

    def make_answer(self, sample: Sample, outputs: list[np.ndarray]) -> Answer:
        """Turns the model's outputs for a sample into the form that its task's metric compares."""
        return Answer(self.task, outputs)

    def answer(self, sample: Sample) -> Answer:
        """Runs the model on one sample, and returns what its task's metric compares."""
        return self.make_answer(sample, self.run([sample]))


@dataclass(frozen=True, eq=False)
class UserBatch:
    """One batch of the caller's own objects. They may be of any kind, so no two batches count as equal."""

    inputs: object
    where: str

    @property
    def key(self) -> object:
        return self

    @property
    def size(self) -> int:
        """Returns how many samples the batch has, going by the first axis of its first array."""
        arrays = flatten_outputs(self.inputs)
        return len(arrays[0]) if arrays and arrays[0].ndim > 1 else 1


class BatchReader(SampleReader[UserBatch]):
    """Reads the caller's input batches. A third party's plugin may give `read_path`, to read batches from a file."""

    default_counts: Mapping[Purpose, int] = {Purpose.CALIBRATION: 128, Purpose.EVALUATION: 128}
    enough_samples = ENOUGH_VECTORS

    def __init__(self, recipe: Recipe, read_path: Callable[[str], Iterable] | None = None) -> None:
        super().__init__(recipe)
        self._read_path = read_path

    def calibrates(self) -> bool:
        return needs_calibration(self.recipe)

    def read(self, purpose: Purpose, count: int | None) -> Generator[UserBatch, None, None]:
        data: Any = self.data(purpose)
        if data is None:
            raise QuantizationError(
                "This recipe needs data. Pass the layer's input batches as calib=. The command has none for this "
                "model, and quantizes it with --algorithm rtn --no-verify."
            )
        if isinstance(data, str | Path) and self._read_path:
            data = self._read_path(str(data))
        elif isinstance(data, str | Path):
            raise QuantizationError(
                f"Only a text model reads {purpose.value} data from a file. "
                "Give this layer an iterable of its input batches."
            )
        is_one_batch = hasattr(data, "dtype") or isinstance(data, Mapping)
        for number, inputs in enumerate([data] if is_one_batch else data, 1):
            yield UserBatch(inputs, f"batch {number}")


class BatchRunner(Runner[UserBatch]):
    """Runs any layer on the caller's input batches."""

    def reader(self, recipe: Recipe, tokenizer: Any = None) -> BatchReader:
        return BatchReader(recipe)

    def run(self, samples: Sequence[UserBatch]) -> list[np.ndarray]:
        (batch,) = samples
        return [output for output in flatten_outputs(call_model(self.model, batch.inputs)) if output.dtype.kind == "f"]

    def make_answer(self, sample: UserBatch, outputs: list[np.ndarray]) -> Answer:
        if not outputs:
            raise QuantizationError(
                "The model returns no float tensor, so max_drop has nothing to measure. "
                "Quantize the layer that returns the scores, before any argmax."
            )
        return Answer(self.task, outputs, sample_count=sample.size)

    def batches(self, samples: Sequence[UserBatch]) -> list[SampleBatch]:
        return [
            SampleBatch([index], partial(self.run, [each]), _non_padding_mask(each))
            for index, each in enumerate(samples)
        ]


def _non_padding_mask(batch: UserBatch) -> np.ndarray | None:
    """Returns which of the batch's tokens are not padding, if it has an attention mask."""
    mask = batch.inputs.get("attention_mask") if isinstance(batch.inputs, Mapping) else None
    return None if mask is None else np.asarray(mask) != 0


class TokenNotifier:
    """A streamer for `generate` that calls `on_token` at each new token, for timing."""

    def __init__(self, on_token: Callable[[], None]) -> None:
        self._on_token = on_token

    def put(self, tokens: paddle.Tensor) -> None:
        self._on_token()

    def end(self) -> None:
        pass
