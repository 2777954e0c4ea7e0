"""The format paddle: a program for Paddle Inference, whose weights are stored as integers."""

from typing import Any

from ..exporter import Export
from .graph_check import finish_graph, has_static_activations
from .tracing import trace


def write(job: Export) -> dict[str, Any]:
    """Exports a program for Paddle Inference, whose weights are stored as integers."""
    traced = trace(job, job.folder, for_onnx=False)
    report = finish_graph(job, traced, traced.files, float_layers={})
    is_slower = has_static_activations(job)
    pace = "and rounds its activations too, so it is slower than" if is_slower else "so it is no faster than"
    report["notes"] = [f"The program computes in float32, {pace} the float model. For speed, export it as onnx."]
    return report
