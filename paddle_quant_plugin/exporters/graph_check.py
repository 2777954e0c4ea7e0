"""Runs an exported graph in its engine before it counts as done."""

import logging
from collections.abc import Mapping
from typing import Any

import paddle

from ..engines.engine import PADDLE_INFERENCE, engine_for, load_graph
from ..engines.paddle_inference import load_program
from ..errors import QuantizationError
from ..evaluation.metrics import require_finite
from ..exporter import Export, LayerView
from ..graphs.files import GraphFiles
from ..manifest import GraphLayer, GraphManifest, installed_versions
from ..nn.fused.encoder import computing_padding
from ..nn.layers import QuantizedLayer
from ..nn.state import find_state
from ..nn.surgery import evaluating
from ..nn.tensors import flat_outputs
from ..runtime.model_folders import copy_files
from .check import Outputs, excessive_error, measure_export
from .tracing import KeywordCaller, TracedModel

_log = logging.getLogger(__name__)
_FAILS_WITH_ONEDNN = "Paddle Inference fails on this model with oneDNN, its default. Call config.disable_onednn()."


def finish_graph(
    job: Export, traced: TracedModel, files: GraphFiles, float_layers: Mapping[str, str]
) -> dict[str, Any]:
    """Checks the written `files`, completes their folder, and returns the report.

    `float_layers` gives the reason for each of the model's quantized layers that the export holds in float.
    """
    expected = _run_model(traced)
    exported = list(map(load_graph(files), traced.feeds))
    if len(exported[0]) != len(expected[0]):
        raise QuantizationError(
            f"The export has {len(exported[0])} outputs, not {len(expected[0])}. Return only tensors."
        )
    error = excessive_error(expected, exported, _has_int8_activations(job))
    if error is not None:
        raise QuantizationError(
            f"The exported model is {error:.0%} away from the quantized one, so it was not written. "
            "Give real batches as examples=, and check that the forward pass does not branch on values in Python."
        )
    engine = engine_for(files)
    warnings = _check_with_onednn(job, traced, exported) if engine is PADDLE_INFERENCE else []
    copy_files(job.companions, job.folder)
    state = find_state(job.model)
    layers = job.quantized.layers
    GraphManifest(
        engine=engine.name,
        recipe=dict(job.quantized.recipe),
        layers={name: _describe_layer(layer) for name, layer in layers.items() if name not in float_layers},
        float_layers={**(state.manifest.float_layers if state else {}), **float_layers},
        versions=installed_versions(),
        fingerprint=files.fingerprint(),
    ).write(job.folder)
    return {
        "inputs": traced.names,
        "bytes": files.weight_bytes,
        "engine": engine.name,
        "fidelity": measure_export(expected, exported),
        "float_layers": dict(float_layers),
        "warnings": warnings,
    }


def has_static_activations(job: Export) -> bool:
    return any(layer.activations == "static" for layer in job.quantized.layers.values())


def _describe_layer(layer: LayerView) -> GraphLayer:
    is_static = layer.activations == "static"
    return GraphLayer(operator=layer.kind, bits=layer.format.bits, activations="static" if is_static else "float")


def _run_model(traced: TracedModel) -> Outputs:
    """Returns the quantized dynamic model's outputs, which the export must match."""
    model = traced.model
    outputs = []
    for batch in traced.batches:
        tensors = list(map(paddle.to_tensor, batch))
        with evaluating(model), computing_padding():
            output = KeywordCaller(model, traced.names)(tensors) if traced.by_name else model(*tensors)
        outputs.append(flat_outputs(paddle.utils.flatten(output)))  # as the tracer does, it sorts a dict by its keys
        require_finite(outputs[-1])
    if not any(array.any() for arrays in outputs for array in arrays):
        raise QuantizationError(
            "The model gives only zeros on these inputs, so they cannot show that the export is right. "
            "Give real batches as examples=."
        )
    return outputs


def _has_int8_activations(job: Export) -> bool:
    """Says whether the model quantizes any activation to 8 bits, as our kernels may in a weight-only layer too."""
    view = job.quantized
    if view.kv_cache or any(layer.activations != "float" for layer in view.layers.values()):
        return True
    layers = job.model.sublayers(include_self=True)
    return any(isinstance(layer, QuantizedLayer) and layer.spec.activations != "int16" for layer in layers)


def _check_with_onednn(job: Export, traced: TracedModel, without_onednn: Outputs) -> list[str]:
    """Runs the program in Paddle Inference's default settings, and returns any warnings.

    One of oneDNN's passes gets `matmul * scale + bias` wrong, by less than the noise of our kernels' int8 activations.
    """
    try:
        with_onednn = list(map(load_program(traced.files, default_config=True), traced.feeds))
    except QuantizationError as error:  # users will see this crash too, so nothing is silently wrong
        _log.info("%s", error)
        return [_FAILS_WITH_ONEDNN]
    distance = excessive_error(without_onednn, with_onednn, has_static_activations(job))
    if distance is not None:
        raise QuantizationError(
            f"The exported model is {distance:.0%} away from the quantized one in Paddle Inference's default settings, "
            "where oneDNN computes it wrongly, so it was not written. Export it as onnx."
        )
    return []
