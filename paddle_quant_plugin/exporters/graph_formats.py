"""Exports the formats paddle and onnx. Each export is verified by running it in Paddle Inference or ONNX Runtime."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle.nn import Layer

from ..engines.engine import ONNX_RUNTIME, PADDLE_INFERENCE, load_graph, load_onnx, load_program, stock_engine
from ..errors import QuantizationError
from ..evaluation.outputs import require_finite
from ..evaluation.report import Speed
from ..evaluation.speed import QUICK_ROUNDS, describe_slowdown, samples_per_second
from ..graphs.files import STEM, GraphFiles
from ..kernels.threads import thread_count
from ..manifest import GraphLayer, GraphManifest, installed_versions
from ..nn.convolution import QuantizedConvolution
from ..nn.fused.encoder import computing_padding
from ..nn.layers import QuantizedLayer
from ..nn.state import find_state
from ..nn.surgery import evaluating, sublayer
from ..nn.tensors import flatten_outputs
from ..numerics.weight import to_standard_format
from ..plugin_api import Export, LayerView
from ..runtime.model_folders import copy_files
from ..runtime.staging import scratch_folder
from ..workflows.static.graph import require_converter
from .check import Outputs, excessive_error, measure_export
from .tracing import KeywordCaller, TracedModel, trace

if TYPE_CHECKING:
    from ..graphs.lowering import TracedWeight

_log = logging.getLogger(__name__)
_FAILS_WITH_ONEDNN = "Paddle Inference fails on this model with oneDNN, its default. Call config.disable_onednn()."

_NOT_FOUND = "the graph does not use it, or not in a form with an integer kernel"
_REMEDY = "Export for Paddle instead."
_TIMED_BATCHES = 2
_MIN_RELIABLE_SECONDS = 5e-4  # a shorter timing is mostly call overhead


def write_program(job: Export) -> dict[str, Any]:
    """Exports a program for Paddle Inference, whose weights are stored as integers."""
    traced = trace(job, job.folder, for_onnx=False)
    report = _finish_graph(job, traced, traced.files, float_layers={})
    is_slower = _has_static_activations(job)
    pace = "and rounds its activations too, so it is slower than" if is_slower else "so it is no faster than"
    report["notes"] = [f"The program computes in float32, {pace} the float model. For speed, export it as onnx."]
    return report


def write_onnx(job: Export) -> dict[str, Any]:
    """Exports an ONNX graph. The traced program is converted, and its weights are replaced by their integers."""
    require_converter(_REMEDY)
    import onnx

    from ..graphs import conversion, lowering, simplify

    if 4 * sum(layer.inputs * layer.outputs for layer in job.quantized.layers.values()) > conversion.MAX_WEIGHT_BYTES:
        raise QuantizationError(f"The export to ONNX passes through a float graph, which holds at most 2 GB. {_REMEDY}")
    with scratch_folder() as scratch:
        traced = trace(job, scratch, for_onnx=True)
        converted = conversion.convert_to_onnx(traced.files, scratch, _REMEDY)
        network = simplify.fold_constants(onnx.load(converted), scratch, into_weights=False)

    weights = {name: _describe_weight(sublayer(job.model, name)) for name in job.quantized.layers}
    writer = lowering.LoweringWriter(network, weights.values())
    path = job.folder / f"{STEM}.onnx"
    onnx.save(writer.rewrite().model(), path)
    float_layers = {name: _NOT_FOUND for name, weight in weights.items() if weight.digest not in writer.lowered}
    report = _finish_graph(job, traced, GraphFiles(path), float_layers)

    graphs = {"float": load_onnx(lowering.remove_fake_quantizers(network).model()), "export": load_onnx(path)}
    rates = samples_per_second(graphs, traced.feeds[:_TIMED_BATCHES], QUICK_ROUNDS)
    baseline = f"{ONNX_RUNTIME.title} float32"
    speed, float_speed = (Speed.of_samples(thread_count(), rates[name]) for name in ("export", "float"))
    report["speed"] = speed.compare_with(baseline, float_speed)
    slow = describe_slowdown(report["speed"], baseline)
    if slow and 1 / rates["float"].value >= _MIN_RELIABLE_SECONDS:
        report["warnings"].append(slow)
    return report


def _describe_weight(layer: Layer) -> "TracedWeight":
    """Returns a quantized layer's integers, with the digest by which its weight is found in the traced graph."""
    from ..graphs.lowering import TracedWeight, digest_weight

    if isinstance(layer, QuantizedConvolution):
        codes = layer.qweight.numpy()
        scales = layer.weight_scales.numpy()
        return TracedWeight(digest_weight(codes * scales), codes, scales)

    weight = to_standard_format(layer.matrix().unpack())
    scales = weight.grid.scales
    signed_codes = weight.codes.astype(np.int16) - weight.grid.zeros[:1]
    codes = signed_codes.astype(np.int8) if weight.format.symmetric else signed_codes
    if layer.spec.kind == "embedding":
        digest = digest_weight(weight.dequantize().T)
        return TracedWeight(digest, np.ascontiguousarray(codes.T), np.ascontiguousarray(scales.T))
    return TracedWeight(digest_weight(weight.dequantize()), codes, scales, weight, layer.spec.activations)


def _finish_graph(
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
    engine = stock_engine(files)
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


def _has_static_activations(job: Export) -> bool:
    return any(layer.activations == "static" for layer in job.quantized.layers.values())


def _describe_layer(layer: LayerView) -> GraphLayer:
    is_static = layer.activations == "static"
    return GraphLayer(operator=layer.kind, bits=layer.format.bits, activations="static" if is_static else "float")


def _run_model(traced: TracedModel) -> Outputs:
    """Returns the outputs of the quantized dynamic-graph (eager) model, which the export must match."""
    model = traced.model
    outputs = []
    for batch in traced.batches:
        tensors = list(map(paddle.to_tensor, batch))
        with evaluating(model), computing_padding():
            output = KeywordCaller(model, traced.names)(tensors) if traced.by_name else model(*tensors)
        outputs.append(flatten_outputs(paddle.utils.flatten(output)))  # as the tracer does, it sorts a dict by its keys
        require_finite(outputs[-1])
    if not any(array.any() for arrays in outputs for array in arrays):
        raise QuantizationError(
            "The model gives only zeros on these inputs, so they cannot show that the export is right. "
            "Give real batches as examples=."
        )
    return outputs


def _has_int8_activations(job: Export) -> bool:
    """Returns whether the model quantizes any activation to 8 bits, as our kernels may in a weight-only layer too."""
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
    distance = excessive_error(without_onednn, with_onednn, _has_static_activations(job))
    if distance is not None:
        raise QuantizationError(
            f"The exported model is {distance:.0%} away from the quantized one in Paddle Inference's default settings, "
            "where oneDNN computes it wrongly, so it was not written. Export it as onnx."
        )
    return []
