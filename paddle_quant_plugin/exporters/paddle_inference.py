"""The format paddle: a program for Paddle Inference, whose weights are stored as integers."""

from typing import Any

from ..exporter import Export
from .graph_check import finish
from .tracing import trace


def write(job: Export) -> dict[str, Any]:
    traced = trace(job, job.folder, for_onnx=False)
    report = finish(job, traced, traced.files, left_in_float={})
    rounds_activations = any(layer.activations == "static" for layer in job.quantized.layers.values())
    pace = "and rounds its activations too, so it is slower than" if rounds_activations else "so it is no faster than"
    report["notes"].append(f"The program computes in float32, {pace} the float model. For speed, export it as onnx.")
    return report
