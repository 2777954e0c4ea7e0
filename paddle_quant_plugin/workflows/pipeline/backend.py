"""The backend of PaddleX pipelines. It quantizes each model on the inputs that reach it, and writes a config for them.

A stage is one model of the pipeline: a static graph, a dynamic-graph (eager) model, or a document model such as
PaddleOCR-VL. A part is a module or a sub-pipeline of the config. The result is the output folder, which holds the
config and a folder for each quantized stage.
"""

import functools
import logging
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...architectures.ocr import Role
from ...engines.engine import stock_engine
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Report
from ...evaluation.tasks import ENOUGH_PAGES
from ...graphs.files import GraphFiles
from ...graphs.integrity import digest_graph_files
from ...manifest import BaseManifest, PipelineManifest, read_manifest
from ...recipe import Recipe, has_loss_limit, make_recipe
from ...result_files import DATA_FIELDS, MANIFEST_NAME
from ...runtime.checksums import digest_json
from ...runtime.model_folders import read_json
from ..backend import Backend, NotComparable, ReloadedModel, Solution, Workspace
from ..cache import cache_key, cached_result
from ..data import DataSplits, Purpose, choose_data
from ..dynamic.source import Checkpoint
from ..keyword import KEY
from ..static.backend import StaticBackend, require_data, scales_as_it_runs
from ..static.graph import require_converter
from ..static.images import PageReader, names_no_data, wants_built_in_pages
from ..static.samples import CALIBRATION_SAMPLES, GraphSample, is_arrays
from .config import (
    PIPELINE_CONFIG,
    PipelineConfig,
    StagePath,
    copy_config,
    folder_name,
    naming_stage,
    point_at_results,
    read_recipe,
    set_engine,
    stage_name,
    walk,
)
from .result import QuantizedPipeline, read_result_config
from .solution import PipelineSolution, PromotablePipeline
from .stages import (
    OpenStage,
    Pipeline,
    Recording,
    StagePlan,
    evaluate_stage,
    open_stage,
    quantize_or_fall_back,
    quantize_stage,
)

_log = logging.getLogger(__name__)

_MAX_EVALUATION_INPUTS = 256  # for each stage
# These keys change nothing that reaches any model, so the cache's key leaves them out. A model's files are digested.
_IGNORED_KEYS = ("batch_size", "score_thresh", "return_word_box", "model_dir", "engine", "engine_config", "Serving")


class PipelineBackend(Backend[GraphSample]):
    """The backend of a pipeline. Opening it loads no model. For a sub-pipeline, `root` is its path in the config."""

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
        self._config = copy_config(config)
        self._scratch = scratch
        if is_arrays(recipe.calib) or is_arrays(recipe.eval):
            raise QuantizationError("A pipeline calibrates on sample pages. Give images or a PDF, not an .npz file.")
        self._pipeline = pipeline_class(self._config, root)
        self._stages = self._pipeline.stages
        self.stage_plan = StagePlan(self._config, root, self._stages, recipe)
        self._open_stages: dict[StagePath, OpenStage] = {}

    @property
    def _documents(self) -> dict[StagePath, Checkpoint]:
        return {path: self._stages[path].checkpoint for path in self.stage_plan.documents}

    def _make_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._scratch))

    def _build_planned_config(self) -> PipelineConfig:
        """Returns the config with the plan's `quantize:` keys in place of the pipeline's own.

        Each static-graph model gets an explicit `model_dir`, so that neither PaddleX nor PaddleOCR picks a default.
        """
        config = copy_config(self._config)
        config.pop(KEY, None)
        graphs = self._find_graphs()
        for path, part in walk(config):
            if path in self.stage_plan.keys:
                part[KEY] = self.stage_plan.keys[path]
            elif _has_own_data(part):
                part[KEY] = False
            if path in graphs:
                part["model_dir"] = str(graphs[path].folder)
                engine = stock_engine(graphs[path]).name
                if engine not in (part.get("engine"), config.get("engine")):
                    set_engine(part, engine)
        return config

    @functools.cached_property
    def _parts_with_own_data(self) -> dict[StagePath, Backend[GraphSample]]:
        """Opens the modules and sub-pipelines whose own `quantize:` key names data.

        They are quantized into the result too, since the result's config may name no data.
        """
        backends: dict[StagePath, Backend[GraphSample]] = {}
        for path, part in () if self._root else walk(self._config):  # the outermost pipeline opens them all
            if path and _has_own_data(part) and any(stage[: len(path)] == path for stage in self._stages):
                with naming_stage(path):
                    if backend := self._open_part(path, part):
                        backend.plan()
                        backends[path] = backend
        return backends

    def _open_part(self, path: StagePath, part: PipelineConfig) -> Backend[GraphSample] | None:
        """Returns the backend of a sub-pipeline or a module, or None for an eager model, which can use no data."""
        recipe = make_recipe(part[KEY])
        if path not in self._stages:
            sub_pipeline = PipelineBackend(part, recipe, self._make_folder(), type(self._pipeline), path)
            self.stage_plan.keys |= sub_pipeline.stage_plan.keys
            return sub_pipeline
        stage = self._stages[path]
        stage.choose_download(recipe)
        if stage.is_document_model:
            return stage.checkpoint.open(recipe, self._make_folder())
        if stage.files:
            return stage.open_static(recipe, self._make_folder())
        self.stage_plan.quantize_on_load(path, recipe)
        return None

    def _list_planned_stages(self) -> list[StagePath]:
        """Returns the stages that get a folder in the result, unless solving leaves them in float."""
        paths = [*self.stage_plan.static, *self._documents]
        for path, backend in self._parts_with_own_data.items():
            paths += backend._list_planned_stages() if isinstance(backend, PipelineBackend) else [path]
        return paths

    def _find_graphs(self) -> dict[StagePath, GraphFiles]:
        """Returns the files of each static-graph model that the pipeline uses, whether or not it is to be quantized."""
        undeferred = {path: stage for path, stage in self._stages.items() if not stage.is_deferred}
        return {path: stage.files for path, stage in undeferred.items() if stage.files} | self.stage_plan.static

    def source_files(self) -> Iterable[Path]:
        programs = [files.program for files in self.stage_plan.static.values()]
        return programs + [path for checkpoint in self._documents.values() for path in checkpoint.weights]

    def output_names(self) -> Iterable[str]:
        return [PIPELINE_CONFIG, *map(folder_name, self._list_planned_stages())]

    def plan(self) -> None:
        has_work = bool(self.stage_plan.static or self._documents)
        require_data(self.recipe, has_built_in_data=has_work)
        if not has_work:
            raise QuantizationError("The pipeline has no static module left to quantize. Check its config.")
        for path in self._documents:
            with naming_stage(path):
                self._open_document_stage(path).plan()

    def _open_document_stage(self, path: StagePath) -> Backend:
        # If there are static stages, the recipe's patterns are about their layers.
        recipe = make_recipe(self.recipe, include=(), exclude=()) if self.stage_plan.static else self.recipe
        return self._stages[path].checkpoint.open(recipe, self._scratch)

    def _open_static_stage(self, path: StagePath) -> StaticBackend:
        """Opens and plans a static stage, so that what cannot be done shows before any page is read."""
        with naming_stage(path):
            backend = self._stages[path].open_static(self.recipe, self._make_folder())
            backend.is_stage = True
            backend.plan()
            backend.reader()
            if backend.engine is not backend.graph.engine:
                require_converter()
        return backend

    def reader(self, result_folder: Path | None = None) -> PageReader:
        reads_text = any(self._stages[path].role is Role.TEXT_RECOGNITION for path in self._stages)
        needs_pages = wants_built_in_pages(self.recipe) or (names_no_data(self.recipe) and reads_text)
        reader = PageReader(self.recipe, {}, uses_built_in_pages=bool(self.stage_plan.static) and needs_pages)
        reader.enough_samples = min((stage.enough_samples for stage in self._stages.values()), default=ENOUGH_PAGES)
        return reader

    def solve(self, data: DataSplits[GraphSample], workspace: Workspace) -> Solution:
        """Quantizes the planned stages on the pages, and then the parts that name their own data."""
        parts = self._parts_with_own_data  # opened first, so that a mistake in a part shows before the long work
        reports = self._solve_stages(data, workspace)
        for path, backend in parts.items():
            with naming_stage(path):
                if not isinstance(backend, PipelineBackend):
                    reports[path] = quantize_stage(backend, workspace, path, recording=None)
                    continue
                reports |= backend._solve_stages(choose_data(backend.reader(), workspace.job.verify), workspace)
            self.stage_plan.keys |= backend.stage_plan.keys
            self.stage_plan.notes += backend.stage_plan.notes
        kind = PromotablePipeline if self._open_stages else PipelineSolution
        notes = data.notes + self.stage_plan.notes
        config = self._build_planned_config()
        self._solution = kind(config, self.recipe, self._pipeline, workspace, reports, self._open_stages, notes)
        return self._solution

    def _find_searched_stages(self, pages: DataSplits[GraphSample]) -> list[StagePath]:
        """Returns the stages whose promotions a search on the whole pipeline chooses. Any other has its own search."""
        if self._root or not (has_loss_limit(self.recipe) and pages.evaluation):
            return []
        try:
            task = self._pipeline.float_answer(pages.evaluation[0]).task
        except NotComparable:
            return []
        return [path for path in self.stage_plan.static if self._stages[path].shows_in(task)]

    def _solve_stages(self, pages: DataSplits[GraphSample], workspace: Workspace) -> dict[StagePath, Report]:
        """Records what reaches each planned stage from the pages, quantizes the stages, and returns their reports.

        A stage that awaits the pipeline's search is added to `_open_stages` instead.
        """
        backends = {path: self._open_static_stage(path) for path in self.stage_plan.static}
        paths = [*backends, *self._documents]
        count = max(self.recipe.calib_samples or 0, CALIBRATION_SAMPLES)  # few pages still give many lines
        record = self._pipeline.record
        calibration = record(paths, pages.calibration, self._make_folder(), count, Purpose.CALIBRATION)
        evaluation = record(paths, pages.evaluation, self._make_folder(), _MAX_EVALUATION_INPUTS, Purpose.EVALUATION)

        searched = self._find_searched_stages(pages)
        reports: dict[StagePath, Report] = {}
        for number, path in enumerate(paths, 1):
            backend = backends.pop(path, None)  # so that each one's memory is freed once it is done
            if backend and pages.calibration and not calibration[path]:
                self.stage_plan.leave_in_float(path, "no sample page reached it")
                continue
            workspace.job.announce(f"Quantizing {stage_name(path)}, model {number} of {len(paths)}.")
            recording = Recording(pages, {Purpose.CALIBRATION: calibration[path], Purpose.EVALUATION: evaluation[path]})
            with naming_stage(path):
                if backend is None:
                    reports[path] = quantize_stage(self._open_document_stage(path), workspace, path, recording)
                elif path in searched and (stage := open_stage(backend, workspace, recording)):
                    self._open_stages[path] = stage
                elif report := quantize_or_fall_back(backend, workspace, path, recording, self.stage_plan):
                    reports[path] = report
        if not (reports or self._open_stages):
            notes = " ".join(self.stage_plan.notes)
            raise QuantizationError(f"No model of the pipeline was quantized. {notes} Check calib and the models.")
        return reports

    def reload(self, folder: Path) -> ReloadedModel[GraphSample]:
        return self._solution.reload(folder)

    def reopen(self, folder: Path, data: DataSplits[GraphSample]) -> ReloadedModel[GraphSample]:
        """Evaluates each stage of an earlier result on what reaches it from the pages."""
        manifest = read_manifest(folder / MANIFEST_NAME, PipelineManifest)
        paths = [path for path in self._stages if folder_name(path) in manifest.stages]
        if missing := set(manifest.stages) - set(map(folder_name, paths)):
            raise QuantizationError(f"The float pipeline has no {missing.pop()}. Name the right one with --reference.")
        backends = {path: self._open_source_of(path, folder / folder_name(path)) for path in paths}
        record = self._pipeline.record
        inputs = record(paths, data.evaluation, self._make_folder(), _MAX_EVALUATION_INPUTS, Purpose.EVALUATION)
        reports = {}
        for path in paths:
            recording = Recording(data, {Purpose.CALIBRATION: [], Purpose.EVALUATION: inputs[path]})
            with naming_stage(path):
                reports[path] = evaluate_stage(backends.pop(path), folder / folder_name(path), recording)
        return QuantizedPipeline(read_result_config(folder), manifest.recipe["scheme"], self._pipeline, reports, [])

    def _open_source_of(self, path: StagePath, result: Path) -> Backend:
        """Opens a stage's float model, and refuses one that the stage's `result` was not made from."""
        stage = self._stages[path]
        opener = stage.checkpoint.open if stage.is_document_model else stage.open_static
        backend = opener(self.recipe, self._make_folder())
        if backend.fingerprint() != read_manifest(result / MANIFEST_NAME, BaseManifest).source.get("fingerprint"):
            raise QuantizationError(
                f"{result} was made from another float model than the pipeline's {stage_name(path)}. "
                "Name the float pipeline's config with --reference."
            )
        return backend

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference[GraphSample]:
        self._pipeline.float_answer(samples[0])  # this raises NotComparable if there is no measure
        return Reference(samples, self._pipeline.float_answer)

    def fingerprint(self) -> str:
        return digest_json(self.source_identity())

    def source_identity(self) -> object:
        """Returns JSON values for the cache's key: the config's relevant settings, and digests of all models."""
        config = copy_config(self._config)
        for path, part in walk(config):
            # The whole pipeline's recipe, and any recipe that names data, enter the cache's key separately.
            for key in (*_IGNORED_KEYS, KEY) if not path or _has_own_data(part) else _IGNORED_KEYS:
                part.pop(key, None)
        return [
            config,
            {stage_name(path): digest_graph_files(files) for path, files in self._find_graphs().items()},
            [checkpoint.identity() for checkpoint in self._documents.values()],
            [cache_key(part) for part in self._parts_with_own_data.values()],
            bool(self.stage_plan.static) and scales_as_it_runs(self.recipe),
        ]

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target / PIPELINE_CONFIG

    def quantize_into_cache(self) -> PipelineConfig:
        """Returns a config whose stages come from the result cache, and quantizes them first if they are not there."""
        plan = self.stage_plan
        needs_pages = plan.documents and (self.recipe.calib is not None or self.recipe.eval is not None)
        if plan.has_dynamic_stage and not (plan.static or needs_pages):
            # A document model is then quantized as it loads, as it would be by `create_model`.
            plan.keys |= dict.fromkeys(plan.documents, self.recipe.model_dump(mode="json"))
            for note in plan.notes:
                _log.warning(note)
            return self._build_planned_config()

        # The config is made anew, so that it has this call's paths and settings, and not those of an earlier call.
        folder = cached_result(self)
        quantized = read_manifest(folder / MANIFEST_NAME, PipelineManifest).stages
        plan.keys |= {path: False for path in self._list_planned_stages() if folder_name(path) not in quantized}
        engines = {name: read_json(folder / name / MANIFEST_NAME).get("engine") for name in quantized}
        return point_at_results(self._build_planned_config(), folder, engines)


def _has_own_data(part: PipelineConfig) -> bool:
    """Returns whether the `quantize:` key of a module or a pipeline names calibration or evaluation data."""
    recipe = read_recipe(part)
    return recipe is not None and any(getattr(recipe, name) is not None for name in DATA_FIELDS)
