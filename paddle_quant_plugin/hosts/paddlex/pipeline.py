"""The backend of pipelines: each model goes through the one sequence, on what reaches it, into a ready config."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import xxhash
import yaml

from ...checkpoints.manifest import PipelineManifest
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Report, Size, Speed
from ...evaluation.speed import ONCE_MORE, samples_per_second
from ...evaluation.tasks import LINES, Answer
from ...graphs.files import NotConvertible, find_graph
from ...graphs.runtimes import Runtime
from ...kernels.threads import thread_count
from ...recipe import Recipe, as_recipe, for_the_record
from ...workflows.backend import Backend, NotComparable, Result, Solution, StoredModel, Timing, Workspace
from ...workflows.data import Data, choose_data
from ...workflows.hosts import installed_versions
from ...workflows.quantize import fill_folder
from ...workflows.static.backend import needs_data, require_data
from ...workflows.static.engines import FastestRuntime
from ...workflows.static.samples import CALIBRATION_SAMPLES, GraphSample, is_arrays
from .host import whole_pipeline
from .images import PageReader, turned
from .kinds import role_of
from .model_files import model_options
from .page_judge import PageJudge
from .pipeline_config import CONFIG_NAME, KEY, Config, StagePath, checked, folder_name, plain, recipe_of, walk
from .recording import FloatPipeline, Pipeline
from .stage_plan import plan_stages
from .static_model import PaddleXBackend, wants_built_in_pages

if TYPE_CHECKING:
    from .documents.checkpoint import DocumentCheckpoint

_JUDGED_PER_STAGE = 256
_SEARCHED_PAGES = 12
_TIMED_PAGES = 8
_BASELINE = "the float pipeline"


def _measurable(answer: Answer | None) -> Answer:
    if answer is None:
        raise NotComparable("Each stage was checked, but there is no measure for this pipeline's own results.")
    return answer


def _run_on_onnx_runtime(module: Config) -> None:
    module |= {"engine": "onnxruntime", "engine_config": {}}
    module.pop("use_hpip", None)


@dataclass
class _Stages(Solution):
    """The stages that were quantized, each into a folder that will lie in `target`."""

    config: Config
    recipe: Recipe
    target: Path
    reports: dict[StagePath, Report]
    notes: list[str]

    def ready_config(self, folder: Path) -> Config:
        config = plain(self.config)
        for path, part in walk(config):
            if path not in self.reports:
                continue
            part["model_dir"] = str(folder / folder_name(path))
            if self.reports[path].engine == "onnxruntime":
                _run_on_onnx_runtime(part)
        return config

    def write(self, folder: Path) -> None:
        text = yaml.safe_dump(self.ready_config(self.target), sort_keys=False, allow_unicode=True)
        (folder / CONFIG_NAME).write_text(text, "utf-8")
        stages = list(map(folder_name, self.reports))
        PipelineManifest(recipe=for_the_record(self.recipe), stages=stages, versions=installed_versions()).write(folder)


def _notes_of(stage: Report) -> list[str]:
    notes = []
    widened = sum(layer.bits > 8 for layer in stage.per_layer.values())
    if stage.recipe["scheme"] == "w8a8" and widened > len(stage.per_layer) / 2:
        notes.append(f"To stay close to float, {widened} of its {len(stage.per_layer)} layers compute in float.")
    if stage.verdict and stage.verdict.loss == "serious":
        notes.append("Judged by itself, its loss is serious.")
    return notes + stage.notes


class _PipelineResult(Result[GraphSample]):
    _pipeline: Pipeline

    def __init__(self, stages: _Stages, folder: Path, float_pipeline: Pipeline) -> None:
        self._stages = stages
        self._folder = folder
        self._float_pipeline = float_pipeline

    def facts(self) -> Report:
        reports = {".".join(path): report for path, report in self._stages.reports.items()}
        quantized_bytes = sum(report.size.bytes for report in reports.values())
        float_bytes = sum(report.size.float_bytes or 0 for report in reports.values())
        stage_notes = [f"{name}: {note}" for name, report in reports.items() for note in _notes_of(report)]
        return Report(
            source=self._stages.config.get("pipeline_name"),
            recipe=self._recipe_record(),
            calibration=None,
            layers={},
            per_layer={},
            float_layers={},
            size=Size.of(quantized_bytes, float_bytes),
            notes=self._stages.notes + stage_notes,
            stages=reports,
        )

    def _recipe_record(self) -> dict[str, Any]:
        """As a stage records it, at best a calibrated one. One that could not be converted has another scheme."""
        reports = sorted(self._stages.reports.values(), key=lambda report: not report.calibration)
        records = [report.recipe for report in reports]
        scheme = for_the_record(self._stages.recipe)["scheme"]
        return next((record for record in records if record["scheme"] == scheme), records[0])

    def load(self) -> None:
        self._pipeline = Pipeline(self._stages.ready_config(self._folder))

    def answer(self, sample: GraphSample) -> Answer:
        return _measurable(self._pipeline.answer(sample))

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        pipelines = {_BASELINE: self._float_pipeline.predict, "quantized": self._pipeline.predict}
        rates = samples_per_second(pipelines, samples[:_TIMED_PAGES], ONCE_MORE)
        speed = Speed.of_samples(thread_count(), _BASELINE, rates["quantized"], rates[_BASELINE])
        speed.sample_shape = list(samples[0].load().shape[:2])
        speed.baselines = {_BASELINE: rates[_BASELINE]}
        return Timing(speed)


class PipelineBackend(Backend[GraphSample]):
    """Opening it loads no model."""

    _solved: _Stages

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
                    _run_on_onnx_runtime(part)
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
            announcement = f"Quantizing {'.'.join(path)}, model {number} of {len(paths)}."
            if path in self.documents:
                workspace.job.announce(announcement)
                crops = replace(reaching, calibration=calibration[path], evaluation=evaluation[path])
                reports[path] = self._quantize_document_model(path, crops, workspace)
                continue
            backend = backends.pop(path)
            if data.calibration and not calibration[path]:
                self.stages.leave_in_float(path, "no sample page reached it")
                continue
            samples = turned(calibration[path], backend.role)
            judging = turned(evaluation[path], backend.role)
            stage_data = replace(reaching, calibration=samples, search=samples, evaluation=judging)
            if backend.role.cuts_out_text and self._reads_lines(data.calibration):
                graphs = reports.keys() - self.documents
                finished = {other: _runtime_in(workspace.output / folder_name(other)) for other in graphs}
                backend.page_judge = PageJudge(self._pipeline, path, finished, data.calibration[:_SEARCHED_PAGES])
            workspace.job.announce(announcement)
            with _naming(path):
                reports[path] = _quantize_stage(backend, stage_data, workspace, path)
        if not reports:
            raise QuantizationError("No sample page reached any model of the pipeline. Give other pages as calib.")

        in_order = {path: reports[path] for path in paths if path in reports}
        notes = data.notes + self.stages.notes
        self._solved = _Stages(self.config_with_keys(), self.recipe, workspace.target, in_order, notes)
        return self._solved

    def _quantize_document_model(self, path: StagePath, crops: Data[GraphSample], workspace: Workspace) -> Report:
        from .documents.stage import on_crops

        with _naming(path):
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
                    backend.graph.network  # noqa: B018
            except NotConvertible as error:
                backend.recipe = as_recipe(self.recipe, scheme="w8a16", algorithm="auto")
                self.stages.notes.append(f"{'.'.join(path)} is stored in w8a16, which is no faster: {error.cause}.")
        return backend

    def reload(self, folder: Path) -> Result[GraphSample]:
        return _PipelineResult(self._solved, folder, self._pipeline)

    def reference(self, samples: Sequence[GraphSample], scratch: Path | None) -> Reference[GraphSample]:
        _measurable(self._pipeline.float_answer(samples[0]))
        return Reference(samples, lambda page: _measurable(self._pipeline.float_answer(page)))

    def fingerprint(self) -> str:
        fingerprints = "".join(files.fingerprint() for files in self.stages.static.values())
        return xxhash.xxh3_128(fingerprints.encode()).hexdigest()

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target / CONFIG_NAME


@contextlib.contextmanager
def _naming(path: StagePath) -> Iterator[None]:
    try:
        yield
    except QuantizationError as error:
        error.args = (f"{'.'.join(path)}: {error}",)
        raise


def _runtime_in(folder: Path) -> Runtime:
    files = find_graph(folder)
    assert files
    return FastestRuntime(files)


def _quantize_stage(backend: PaddleXBackend, data: Data[GraphSample], workspace: Workspace, path: StagePath) -> Report:
    if not (data.calibration or data.evaluation):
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
