"""The backend of pipelines: each model goes through the one sequence, on what reaches it, into a ready config."""

import functools
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import xxhash

from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Report
from ...evaluation.tasks import LINES
from ...graphs.files import GraphFiles, find_graph
from ...graphs.runtimes import Runtime
from ...recipe import Recipe, as_recipe
from ...workflows.backend import Backend, Result, Solution, StoredModel, Workspace
from ...workflows.data import Data, choose_data
from ...workflows.static.backend import needs_data, require_data
from ...workflows.static.engines import FastestRuntime
from ...workflows.static.graph import require_convertible
from ...workflows.static.samples import CALIBRATION_SAMPLES, GraphSample, is_arrays
from ..quantize_keyword import KEY
from .images import PageReader
from .kinds import allows_onednn, role_of
from .model_files import convertible, model_options, static_model
from .page_judge import PageJudge
from .pipeline_config import (
    CONFIG_NAME,
    Config,
    StagePath,
    checked,
    folder_name,
    names_data,
    plain,
    recipe_of,
    run_on_onnx_runtime,
    stage_name,
    walk,
    whole_pipeline,
)
from .pipeline_result import PipelineResult, QuantizedStages, measurable
from .recording import FloatPipeline
from .stage_plan import plan_stages, without_data
from .stage_solving import fill_stage, naming, quantize_or_fall_back
from .static_model import PaddleXBackend, wants_built_in_pages

if TYPE_CHECKING:
    from .documents.checkpoint import DocumentCheckpoint

_JUDGED_PER_STAGE = 256
_SEARCHED_PAGES = 12


class PipelineBackend(Backend[GraphSample]):
    """Opening it loads no model. `root` is its place in the config around it, if it is a sub-pipeline."""

    _solved: QuantizedStages

    def __init__(self, config: Config, recipe: Recipe, scratch: Path, root: StagePath = ()) -> None:
        self.recipe = recipe
        self._root = root
        self._config = plain(config)
        self._scratch = scratch
        if is_arrays(recipe.calib) or is_arrays(recipe.eval):
            raise QuantizationError("A pipeline calibrates on sample pages. Give images or a PDF, not an .npz file.")
        self._pipeline = FloatPipeline(self._config, root)
        self.stages = plan_stages(self._config, root, self._pipeline.stages, recipe)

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
        models = self.models()
        for path, part in walk(config):
            if path in self.stages.keys:
                part[KEY] = self.stages.keys[path]
            elif names_data(part):
                part[KEY] = False
            files = models.get(path)
            if files:
                part["model_dir"] = str(files.folder)
                if files.is_onnx and "onnxruntime" not in (part.get("engine"), config.get("engine")):
                    run_on_onnx_runtime(part)
        return config

    @functools.cached_property
    def parts_with_own_data(self) -> dict[StagePath, Backend[GraphSample]]:
        """The modules and sub-pipelines whose own key names data. A result holds them, since it may name no data."""
        backends: dict[StagePath, Backend[GraphSample]] = {}
        for path, part in () if self._root else walk(self._config):  # the whole pipeline sees to them all
            if path and names_data(part) and any(stage[: len(path)] == path for stage in self._pipeline.stages):
                with naming(path):
                    backend = self._open_part(path, part)
                if backend:
                    backends[path] = backend
        return backends

    def _open_part(self, path: StagePath, part: Config) -> Backend[GraphSample] | None:
        recipe = as_recipe(part[KEY])
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        stage = self._pipeline.stages.get(path)
        backend: Backend[GraphSample]
        if stage is None:
            backend = PipelineBackend(part, recipe, scratch, path)
            self.stages.keys |= backend.stages.keys
        elif stage.is_document_model:
            from .documents.stage import checkpoint_of

            backend = checkpoint_of(stage).open(recipe, scratch)
        elif files := static_model(stage.name, convertible(stage.name, stage.options, recipe)):
            backend = PaddleXBackend(files, recipe, scratch, model_options(stage.options))
        else:
            self.stages.keys[path] = without_data(recipe)
            return None
        backend.plan()
        return backend

    def planned_stages(self) -> list[StagePath]:
        """Returns the stages that get a folder in the result, unless solving leaves them in float."""
        paths = [*self.stages.static, *self.documents]
        for path, backend in self.parts_with_own_data.items():
            paths += backend.planned_stages() if isinstance(backend, PipelineBackend) else [path]
        return paths

    def models(self) -> dict[StagePath, GraphFiles]:
        """Returns the files of each static model that it uses, quantized or not."""
        stages = {
            path: stage
            for path, stage in self._pipeline.stages.items()
            if path in self.stages.static or not stage.is_deferred
        }
        return {path: stage.files for path, stage in stages.items() if stage.files}

    def source_files(self) -> Iterable[Path]:
        programs = [files.program for files in self.stages.static.values()]
        return programs + [path for checkpoint in self.documents.values() for path in checkpoint.weights]

    def output_names(self) -> Iterable[str]:
        return [CONFIG_NAME, *map(folder_name, self.planned_stages())]

    def plan(self) -> None:
        has_work = bool(self.stages.static or self.documents)
        require_data(self.recipe, has_own_data=has_work)
        if not has_work:
            raise QuantizationError("The pipeline has no static module left to quantize. Check its config.")
        for path, checkpoint in self.documents.items():
            with naming(path):
                checkpoint.open(self._recipe_of_documents(), self._scratch).plan()

    def _recipe_of_documents(self) -> Recipe:
        """Beside static stages, the patterns are about those."""
        return as_recipe(self.recipe, include=(), exclude=()) if self.stages.static else self.recipe

    def reader(self, result_folder: Path | None = None) -> PageReader:
        uses_built_in_pages = bool(self.stages.static) and wants_built_in_pages(self.recipe)
        return PageReader(self.recipe, {}, uses_built_in_pages=uses_built_in_pages)

    def solve(self, data: Data[GraphSample], workspace: Workspace) -> Solution:
        parts = self.parts_with_own_data  # a mistake in one shows before the long work
        reports = self._solve_stages(data, workspace)
        for path, backend in parts.items():
            with naming(path):
                own_data = choose_data(backend.reader(), workspace.job.verify)
                if not isinstance(backend, PipelineBackend):
                    reports[path] = fill_stage(backend, own_data, workspace, path)
                    continue
                reports |= backend._solve_stages(own_data, workspace)
            self.stages.keys |= backend.stages.keys
            self.stages.notes += backend.stages.notes
        notes = data.notes + self.stages.notes
        self._solved = QuantizedStages(self.config_with_keys(), self.recipe, workspace.target, reports, notes)
        return self._solved

    def _solve_stages(self, data: Data[GraphSample], workspace: Workspace) -> dict[StagePath, Report]:
        backends = {path: self._open_stage(path) for path in self.stages.static}
        paths = [*backends, *self.documents]
        count = max(self.recipe.calib_samples or 0, CALIBRATION_SAMPLES)  # few pages still give many lines
        calibration = self._pipeline.record(paths, data.calibration, self._scratch / "calibration", count)
        evaluation = self._pipeline.record(paths, data.evaluation, self._scratch / "evaluation", _JUDGED_PER_STAGE)

        reports: dict[StagePath, Report] = {}
        reaching = Data[GraphSample](
            source=data.source, wording=f"what reaches it from {data.wording}", is_built_in=data.is_built_in
        )
        for number, path in enumerate(self._in_solving_order(paths), 1):
            backend = backends.pop(path, None)  # so that each one's memory is freed once it is done
            if backend and data.calibration and not calibration[path]:
                self.stages.leave_in_float(path, "no sample page reached it")
                continue
            if backend and backend.role.cuts_out_text and self._reads_lines(data.calibration):
                backend.page_judge = self._page_judge(path, reports.keys(), data.calibration, workspace)
            workspace.job.announce(f"Quantizing {stage_name(path)}, model {number} of {len(paths)}.")
            recorded = replace(reaching, calibration=calibration[path], evaluation=evaluation[path])
            with naming(path):
                if backend is None:
                    reports[path] = self._quantize_document_model(recorded, workspace, path)
                elif report := quantize_or_fall_back(backend, recorded, workspace, path, self.stages):
                    reports[path] = report
        if not reports:
            raise QuantizationError(
                f"No model of the pipeline was quantized. {' '.join(self.stages.notes)} Check calib and the models."
            )
        return {path: reports[path] for path in paths if path in reports}

    def _page_judge(
        self, path: StagePath, finished: Iterable[StagePath], pages: Sequence[GraphSample], workspace: Workspace
    ) -> PageJudge:
        static = [other for other in finished if other not in self.documents]
        runtimes = {
            other: _runtime_in(workspace.output / folder_name(other), self._pipeline.stages[other].name)
            for other in static
        }
        return PageJudge(self._pipeline, path, runtimes, pages[:_SEARCHED_PAGES])

    def _quantize_document_model(self, crops: Data[GraphSample], workspace: Workspace, path: StagePath) -> Report:
        from .documents.stage import on_crops

        recipe = self._recipe_of_documents()
        backend, data = on_crops(self.documents[path], recipe, crops, self._scratch, workspace.job.verify)
        return fill_stage(backend, data, workspace, path)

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
        with naming(path):
            backend.require_name(self._pipeline.stages[path].name)
            backend.plan()
            backend.reader()
            if needs_data(self.recipe) and not backend.files.is_onnx:
                require_convertible()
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


def _runtime_in(folder: Path, name: str) -> Runtime:
    files = find_graph(folder)
    assert files
    return FastestRuntime(files, allows_onednn(name))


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
