"""The backend of pipelines: each model goes through the one sequence, on what reaches it, into a ready config."""

import functools
import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ...engines.engine import engine_for
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Report
from ...evaluation.tasks import LINES
from ...graphs.files import GraphFiles, find_graph
from ...graphs.integrity import graph_identity
from ...manifest import PipelineManifest, read_manifest
from ...recipe import Recipe, as_recipe
from ...result_files import MANIFEST_NAME
from ...runtime.checksums import digest_of
from ...runtime.json_io import read_json
from ..backend import Backend, ReloadedModel, Solution, Workspace
from ..cache import cache_key, cached_result
from ..data import DataSplits, Purpose, choose_data
from ..dynamic.source import Checkpoint
from ..keyword import KEY
from ..static.backend import StaticBackend, require_data
from ..static.graph import require_convertible
from ..static.images import PageReader, wants_built_in_pages
from ..static.samples import CALIBRATION_SAMPLES, GraphSample, is_arrays
from .config import (
    PIPELINE_CONFIG,
    PipelineConfig,
    StagePath,
    folder_name,
    names_data,
    ready_config,
    set_engine,
    stage_name,
    to_plain,
    walk,
    without_running_keys,
)
from .plan import options_without_data, plan_stages
from .recording import Pipeline
from .result import PipelineResult, QuantizedStages, measurable
from .stages import PageJudge, Recording, naming, quantize_or_fall_back, quantize_stage

_log = logging.getLogger(__name__)

_JUDGED_PER_STAGE = 256
_SEARCHED_PAGES = 12


class PipelineBackend(Backend[GraphSample]):
    """Opening it loads no model. `root` is its place in the config around it, if it is a sub-pipeline."""

    _solved: QuantizedStages

    def __init__(
        self,
        config: PipelineConfig,
        recipe: Recipe,
        scratch: Path,
        pipeline_class: type[Pipeline],
        root: StagePath = (),
    ) -> None:
        self.recipe = recipe
        self._root = root
        self._config = to_plain(config)
        self._scratch = scratch
        if is_arrays(recipe.calib) or is_arrays(recipe.eval):
            raise QuantizationError("A pipeline calibrates on sample pages. Give images or a PDF, not an .npz file.")
        self._pipeline = pipeline_class(self._config, root)
        self.stages = plan_stages(self._config, root, self._pipeline.stages, recipe)

    @property
    def documents(self) -> dict[StagePath, Checkpoint]:
        return {path: self._pipeline.stages[path].checkpoint for path in self.stages.documents}

    def config_with_keys(self) -> PipelineConfig:
        """Without the pipeline's own key. Each static model has its folder, so that no host swaps it for a default."""
        config = to_plain(self._config)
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
                engine = engine_for(files).name
                if engine not in (part.get("engine"), config.get("engine")):
                    set_engine(part, engine)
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

    def _open_part(self, path: StagePath, part: PipelineConfig) -> Backend[GraphSample] | None:
        recipe = as_recipe(part[KEY])
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        stage = self._pipeline.stages.get(path)
        backend: Backend[GraphSample]
        if stage:
            stage.choose_edition(recipe)
        if stage is None:
            backend = PipelineBackend(part, recipe, scratch, type(self._pipeline), path)
            self.stages.keys |= backend.stages.keys
        elif stage.is_document_model:
            backend = stage.checkpoint.open(recipe, scratch)
        elif stage.files:
            backend = stage.open_static(recipe, scratch, is_stage=False)
        else:
            self.stages.keys[path] = options_without_data(recipe)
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
        return [PIPELINE_CONFIG, *map(folder_name, self.planned_stages())]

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

    def solve(self, data: DataSplits[GraphSample], workspace: Workspace) -> Solution:
        parts = self.parts_with_own_data  # a mistake in one shows before the long work
        reports = self._solve_stages(data, workspace)
        for path, backend in parts.items():
            with naming(path):
                if not isinstance(backend, PipelineBackend):
                    reports[path] = quantize_stage(backend, workspace, path)
                    continue
                reports |= backend._solve_stages(choose_data(backend.reader(), workspace.job.verify), workspace)
            self.stages.keys |= backend.stages.keys
            self.stages.notes += backend.stages.notes
        notes = data.notes + self.stages.notes
        self._solved = QuantizedStages(self.config_with_keys(), self.recipe, workspace.target, reports, notes)
        return self._solved

    def _solve_stages(self, pages: DataSplits[GraphSample], workspace: Workspace) -> dict[StagePath, Report]:
        backends = {path: self._open_stage(path) for path in self.stages.static}
        paths = [*backends, *self.documents]
        count = max(self.recipe.calib_samples or 0, CALIBRATION_SAMPLES)  # few pages still give many lines
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        calibration = self._pipeline.record(paths, pages.calibration, folder / "calibration", count)
        evaluation = self._pipeline.record(paths, pages.evaluation, folder / "evaluation", _JUDGED_PER_STAGE)

        reports: dict[StagePath, Report] = {}
        for number, path in enumerate(self._in_solving_order(paths), 1):
            backend = backends.pop(path, None)  # so that each one's memory is freed once it is done
            if backend and pages.calibration and not calibration[path]:
                self.stages.leave_in_float(path, "no sample page reached it")
                continue
            if backend and self._pipeline.stages[path].role.cuts_out_text and self._reads_lines(pages.calibration):
                backend.page_judge = self._page_judge(path, reports.keys(), pages.calibration, workspace)

            workspace.job.announce(f"Quantizing {stage_name(path)}, model {number} of {len(paths)}.")
            recorded = Recording(pages, {Purpose.CALIBRATION: calibration[path], Purpose.EVALUATION: evaluation[path]})
            with naming(path):
                if backend is None:
                    document_backend = self.documents[path].open(self._recipe_of_documents(), self._scratch)
                    reports[path] = quantize_stage(document_backend, workspace, path, recorded)
                elif report := quantize_or_fall_back(backend, recorded, workspace, path, self.stages):
                    reports[path] = report
        if not reports:
            raise QuantizationError(
                f"No model of the pipeline was quantized. {' '.join(self.stages.notes)} Check calib and the models."
            )
        return {path: reports[path] for path in paths if path in reports}

    def _open_stage(self, path: StagePath) -> StaticBackend:
        """Opens and plans a static stage, so that what cannot be done shows before any page is read."""
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        with naming(path):
            backend = self._pipeline.stages[path].open_static(self.recipe, scratch, is_stage=True)
            backend.plan()
            backend.reader()
            if backend.engine is not backend.graph.engine:
                require_convertible()
        return backend

    def _page_judge(
        self, path: StagePath, finished: Iterable[StagePath], pages: Sequence[GraphSample], workspace: Workspace
    ) -> PageJudge:
        graphs = {}
        for other in finished:
            if files := find_graph(workspace.output / folder_name(other)):
                graphs[other] = self._pipeline.stages[other].load(files)
        return PageJudge(self._pipeline, path, graphs, pages[:_SEARCHED_PAGES])

    def _in_solving_order(self, paths: Sequence[StagePath]) -> list[StagePath]:
        """The stages that are judged by the page come last, and each after those that it feeds."""
        by_page = [path for path in paths if self._pipeline.stages[path].role.cuts_out_text]
        return [path for path in paths if path not in by_page] + by_page[::-1]

    def _reads_lines(self, pages: Sequence[GraphSample]) -> bool:
        answer = self._pipeline.float_answer(pages[0]) if pages else None
        return answer is not None and answer.task is LINES

    def reload(self, folder: Path) -> ReloadedModel[GraphSample]:
        return PipelineResult(self._solved, folder, self._pipeline)

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference[GraphSample]:
        measurable(self._pipeline.float_answer(samples[0]))
        return Reference(samples, lambda page: measurable(self._pipeline.float_answer(page)))

    def fingerprint(self) -> str:
        return digest_of(self.source_identity())

    def source_identity(self) -> object:
        return [
            without_running_keys(self._config),
            {stage_name(path): graph_identity(files) for path, files in self.models().items()},
            [checkpoint.identity() for checkpoint in self.documents.values()],
            [cache_key(part) for part in self.parts_with_own_data.values()],
        ]

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target / PIPELINE_CONFIG


def cached_config(backend: PipelineBackend, check_device: Callable[[], None]) -> PipelineConfig:
    """Returns a config whose stages come from the cache. `check_device` is called if a static model is quantized."""
    stages = backend.stages
    recipe = backend.recipe
    needs_pages = stages.documents and (recipe.calib is not None or recipe.eval is not None)
    if stages.has_dynamic_stage and not (stages.static or needs_pages):
        # A document model then has the result that `create_model` would give it.
        stages.keys |= dict.fromkeys(stages.documents, recipe.model_dump(mode="json"))
        for note in stages.notes:
            _log.warning(note)
        return backend.config_with_keys()

    if stages.static:
        check_device()
    folder = cached_result(backend)

    # The config is made anew, so that it has this call's paths and settings, and not those that built the result.
    quantized = read_manifest(folder / MANIFEST_NAME, PipelineManifest).stages
    stages.keys |= {path: False for path in backend.planned_stages() if folder_name(path) not in quantized}
    engines = {name: read_json(folder / name / MANIFEST_NAME).get("engine") for name in quantized}
    return ready_config(backend.config_with_keys(), folder, engines)
