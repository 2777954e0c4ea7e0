"""The format onnx: the traced program is converted, and its weights are found again and put on integer kernels."""

from typing import TYPE_CHECKING, Any

import numpy as np
from paddle.nn import Layer

from ..engines.engine import ONNX_RUNTIME
from ..engines.onnx_runtime import load_onnx
from ..errors import QuantizationError
from ..evaluation.report import Speed
from ..evaluation.speed import BRIEFLY, samples_per_second, slowness
from ..exporter import Export
from ..graphs.files import STEM, GraphFiles
from ..kernels.threads import thread_count
from ..nn.convolution import QuantizedConvolution
from ..nn.surgery import sublayer
from ..numerics.weight import in_standard_format
from ..runtime.disks import scratch_folder
from ..workflows.static.graph import require_convertible
from .graph_check import finish_graph
from .tracing import trace

if TYPE_CHECKING:
    from ..graphs.lowering import TracedWeight

_NOT_FOUND = "the graph does not use it, or not in a form with an integer kernel"
_REMEDY = "Export for Paddle instead."
_TIMED_BATCHES = 2
_MIN_TELLING_SECONDS = 5e-4  # a shorter run is mostly the call itself


def write(job: Export) -> dict[str, Any]:
    """Exports an ONNX graph. The traced program is converted, and its weights are found again and lowered."""
    require_convertible(_REMEDY)
    import onnx

    from ..graphs import conversion, lowering, simplify

    if 4 * sum(layer.inputs * layer.outputs for layer in job.quantized.layers.values()) > conversion.MAX_WEIGHT_BYTES:
        raise QuantizationError(f"The export to ONNX passes through a float graph, which holds at most 2 GB. {_REMEDY}")
    with scratch_folder() as scratch:
        traced = trace(job, scratch, for_onnx=True)
        converted = conversion.convert(traced.files, scratch, _REMEDY)
        network = simplify.fold_constants(onnx.load(converted), scratch, into_weights=False)

    weights = {name: _describe_weight(sublayer(job.model, name)) for name in job.quantized.layers}
    writer = lowering.LoweringWriter(network, weights.values())
    path = job.folder / f"{STEM}.onnx"
    onnx.save(writer.rewrite().model(), path)
    float_layers = {name: _NOT_FOUND for name, weight in weights.items() if weight.digest not in writer.lowered}
    report = finish_graph(job, traced, GraphFiles(path), float_layers)

    graphs = {"float": load_onnx(lowering.remove_fake_quantizers(network).model()), "export": load_onnx(path)}
    rates = samples_per_second(graphs, traced.feeds[:_TIMED_BATCHES], BRIEFLY)
    baseline = f"{ONNX_RUNTIME.title} float32"
    report["speed"] = Speed.of_samples(thread_count(), baseline, rates["export"], rates["float"])
    slow = slowness(report["speed"].speedup, baseline)
    if slow and 1 / rates["float"] >= _MIN_TELLING_SECONDS:
        report["warnings"].append(slow)
    return report


def _describe_weight(layer: Layer) -> "TracedWeight":
    """Returns a quantized layer's integers, with the digest by which its weight is found in the traced graph."""
    from ..graphs.lowering import TracedWeight, digest_weight

    if isinstance(layer, QuantizedConvolution):
        codes = layer.qweight.numpy()
        scales = layer.weight_scales.numpy()
        return TracedWeight(digest_weight(codes * scales), codes, scales)

    weight = in_standard_format(layer.matrix().unpack())
    scales = weight.grid.scales
    signed_codes = weight.codes.astype(np.int16) - weight.grid.zeros[:1]
    codes = signed_codes.astype(np.int8) if weight.format.symmetric else signed_codes
    if layer.spec.kind == "embedding":
        digest = digest_weight(weight.dequantize().T)
        return TracedWeight(digest, np.ascontiguousarray(codes.T), np.ascontiguousarray(scales.T))
    return TracedWeight(digest_weight(weight.dequantize()), codes, scales, weight, layer.spec.activations)
