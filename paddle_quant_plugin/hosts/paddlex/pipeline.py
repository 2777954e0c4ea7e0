"""PaddleX's pipelines, with stand-ins for their predictors that load on first use and show what reaches them."""

import functools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import paddlex
from paddlex.inference.models.common.genai import uses_server_backend
from paddlex.inference.pipelines.base import BasePipeline

from ...engines.engine import FastestGraph
from ...errors import QuantizationError
from ...graphs.files import GraphFiles
from ...graphs.sessions import LoadedGraph
from ...importers.paddlex_config import name_in
from ...recipe import Recipe
from ...workflows.backend import StoredModel
from ...workflows.dynamic.source import Checkpoint
from ...workflows.keyword import KEY
from ...workflows.pipeline.answers import Prediction
from ...workflows.pipeline.backend import PipelineBackend
from ...workflows.pipeline.config import (
    STAND_IN,
    PipelineConfig,
    StagePath,
    checked,
    recipe_of,
    to_plain,
    walk,
    whole_pipeline,
)
from ...workflows.pipeline.recording import Pipeline, Stage
from ...workflows.static.backend import StaticBackend
from ...workflows.static.samples import GraphSample
from .catalog import allows_onednn, role_of
from .documents.models import READ_THE_TEXT, series_of
from .engine_options import PredictorOptions
from .model_files import convertible, existing_folder, model_options, name_mismatch, official_folder, static_model
from .predictor import open_predictor, run_on
from .static_model import PaddleXBackend

# The table pipelines' attributes: each part, the config that waits for it, and the method that builds it.
_OF_TABLES = (
    ("table_orientation_classify_model", "table_orientation_classify_config", "create_model"),
    ("general_ocr_pipeline", "general_ocr_config_bak", "create_pipeline"),
)

_DYNAMIC_ENGINES = (None, "paddle", "paddle_dynamic")
_ASKED = "doc_understanding"  # the pipeline that takes a question with each page


def build_deferred(pipeline: Any, is_wanted: Callable[[PipelineConfig], bool] = lambda config: True) -> None:
    """Builds those whose config `is_wanted`, in the sub-pipelines too."""
    state = vars(pipeline)
    # PP-DocTranslation and PP-ChatOCR. The method's name is spelt so in the host.
    if state.get("layout_parsing_pipeline", False) is None and is_wanted(pipeline.config):
        pipeline.inintial_visual_predictor(pipeline.config)
    for part, config, method in _OF_TABLES:
        if state.get(part, False) is None and state.get(config) and is_wanted(state[config]):
            state[part] = getattr(pipeline, method)(state[config])
    for value in [*state.values(), *state.get("_pipelines", ())]:
        if isinstance(value, BasePipeline):
            build_deferred(value, is_wanted)


class PaddleXStage(Stage):
    """One model, by PaddleX's `name` for it, with the `options` of its predictor."""

    def __init__(self, name: str, options: PredictorOptions) -> None:
        self.name = name
        self.options = options
        self.role = role_of(name)
        engine = options.get("engine")
        self.is_remote = engine == "genai_client" or uses_server_backend(options.get("genai_config"))
        self.is_document_model = series_of(name) is not None and engine in _DYNAMIC_ENGINES and not self.is_remote

    @functools.cached_property
    def files(self) -> GraphFiles | None:
        return None if self.is_remote else static_model(self.name, self.options)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        from .documents.checkpoint import DocumentCheckpoint

        folder = existing_folder(self.name, self.options.get("model_dir") or official_folder(self.name))
        found = name_in(folder)
        if found != self.name:
            raise name_mismatch(folder, found, self.name)
        return DocumentCheckpoint(folder, self.name)

    def choose_edition(self, recipe: Recipe) -> None:
        self.options = convertible(self.name, self.options, recipe)
        vars(self).pop("files", None)

    def open_static(self, recipe: Recipe, scratch: Path, is_stage: bool) -> StaticBackend:
        assert self.files
        backend = PaddleXBackend(self.files, recipe, scratch, model_options(self.options), is_stage)
        backend.require_name(self.name)
        return backend

    def load(self, files: GraphFiles) -> LoadedGraph:
        return FastestGraph(files, allows_onednn(self.name))

    @functools.cached_property
    def predictor(self) -> Any:
        if self.files is None:
            return paddlex.create_predictor(self.name, quantize=False, **self.options)
        options = model_options(self.options) | {"batch_size": self.options.get("batch_size", 1)}
        predictor = open_predictor(self.name, self.files, options)
        # So it has this run's threads, and also runs where PaddleX's default mode fails on a float program.
        own_graph = self.load(self.files)
        run_on(predictor, lambda feed: (self.substitute or own_graph)(feed))
        return predictor


class PaddleXPipeline(Pipeline):
    def __init__(self, config: PipelineConfig, root: StagePath | None = None) -> None:
        super().__init__(config, root)
        self._name = config.get("pipeline_name")
        if root is None:
            self._build(config)
            return

        config = to_plain(config)
        for path, part in walk(config, root):
            part.pop(KEY, None)
            if "model_name" in part:
                part[STAND_IN] = partial(self._stand_in, path)
        self._build(config)
        if self._is_visual:
            build_deferred(self._pipeline, lambda part: part is self._pipeline.config)
        built = set(self.stages)
        build_deferred(self._pipeline)
        for path in self.stages.keys() - built:
            self.stages[path].is_deferred = True

    def _build(self, config: PipelineConfig) -> None:
        try:
            # PP-ChatOCR and PP-DocTranslation read pages in this method. Their language models are not needed for it.
            self._is_visual = hasattr(BasePipeline.get(self._name), "visual_predict")
            options = {"initial_predictor": False} if self._is_visual else {}
            self._pipeline = paddlex.create_pipeline(config=config, device="cpu", **options)
        except QuantizationError:
            raise
        except Exception as error:  # the host raises plain exceptions
            raise QuantizationError(f"PaddleX cannot build the pipeline: {error!r}. Check its config.") from None

    def _stand_in(self, path: StagePath, name: str, options: PredictorOptions) -> "_StandIn":
        return _StandIn(cast(PaddleXStage, self.stages.setdefault(path, PaddleXStage(name, options))))

    def predict(self, page: GraphSample) -> Prediction:
        try:
            image = page.load()
            if self._is_visual:
                return next(iter(self._pipeline.visual_predict(image)))["layout_parsing_result"]
            request = {"image": image, "query": READ_THE_TEXT} if self._name == _ASKED else image
            return next(iter(self._pipeline.predict(request)))
        except QuantizationError:
            raise
        except Exception as error:  # the host's own processing
            raise QuantizationError(
                f"The pipeline fails on {page.where}: {error!r}. Check it and the config."
            ) from None


class StoredPipeline(StoredModel):
    """A pipeline's config file, or the name of one of PaddleX's own."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            config = paddlex.inference.load_pipeline_config(name)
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
        return PipelineBackend(self._config, recipe, scratch, PaddleXPipeline)

    def manifest_path(self) -> NoReturn:
        raise whole_pipeline(self.name)

    def inspect(self) -> NoReturn:
        raise whole_pipeline(self.name)


class _MutedPredictor:
    """The predictor of a muted stage."""

    batch_sampler = SimpleNamespace(batch_size=1)

    def __call__(self, input: Any, **options: object) -> Iterator[Prediction]:
        return ({**request, "result": ""} for request in (input if isinstance(input, list) else [input]))


class _StandIn:
    """What the pipeline holds in place of a predictor."""

    def __init__(self, stage: "PaddleXStage") -> None:
        self._stage = stage

    def _predictor(self) -> Any:
        return _MutedPredictor() if self._stage.is_muted else self._stage.predictor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor(), name)

    def __call__(self, input: Any, **options: Any) -> Iterator[Prediction]:
        if self._stage.watcher:
            for each in input if isinstance(input, list) else [input]:
                self._stage.watcher(each, {name: value for name, value in options.items() if name != "batch_size"})
        return self._predictor()(input, **options)

    predict = __call__
