"""Builds PaddleX's pipelines, with proxies for their predictors that load on first use and record their inputs.

A *stage* is one model of a pipeline. It is a static-graph model, a dynamic-graph (eager) model, or a remote one. A
*document model* is a vision-language model such as PaddleOCR-VL.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import paddlex
from paddlex.inference.models.common.genai import uses_server_backend
from paddlex.inference.pipelines.base import BasePipeline

from ...checkpoints.float_model import already_quantized_error
from ...engines.engine import FastestGraph
from ...errors import QuantizationError
from ...evaluation.report import Report, Speed
from ...graphs.files import GraphFiles
from ...graphs.sessions import Feed
from ...importers.paddlex_config import read_model_name, require_model_name
from ...manifest import PipelineManifest, read_manifest
from ...plugin_api import Location
from ...recipe import Recipe
from ...result_files import MANIFEST_NAME
from ...runtime.staging import scratch_folder
from ...workflows.backend import Backend, StoredModel
from ...workflows.data import choose_data
from ...workflows.dynamic.source import Checkpoint
from ...workflows.keyword import KEY
from ...workflows.lookup import find_model
from ...workflows.pipeline import config as configs
from ...workflows.pipeline.answers import Prediction
from ...workflows.pipeline.backend import PipelineBackend
from ...workflows.pipeline.config import PipelineConfig, StagePath
from ...workflows.pipeline.result import describe_pipeline, point_at_sources, read_result_config, time_pipeline
from ...workflows.pipeline.stages import Pipeline, Stage
from ...workflows.static.images import PageReader, names_no_data
from ...workflows.static.samples import GraphSample
from . import catalog, static_model
from .catalog import PredictorOptions, explaining_errors

# For each part that a table pipeline builds at its first use: its attribute, the attribute that holds its config, and
# the method that builds it.
_DEFERRED_TABLE_PARTS = (
    ("table_orientation_classify_model", "table_orientation_classify_config", "create_model"),
    ("general_ocr_pipeline", "general_ocr_config_bak", "create_pipeline"),
)
_DYNAMIC_ENGINES = (None, "paddle", "paddle_dynamic")


def quantize_pipeline(config: PipelineConfig, recipe: Recipe, options: dict[str, Any]) -> PipelineConfig:
    """Quantizes a pipeline's stages into the cache, unless they are there, and returns a config that loads them.

    `options` are the keywords of `create_pipeline`.
    """
    if options.get("engine") is not None:  # it decides which format of an official model is fetched
        config["engine"] = options["engine"]
    with scratch_folder() as scratch:
        backend = PipelineBackend(config, recipe, scratch, PaddleXPipeline)
        if backend.stage_plan.static:
            static_model.require_device(recipe, options)
        return backend.quantize_into_cache()


def build_deferred(pipeline: Any, is_wanted: Callable[[PipelineConfig], bool] = lambda config: True) -> None:
    """Builds now the parts that a pipeline and its sub-pipelines would build at their first use.

    A part is built only if `is_wanted` returns True for its config.
    """
    state = vars(pipeline)
    # This is for PP-DocTranslation and PP-ChatOCR. PaddleX misspells the method's name.
    if state.get("layout_parsing_pipeline", False) is None and is_wanted(pipeline.config):
        pipeline.inintial_visual_predictor(pipeline.config)
    for part, config, method in _DEFERRED_TABLE_PARTS:
        if state.get(part, False) is None and state.get(config) and is_wanted(state[config]):
            state[part] = getattr(pipeline, method)(state[config])
    for value in [*state.values(), *state.get("_pipelines", ())]:
        if isinstance(value, BasePipeline):
            build_deferred(value, is_wanted)


class PaddleXStage(Stage):
    """One model of a pipeline, given by PaddleX's `name` for it and the `options` of its predictor."""

    def __init__(self, name: str, options: PredictorOptions) -> None:
        self.name = name
        self.options = options
        self._graph: FastestGraph | None = None
        self.role = catalog.get_role(name)
        self.enough_samples = catalog.count_enough_samples(name)
        engine = options.get("engine")
        self.is_remote = engine == "genai_client" or uses_server_backend(options.get("genai_config"))
        self.is_document_model = bool(catalog.find_series(name)) and engine in _DYNAMIC_ENGINES and not self.is_remote

    @functools.cached_property
    def files(self) -> GraphFiles | None:
        """Returns the files of the model's graph, or None unless it is a local static-graph model."""
        return None if self.is_remote else catalog.find_static_graph(self.name, self.options)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """Returns the files of a document model."""
        from .documents.checkpoint import DocumentCheckpoint

        model_dir = self.options.get("model_dir") or catalog.fetch_official_model(self.name)
        folder = catalog.require_folder(self.name, model_dir)
        require_model_name(folder, read_model_name(folder), self.name)
        return DocumentCheckpoint(folder, self.name)

    def choose_download(self, recipe: Recipe) -> None:
        """Switches an official model to its ONNX download, if the recipe needs ONNX and no converter is installed."""
        self.options = static_model.choose_download(self.name, self.options, recipe)
        vars(self).pop("files", None)

    def open_static(self, recipe: Recipe, scratch: Path) -> static_model.PaddleXBackend:
        """Returns the backend that quantizes this static-graph model."""
        assert self.files
        return static_model.PaddleXBackend(self.files, recipe, scratch, self.options, self.name)

    def unload(self) -> None:
        if self._graph:
            self._graph.unload()

    @functools.cached_property
    def predictor(self) -> Any:
        """Builds the float predictor."""
        if self.files is None:
            return paddlex.create_predictor(self.name, quantize=False, **self.options)
        options = static_model.drop_running_options(self.options) | {"batch_size": self.options.get("batch_size", 1)}
        predictor = static_model.open_predictor(self.name, self.files, options)
        # Our engine uses this job's thread count, and also works where PaddleX's default mode fails on a float program.
        self._graph = float_graph = FastestGraph(self.files, catalog.allows_onednn(self.name))
        static_model.replace_engine(predictor, lambda feed: _read_blanks(feed) if self.is_muted else float_graph(feed))
        return predictor


def _read_blanks(lines: Feed) -> list[np.ndarray]:
    """Stands in for a text recognizer's graph. Each line gets one frame, of the blank class."""
    return [np.ones((len(lines[0]), 1, 1), np.float32)]


class _MutedPredictor:
    """A stand-in for a document model's slow predictor. It loads no model, and gives each crop an empty text."""

    batch_sampler = SimpleNamespace(batch_size=1)

    def __call__(self, input: Any, **options: object) -> Iterator[Prediction]:
        return ({**request, "result": ""} for request in (input if isinstance(input, list) else [input]))


class _PredictorProxy:
    """What a float pipeline holds in place of a predictor.

    It loads the real predictor on first use, and reports each input to the stage's `on_input`.
    """

    def __init__(self, stage: PaddleXStage) -> None:
        self._stage = stage

    def _get_predictor(self) -> Any:
        stage = self._stage
        return _MutedPredictor() if stage.is_muted and stage.is_document_model else stage.predictor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._get_predictor(), name)

    def __call__(self, input: Any, **options: Any) -> Iterator[Prediction]:
        if self._stage.on_input:
            for each in input if isinstance(input, list) else [input]:
                self._stage.on_input(each, {name: value for name, value in options.items() if name != "batch_size"})
        return self._get_predictor()(input, **options)

    predict = __call__


class PaddleXPipeline(Pipeline):
    """A PaddleX pipeline on the CPU, which reads pages for calibration and evaluation.

    Without `root`, it is built as its config says. With `root`, its path in the enclosing config (empty unless it is a
    sub-pipeline), it is built in float, and each of its models becomes one of the `stages`, behind a proxy.
    """

    def __init__(self, config: PipelineConfig, root: StagePath | None = None) -> None:
        super().__init__(config, root)
        self._name = config.get("pipeline_name")
        if root is None:
            self._build(config)
            return

        config = configs.copy_config(config)
        for path, part in configs.walk(config, root):
            part.pop(KEY, None)
            if "model_name" in part:
                part[configs.PREDICTOR_FACTORY] = functools.partial(self._add_stage, path)
        self._build(config)
        if self._is_visual:
            build_deferred(self._pipeline, lambda part: part is self._pipeline.config)
        built_at_once = set(self.stages)
        build_deferred(self._pipeline)
        for path in self.stages.keys() - built_at_once:
            self.stages[path].is_deferred = True

    def _build(self, config: PipelineConfig) -> None:
        with explaining_errors(lambda error: f"PaddleX cannot build the pipeline: {error!r}. Check its config."):
            # PP-ChatOCR and PP-DocTranslation read pages in this method, which needs none of their language models.
            self._is_visual = hasattr(BasePipeline.get(self._name), "visual_predict")
            options = {"initial_predictor": False} if self._is_visual else {}
            self._pipeline = paddlex.create_pipeline(config=config, device="cpu", **options)

    def _add_stage(self, path: StagePath, name: str, options: PredictorOptions) -> _PredictorProxy:
        """Registers the model whose predictor PaddleX is about to build, and returns a proxy in its place."""
        stage = self.stages.setdefault(path, PaddleXStage(name, options))
        assert isinstance(stage, PaddleXStage)
        return _PredictorProxy(stage)

    def predict(self, page: GraphSample) -> Prediction:
        with explaining_errors(
            lambda error: f"The pipeline fails on {page.where}: {error!r}. Check it and the config."
        ):
            image = page.load()
            if self._is_visual:
                return next(iter(self._pipeline.visual_predict(image)))["layout_parsing_result"]
            needs_query = self._name == "doc_understanding"
            request = {"image": image, "query": catalog.READ_TEXT_QUERY} if needs_query else image
            return next(iter(self._pipeline.predict(request)))


class StoredPipeline(StoredModel):
    """A pipeline that is given by its config file, or by the name of one of PaddleX's own."""

    def __init__(self, name: str) -> None:
        self.name = name
        with explaining_errors(
            lambda error: f"{name} is no PaddleX pipeline config ({error!r}). For one model, give its folder."
        ):
            config = paddlex.inference.load_pipeline_config(name)
            if "pipeline_name" not in config:
                raise KeyError("pipeline_name")
        self._config = configs.check_config(config, name)

    def own_recipe(self) -> Recipe | None:
        return configs.read_recipe(self._config)

    def open(self, recipe: Recipe, scratch: Path) -> PipelineBackend:
        return PipelineBackend(self._config, recipe, scratch, PaddleXPipeline)

    def manifest_path(self) -> NoReturn:
        raise QuantizationError(f"{self.name} is no quantized pipeline. Give the work-dir of `quantize`.")

    def inspect(self) -> NoReturn:
        self.manifest_path()


class StoredPipelineResult(StoredModel):
    """The folder of a quantized pipeline."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._folder = folder.absolute()
        self._manifest = read_manifest(self.manifest_path(), PipelineManifest)
        self._config = read_result_config(self._folder)

    def open(self, recipe: Recipe, scratch: Path) -> NoReturn:
        raise already_quantized_error(f"{self.name} is an output of paddle-quant-plugin")

    def manifest_path(self) -> Path:
        return self._folder / MANIFEST_NAME

    def inspect(self) -> Report:
        stages = {name: find_model(Location(str(self._folder / name))).inspect() for name in self._manifest.stages}
        report = describe_pipeline(self._config.get("pipeline_name"), self._manifest.recipe["scheme"], stages)
        report.format_version = self._manifest.format_version
        return report

    def time_alone(self, recipe: Recipe) -> Speed:
        reader = PageReader(recipe, {}, uses_built_in_pages=names_no_data(recipe))
        pages = choose_data(reader, verify=True, calibrate=False).evaluation
        return time_pipeline(PaddleXPipeline(self._config), pages)

    def open_source(self, float_model: str | None, recipe: Recipe, scratch: Path) -> Backend:
        if float_model:
            return StoredPipeline(float_model).open(recipe, scratch)
        config = configs.copy_config(self._config)
        point_at_sources(config, self._folder, self._manifest.stages)
        return PipelineBackend(config, recipe, scratch, PaddleXPipeline)
