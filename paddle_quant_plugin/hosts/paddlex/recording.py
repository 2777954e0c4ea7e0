"""A float pipeline whose models load only once they are called, and which can keep what reaches each of them."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from ...errors import QuantizationError
from ...evaluation.tasks import Answer
from ...graphs.files import GraphFiles
from ...graphs.runtimes import Runtime
from ...runtime.progress import track
from ...workflows.static.engines import FastestRuntime
from ...workflows.static.samples import GraphSample
from ..quantize_keyword import KEY
from .answers import Result, answer_of
from .create import STAND_IN
from .deferred_models import build_deferred
from .documents.models import READ_THE_TEXT, series_of
from .engine_options import PredictorOptions
from .kinds import allows_onednn
from .model_files import model_options, static_model
from .pipeline_config import Config, StagePath, plain, walk
from .predictor import open_predictor, run_on

_DYNAMIC_ENGINES = (None, "paddle", "paddle_dynamic")
_ASKED = "doc_understanding"  # the pipeline that takes a question with each page


class Stage:
    """One model of a pipeline, with the `options` of its predictor.

    Attributes:
        watcher: It is shown each of the model's inputs.
        is_silent: A document model then reads nothing. It takes minutes a page, and no other model gets its text.
        is_deferred: The pipeline builds it only at its first use, if ever.
    """

    def __init__(self, name: str, options: PredictorOptions) -> None:
        self.name = name
        self.options = options
        self.watcher: Callable[[object, Mapping[str, Any]], None] | None = None
        self.other_runtime: Runtime | None = None
        self.is_silent = False
        self.is_deferred = False

    @property
    def is_remote(self) -> bool:
        from paddlex.inference.models.common.genai import uses_server_backend

        return self.options.get("engine") == "genai_client" or uses_server_backend(self.options.get("genai_config"))

    @property
    def is_document_model(self) -> bool:
        return (
            series_of(self.name) is not None and self.options.get("engine") in _DYNAMIC_ENGINES and not self.is_remote
        )

    @functools.cached_property
    def files(self) -> GraphFiles | None:
        """None for a model that is not static."""
        return None if self.is_remote else static_model(self.name, self.options)

    @functools.cached_property
    def predictor(self) -> Any:
        from paddlex import create_predictor

        if self.files is None:
            return create_predictor(self.name, quantize=False, **self.options)
        options = model_options(self.options) | {"batch_size": self.options.get("batch_size", 1)}
        predictor = open_predictor(self.name, self.files, options)
        # So it has this run's threads, and also runs where PaddleX's default mode fails on a float program.
        own_runtime = FastestRuntime(self.files, allows_onednn(self.name))
        run_on(predictor, lambda feed: (self.other_runtime or own_runtime)(feed))
        return predictor


class _Silence:
    """The predictor of a silent stage."""

    batch_sampler = SimpleNamespace(batch_size=1)

    def __call__(self, input: Any, **options: object) -> Iterator[Result]:
        return ({**request, "result": ""} for request in (input if isinstance(input, list) else [input]))


class _StandIn:
    """What the pipeline holds in place of a predictor."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def _predictor(self) -> Any:
        return _Silence() if self._stage.is_silent else self._stage.predictor

    def __getattr__(self, name: str) -> Any:
        return getattr(self._predictor(), name)

    def __call__(self, input: Any, **options: Any) -> Iterator[Result]:
        if self._stage.watcher:
            for each in input if isinstance(input, list) else [input]:
                self._stage.watcher(each, {name: value for name, value in options.items() if name != "batch_size"})
        return self._predictor()(input, **options)

    predict = __call__


class Pipeline:
    def __init__(self, config: Config) -> None:
        from paddlex import create_pipeline
        from paddlex.inference.pipelines.base import BasePipeline

        self._name = config.get("pipeline_name")
        try:
            # PP-ChatOCR and PP-DocTranslation read pages in this method. Their language models are not needed for it.
            self._is_visual = hasattr(BasePipeline.get(self._name), "visual_predict")
            options = {"initial_predictor": False} if self._is_visual else {}
            self._pipeline = create_pipeline(config=config, device="cpu", **options)
        except QuantizationError:
            raise
        except Exception as error:  # the host raises plain exceptions
            raise QuantizationError(f"PaddleX cannot build the pipeline: {error!r}. Check its config.") from None

    def _results(self, image: np.ndarray) -> Iterator[Result]:
        if self._is_visual:
            return (result["layout_parsing_result"] for result in self._pipeline.visual_predict(image))
        return iter(self._pipeline.predict({"image": image, "query": READ_THE_TEXT} if self._name == _ASKED else image))

    def predict(self, page: GraphSample) -> Result:
        try:
            return next(self._results(page.load()))
        except QuantizationError:
            raise
        except Exception as error:  # the host's own processing
            raise QuantizationError(
                f"The pipeline fails on {page.where}: {error!r}. Check it and the config."
            ) from None

    def answer(self, page: GraphSample) -> Answer | None:
        """None if its results have no measure."""
        return answer_of(self.predict(page), page)


class FloatPipeline(Pipeline):
    """The pipeline without quantization. `stages` are the models that it really uses.

    `root` is its place in the config around it, if it is a sub-pipeline.
    """

    def __init__(self, config: Config, root: StagePath = ()) -> None:
        self.stages: dict[StagePath, Stage] = {}
        self._recorded: dict[str, Answer | None] = {}
        config = plain(config)
        for path, part in walk(config, root):
            part.pop(KEY, None)
            if "model_name" in part:
                part[STAND_IN] = partial(self._stand_in, path)
        super().__init__(config)
        if self._is_visual:
            build_deferred(self._pipeline, lambda part: part is self._pipeline.config)
        built = set(self.stages)
        build_deferred(self._pipeline)
        for path in self.stages.keys() - built:
            self.stages[path].is_deferred = True

    def _stand_in(self, path: StagePath, name: str, options: PredictorOptions) -> _StandIn:
        return _StandIn(self.stages.setdefault(path, Stage(name, options)))

    def float_answer(self, page: GraphSample) -> Answer | None:
        return self._recorded[page.key] if page.key in self._recorded else self.answer(page)

    @contextlib.contextmanager
    def running_on(self, runtimes: Mapping[StagePath, Runtime]) -> Iterator[None]:
        """Meanwhile these stages run other graphs."""
        for path, runtime in runtimes.items():
            self.stages[path].other_runtime = runtime
        try:
            yield
        finally:
            for path in runtimes:
                self.stages[path].other_runtime = None

    def record(
        self, paths: Sequence[StagePath], pages: Sequence[GraphSample], folder: Path, most: int
    ) -> dict[StagePath, list[GraphSample]]:
        """For each of these stages, a fair draw of up to `most` of its inputs. They are kept in `folder`."""
        folder.mkdir()
        random = np.random.default_rng(0)
        reservoirs = {path: _Reservoir(folder / str(number), most, random) for number, path in enumerate(paths)}
        for stage in self.stages.values():
            stage.is_silent = stage.is_document_model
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
                stage.is_silent = False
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
