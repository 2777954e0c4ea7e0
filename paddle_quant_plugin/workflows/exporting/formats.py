"""The built-in exporters. Each is imported when it is used."""

from functools import partial
from typing import Any

from ...exporters import Export, Exporter


def _graph(format: str, job: Export) -> dict[str, Any]:
    from .graphs import write_graph

    return write_graph(job.model, job.folder, format, job.input_spec, job.examples, job.companions)


def _decoder(format: str, job: Export) -> dict[str, Any]:
    from . import decoders

    return decoders.paddlenlp(job) if format == "paddlenlp" else decoders.hugging_face(format, job)


EXPORTERS = (
    *(Exporter(name, partial(_graph, name)) for name in ("paddle", "onnx")),
    *(Exporter(name, partial(_decoder, name)) for name in ("compressed-tensors", "awq", "paddlenlp")),
)
