"""What the backend asks of a host's pipeline, and how it records the inputs that reach each of its models."""

import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ...architectures.ocr import Role
from ...evaluation.tasks import Answer
from ...graphs.files import GraphFiles
from ...graphs.sessions import LoadedGraph
from ...recipe import Recipe
from ...runtime.progress import track
from ..dynamic.source import Checkpoint
from ..static.backend import StaticBackend
from ..static.samples import GraphSample
from .answers import Prediction, prediction_answer
from .config import PipelineConfig, StagePath


class Stage(ABC):
    """One model of a pipeline.

    Attributes:
        is_deferred: The pipeline builds it only at its first use, if ever.
        watcher: It is shown each of the model's inputs, with the options of the call.
        substitute: A graph that runs in place of the model's own.
        is_muted: A document model then reads nothing. It takes minutes a page, and no other model gets its text.
    """

    role: Role
    is_remote: bool
    is_document_model: bool
    is_deferred = False
    watcher: Callable[[object, Mapping[str, Any]], None] | None = None
    substitute: LoadedGraph | None = None
    is_muted = False

    @property
    @abstractmethod
    def files(self) -> GraphFiles | None:
        """The model's files, which may have to be downloaded, or None if it is not static."""

    @property
    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """The files of a document model."""

    @abstractmethod
    def choose_edition(self, recipe: Recipe) -> None:
        """Switches an official model to the download that this machine can quantize with the recipe."""

    @abstractmethod
    def open_static(self, recipe: Recipe, scratch: Path, is_stage: bool) -> StaticBackend: ...

    @abstractmethod
    def load(self, files: GraphFiles) -> LoadedGraph:
        """Loads a float or quantized graph of this model, as the host would run it."""


class Pipeline(ABC):
    """A host's pipeline.

    Args:
        config: The config to build it from.
        root: Its place in the config around it, which is empty unless it is a sub-pipeline. Given one, the pipeline
            is in float, and its models are `stages` that load only once they are called.
    """

    def __init__(self, config: PipelineConfig, root: StagePath | None = None) -> None:
        self.stages: dict[StagePath, Stage] = {}
        self._recorded: dict[str, Answer | None] = {}

    @abstractmethod
    def predict(self, page: GraphSample) -> Prediction: ...

    def answer(self, page: GraphSample) -> Answer | None:
        """Returns None if there is no measure for the pipeline's results."""
        return prediction_answer(self.predict(page), page)

    def float_answer(self, page: GraphSample) -> Answer | None:
        return self._recorded[page.key] if page.key in self._recorded else self.answer(page)

    @contextlib.contextmanager
    def substituting(self, graphs: Mapping[StagePath, LoadedGraph]) -> Iterator[None]:
        """Runs these graphs in place of their stages' own for a while."""
        for path, graph in graphs.items():
            self.stages[path].substitute = graph
        try:
            yield
        finally:
            for path in graphs:
                self.stages[path].substitute = None

    def record(
        self, paths: Sequence[StagePath], pages: Sequence[GraphSample], folder: Path, most: int
    ) -> dict[StagePath, list[GraphSample]]:
        """Returns a fair draw of up to `most` inputs of each of these stages. They are kept in `folder`."""
        folder.mkdir()
        random = np.random.default_rng(0)
        reservoirs = {path: _Reservoir(folder / str(number), most, random) for number, path in enumerate(paths)}
        for stage in self.stages.values():
            stage.is_muted = stage.is_document_model
        try:
            for page in track(pages, "Running the float pipeline" if pages else ""):
                for path, reservoir in reservoirs.items():
                    self.stages[path].watcher = partial(reservoir.offer, page.where)
                answer = self.answer(page)
                if answer is None or answer.task.has_small_answers:
                    self._recorded[page.key] = answer
        finally:
            for stage in self.stages.values():
                stage.watcher = None
                stage.is_muted = False
        return {path: reservoir.samples for path, reservoir in reservoirs.items()}


class _Reservoir:
    """Keeps a uniform draw from a stream of unknown length."""

    def __init__(self, prefix: Path, size: int, random: np.random.Generator) -> None:
        self.samples: list[GraphSample] = []
        self._prefix = prefix
        self._size = size
        self._random = random
        self._offered = 0

    def offer(self, where: str, input: object, options: Mapping[str, Any]) -> None:
        self._offered += 1
        place = self._offered - 1 if self._offered <= self._size else int(self._random.integers(self._offered))
        if place >= self._size:
            return
        content = pickle.dumps(input)
        path = Path(f"{self._prefix}-{place}")
        path.write_bytes(content)
        sample = GraphSample(partial(_restore, path), xxhash.xxh3_128(content).hexdigest(), where, options=options)
        self.samples[place : place + 1] = [sample]


def _restore(path: Path) -> object:
    return pickle.loads(path.read_bytes())  # our own temporary file
