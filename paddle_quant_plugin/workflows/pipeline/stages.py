"""Quantizes one stage of a pipeline into a folder of its own."""

import contextlib
import shutil
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Report
from ...evaluation.tasks import Answer
from ...graphs.files import NotConvertible, UnfitGraph
from ...graphs.sessions import LoadedGraph
from ...recipe import as_recipe
from ...runtime.ranks import Ranks
from ..backend import Backend, Workspace
from ..data import DataSplits, Purpose, SampleReader, read_samples
from ..sequence import run_sequence
from ..static.backend import StaticBackend
from ..static.runner import Judge
from ..static.samples import GraphSample
from .config import StagePath, folder_name, stage_name
from .plan import StagePlan
from .recording import Pipeline

_FIELD_OF_PURPOSE = {Purpose.CALIBRATION: "calib", Purpose.EVALUATION: "eval"}
_NOT_REACHED = "No sample page reached it, so it was quantized on the built-in pages."


class Recording(NamedTuple):
    """The `inputs` that reached one stage as the pipeline read its `pages`."""

    pages: DataSplits[GraphSample]
    inputs: dict[Purpose, list[GraphSample]]


@contextlib.contextmanager
def naming(path: StagePath) -> Iterator[None]:
    """Meanwhile, an error says which stage it is about."""
    try:
        yield
    except QuantizationError as error:
        error.args = (f"{stage_name(path)}: {error}",)
        raise


def quantize_or_fall_back(
    backend: StaticBackend, recorded: Recording, workspace: Workspace, path: StagePath, plan: StagePlan
) -> Report | None:
    """A Paddle program that has no sound ONNX form is stored in w8a16. Any other unfit model stays in float."""
    try:
        return quantize_stage(backend, workspace, path, recorded)
    except UnfitGraph as error:
        shutil.rmtree(workspace.output / folder_name(path))
        if backend.engine is backend.graph.engine or not isinstance(error, NotConvertible):
            plan.leave_in_float(path, error.cause)
            return None
        cause = error.cause
    backend.recipe = as_recipe(backend.recipe, scheme="w8a16", algorithm="auto", static_activations=False)
    report = quantize_or_fall_back(backend, recorded, workspace, path, plan)
    if report:
        plan.notes.append(f"{stage_name(path)} is stored in w8a16, which is no faster: {cause}.")
    return report


class PageJudge(Judge):
    """It judges by `pages`, in place of the stage's own samples. The stages that are `finished` run quantized too.

    So all their errors count.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        stage: StagePath,
        finished: Mapping[StagePath, LoadedGraph],
        pages: Sequence[GraphSample],
    ) -> None:
        self._pages = pages
        self._pipeline = pipeline
        self._stage = stage
        self._finished = finished

    def answer(self, runtime: LoadedGraph, sample: GraphSample) -> Answer:
        with self._pipeline.substituting({**self._finished, self._stage: runtime}):
            answer = self._pipeline.answer(sample)
        assert answer
        return answer

    def reference(
        self, samples: Sequence[GraphSample], open_float: Callable[[], LoadedGraph]
    ) -> Reference[GraphSample]:
        return Reference(self._pages, self._float_answer)

    def _float_answer(self, page: GraphSample) -> Answer:
        answer = self._pipeline.float_answer(page)
        assert answer
        return answer


class _RecordedReader(SampleReader[GraphSample]):
    """Reads what reached a stage from the pipeline's pages. Where nothing did, the stage's own reader stands in."""

    holds_out = False
    searches_apart = False

    def __init__(
        self, backend: Backend, inputs: dict[Purpose, list[GraphSample]], pages: DataSplits[GraphSample]
    ) -> None:
        super().__init__(backend.recipe)
        self._own = backend.reader()
        self._inputs = inputs
        self._pages = pages
        if inputs[Purpose.EVALUATION]:
            self.wording = f"what reaches it from {pages.wording}"

    def calibrates(self) -> bool:
        return self._own.calibrates()

    def data(self, purpose: Purpose) -> object:
        return self._inputs[purpose] or self._own.data(purpose)

    def is_built_in(self, purpose: Purpose) -> bool:
        return self._pages.is_built_in if self._inputs[purpose] else self._own.is_built_in(purpose)

    def name(self, purpose: Purpose) -> str:
        return self._pages.source if self._inputs[purpose] else self._own.name(purpose)

    def read(self, purpose: Purpose, count: int | None) -> Generator[GraphSample, None, None]:
        if self._inputs[purpose]:
            yield from self._inputs[purpose]
            return
        yield from read_samples(self._own, purpose, count)
        if purpose is Purpose.CALIBRATION:
            self.notes += [_NOT_REACHED] if self._pages.calibration and not self._pages.is_built_in else self._own.notes

    def take(self, samples: Iterator[GraphSample], purpose: Purpose, count: int | None) -> list[GraphSample]:
        return list(samples)

    def seen_in(self, samples: Sequence[GraphSample]) -> Callable[[GraphSample], bool]:
        return lambda sample: False  # the pages have been kept apart already

    def noise(self) -> list[GraphSample]:
        return [] if any(self._inputs.values()) else self._own.noise()


def quantize_stage(
    backend: Backend, workspace: Workspace, path: StagePath, recording: Recording | None = None
) -> Report:
    """Takes one stage through the sequence. Without a `recording`, it reads the data that its own recipe names."""
    reader = None
    if recording:
        inputs = {purpose: backend.select_inputs(each, purpose) for purpose, each in recording.inputs.items()}
        unreached = {field: None for purpose, field in _FIELD_OF_PURPOSE.items() if not inputs[purpose]}
        backend.recipe = as_recipe(backend.recipe, **unreached)
        reader = _RecordedReader(backend, inputs, recording.pages)
    name = folder_name(path)
    (workspace.output / name).mkdir()
    job = replace(workspace.job, invocation=None, ranks=Ranks())  # the pipeline's report says what to try next
    own = replace(workspace, job=job, target=workspace.target / name, output=workspace.output / name)
    report = run_sequence(backend, job, contextlib.nullcontext(own), reader)
    assert report
    return report
