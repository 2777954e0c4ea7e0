"""A PaddleX predictor, with its own preprocessing and postprocessing around a runtime of our choice."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...engines.engine import ONNX_RUNTIME, engine_for
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import BOXES, CROPS, OUTPUT_ERROR, Answer
from ...graphs.files import GraphFiles
from ...graphs.sessions import Feed, LoadedGraph
from ...importers.paddlex_config import opening_as_data
from ...manifest import EngineName
from ...workflows.pipeline.answers import Prediction, prediction_answer
from ...workflows.static.runner import GraphRunner
from ...workflows.static.samples import GraphSample
from .catalog import bind_onnx_runtime

_ENGINE_OPTIONS: dict[EngineName, dict[str, object]] = {
    "onnxruntime": {"engine": "onnxruntime"},
    "paddle_static": {"engine_config": {"run_mode": "paddle"}},
}
_WINDOW = 640  # pixels, and a multiple of a text detector's stride


class _Preprocessed(BaseException):
    """Leaves the predictor as soon as it has made the graph's input."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed


def run_on(predictor: Any, runtime: LoadedGraph) -> None:
    """Replaces the predictor's engine. It passes the inputs as `x`, and some predictors a lone array."""
    predictor.runner = lambda x: runtime([x] if isinstance(x, np.ndarray) else x)


class PredictorRunner(GraphRunner):
    """A model that `takes_windows` computes the same on a part of a page as on the whole.

    Unless it `has_config` of its own, PaddleX cannot open its result.
    """

    def __init__(
        self,
        name: str,
        files: GraphFiles,
        options: Mapping[str, Any],
        is_stage: bool,
        takes_windows: bool,
        has_config: bool,
    ) -> None:
        self._name = name
        self._options = options
        self._is_stage = is_stage
        self._takes_windows = takes_windows
        self._has_config = has_config
        self._predictor = open_predictor(name, files, options)
        self._float_engine = self._predictor.runner

    def _predict(self, sample: GraphSample, runtime: LoadedGraph) -> Prediction:
        run_on(self._predictor, runtime)
        try:
            return next(iter(self._predictor.apply([sample.load()], **sample.options)))
        except QuantizationError:
            raise
        except ImportError as error:
            raise QuantizationError(f"PaddleX needs another package for {self._name}: {error}. Install it.") from None
        except Exception as error:  # the host's own processing
            raise QuantizationError(
                f"PaddleX fails on {sample.where}: {error!r}. Remove it, or give the graph's inputs as an .npz file."
            ) from None

    def feed(self, sample: GraphSample) -> Feed:
        def stop(feed: Feed) -> list[np.ndarray]:
            raise _Preprocessed(feed)

        try:
            self._predict(sample, stop)
        except _Preprocessed as preprocessed:
            return preprocessed.feed
        raise QuantizationError(f"PaddleX never ran the model on {sample.where}. Give its inputs as an .npz file.")

    def calibration_feed(self, sample: GraphSample) -> Feed:
        feed = self.feed(sample)
        if not self._takes_windows:
            return feed
        (page,) = feed
        random = np.random.default_rng(list(sample.key.encode()))
        top, left = (random.integers(max(0, length - _WINDOW) + 1) for length in page.shape[2:])
        return [page[:, :, top : top + _WINDOW, left : left + _WINDOW]]

    def answer(self, runtime: LoadedGraph, sample: GraphSample) -> Answer:
        outputs: list[np.ndarray] = []

        def remembering(feed: Feed) -> list[np.ndarray]:
            outputs[:] = runtime(feed)
            return [output.copy() for output in outputs]  # postprocessing may work in place

        return prediction_answer(self._predict(sample, remembering), sample) or Answer(OUTPUT_ERROR, outputs)

    def reference(
        self, samples: Sequence[GraphSample], open_float: Callable[[], LoadedGraph]
    ) -> Reference[GraphSample]:
        runtime = open_float()

        def answer(sample: GraphSample) -> Answer:
            exact = self.answer(runtime, sample)
            return replace(exact, task=CROPS) if self._is_stage and exact.task is BOXES else exact

        return Reference(samples, answer)

    def try_on(self, sample: GraphSample) -> None:
        self._predict(sample, self._float_engine)

    def check_opens(self, files: GraphFiles) -> None:
        if self._has_config:
            open_predictor(self._name, files, self._options)


def open_predictor(name: str, files: GraphFiles, options: Mapping[str, Any]) -> Any:
    from paddlex import create_predictor

    engine = engine_for(files)
    if engine is ONNX_RUNTIME:
        bind_onnx_runtime(name)
    try:
        with opening_as_data(files.folder):
            return create_predictor(
                name, model_dir=str(files.folder), device="cpu", **_ENGINE_OPTIONS[engine.name], **options
            )
    except QuantizationError:
        raise
    except Exception as error:  # the host raises plain exceptions
        raise QuantizationError(
            f"PaddleX cannot open {name} in {files.folder}: {' '.join(str(error).split())[:400]} "
            "Mend that, or give the graph's inputs as an .npz file."
        ) from None
