"""The fastest stock engine for a static model, and the one that users get by default."""

import contextlib
from typing import NamedTuple

import numpy as np

from ...errors import QuantizationError
from ...evaluation.metrics import squared_error
from ...graphs.files import GraphFiles, UnfitGraph
from ...graphs.runtimes import Feed, Runtime, default_paddle_runtime, onnx_runtime, paddle_runtime

_MOST_ENGINE_ERROR = 0.01


_WRONG = "computes wrongly"


class PaddleEngine(NamedTuple):
    runtime: Runtime
    uses_onednn: bool


def fastest_paddle(files: GraphFiles, feed: Feed, allows_onednn: bool = True) -> PaddleEngine:
    """With oneDNN, as users run it, unless the host bars that or it fails on the program."""
    with contextlib.suppress(QuantizationError):
        if allows_onednn:
            runtime = paddle_runtime(files, onednn=True)
            runtime(feed)
            return PaddleEngine(runtime, uses_onednn=True)
    return PaddleEngine(paddle_runtime(files, onednn=False), uses_onednn=False)


def _default_outputs(files: GraphFiles, feed: Feed) -> list[np.ndarray] | None:
    try:
        return default_paddle_runtime(files)(feed)
    except QuantizationError:
        return None


def check_default_config(result: GraphFiles, source: GraphFiles, feed: Feed) -> list[str]:
    """Runs a Paddle program as a user's own `Config` would. Returns notes, unless the fault is the result's alone."""

    def fault_of(files: GraphFiles) -> str | None:
        outputs = _default_outputs(files, feed)
        if outputs is None:
            return "fails"
        error = squared_error(paddle_runtime(files, onednn=False)(feed), outputs).value ** 0.5
        return _WRONG if error > _MOST_ENGINE_ERROR else None

    fault = fault_of(result)
    if fault is None:
        return []
    if fault_of(source) not in (fault, _WRONG):
        raise UnfitGraph(f"Paddle Inference {fault} on the result, in its default settings", "Use --scheme w8a8.")
    remedy = "Where you make its Config yourself, call config.disable_onednn()."
    return [f"Paddle Inference {fault} on this model with oneDNN, which is its default. {remedy}"]


class FastestRuntime:
    """Its first input decides the engine."""

    def __init__(self, files: GraphFiles, allows_onednn: bool) -> None:
        self._allows_onednn = allows_onednn
        self._files = files
        self._runtime = onnx_runtime(files.program) if files.is_onnx else None

    def __call__(self, feed: Feed) -> list:
        self._runtime = self._runtime or fastest_paddle(self._files, feed, self._allows_onednn).runtime
        return self._runtime(feed)
