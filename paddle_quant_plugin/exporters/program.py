"""Exports the format paddle: a program for Paddle Inference, which stores integers and computes in float."""

import logging
from typing import Any

from ..engines.engine import load_program
from ..errors import QuantizationError
from ..graphs.files import GraphFiles
from ..graphs.pir import PirProgram
from ..nn.fused.encoder import computing_padding
from ..nn.traceable import make_traceable
from ..plugin_api import Export
from .check import Outputs, excessive_error
from .graph_folder import finish_folder, has_int8_activations, require_same_outputs
from .tracing import GraphModel

_log = logging.getLogger(__name__)
_FAILS_WITH_ONEDNN = "Paddle Inference fails on this model with oneDNN, its default. Call config.disable_onednn()."


def write_program(job: Export) -> dict[str, Any]:
    graph = GraphModel(job)
    files = graph.trace(make_traceable(graph.model, for_onnx=False), job.folder)
    program = PirProgram(files.program)
    program.interpolate_without_onednn()
    program.write(files.program)

    with computing_padding():
        expected = graph.run(graph.model)
    exported = list(map(load_program(files), graph.feeds))
    require_same_outputs(expected, exported, has_int8_activations(job))
    is_static = any(layer.activations == "static" for layer in job.quantized.layers.values())
    warnings = _check_with_onednn(graph, files, exported, is_static)
    report = finish_folder(job, graph, files, expected, exported, {})
    pace = "and rounds its activations too, so it is slower than" if is_static else "so it is no faster than"
    note = f"The program computes in float32, {pace} the float model. For speed, export it as paddle-int8 or onnx."
    return report | {"warnings": report["warnings"] + warnings, "notes": [note]}


def _check_with_onednn(graph: GraphModel, files: GraphFiles, without_onednn: Outputs, is_static: bool) -> list[str]:
    """Runs the program in Paddle Inference's default settings, and returns any warnings.

    One of oneDNN's passes gets `matmul * scale + bias` wrong, by less than the noise of our kernels' int8 activations.
    """
    try:
        with_onednn = list(map(load_program(files, default_config=True), graph.feeds))
    except QuantizationError as error:  # users will see this crash too, so nothing is silently wrong
        _log.info("%s", error)
        return [_FAILS_WITH_ONEDNN]
    distance = excessive_error(without_onednn, with_onednn, is_static)
    if distance is not None:
        raise QuantizationError(
            f"The exported model is {distance:.0%} away from the quantized one in Paddle Inference's default settings, "
            "where oneDNN computes it wrongly, so it was not written. Export it as onnx."
        )
    return []
