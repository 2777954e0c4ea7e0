"""Other tools' editions of an ONNX graph, the engines that run them, and timing them in turns."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from common import THREADS, peer

TIMED_PASSES = int(os.environ.get("BENCHMARK_REPEATS", "5"))  # after one to warm up

Engine = Callable[[np.ndarray], list[np.ndarray]]


def peer_graphs(graph: Path, inputs: Path, folder: Path, peer_python: str | None) -> dict[str, Path]:
    """By their titles. They calibrate on `inputs`, a pickled list of arrays."""
    folder.mkdir(exist_ok=True)
    graphs = {f"ONNX Runtime's quantizer, {name}": folder / f"{name}.onnx" for name in ("default", "tuned")}
    peer(sys.executable, "onnxruntime_static", graph, inputs, *graphs.values())
    if peer_python:
        for_openvino = {
            "OpenVINO, float": folder / "float.xml",
            "NNCF on OpenVINO, default": folder / "default.xml",
            "NNCF on OpenVINO, tuned": folder / "tuned.xml",
        }
        peer(peer_python, "nncf", graph, inputs, *for_openvino.values())
        graphs |= for_openvino
    return graphs


def engine_of(graph: str) -> Engine:
    """ONNX Runtime or OpenVINO, in its default settings."""
    if graph.endswith(".onnx"):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(graph, settings)
        return lambda batch: session.run(None, {"x": batch})

    import openvino

    compiled = openvino.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": THREADS})
    return lambda batch: list(compiled(batch).values())


def seconds_of(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    passes: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + TIMED_PASSES):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            passes[name].append(time.perf_counter() - start)
            time.sleep(0.1)  # until its idle threads have stopped spinning
    return {name: statistics.median(each[1:]) for name, each in passes.items()}


def seconds_on(batches: list[np.ndarray], engines: dict[str, Engine]) -> dict[str, float]:
    return seconds_of({name: lambda engine=engine: list(map(engine, batches)) for name, engine in engines.items()})
