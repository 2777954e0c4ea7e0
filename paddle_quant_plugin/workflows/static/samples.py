"""The samples of a static-graph model: how they are read from arrays or made of noise, and how a graph runs on them.

An answer is a graph's output in the form that a metric compares. A host is a model's library, such as PaddleX.
"""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...datasets.arrays import read_arrays
from ...errors import QuantizationError
from ...evaluation.metrics import log_softmax
from ...evaluation.tasks import OUTPUT_ERROR, TOP_1, Answer
from ...graphs.files import DeclaredInputs, GraphFiles
from ...graphs.sessions import Feed, LoadedGraph
from ...recipe import Recipe
from ...runtime.checksums import digest_arrays
from ..data import MAX_GRAPH_SAMPLES, Purpose, SampleReader

CALIBRATION_SAMPLES = 64
_LISTED_CLASSES = 5
_NOISE_SAMPLES = 4
_NOISE_IMAGE = (1, 3, 64, 320)
_NOISE_LENGTH = 32
_LABELS = ("label", "labels", "y")


@dataclass(frozen=True)
class GraphSample:
    """A sample for a static-graph model. It is loaded anew for each use, so memory does not grow with the samples.

    Attributes:
        key: A digest of its content.
        where: Its file and its row or page, for messages.
        options: The options that a host's predictor was called with.
    """

    load: Callable[[], Any]
    key: str
    where: str
    label: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    is_noise: bool = False


def is_arrays(data: object) -> bool:
    """Returns whether a recipe's data is a graph's inputs as arrays, and not images."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data).lower().endswith((".npz", ".npy"))
    return isinstance(data, Mapping)


def has_images(recipe: Recipe) -> bool:
    return any(data is not None and not is_arrays(data) for data in (recipe.calib, recipe.eval))


def _fits(given: Sequence[int], declared: Sequence[int]) -> bool:
    """Returns whether a shape matches a declared one, in which a free axis is negative."""
    if len(given) != len(declared):
        return False
    return all(wanted < 0 or wanted == size for size, wanted in zip(given, declared, strict=True))


def _shared_inputs(arrays: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> set[str]:
    """Returns the names of the scalar and vector inputs that are given once, for all samples."""
    max_rows = max(np.shape(array)[:1] for array in arrays.values())
    given_once = (name for name, shape in shapes.items() if len(shape) <= 1 and np.shape(arrays[name]) == tuple(shape))
    return {name for name in given_once if np.shape(arrays[name]) != max_rows or not shapes[name]}


class GraphReader(SampleReader[GraphSample]):
    """Reads samples from arrays. A sample is a row of each array, or as many rows as the graph's fixed batch size.

    An input without a batch axis takes a whole row, or the same value for every sample.
    """

    default_counts: Mapping[Purpose, int] = {
        Purpose.CALIBRATION: CALIBRATION_SAMPLES,
        Purpose.EVALUATION: MAX_GRAPH_SAMPLES,
    }

    def __init__(self, recipe: Recipe, inputs: DeclaredInputs) -> None:
        super().__init__(recipe)
        self._inputs = inputs
        if recipe.calib is not None and recipe.eval is not None and is_arrays(recipe.calib) != is_arrays(recipe.eval):
            raise QuantizationError("The calibration and evaluation data must both be images, or both .npz files.")

    def calibrates(self) -> bool:
        return self.recipe.calib is not None

    def read(self, purpose: Purpose, count: int | None) -> Generator[GraphSample, None, None]:
        assert count
        data: Any = self.data(purpose)
        name = self.name(purpose)
        max_rows = count * max([1, *(shape[0] for shape, _ in self._inputs.values() if shape)])
        arrays = dict(data) if isinstance(data, Mapping) else read_arrays(Path(data).expanduser(), max_rows)
        labels = self._pop_labels(arrays)
        arrays = self._match_inputs(arrays, name)

        shapes = {input: shape for input, (shape, _) in self._inputs.items()}
        shared = _shared_inputs(arrays, shapes)
        batched = [input for input in arrays if input not in shared and np.ndim(arrays[input]) == len(shapes[input])]
        batch_size = max([1, *(shapes[input][0] for input in batched)])
        lengths = {len(array) for input, array in arrays.items() if input not in shared}
        lengths |= set() if labels is None else {len(labels)}
        if len(lengths) != 1 or min(lengths) < batch_size:
            raise QuantizationError(f"The arrays of {name} need the same number of rows, at least {batch_size}.")

        def value(input: str, start: int) -> Any:
            if input in shared:
                return arrays[input]
            return arrays[input][start : start + batch_size] if input in batched else arrays[input][start]

        def load(start: int) -> list[np.ndarray]:
            return [np.array(value(input, start), dtype) for input, (_, dtype) in sorted(self._inputs.items())]

        for start in range(0, min(lengths) - batch_size + 1, batch_size)[:count]:
            label = None if labels is None or batch_size > 1 else str(int(labels[start]))
            yield GraphSample(partial(load, start), digest_arrays(*load(start)), f"{name}, row {start + 1}", label)

    def identity(self, purpose: Purpose) -> list[object]:
        """Returns values for a cache's key, equal only if the data would give the same samples, whatever its path."""
        if self.data(purpose) is None:
            return []
        return [(sample.key, sample.label) for sample in self.read(purpose, max(self.counts(purpose)))]

    def _pop_labels(self, arrays: dict[str, Any]) -> np.ndarray | None:
        """Takes out the array that has a class for each row. Targets such as masks or prices cannot be scored."""
        name = next((name for name in arrays if name.lower() in _LABELS and name not in self._inputs), None)
        if name is None:
            return None
        labels = np.asarray(arrays.pop(name))
        is_one_a_row = labels.ndim > 0 and labels.size == len(labels)
        if is_one_a_row and labels.dtype.kind in "biuf" and np.all(np.mod(labels, 1) == 0):
            return labels.ravel()
        note = f"The array {name!r} holds no class number for each row, so the outputs are compared with float's alone."
        if note not in self.notes:
            self.notes.append(note)
        return None

    def _match_inputs(self, arrays: dict[str, Any], data_name: str) -> dict[str, Any]:
        """Returns the array for each of the graph's inputs, and checks its shape."""
        if len(arrays) == len(self._inputs) == 1:  # its name does not matter
            arrays = dict(zip(self._inputs, arrays.values(), strict=True))
        for name, (shape, _) in sorted(self._inputs.items()):
            if name not in arrays:
                raise QuantizationError(f"{data_name} has no array {name!r}. Name them: {', '.join(self._inputs)}.")
            given = np.shape(arrays[name])
            if not (_fits(given[1:], shape) or (len(given) == len(shape) and _fits(given[1:], shape[1:]))):
                raise QuantizationError(f"{name} has shape {list(given)} in {data_name}. Give it as {shape}.")
        return {name: arrays[name] for name in self._inputs}

    def noise(self) -> list[GraphSample]:
        if not self._inputs:
            return []
        random = np.random.default_rng(self.recipe.seed)
        samples = []
        for _ in range(_NOISE_SAMPLES):
            feed = [_noise(random, shape, dtype) for _, (shape, dtype) in sorted(self._inputs.items())]
            samples.append(GraphSample(feed.copy, digest_arrays(*feed), "random input", is_noise=True))
        return samples


def _noise(random: np.random.Generator, shape: list[int], dtype: str) -> np.ndarray:
    default_shape = _NOISE_IMAGE if len(shape) == 4 else [1] + [_NOISE_LENGTH] * len(shape)
    sizes = [size if size >= 0 else default for size, default in zip(shape, default_shape, strict=False)]
    values = random.uniform(-1, 1, sizes) if "float" in dtype else random.integers(0, 2, sizes)
    return values.astype(dtype)


def rank_classes(scores: np.ndarray) -> dict[int, float]:
    """Returns the likeliest classes with their probabilities, from a classifier's logits or probabilities."""
    are_probabilities = scores.min() >= 0 and np.isclose(scores.sum(), 1, atol=0.05)
    probabilities = scores if are_probabilities else np.exp(log_softmax(scores))
    return {int(each): float(probabilities[each]) for each in np.argsort(-scores, kind="stable")[:_LISTED_CLASSES]}


class GraphRunner:
    """Runs a graph on samples that are its inputs. A host puts its own preprocessing and postprocessing around it."""

    def feed(self, sample: GraphSample) -> Feed:
        """Returns the graph's inputs for a sample."""
        return sample.load()

    def calibration_feed(self, sample: GraphSample) -> Feed:
        """Returns the input to calibrate on.

        Calibration holds all tensors at once, so a host may crop a large image.
        """
        return self.feed(sample)

    def answer(self, runtime: LoadedGraph, sample: GraphSample) -> Answer:
        """Runs a loaded graph on a sample."""
        outputs = runtime(self.feed(sample))
        scores = np.squeeze(outputs[0])
        if sample.label is None or scores.ndim != 1:
            return Answer(OUTPUT_ERROR, outputs)
        if not -1 <= int(sample.label) < outputs[0].size:
            raise QuantizationError(
                f"{sample.where}: the label is {sample.label}, and the model scores {outputs[0].size} classes. "
                "Number them from 0, or leave the labels out."
            )
        likeliest = rank_classes(scores)
        return Answer(TOP_1, likeliest, truth=int(sample.label), brief=next(iter(likeliest)))

    def check_processing(self, sample: GraphSample) -> None:
        """Raises, before the long work, if the host's preprocessing or postprocessing fails on a sample."""

    def check_opens(self, files: GraphFiles) -> None:
        """Raises unless a quantized model's files open in the way that users open the float model."""
