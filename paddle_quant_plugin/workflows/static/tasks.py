"""How a sample becomes a graph's input, and the graph's output an answer."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import QuantizationError
from ...graphs.files import GraphFiles
from ...graphs.runtimes import Feed, Runtime
from .scoring import TOP_1, Metric, metric_of

Inputs = Mapping[str, tuple[list[int], str]]


@dataclass(frozen=True)
class Sample:
    """It is loaded anew for each use, so that memory does not grow with the samples. `key` digests its content."""

    load: Callable[[], Any]
    key: str
    where: str
    label: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


class Task:
    """A bare graph: a sample is its input."""

    def feed(self, sample: Sample) -> Feed:
        return sample.load()

    def answer(self, sample: Sample, runtime: Runtime) -> tuple[Metric | None, Any]:
        """Without a metric, the answer is the graph's outputs."""
        outputs = runtime(self.feed(sample))
        return (None, outputs) if sample.label is None else (TOP_1, int(outputs[0].argmax()))


class _Captured(BaseException):
    pass


class PredictorTask(Task):
    """A PaddleX predictor, with its own preprocessing and postprocessing around a runtime of our choice."""

    def __init__(self, predictor: Any) -> None:
        self.predictor = predictor

    def _predict(self, sample: Sample, runtime: Callable[[Feed], Any]) -> Any:
        self.predictor.runner = lambda x: runtime([x] if isinstance(x, np.ndarray) else x)
        try:
            return next(iter(self.predictor.apply([sample.load()], **sample.options)))
        except QuantizationError:
            raise
        except Exception as error:  # the host's own processing
            raise QuantizationError(
                f"PaddleX fails on {sample.where}: {error!r}. Remove it, or give the graph's inputs as an .npz file."
            ) from None

    def feed(self, sample: Sample) -> Feed:
        def capture(feed: Feed) -> None:
            raise _Captured(feed)

        try:
            self._predict(sample, capture)
        except _Captured as captured:
            return captured.args[0]
        raise QuantizationError(f"PaddleX never ran the model on {sample.where}. Give its inputs as an .npz file.")

    def answer(self, sample: Sample, runtime: Runtime) -> tuple[Metric | None, Any]:
        outputs: list[np.ndarray] = []

        def remembered(feed: Feed) -> list[np.ndarray]:
            outputs[:] = runtime(feed)
            return [each.copy() for each in outputs]

        result = self._predict(sample, remembered)
        metric = metric_of(result)
        return metric, metric.answer(result) if metric else outputs


def model_name(files: GraphFiles) -> str:
    from paddlex.inference.models.utils.model_config import load_model_config

    with contextlib.suppress(Exception):  # whatever a damaged file makes the host raise
        return str(load_model_config(Path(files.folder))["Global"]["model_name"])
    raise QuantizationError(f"{files.folder}/inference.yml is missing or names no Global.model_name. Restore it.")


def open_predictor(files: GraphFiles, options: Mapping[str, Any]) -> Any:
    from paddlex import create_predictor

    name = model_name(files)
    engine = {"engine": "onnxruntime"} if files.is_onnx else {"engine_config": {"run_mode": "paddle"}}
    try:
        return create_predictor(name, model_dir=str(files.folder), device="cpu", **engine, **options)
    except Exception as error:  # the host raises plain exceptions
        raise QuantizationError(
            f"PaddleX cannot open {name} in {files.folder}: {' '.join(str(error).split())[:400]} "
            "Mend that, or give the graph's inputs as an .npz file."
        ) from None
