"""Convolutions with integer weights. Paddle has no integer kernel for them, so they compute in float until exported."""

import copy
from typing import Any

import numpy as np
import paddle

from ..numerics.activations import ByteGrid
from ..numerics.weight import GraphFormat, WeightFormat
from .layers import is_plain

_KINDS = (paddle.nn.Conv2D, paddle.nn.Conv2DTranspose)


def is_convolution(layer: paddle.nn.Layer) -> bool:
    return any(is_plain(layer, kind) for kind in _KINDS)


def convolution_format(layer: paddle.nn.Layer, bits: int, integer_input: bool) -> WeightFormat:
    is_depthwise = layer._groups == layer._in_channels == layer._out_channels > 1
    saturates = integer_input and bits == 8 and isinstance(layer, paddle.nn.Conv2D) and not is_depthwise
    return GraphFormat(7) if saturates else WeightFormat(bits)


def as_matrix(layer: paddle.nn.Layer, weight: Any) -> Any:
    """[one group's inputs, outputs], from an array or a tensor."""
    if isinstance(layer, paddle.nn.Conv2D):
        return weight.reshape([layer._out_channels, -1]).transpose([1, 0])
    by_group = weight.reshape([layer._groups, layer._in_channels // layer._groups, weight.shape[1], -1])
    return by_group.transpose([1, 3, 0, 2]).reshape([-1, layer._out_channels])


def as_weight(layer: paddle.nn.Layer, matrix: Any) -> Any:
    inputs, outputs = layer._in_channels // layer._groups, layer._out_channels // layer._groups
    if isinstance(layer, paddle.nn.Conv2D):
        return matrix.transpose([1, 0]).reshape([-1, inputs, *layer._kernel_size])
    by_group = matrix.reshape([inputs, -1, layer._groups, outputs])
    return by_group.transpose([2, 0, 3, 1]).reshape([-1, outputs, *layer._kernel_size])


class WithParameters:
    """Stands for a layer in the layer's own `forward`, with another weight and bias."""

    def __init__(self, layer: paddle.nn.Layer, weight: paddle.Tensor, bias: paddle.Tensor | None) -> None:
        self._layer, self.weight, self.bias = layer, weight, bias

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        return type(self._layer).forward(self, *args, **kwargs)


class Rounding(paddle.nn.Layer):
    """A fixed grid, in operators that export. ONNX export knows them by their order."""

    def __init__(self, grid: ByteGrid, symmetric: bool = False) -> None:
        super().__init__()
        self.bits, self._symmetric = 8, symmetric
        self.register_buffer("scale", paddle.to_tensor([grid.step], "float32"))
        self.register_buffer("zero_point", paddle.to_tensor([grid.zero], "int32"))
        self._zero = float(grid.zero)

    def forward(self, values: paddle.Tensor) -> paddle.Tensor:
        if paddle.in_dynamic_mode():
            self._zero = float(self.zero_point)  # a state dict may have been loaded
        low, high = (-127.0, 127.0) if self._symmetric else (-self._zero, 255 - self._zero)
        return paddle.clip(paddle.round(values / self.scale), low, high) * self.scale


class QuantizedConvolution(paddle.nn.Layer):
    """The weight is `qweight` × `weight_scales`. Any batch norm after it is folded in."""

    def __init__(
        self, layer: paddle.nn.Layer, codes: np.ndarray, scales: np.ndarray, bias: np.ndarray, format: WeightFormat
    ) -> None:
        """`codes` are a matrix."""
        super().__init__()
        self.weight_bits = format.bits
        self.input_rounding: Rounding | None = None
        self.output_rounding: Rounding | None = None
        spread = as_weight(layer, np.broadcast_to(scales, codes.shape))
        spread = spread[:, :1, :1, :1] if isinstance(layer, paddle.nn.Conv2D) else spread[:, :, :1, :1]
        self.register_buffer("qweight", paddle.to_tensor(np.ascontiguousarray(as_weight(layer, codes))))
        self.register_buffer("weight_scales", paddle.to_tensor(np.ascontiguousarray(spread)))
        self.register_buffer("bias", paddle.to_tensor(bias, "float32"))
        settings = object.__new__(type(layer))
        paddle.nn.Layer.__init__(settings)
        own = vars(layer).keys() - vars(settings).keys() - {"forward", "weight", "bias", "_param_attr", "_bias_attr"}
        vars(settings).update({name: copy.copy(vars(layer)[name]) for name in own})
        self.__dict__["settings"] = settings

    def forward(self, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
        if self.input_rounding is not None:
            x = self.input_rounding(x)
        weight = self.qweight.astype("float32") * self.weight_scales
        y = WithParameters(self.settings, weight, self.bias)(x, *args, **kwargs)
        return y if self.output_rounding is None else self.output_rounding(y)
