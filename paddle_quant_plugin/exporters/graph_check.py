"""Runs an exported graph in its engine before it counts as done."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..checkpoints.manifest import GraphLayer, GraphManifest
from ..errors import QuantizationError
from ..evaluation.metrics import Ratio, require_finite
from ..evaluation.speed import BRIEFLY, samples_per_second, slowness
from ..exporter import Export, LayerView
from ..graphs.files import GraphFiles
from ..graphs.runtimes import Feed, Runtime, default_paddle_runtime, runtime_of
from ..nn.fused.encoder import computing_padding
from ..nn.layers import QuantizedLayer
from ..nn.state import find_state
from ..nn.surgery import evaluating
from ..nn.tensors import flat_outputs
from ..workflows.hosts import installed_versions
from .check import Difference
from .folders import copy_companions
from .tracing import ByName, Traced

_log = logging.getLogger(__name__)
_TIMED_BATCHES = 2
_SHORTEST_TELLING_SECONDS = 5e-4  # a shorter run is mostly the call itself
_FAILS_WITH_ONEDNN = "Paddle Inference fails on this model with oneDNN, its default. Call config.disable_onednn()."

Outputs = list[list[np.ndarray]]  # of each batch


def finish(job: Export, traced: Traced, files: GraphFiles, left_in_float: Mapping[str, str]) -> dict[str, Any]:
    """Checks the written `files`, completes their folder, and returns the report."""
    check, warnings = _check(job, traced, files)
    copy_companions(job)
    state = find_state(job.model)
    layers = job.quantized.layers
    GraphManifest(
        engine="onnxruntime" if files.is_onnx else "paddle_static",
        recipe=dict(job.quantized.recipe),
        layers={name: _graph_layer(layer) for name, layer in layers.items() if name not in left_in_float},
        float_layers={**(state.manifest.float_layers if state else {}), **left_in_float},
        versions=installed_versions(),
        fingerprint=files.fingerprint(),
    ).write(job.folder)
    return {
        "inputs": traced.names,
        "bytes": files.weight_bytes,
        "check": check,
        "float_layers": dict(left_in_float),
        "notes": list(warnings),
        "warnings": warnings,
    }


def add_speed(report: dict[str, Any], traced: Traced, exported: Runtime, in_float: Runtime) -> None:
    """Times the export against the same graph in float, and warns unless it is faster."""
    feeds = [_feed(traced, batch) for batch in traced.inputs.batches[:_TIMED_BATCHES]]
    rates = samples_per_second({"float": in_float, "export": exported}, feeds, BRIEFLY)
    report["speedup"] = rates["export"] / rates["float"]
    slow = slowness(report["speedup"], "ONNX Runtime float32")
    if slow and 1 / rates["float"] >= _SHORTEST_TELLING_SECONDS:
        report["notes"].append(slow)
        report["warnings"].append(slow)


def _feed(traced: Traced, batch: Sequence[np.ndarray]) -> Feed:
    return [batch[traced.names.index(name)] for name in sorted(traced.names)]


def _graph_layer(layer: LayerView) -> GraphLayer:
    is_static = layer.activations == "static"
    return GraphLayer(operator=layer.kind, bits=layer.format.bits, activations="static" if is_static else "float")


class _Comparison:
    def __init__(self, expected: Outputs, actual: Outputs) -> None:
        self.differences = [Difference() for _ in expected[0]]
        self.agreement = Ratio()
        for wanted, found in zip(expected, actual, strict=True):
            self._add(wanted, found)

    def _add(self, expected: list[np.ndarray], actual: list[np.ndarray]) -> None:
        if len(actual) != len(expected):
            raise QuantizationError(f"The export has {len(actual)} outputs, not {len(expected)}. Return only tensors.")
        for difference, wanted, found in zip(self.differences, expected, actual, strict=True):
            difference.add(wanted, found)
        are_class_scores = expected[0].ndim == 2 and expected[0].shape == actual[0].shape and actual[0].shape[1] > 1
        if are_class_scores:
            self.agreement.add((expected[0].argmax(1) == actual[0].argmax(1)).sum(), len(actual[0]))

    def failure(self, has_roundings: bool) -> str | None:
        for difference in self.differences:
            if difference.is_too_large(has_roundings):
                return f"The exported model is {difference.error:.0%} away from the quantized one"
        return None

    def figures(self) -> dict[str, Any]:
        energy = sum(difference.expected for difference in self.differences)
        figures = {"relative_error": (sum(each.squared_error for each in self.differences) / energy) ** 0.5}
        return figures | {"agreement": self.agreement.value} if self.agreement.is_used else figures


def _outputs_in(runtime: Runtime, traced: Traced) -> Outputs:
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


def _check(job: Export, traced: Traced, files: GraphFiles) -> tuple[dict[str, Any], list[str]]:
    """The figures, and warnings. A Paddle program is run both in the default settings, with oneDNN, and without it."""
    outputs = _own_outputs(traced)
    exported = _outputs_in(runtime_of(files), traced)
    comparison = _Comparison(outputs, exported)
    failure = comparison.failure(_rounds_activations(job))
    if failure:
        raise QuantizationError(
            f"{failure}, so it was not written. "
            "Give real batches as examples=, and check that the forward pass does not branch on values in Python."
        )
    warnings = [] if files.is_onnx else _check_with_onednn(job, traced, files, exported)
    return {"batches": len(outputs), **comparison.figures()}, warnings


def _check_with_onednn(job: Export, traced: Traced, files: GraphFiles, without_onednn: Outputs) -> list[str]:
    """Returns warnings. One of its passes gets `matmul * scale + bias` wrong, by less than our kernels' roundings."""
    try:
        with_onednn = _outputs_in(default_paddle_runtime(files), traced)
    except QuantizationError as error:  # users will see this crash too, so nothing is silently wrong
        _log.info("%s", error)
        return [_FAILS_WITH_ONEDNN]
    program_rounds = any(layer.activations == "static" for layer in job.quantized.layers.values())
    failure = _Comparison(without_onednn, with_onednn).failure(program_rounds)
    if failure:
        raise QuantizationError(
            f"{failure} in Paddle Inference's default settings, where oneDNN computes it wrongly, so it was not "
            "written. Export it as onnx."
        )
    return []
