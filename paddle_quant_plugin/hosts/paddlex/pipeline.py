"""The backend of pipelines: each model goes through the one sequence, on what reaches it, into a ready config."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import xxhash

from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Report
from ...evaluation.tasks import LINES
from ...graphs.files import NotConvertible, find_graph
from ...graphs.runtimes import Runtime
from ...recipe import Recipe, as_recipe
from ...workflows.backend import Backend, Result, Solution, StoredModel, Workspace
from ...workflows.data import Data, choose_data
from ...workflows.quantize import fill_folder
from ...workflows.static.backend import needs_data, require_data
from ...workflows.static.engines import FastestRuntime
from ...workflows.static.samples import CALIBRATION_SAMPLES, GraphSample, is_arrays
from .images import PageReader, turned
from .kinds import role_of
from .model_files import model_options
from .page_judge import PageJudge
from .pipeline_config import (
    CONFIG_NAME,
    KEY,
    Config,
    StagePath,
    checked,
    folder_name,
    plain,
    recipe_of,
    run_on_onnx_runtime,
    stage_name,
    walk,
    whole_pipeline,
)
from .pipeline_result import PipelineResult, QuantizedStages, measurable
from .recording import FloatPipeline
from .stage_plan import plan_stages
from .static_model import PaddleXBackend, wants_built_in_pages

if TYPE_CHECKING:
    from .documents.checkpoint import DocumentCheckpoint

_JUDGED_PER_STAGE = 256
_SEARCHED_PAGES = 12


class PipelineBackend(Backend[GraphSample]):
    """Opening it loads no model."""

    _solved: QuantizedStages

    def __init__(self, config: Config, recipe: Recipe, scratch: Path) -> None:
        self.recipe = recipe
        self._config = plain(config)
        self._scratch = scratch
        if is_arrays(recipe.calib) or is_arrays(recipe.eval):
            raise QuantizationError("A pipeline calibrates on sample pages. Give images or a PDF, not an .npz file.")
        self._pipeline = FloatPipeline(self._config)
        self.stages = plan_stages(self._config, self._pipeline.stages, recipe)

    @functools.cached_property
    def documents(self) -> "dict[StagePath, DocumentCheckpoint]":
        if not self.stages.documents:
            return {}
        from .documents.stage import checkpoint_of

        return {path: checkpoint_of(self._pipeline.stages[path]) for path in self.stages.documents}

    def config_with_keys(self) -> Config:
        """Without the pipeline's own key. Each static model has its folder, so that no host swaps it for a default."""
        config = plain(self._config)
        config.pop(KEY, None)
        for path, part in walk(config):
            if path in self.stages.keys:
                part[KEY] = self.stages.keys[path]
            stage = self._pipeline.stages.get(path)
            if stage and stage.files:
                part["model_dir"] = str(stage.files.folder)
                if stage.files.is_onnx and "onnxruntime" not in (part.get("engine"), config.get("engine")):
                    run_on_onnx_runtime(part)
        return config

    def folders_of_other_stages(self) -> list[Path]:
        """Of the static models that are not quantized with the pipeline."""
        others = [stage for path, stage in self._pipeline.stages.items() if path not in self.stages.static]
        return [stage.files.folder for stage in others if stage.files]

    def source_files(self) -> Iterable[Path]:
        programs = [files.program for files in self.stages.static.values()]
        return programs + [path for checkpoint in self.documents.values() for path in checkpoint.weights]

    def output_names(self) -> Iterable[str]:
        return [CONFIG_NAME, *map(folder_name, [*self.stages.static, *self.documents])]

    def plan(self) -> None:
        has_work = bool(self.stages.static or self.documents)
        require_data(self.recipe, has_own_data=has_work)
        if not has_work:
            raise QuantizationError("The pipeline has no static module left to quantize. Check its config.")
        for path, checkpoint in self.documents.items():
            with _naming(path):
                checkpoint.open(self._recipe_of_documents(), self._scratch).plan()

    def _recipe_of_documents(self) -> Recipe:
        """Beside static stages, the patterns are about those."""
        return as_recipe(self.recipe, include=(), exclude=()) if self.stages.static else self.recipe

    def reader(self, result_folder: Path | None = None) -> PageReader:
        uses_built_in_pages = bool(self.stages.static) and wants_built_in_pages(self.recipe)
        return PageReader(self.recipe, {}, uses_built_in_pages=uses_built_in_pages)

    def solve(self, data: Data[GraphSample], workspace: Workspace) -> Solution:
        backends = {path: self._open_stage(path) for path in self.stages.static}
        paths = [*backends, *self.documents]
        count = self.recipe.calib_samples or CALIBRATION_SAMPLES
        calibration = self._pipeline.record(paths, data.calibration, self._scratch / "calibration", count)
        evaluation = self._pipeline.record(paths, data.evaluation, self._scratch / "evaluation", _JUDGED_PER_STAGE)

        reports: dict[StagePath, Report] = {}
        reaching = Data[GraphSample](judged_on=f"what reaches it from {data.judged_on}", is_built_in=data.is_built_in)
        for number, path in enumerate(self._in_solving_order(paths), 1):
            backend = backends.pop(path, None)  # so that each one's memory is freed once it is done
            if backend and data.calibration and not calibration[path]:
                self.stages.leave_in_float(path, "no sample page reached it")
                continue
            if backend and backend.role.cuts_out_text and self._reads_lines(data.calibration):
                backend.page_judge = self._page_judge(path, reports.keys(), data.calibration, workspace)
            workspace.job.announce(f"Quantizing {stage_name(path)}, model {number} of {len(paths)}.")
            recorded = replace(reaching, calibration=calibration[path], evaluation=evaluation[path])
            with _naming(path):
                if backend:
                    reports[path] = _quantize_static_model(backend, recorded, workspace, path)
                else:
                    reports[path] = self._quantize_document_model(recorded, workspace, path)
        if not reports:
            raise QuantizationError("No sample page reached any model of the pipeline. Give other pages as calib.")

        in_order = {path: reports[path] for path in paths if path in reports}
        notes = data.notes + self.stages.notes
        self._solved = QuantizedStages(self.config_with_keys(), self.recipe, workspace.target, in_order, notes)
        return self._solved

    def _page_judge(
        self, path: StagePath, finished: Iterable[StagePath], pages: Sequence[GraphSample], workspace: Workspace
    ) -> PageJudge:
        static = [other for other in finished if other not in self.documents]
        runtimes = {other: _runtime_in(workspace.output / folder_name(other)) for other in static}
        return PageJudge(self._pipeline, path, runtimes, pages[:_SEARCHED_PAGES])

    def _quantize_document_model(self, crops: Data[GraphSample], workspace: Workspace, path: StagePath) -> Report:
        from .documents.stage import on_crops

        recipe = self._recipe_of_documents()
        backend, data = on_crops(self.documents[path], recipe, crops, self._scratch, workspace.job.verify)
        return _fill_stage(backend, data, workspace, path)

    def _in_solving_order(self, paths: Sequence[StagePath]) -> list[StagePath]:
        """The stages that are judged by the page come last, and each after those that it feeds."""
        by_page = [path for path in paths if role_of(self._pipeline.stages[path].name).cuts_out_text]
        return [path for path in paths if path not in by_page] + by_page[::-1]

    def _reads_lines(self, pages: Sequence[GraphSample]) -> bool:
        answer = self._pipeline.float_answer(pages[0]) if pages else None
        return answer is not None and answer.task is LINES

    def _open_stage(self, path: StagePath) -> PaddleXBackend:
        """What cannot be done shows here, before any page is read."""
        options = model_options(self._pipeline.stages[path].options)
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        backend = PaddleXBackend(self.stages.static[path], self.recipe, scratch, options, is_stage=True)
        with _naming(path):
            backend.require_name(self._pipeline.stages[path].name)
            backend.plan()
            backend.reader()
            try:
                if needs_data(self.recipe):
                    backend.graph.network  # noqa: B018 (reading it converts the model)
            except NotConvertible as error:
                backend.recipe = as_recipe(self.recipe, scheme="w8a16", algorithm="auto")
                self.stages.notes.append(f"{stage_name(path)} is stored in w8a16, which is no faster: {error.cause}.")
        return backend

    def reload(self, folder: Path) -> Result[GraphSample]:
        return PipelineResult(self._solved, folder, self._pipeline)

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference[GraphSample]:
        measurable(self._pipeline.float_answer(samples[0]))
        return Reference(samples, lambda page: measurable(self._pipeline.float_answer(page)))

    def fingerprint(self) -> str:
        fingerprints = "".join(files.fingerprint() for files in self.stages.static.values())
        return xxhash.xxh3_128(fingerprints.encode()).hexdigest()

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target / CONFIG_NAME


@contextlib.contextmanager
def _naming(path: StagePath) -> Iterator[None]:
    """Meanwhile, an error says which stage it is about."""
    try:
        yield
    except QuantizationError as error:
        error.args = (f"{stage_name(path)}: {error}",)
        raise


def _runtime_in(folder: Path) -> Runtime:
    files = find_graph(folder)
    assert files
    return FastestRuntime(files)


def _quantize_static_model(
    backend: PaddleXBackend, recorded: Data[GraphSample], workspace: Workspace, path: StagePath
) -> Report:
    calibration = turned(recorded.calibration, backend.role)
    evaluation = turned(recorded.evaluation, backend.role)
    data = replace(recorded, calibration=calibration, search=calibration, evaluation=evaluation)
    if not (calibration or evaluation):
        backend.recipe = as_recipe(backend.recipe, calib=None, eval=None)
        data = choose_data(backend.reader(), workspace.job.verify)
    return _fill_stage(backend, data, workspace, path)


def _fill_stage(backend: Backend, data: Data[GraphSample], workspace: Workspace, path: StagePath) -> Report:
    name = folder_name(path)
    (workspace.output / name).mkdir()
    job = replace(workspace.job, invocation=None)  # the pipeline's report says what to try next
    own = replace(workspace, job=job, target=workspace.target / name, output=workspace.output / name)
    return fill_folder(backend, data, own)


class StoredPipeline(StoredModel):
    """A pipeline's config file, or the name of one of PaddleX's own."""

    def __init__(self, name: str) -> None:
        from paddlex.inference.pipelines import load_pipeline_config

        self.name = name
        try:
            config = load_pipeline_config(name)
            if "pipeline_name" not in config:
                raise KeyError("pipeline_name")
        except Exception as error:  # whatever a file makes the host's reader raise
            raise QuantizationError(
                f"{name} is no PaddleX pipeline config ({error!r}). For one model, give its folder."
            ) from None
        self._config = checked(config, name)

    def own_recipe(self) -> Recipe | None:
        return recipe_of(self._config)

    def open(self, recipe: Recipe, scratch: Path) -> PipelineBackend:
        return PipelineBackend(self._config, recipe, scratch)

    def manifest_path(self) -> NoReturn:
        raise whole_pipeline(self.name)

    def inspect(self) -> NoReturn:
        raise whole_pipeline(self.name)
