"""Makes the scales of a quantized model trainable, while its integer codes stay as calibration chose them.

Gradient steps on the codes could undo the errors that GPTQ has made to cancel each other. With the codes fixed, a layer
needs no float weight and no optimizer state for one: it dequantizes whenever it multiplies, forwards and backwards.

Chen et al., "EfficientQAT: Efficient Quantization-Aware Training for Large Language Models", arXiv:2407.11062,
section 3.3.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle.autograd import PyLayer
from paddle.nn import Layer

from ..numerics.activations import SYMMETRIC_ZERO, ByteGrid
from ..numerics.weight import QuantizedWeight, signed_groups, to_storable_scales
from .accelerated import rotate_inputs
from .fake_quant import ActivationFakeQuant
from .layers import QuantizedLayer, zero_padding_rows
from .surgery import freeze, override, remove_overrides
from .tensors import to_tensor

_Array = TypeVar("_Array", np.ndarray, paddle.Tensor)


def _dequantize(codes: _Array, scales: _Array) -> _Array:
    """Returns the weight [outputs, inputs]. Each row of `codes` is one group."""
    return (codes.astype("float32") * scales.reshape([-1, 1])).reshape([len(scales), -1])


def _outputs(rows: _Array, codes: _Array, scales: _Array) -> _Array:
    return rows @ _dequantize(codes, scales).T


def _row_gradients(gradient: _Array, codes: _Array, scales: _Array) -> _Array:
    return gradient @ _dequantize(codes, scales)


def _scale_gradients(gradient: _Array, rows: _Array, codes: _Array) -> _Array:
    return ((gradient.T @ rows).reshape(codes.shape) * codes.astype("float32")).sum(1)


def _compute(function: Callable, *tensors: paddle.Tensor) -> paddle.Tensor:
    """Calls the function on arrays if the tensors are on the CPU, where NumPy broadcasts and transposes faster."""
    if not tensors[0].place.is_cpu_place():
        return function(*tensors)
    with np.errstate(all="ignore"):  # the training loop reports a NaN
        return to_tensor(function(*(np.from_dlpack(tensor.detach().contiguous()) for tensor in tensors)))


class _DequantizingMatmul(PyLayer):
    """Multiplies rows by a weight of codes and scales, and keeps no float weight for the backward pass."""

    @staticmethod
    def forward(context: Any, rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
        context.save_for_backward(rows, codes, scales)
        context.needs_gradient = (not rows.stop_gradient, not scales.stop_gradient)
        return _compute(_outputs, rows, codes, scales)

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        rows, codes, scales = context.saved_tensor()
        trains_rows, trains_scales = context.needs_gradient
        to_rows = _compute(_row_gradients, gradient, codes, scales) if trains_rows else None
        to_scales = _compute(_scale_gradients, gradient, rows, codes).reshape(scales.shape) if trains_scales else None
        return to_rows, None, to_scales


class TunableWeight(Layer):
    """A quantized weight whose scales are learned, as their logarithms `log_scales` [outputs, groups]."""

    def __init__(self, layer: QuantizedLayer) -> None:
        super().__init__()
        weight = layer.matrix().unpack()
        codes = signed_groups(weight)
        _, self.group_length, _ = codes.shape
        by_output = np.ascontiguousarray(codes.transpose(2, 0, 1))
        self.codes = paddle.to_tensor(by_output.reshape(-1, self.group_length))
        self.log_scales = self.create_parameter(weight.grid.scales.shape[::-1])
        self.log_scales.set_value(np.log(np.ascontiguousarray(weight.grid.scales.T)))

    def multiply(self, input: paddle.Tensor) -> paddle.Tensor:
        *batch, inputs = input.shape
        rows = input.reshape([-1, inputs])
        if missing := -inputs % self.group_length:
            rows = paddle.concat([rows, paddle.zeros([len(rows), missing])], 1)
        return _DequantizingMatmul.apply(rows, self.codes, self.log_scales.exp()).reshape([*batch, -1])

    def look_up(self, ids: paddle.Tensor) -> paddle.Tensor:
        """Returns an embedding's rows, padded to whole groups."""
        codes = paddle.gather(self.codes.reshape([len(self.log_scales), -1]), ids.flatten())
        scales = paddle.gather(self.log_scales, ids.flatten()).exp()
        return _dequantize(codes.reshape([-1, self.group_length]), scales).reshape([*ids.shape, -1])

    def with_learned_scales(self, weight: QuantizedWeight) -> QuantizedWeight:
        scales = to_storable_scales(np.exp(self.log_scales.numpy().T), weight.format)
        return replace(weight, grid=replace(weight.grid, scales=scales))


class TunableModel:
    """A quantized `model`, changed in place so that it computes with trainable scales. All its own tensors are frozen.

    Attributes:
        weights: The quantized weights, by the names of the layers that store them.
        input_quantizers: The fake quantizers of the layers that have static activations, by those layers' names.
    """

    def __init__(self, model: Layer) -> None:
        self.model = model
        remove_overrides(model)  # the fused path has no gradients
        freeze(model)
        layers = {name: each for name, each in model.named_sublayers() if isinstance(each, QuantizedLayer)}
        self.weights = {name: TunableWeight(layer) for name, layer in layers.items() if not layer.spec.tied_to}
        self.input_quantizers: dict[str, ActivationFakeQuant] = {}
        for name, layer in layers.items():
            weight = self.weights[layer.spec.tied_to or name]
            if layer.spec.activations == "static":
                self.input_quantizers[name] = ActivationFakeQuant(symmetric=True)
                self.input_quantizers[name].start_at(ByteGrid(layer.step, SYMMETRIC_ZERO))
            if layer.spec.kind == "embedding":
                override(layer, "forward", partial(_look_up, weight))
            else:
                override(layer, "forward", partial(_multiply, weight, self.input_quantizers.get(name)))


def _multiply(
    weight: TunableWeight,
    quantizer: ActivationFakeQuant | None,
    layer: QuantizedLayer,
    input: paddle.Tensor,
    tensor_parallel_output: bool | None = None,
) -> paddle.Tensor:
    """Replaces a linear layer's `forward`. Dynamic scales round too finely to train against, and are left out."""
    if layer.spec.rotated:
        input = rotate_inputs(input)
    output = weight.multiply(input if quantizer is None else quantizer(input))
    return output if layer.bias is None else output + layer.bias


def _look_up(weight: TunableWeight, layer: QuantizedLayer, x: paddle.Tensor) -> paddle.Tensor:
    return zero_padding_rows(weight.look_up(x)[..., : layer.spec.inputs], x, layer._padding_idx, layer.spec.outputs)
