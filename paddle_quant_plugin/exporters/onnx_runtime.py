"""The format onnx: the traced program is converted, and its weights are found again and put on integer kernels."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from paddle.nn import Layer

from ..engines.onnx_runtime import load_onnx
from ..errors import QuantizationError
from ..exporter import Export
from ..graphs.files import STEM, GraphFiles
from ..nn.convolution import QuantizedConvolution
from ..nn.surgery import sublayer
from ..numerics.weight import in_standard_format
from ..runtime.disks import scratch_folder
from ..runtime.extras import require_extra
from .graph_check import add_speed, finish
from .tracing import trace

if TYPE_CHECKING:
    from ..graphs.lowering import TracedWeight

_NOT_FOUND = "the graph does not use it, or not in a form with an integer kernel"
_INSTEAD = "Export for Paddle instead."


class _Weight(NamedTuple):
    """`values` are what the converted graph holds in its place."""

    values: np.ndarray
    integers: "TracedWeight"


def write(job: Export) -> dict[str, Any]:
    require_extra("onnx")
    import onnx

    from ..graphs import conversion, lowering, simplify

    conversion.require_converter(_INSTEAD)
    if 4 * sum(layer.inputs * layer.outputs for layer in job.quantized.layers.values()) > conversion.LARGEST_BYTES:
        raise QuantizationError(
            f"The export to ONNX passes through a float graph, which holds at most 2 GB. {_INSTEAD}"
        )
    with scratch_folder() as scratch:
        traced = trace(job, scratch, for_onnx=True)
        converted = conversion.convert(traced.files, scratch, _INSTEAD)
        network = simplify.folded(onnx.load(converted), scratch, into_weights=False)

    digests = {}
    weights = {}
    for name in job.quantized.layers:
        weight = _weight_of(sublayer(job.model, name))
        digests[name] = lowering.digest(weight.values)
        weights[digests[name]] = weight.integers
    integer_network, found = lowering.lowered(network, weights)

    path = job.folder / f"{STEM}.onnx"
    onnx.save(integer_network.model(), path)
    left_in_float = {name: _NOT_FOUND for name, digest in digests.items() if digest not in found}
    report = finish(job, traced, GraphFiles(path), left_in_float)
    add_speed(report, traced, load_onnx(path), load_onnx(lowering.without_roundings(network).model()))
    return report


def _weight_of(layer: Layer) -> _Weight:
    from ..graphs.lowering import TracedWeight

    if isinstance(layer, QuantizedConvolution):
        codes = layer.qweight.numpy()
        scales = layer.weight_scales.numpy()
        return _Weight(codes * scales, TracedWeight(codes, scales))

    weight = in_standard_format(layer.matrix().unpack())
    scales = weight.grid.scales
    signed_codes = weight.codes.astype(np.int16) - weight.grid.zeros[:1]
    codes = signed_codes.astype(np.int8) if weight.format.symmetric else signed_codes
    if layer.spec.kind == "embedding":
        by_token = TracedWeight(np.ascontiguousarray(codes.T), np.ascontiguousarray(scales.T))
        return _Weight(weight.dequantize().T, by_token)
    return _Weight(weight.dequantize(), TracedWeight(codes, scales, weight, layer.spec.activations))
