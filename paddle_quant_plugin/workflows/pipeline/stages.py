"""The stages of a pipeline: recording the inputs that reach each, planning which to quantize, and quantizing one.

A stage is one model of a pipeline: a static graph, a dynamic-graph (eager) model, or a document model such as
PaddleOCR-VL. An answer is an output in the form that a metric compares.
"""

import contextlib
import pickle
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ...architectures.ocr import Role
from ...errors import QuantizationError
from ...evaluation.report import Report, Verdict
from ...evaluation.tasks import PAGE_READING, Answer, Task
from ...graphs.files import ConversionError, GraphFiles, UnsupportedGraphError
from ...kernels.memory import release_unused
from ...recipe import Recipe, is_auto, make_recipe
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from ..backend import Backend, NotComparable, Solution, Workspace
from ..data import DataSplits, Purpose, SampleReader, choose_data, read_samples
from ..dynamic.source import Checkpoint
from ..keyword import KEY
from ..sequence import evaluate_result, run_sequence
from ..static.backend import StaticBackend, require_static_scheme, scales_as_it_runs
from ..static.images import wants_built_in_pages
from ..static.samples import GraphSample
from ..static.solution import StaticSolution
from .answers import Prediction, to_answer
from .config import PipelineConfig, StagePath, folder_name, read_recipe, stage_name, walk

_RECIPE_FIELDS = {Purpose.CALIBRATION: "calib", Purpose.EVALUATION: "eval"}
_NOT_REACHED = "No sample page reached it, so it was quantized on the built-in pages."


class Stage(ABC):
    """One model of a PaddleX pipeline.

    Attributes:
        role: The model's part in reading a page, such as text detection.
        enough_samples: How many inputs a sound evaluation of it needs.
        is_remote: Whether the model runs on a server.
        is_deferred: Whether the pipeline builds it only at its first use, if ever.
        on_input: A function that is called with each of the model's inputs, and the options of the call.
        is_muted: Whether a document model or a text recognizer gives empty texts. They are slow, and no other model
            reads them.
    """

    role: Role
    enough_samples: int
    is_remote: bool
    is_document_model: bool
    is_deferred = False
    on_input: Callable[[object, Mapping[str, Any]], None] | None = None
    is_muted = False

    def shows_in(self, task: Task) -> bool:
        """Returns whether the task of the whole pipeline measures all that this model does."""
        return task is not PAGE_READING or self.role.shows_in_text

    @property
    @abstractmethod
    def files(self) -> GraphFiles | None:
        """Returns the model's files, which may have to be downloaded, or None if it is no static graph."""

    @property
    @abstractmethod
    def checkpoint(self) -> Checkpoint:
        """Returns the files of a document model."""

    @abstractmethod
    def choose_download(self, recipe: Recipe) -> None:
        """Switches an official model to the download that this machine can quantize with the recipe."""

    @abstractmethod
    def open_static(self, recipe: Recipe, scratch: Path) -> StaticBackend:
        """Opens a static-graph stage for quantization."""

    @abstractmethod
    def unload(self) -> None:
        """Frees the float graph's memory until its next use."""


class Pipeline(ABC):
    """A PaddleX pipeline, which reads a page with several models.

    Args:
        config: The config to build it from.
        root: Its path in the config around it, which is () unless it is a sub-pipeline. Unless `root` is None, the
            pipeline is built in float, and its models are `stages` that load only once they are called.
    """

    def __init__(self, config: PipelineConfig, root: StagePath | None = None) -> None:
        self.stages: dict[StagePath, Stage] = {}
        self._float_answers: dict[tuple[str, str | None], Answer | None] = {}

    @abstractmethod
    def predict(self, page: GraphSample) -> Prediction: ...

    def answer(self, page: GraphSample) -> Answer:
        """Runs the pipeline on a page. Raises NotComparable if no task measures its kind of output."""
        return _require_answer(to_answer(self.predict(page), page))

    def float_answer(self, page: GraphSample) -> Answer:
        """Returns the float pipeline's answer, without running it again if `record` has kept the answer."""
        key = page.key, page.label
        return _require_answer(self._float_answers[key]) if key in self._float_answers else self.answer(page)

    def unload(self) -> None:
        """Frees the memory of the float graphs, until their next use."""
        for stage in self.stages.values():
            stage.unload()
        release_unused()

    def record(
        self, paths: Sequence[StagePath], pages: Sequence[GraphSample], folder: Path, max_inputs: int, purpose: Purpose
    ) -> dict[StagePath, list[GraphSample]]:
        """Runs the pages, and returns a uniform sample of up to `max_inputs` inputs for each of these stages.

        The inputs are stored in `folder`. For evaluation, the pipeline's answers are kept too.
        """
        random = np.random.default_rng(0)
        reservoirs = {path: _Reservoir(folder / str(index), max_inputs, random) for index, path in enumerate(paths)}
        keeps_answers = purpose is Purpose.EVALUATION
        for stage in self.stages.values():
            stage.is_muted = stage.is_document_model or (stage.role is Role.TEXT_RECOGNITION and not keeps_answers)
        try:
            for page in track(pages, "Running the float pipeline" if pages else ""):
                for path, reservoir in reservoirs.items():
                    self.stages[path].on_input = partial(reservoir.offer, page.where)
                prediction = self.predict(page)
                answer = to_answer(prediction, page) if keeps_answers else None
                if keeps_answers and (answer is None or answer.task.has_small_answers):
                    self._float_answers[page.key, page.label] = answer
        finally:
            for stage in self.stages.values():
                stage.on_input = None
                stage.is_muted = False
            self.unload()
        return {path: reservoir.samples for path, reservoir in reservoirs.items()}


def _require_answer(answer: Answer | None) -> Answer:
    if answer is None:
        raise NotComparable("Each stage was checked, but there is no measure for this pipeline's own results.")
    return answer


class _Reservoir:
    """A uniform sample of a sequence of unknown length (reservoir sampling). Its items are pickled to files."""

    def __init__(self, prefix: Path, size: int, random: np.random.Generator) -> None:
        self.samples: list[GraphSample] = []
        self._prefix = prefix
        self._size = size
        self._random = random
        self._offered = 0

    def offer(self, where: str, input: object, options: Mapping[str, Any]) -> None:
        self._offered += 1
        index = self._offered - 1 if self._offered <= self._size else int(self._random.integers(self._offered))
        if index >= self._size:
            return
        content = pickle.dumps(input)
        path = Path(f"{self._prefix}-{index}")
        path.write_bytes(content)
        key = xxhash.xxh3_128(content).hexdigest()
        sample = GraphSample(lambda: pickle.loads(path.read_bytes()), key, where, options=options)
        self.samples[index : index + 1] = [sample]


class StagePlan:
    """What a pipeline's recipe means for each of its stages. A stage under a `quantize:` key of its own is left out.

    Attributes:
        static: The static-graph models that are quantized with the pipeline.
        documents: The document models that are quantized with the pipeline.
        keys: The value of `quantize:` that each other stage gets. False leaves it in float.
    """

    def __init__(
        self, config: PipelineConfig, root: StagePath, stages: Mapping[StagePath, Stage], recipe: Recipe
    ) -> None:
        self.static: dict[StagePath, GraphFiles] = {}
        self.documents: list[StagePath] = []
        self.keys: dict[StagePath, Any] = {}
        self.notes: list[str] = []
        static_error = None
        try:
            require_static_scheme(recipe)
        except QuantizationError as error:
            static_error = error
        for path, stage in stages.items():
            if not _has_own_key(config, root, path):
                self._add(path, stage, recipe, suits_static=static_error is None)
        if static_error and not self.has_dynamic_stage:
            raise static_error

    def _add(self, path: StagePath, stage: Stage, recipe: Recipe, suits_static: bool) -> None:
        stage.choose_download(recipe)
        if stage.is_remote:
            self.notes.append(f"{stage_name(path)} runs on a server, so it is left as it is.")
        elif stage.is_deferred and (reason := _why_unavailable(stage)):
            self.leave_in_float(path, reason)
        elif stage.is_document_model:
            self.documents.append(path)
        elif stage.files is None:
            self.quantize_on_load(path, recipe)
            self.notes.append(f"{stage_name(path)} is a dynamic model, so it is quantized on each load, without data.")
        elif not suits_static:
            self.leave_in_float(path, "it is a static model, which this recipe does not suit")
        elif wants_built_in_pages(recipe) and not stage.role.suits_built_in_pages(scales_as_it_runs(recipe)):
            self.leave_in_float(path, "the built-in pages do not suit it, so give calib")
        else:
            self.static[path] = stage.files

    def leave_in_float(self, path: StagePath, reason: str) -> None:
        self.keys[path] = False
        self.notes.append(f"{stage_name(path)} stays in float: {reason}.")

    def quantize_on_load(self, path: StagePath, recipe: Recipe) -> None:
        """Has a dynamic-graph model quantized each time it loads, by the recipe's options that need no data."""
        self.keys[path] = recipe.model_dump(mode="json", include={"scheme", "algorithm", "group_size", "symmetric"})
        if is_auto(recipe):  # it has no data to search on
            self.keys[path]["scheme"] = "w8a8"

    @property
    def has_dynamic_stage(self) -> bool:
        return bool(self.documents) or any(self.keys.values())


def _has_own_key(config: PipelineConfig, root: StagePath, stage: StagePath) -> bool:
    """Returns whether a stage, or a sub-pipeline around it, has a `quantize:` key, even with the value false."""
    enclosing = [part for path, part in walk(config, root) if path != root and stage[: len(path)] == path]
    return any(part.get(KEY) is False or read_recipe(part) for part in enclosing)


def _why_unavailable(stage: Stage) -> str | None:
    """Returns why a deferred stage cannot be quantized now, or None. That is no error, since it may never be used."""
    try:
        return None if stage.files else "it is built at its first use, and is no static model"
    except QuantizationError:
        return "it is built at its first use, and its files cannot be had now"


class Recording(NamedTuple):
    """The `inputs` that reached one stage as the pipeline read its `pages`."""

    pages: DataSplits[GraphSample]
    inputs: dict[Purpose, list[GraphSample]]


class _RecordingReader(SampleReader[GraphSample]):
    """A reader of the inputs that reached a stage. If no input did, it falls back on the stage's own reader."""

    holds_out = False

    def __init__(self, backend: Backend, recording: Recording) -> None:
        super().__init__(backend.recipe)
        self._fallback = backend.reader()
        self._pages, self._inputs = recording
        if self._inputs[Purpose.EVALUATION]:
            self.name_template = f"what reaches it from {self._pages.name_template}"

    def calibrates(self) -> bool:
        return self._fallback.calibrates()

    def data(self, purpose: Purpose) -> object:
        return self._inputs[purpose] or self._fallback.data(purpose)

    def is_built_in(self, purpose: Purpose) -> bool:
        return self._pages.is_built_in if self._inputs[purpose] else self._fallback.is_built_in(purpose)

    def name(self, purpose: Purpose) -> str:
        return self._pages.source if self._inputs[purpose] else self._fallback.name(purpose)

    def read(self, purpose: Purpose, count: int | None) -> Generator[GraphSample, None, None]:
        yield from self._inputs[purpose] or read_samples(self._fallback, purpose, count)
        if purpose is Purpose.CALIBRATION and not self._inputs[purpose]:
            had_user_pages = self._pages.calibration and not self._pages.is_built_in
            self.notes += [_NOT_REACHED] if had_user_pages else self._fallback.notes

    def take(self, samples: Iterator[GraphSample], purpose: Purpose, count: int | None) -> list[GraphSample]:
        return list(samples)

    def seen_in(self, samples: Sequence[GraphSample]) -> Callable[[GraphSample], bool]:
        return lambda sample: False  # the pages have been kept apart already

    def noise(self) -> list[GraphSample]:
        return [] if any(self._inputs.values()) else self._fallback.noise()


def _open_recording(backend: Backend, recording: Recording) -> SampleReader[GraphSample]:
    inputs = {purpose: backend.select_inputs(each, purpose) for purpose, each in recording.inputs.items()}
    unreached = {field: None for purpose, field in _RECIPE_FIELDS.items() if not inputs[purpose]}
    backend.recipe = make_recipe(backend.recipe, **unreached)
    return _RecordingReader(backend, Recording(recording.pages, inputs))


def evaluate_stage(backend: Backend, folder: Path, recording: Recording) -> Report:
    """Compares a stage that was quantized earlier with its float model, on the inputs that have reached that."""
    data = choose_data(_open_recording(backend, recording), verify=True, calibrate=False)
    result = backend.reload(folder)
    report = result.facts()
    report.verdict = Verdict(loss="unknown")
    evaluate_result(backend, result, data, report, timed=False)
    release_unused()
    return report


def quantize_stage(
    backend: Backend,
    workspace: Workspace,
    path: StagePath,
    recording: Recording | None,
    searched: Solution | None = None,
) -> Report:
    """Quantizes one stage into a folder of its own. Without a `recording`, it reads the data that its recipe names."""
    reader = _open_recording(backend, recording) if recording else None
    name = folder_name(path)
    (workspace.output / name).mkdir()
    job = replace(workspace.job, invocation=None, ranks=Ranks())  # the pipeline's report says what to try next
    stage_workspace = replace(workspace, job=job, target=workspace.target / name, output=workspace.output / name)
    report = run_sequence(backend, job, contextlib.nullcontext(stage_workspace), reader, searched)
    assert report
    release_unused()
    return report


@dataclass
class OpenStage:
    """A solved stage that is not yet written, since a search on the whole pipeline will choose its promotions."""

    backend: StaticBackend
    recording: Recording
    solution: StaticSolution

    def finish(self, workspace: Workspace, path: StagePath) -> Report:
        self.backend.recipe = make_recipe(self.backend.recipe, max_drop=None)  # that limit is the pipeline's
        return quantize_stage(self.backend, workspace, path, self.recording, self.solution)


def open_stage(backend: StaticBackend, workspace: Workspace, recording: Recording) -> OpenStage | None:
    """Solves a stage. Returns None if it cannot be quantized as asked, which `quantize_or_fall_back` deals with."""
    data = choose_data(_open_recording(backend, recording), workspace.job.verify)
    try:
        solution = backend.solve(data, workspace)
        with tempfile.TemporaryDirectory(dir=workspace.scratch) as folder:
            solution.write(Path(folder))
    except UnsupportedGraphError:
        return None
    return OpenStage(backend, recording, solution)


def quantize_or_fall_back(
    backend: StaticBackend, workspace: Workspace, path: StagePath, recording: Recording, plan: StagePlan
) -> Report | None:
    """Quantizes a static-graph stage, in w8a16 if its conversion to ONNX fails. Returns None if it stays in float."""
    try:
        report = quantize_stage(backend, workspace, path, recording)
        if workspace.job.verify and report.fidelity is None and not backend.has_typical_data:
            raise UnsupportedGraphError("the built-in pages cannot check it, so give calib", "")
        return report
    except UnsupportedGraphError as error:
        shutil.rmtree(workspace.output / folder_name(path))
        if backend.engine is backend.graph.engine or not isinstance(error, ConversionError):
            plan.leave_in_float(path, error.cause)
            return None
        cause = error.cause
    backend.recipe = make_recipe(backend.recipe, scheme="w8a16", algorithm="auto", static_activations=False)
    fallback = quantize_or_fall_back(backend, workspace, path, recording, plan)
    if fallback:
        plan.notes.append(f"{stage_name(path)} is stored in w8a16, which is no faster: {cause}.")
    return fallback
