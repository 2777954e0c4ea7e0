"""Runs an exported graph in its engine before it counts as done."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..engines.engine import ONNX_RUNTIME, PADDLE_INFERENCE, engine_for, load_graph
from ..engines.paddle_inference import load_with_default_config
from ..errors import QuantizationError
from ..evaluation.metrics import require_finite
from ..evaluation.report import Speed
from ..evaluation.speed import BRIEFLY, samples_per_second, slowness
from ..exporter import Export, LayerView
from ..graphs.files import GraphFiles
from ..graphs.sessions import Feed, LoadedGraph
from ..kernels.threads import thread_count
from ..manifest import GraphLayer, GraphManifest, installed_versions
from ..nn.fused.encoder import computing_padding
from ..nn.layers import QuantizedLayer
from ..nn.state import find_state
from ..nn.surgery import evaluating
from ..nn.tensors import flat_outputs
from ..runtime.model_folders import copy_files
from .check import Outputs, excessive_error, measure_export
from .tracing import ByName, Traced

_log = logging.getLogger(__name__)
_TIMED_BATCHES = 2
_SHORTEST_TELLING_SECONDS = 5e-4  # a shorter run is mostly the call itself
_FAILS_WITH_ONEDNN = "Paddle Inference fails on this model with oneDNN, its default. Call config.disable_onednn()."


def finish(job: Export, traced: Traced, files: GraphFiles, left_in_float: Mapping[str, str]) -> dict[str, Any]:
    """Checks the written `files`, completes their folder, and returns the report."""
    expected = _own_outputs(traced)
    exported = _outputs_in(load_graph(files), traced)
    if len(exported[0]) != len(expected[0]):
        raise QuantizationError(
            f"The export has {len(exported[0])} outputs, not {len(expected[0])}. Return only tensors."
        )
    error = excessive_error(expected, exported, _rounds_activations(job))
    if error is not None:
        raise QuantizationError(
            f"The exported model is {error:.0%} away from the quantized one, so it was not written. "
            "Give real batches as examples=, and check that the forward pass does not branch on values in Python."
        )
    engine = engine_for(files)
    warnings = _check_with_onednn(job, traced, files, exported) if engine is PADDLE_INFERENCE else []
    copy_files(job.companions, job.folder)
    state = find_state(job.model)
    layers = job.quantized.layers
    GraphManifest(
        engine=engine.name,
        recipe=dict(job.quantized.recipe),
        layers={name: _graph_layer(layer) for name, layer in layers.items() if name not in left_in_float},
        float_layers={**(state.manifest.float_layers if state else {}), **left_in_float},
        versions=installed_versions(),
        fingerprint=files.fingerprint(),
    ).write(job.folder)
    return {
        "inputs": traced.names,
        "bytes": files.weight_bytes,
        "engine": engine.name,
        "fidelity": measure_export(expected, exported),
        "float_layers": dict(left_in_float),
        "notes": [],
        "warnings": warnings,
    }


def add_speed(report: dict[str, Any], traced: Traced, exported: LoadedGraph, in_float: LoadedGraph) -> None:
    """Times the export against the same graph in float, and warns unless it is faster."""
    feeds = [_feed(traced, batch) for batch in traced.inputs.batches[:_TIMED_BATCHES]]
    rates = samples_per_second({"float": in_float, "export": exported}, feeds, BRIEFLY)
    baseline = f"{ONNX_RUNTIME.title} float32"
    report["speed"] = Speed.of_samples(thread_count(), baseline, rates["export"], rates["float"])
    slow = slowness(report["speed"].speedup, baseline)
    if slow and 1 / rates["float"] >= _SHORTEST_TELLING_SECONDS:
        report["warnings"].append(slow)


def _feed(traced: Traced, batch: Sequence[np.ndarray]) -> Feed:
    return [batch[traced.names.index(name)] for name in sorted(traced.names)]


def _graph_layer(layer: LayerView) -> GraphLayer:
    is_static = layer.activations == "static"
    return GraphLayer(operator=layer.kind, bits=layer.format.bits, activations="static" if is_static else "float")


def _outputs_in(runtime: LoadedGraph, traced: Traced) -> Outputs:
    return [runtime(_feed(traced, batch)) for batch in traced.inputs.batches]


def _own_outputs(traced: Traced) -> Outputs:
    model = traced.model
    outputs = []
    for batch in traced.inputs.batches:
        tensors = list(map(paddle.to_tensor, batch))
        with evaluating(model), computing_padding():
            output = ByName(model, traced.names)(tensors) if traced.inputs.by_name else model(*tensors)
        outputs.append(flat_outputs(paddle.utils.flatten(output)))  # as the tracer does, it sorts a dict by its keys
        require_finite(outputs[-1])
    if not any(array.any() for arrays in outputs for array in arrays):
        raise QuantizationError(
            "The model gives only zeros on these inputs, so they cannot show that the export is right. "
            "Give real batches as examples=."
        )
    return outputs


def _rounds_activations(job: Export) -> bool:
    """To 8 bits. The view calls a weight-only layer's activations "float" even where our kernels round them."""
    view = job.quantized
    if view.kv_cache or any(layer.activations != "float" for layer in view.layers.values()):
        return True
    layers = job.model.sublayers(include_self=True)
    return any(isinstance(layer, QuantizedLayer) and layer.spec.activations != "int16" for layer in layers)


def _check_with_onednn(job: Export, traced: Traced, files: GraphFiles, without_onednn: Outputs) -> list[str]:
    """Returns warnings. One of its passes gets `matmul * scale + bias` wrong, by less than our kernels' roundings."""
    try:
        with_onednn = _outputs_in(load_with_default_config(files), traced)
    except QuantizationError as error:  # users will see this crash too, so nothing is silently wrong
        _log.info("%s", error)
        return [_FAILS_WITH_ONEDNN]
    program_rounds = any(layer.activations == "static" for layer in job.quantized.layers.values())
    distance = excessive_error(without_onednn, with_onednn, program_rounds)
    if distance is not None:
        raise QuantizationError(
            f"The exported model is {distance:.0%} away from the quantized one in Paddle Inference's default settings, "
            "where oneDNN computes it wrongly, so it was not written. Export it as onnx."
        )
    return []
