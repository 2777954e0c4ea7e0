"""Exports the format paddle-int8: the quantized program that PaddleSlim writes, which oneDNN computes in integers.

It is a legacy program, in which `quantize_linear` and `dequantize_linear` give each tensor's range. Those operators
ignore a zero point, so an activation's range is widened to be symmetric. After a ReLU, oneDNN uses all 8 bits again.
"""

from typing import Any

import numpy as np
import paddle
from paddle.nn import Conv2D, Identity, Layer

from ..engines.engine import INT8_OPERATORS, PADDLE_INFERENCE, SATURATING_PASS, load_program
from ..errors import QuantizationError
from ..nn.convolution import LayerProxy, QuantizedConvolution, StaticFakeQuant
from ..nn.copying import copy_model
from ..nn.fake_quant import fake_quantize
from ..nn.fused.encoder import computing_padding
from ..nn.layers import QuantizedLinear
from ..nn.surgery import replace_everywhere, sublayer
from ..nn.traceable import make_traceable
from ..numerics.activations import INT8_MAX
from ..plugin_api import Export
from ..runtime.staging import scratch_folder
from ..workflows.dynamic.view import view_planned_layer
from .check import INT8_TOLERANCE, NOISE_MARGIN, Outputs, largest_error
from .formats import fits_int8_program
from .graph_folder import add_speed, finish_folder, require_same_outputs
from .legacy_tracing import append_op
from .tracing import GraphModel

_WHOLE_TENSOR = -1
_FAST_CONFIG = f"""
  config.enable_onednn()
  config.enable_onednn_int8({{{", ".join(map(repr, INT8_OPERATORS))}}})
  config.delete_pass({SATURATING_PASS!r})
  config.enable_new_ir(False)"""


class _Range(Layer):
    """The largest magnitude of a tensor, or of each of its slices along `axis`."""

    def __init__(self, peaks: np.ndarray | float, axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("scale", paddle.to_tensor(np.ravel(peaks), "float32"))
        self.register_buffer("zero_point", paddle.zeros_like(self.scale))

    def convert(self, kind: str, values: paddle.Tensor) -> paddle.Tensor:
        inputs = {"X": values, "Scale": self.scale, "ZeroPoint": self.zero_point}
        return append_op(kind, inputs, "Y", quant_axis=self.axis, bit_length=8)


class _Activation(_Range):
    def __init__(self, peak: float) -> None:
        super().__init__(peak, _WHOLE_TENSOR)

    def forward(self, values: paddle.Tensor) -> paddle.Tensor:
        if paddle.in_dynamic_mode():
            return fake_quantize(values, self.scale / INT8_MAX, -INT8_MAX - 1.0, float(INT8_MAX))
        return self.convert("dequantize_linear", self.convert("quantize_linear", values))


class _Weight(_Range):
    def __init__(self, codes: np.ndarray, scales: np.ndarray) -> None:
        super().__init__(scales * INT8_MAX, axis=0)
        self.register_buffer("codes", paddle.to_tensor(np.ascontiguousarray(codes, np.int8)))

    def forward(self) -> paddle.Tensor:
        if paddle.in_dynamic_mode():
            return self.codes.astype("float32") * self.scale.reshape([-1, 1, 1, 1]) / INT8_MAX
        return self.convert("dequantize_linear", self.codes)


def _widen(quantizer: StaticFakeQuant) -> _Activation:
    zero = int(quantizer.zero_point)
    return _Activation(float(quantizer.scale) * max(zero, 255 - zero))


def _add_bias(images: paddle.Tensor, bias: paddle.Tensor, channel_axis: int) -> paddle.Tensor:
    """Adds a convolution's bias. Paddle's own layer reshapes it, and oneDNN then fuses nothing with the convolution."""
    if paddle.in_dynamic_mode():
        return images + bias.reshape([-1] + [1] * (images.ndim - 1 - channel_axis))
    return append_op("elementwise_add", {"X": images, "Y": bias}, axis=channel_axis)


class _Int8Convolution(Layer):
    def __init__(self, layer: QuantizedConvolution) -> None:
        super().__init__()
        assert layer.input_rounding and layer.output_rounding
        self.input = _widen(layer.input_rounding)
        self.output = _widen(layer.output_rounding)
        self.kernel = _Weight(layer.qweight.numpy(), layer.weight_scales.numpy())
        self.register_buffer("bias", layer.bias)
        self.__dict__["settings"] = layer.settings  # it is no sublayer

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        product = LayerProxy(self.settings, self.kernel(), None)(self.input(x))
        return self.output(_add_bias(product, self.bias, self.settings._data_format.index("C")))


class _Int8Linear(Layer):
    """A linear layer as a 1 × 1 convolution, since Paddle 3.3 gives oneDNN's int8 matmul the wrong weight scales."""

    def __init__(self, layer: QuantizedLinear) -> None:
        super().__init__()
        weight = layer.matrix().unpack()
        codes = weight.codes.astype(np.int16) - weight.grid.zeros
        self.inputs, self.outputs = codes.shape
        self.input = _Activation(layer.step * INT8_MAX)
        self.kernel = _Weight(codes.T[..., None, None], weight.grid.scales.T[..., None, None])
        self.bias = layer.bias

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        # All rows form one image. As a batch of single pixels they would be slower than float.
        image = x.reshape([1, -1, 1, self.inputs]).transpose([0, 3, 1, 2])
        product = paddle.nn.functional.conv2d(self.input(image), self.kernel())
        output = product if self.bias is None else _add_bias(product, self.bias, 1)
        middle_sizes = [paddle.shape(x)[axis] for axis in range(1, x.ndim - 1)]
        return output.transpose([0, 2, 3, 1]).reshape([-1, *middle_sizes, self.outputs])


def _has_int8_kernel(layer: Layer) -> bool:
    if isinstance(layer, QuantizedConvolution):
        return layer.input_rounding is not None and isinstance(layer.settings, Conv2D)
    return isinstance(layer, QuantizedLinear) and fits_int8_program(view_planned_layer(layer.spec))


def _use_standard_quantizers(model: Layer) -> Layer:
    """Returns a traceable copy of the model. A layer that oneDNN has no int8 kernel for computes in float."""
    model = copy_model(model)
    replacements: dict[Layer, Layer] = {}
    for layer in model.sublayers(include_self=True):
        if _has_int8_kernel(layer):
            replacements[layer] = _Int8Linear(layer) if isinstance(layer, QuantizedLinear) else _Int8Convolution(layer)
    return _make_float_traceable(replace_everywhere(model, replacements))


def _make_float_traceable(model: Layer) -> Layer:
    """Returns a traceable copy of the model, in which our own layers do not round their activations."""
    model = make_traceable(model, for_onnx=False)
    quantizers = [layer for layer in model.sublayers() if isinstance(layer, StaticFakeQuant)]
    return replace_everywhere(model, {layer: Identity() for layer in quantizers})


def write_int8_program(job: Export) -> dict[str, Any]:
    graph = GraphModel(job)
    names = [name for name, layer in job.quantized.layers.items() if layer.kind != "embedding"]
    without_kernel = [name for name in names if not _has_int8_kernel(sublayer(job.model, name))]
    standard = _use_standard_quantizers(graph.model)
    simulated = graph.run(standard)
    files = graph.trace(standard, job.folder, is_legacy=True)
    in_default_config = list(map(load_program(files, default_config=True), graph.feeds))
    require_same_outputs(simulated, in_default_config, has_int8_activations=True)

    with computing_padding():
        expected = graph.run(graph.model)
    on_int8_kernels = load_program(files, onednn=True, int8=True)
    exported = list(map(on_int8_kernels, graph.feeds))
    warnings = _check_int8_kernels(expected, simulated, exported)
    report = finish_folder(job, graph, files, expected, exported, {})
    with scratch_folder() as scratch:
        in_float = graph.trace(_make_float_traceable(graph.model), scratch)
        baseline, float_graph = PADDLE_INFERENCE.load_fastest(in_float, graph.feeds[0], allows_onednn=True)
        add_speed(report, on_int8_kernels, float_graph, baseline, graph.feeds[0], " Try the format onnx.")
    report["warnings"] += warnings
    report["notes"] = [
        f"It was timed with these lines, without which Paddle Inference uses no int8 kernel:{_FAST_CONFIG}",
        "It has not run in Paddle Lite or with TensorRT.",
    ]
    if without_kernel:
        report["notes"].append(
            f"{len(without_kernel)} of its layers, such as {without_kernel[0]}, compute in float. Only convolutions "
            "and per-channel linear layers with static activations have int8 kernels."
        )
    return report


def _check_int8_kernels(expected: Outputs, simulated: Outputs, exported: Outputs) -> list[str]:
    """Refuses a result on oneDNN's int8 kernels that the wider ranges do not explain, and returns any warnings."""
    error = largest_error(expected, exported)
    if error <= INT8_TOLERANCE:
        return []
    if not error <= NOISE_MARGIN * largest_error(expected, simulated):
        raise QuantizationError(
            f"On oneDNN's int8 kernels the export is {error:.0%} away from the quantized model, so it was not "
            "written. Export it as onnx."
        )
    return [
        f"It is {error:.0%} away from the quantized model, since oneDNN rounds activations in its own way. "
        "Evaluate it there, or export it as onnx."
    ]
