"""Times engines side by side. They take turns, so that a busy moment slows all alike."""

import contextlib
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import QuantizationError
from ...graphs.files import GraphFiles
from ...graphs.runtimes import Feed, Runtime, onnx_runtime, paddle_runtime
from ...kernels.threads import thread_count

_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 15, 4.0


def fastest_paddle(files: GraphFiles, feed: Feed) -> tuple[Runtime, bool]:
    """With oneDNN, as PaddleX runs it, unless oneDNN fails on the program."""
    with contextlib.suppress(QuantizationError):
        (runtime := paddle_runtime(files, onednn=True))(feed)
        return runtime, True
    return paddle_runtime(files), False


def fastest(files: GraphFiles, feed: Feed) -> Runtime:
    return onnx_runtime(files.program) if files.is_onnx else fastest_paddle(files, feed)[0]


class Lazy:
    """A PaddleX runner on the fastest engine, which its first input decides."""

    def __init__(self, files: GraphFiles) -> None:
        self._files = files
        self._runtime: Runtime | None = None

    def __call__(self, x: Any) -> Any:
        feed = x if isinstance(x, list | tuple) else [x]
        self._runtime = self._runtime or fastest(self._files, feed)
        return self._runtime(feed)


def rates(runtimes: Mapping[str, Runtime], feeds: Sequence[Feed]) -> dict[str, float]:
    """Median samples a second, after a round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in runtimes}
    began = time.perf_counter()
    for done in range(_MOST_ROUNDS + 1):
        if done > _FEWEST_ROUNDS and time.perf_counter() - began > _SECONDS:
            break
        for name, runtime in runtimes.items():
            start = time.perf_counter()
            for feed in feeds:
                runtime(feed)
            seconds[name].append(time.perf_counter() - start)
    return {name: len(feeds) / statistics.median(times[1:]) for name, times in seconds.items()}


def compare(
    quantized: GraphFiles, source: GraphFiles, others: Mapping[str, Runtime], feeds: Sequence[Feed]
) -> dict[str, Any]:
    """`others` are float engines on ONNX Runtime. `speedup` is over float on the result's own engine."""
    baselines: dict[str, float] = {}
    if quantized.is_onnx:
        baselines = rates({**others, "": onnx_runtime(quantized.program)}, feeds)
    if not source.is_onnx:
        runtime, onednn = fastest_paddle(source, feeds[0])
        runtimes = {f"Paddle Inference float32{', oneDNN' * onednn}": runtime}
        baselines |= rates(runtimes | ({} if quantized.is_onnx else {"": paddle_runtime(quantized, onednn)}), feeds)
    rate, exact = baselines.pop(""), next(iter(baselines.values()))
    return {
        "samples_per_second": rate,
        "float_samples_per_second": exact,
        "speedup": rate / exact,
        "baselines": baselines,
        "threads": thread_count(),
    }
