"""Convolutions with integer weights. Paddle has no integer kernel for them, so they compute in float until exported."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle.nn import Conv2D, Conv2DTranspose, Layer

from ..numerics.activations import ByteGrid
from ..numerics.patches import Window
from ..numerics.schemes import LayerSpec
from ..numerics.weight import GraphFormat, Grid, QuantizedWeight, WeightFormat, pack_kernel
from .conv_fusion import batch_norm_terms
from .fake_quant import fake_quantize
from .layers import is_plain

Values = TypeVar("Values", np.ndarray, paddle.Tensor)

PACKED_KERNEL = "packed_qweight"
KERNEL_OFFSETS = "qweight_offsets"

_NOT_SETTINGS = {"forward", "weight", "bias", "_param_attr", "_bias_attr"}


@dataclass(frozen=True)
class ActivationGrids:
    """The scales and zero points of the input and the output of a convolution with integer activations."""

    input: ByteGrid
    output: ByteGrid


def is_convolution(layer: Layer) -> bool:
    return is_plain(layer, Conv2D) or is_plain(layer, Conv2DTranspose)


def is_ungrouped(layer: Layer) -> bool:
    """Returns whether every output channel multiplies the same patch of the input, as the solvers assume."""
    return isinstance(layer, Conv2D) and layer._groups == 1


def convolution_format(layer: Layer, bits: int, integer_input: bool) -> WeightFormat:
    """Returns the format of a convolution's weight. `integer_input` says whether its activations are quantized too.

    Without VNNI, ONNX Runtime's dense and grouped integer kernels overflow on weights of more than 7 bits.
    """
    is_depthwise = layer._groups == layer._in_channels == layer._out_channels > 1
    saturates = integer_input and bits == 8 and isinstance(layer, Conv2D) and not is_depthwise
    return GraphFormat(7) if saturates else WeightFormat(bits)


def convolution_window(layer: Conv2D) -> Window:
    """Returns a convolution's window. Any padding counts as "same" zero padding, which suffices for statistics."""
    kernel = tuple(layer._kernel_size)
    dilations = tuple(layer._dilation)
    is_padded = layer._padding not in (0, [0, 0], (0, 0), "VALID", "valid")
    pads = tuple(dilation * (size // 2) if is_padded else 0 for size, dilation in zip(kernel, dilations, strict=True))
    return Window(kernel, tuple(layer._stride), dilations, pads, pads)


def to_channels_first(layer: Layer, images: np.ndarray) -> np.ndarray:
    """Returns a convolution's input images as NCHW."""
    return images if layer._data_format == "NCHW" else np.moveaxis(images, -1, 1)


def matrix_shape(layer: Layer) -> tuple[int, int]:
    """Returns the shape of a convolution's weight as a matrix [one group's inputs, outputs]."""
    return math.prod(layer.weight.shape) // layer._out_channels, layer._out_channels


def kernel_to_matrix(layer: Layer, weight: Values) -> Values:
    """Returns a convolution's weight as a matrix [one group's inputs, outputs]."""
    if isinstance(layer, Conv2D):
        return weight.reshape([layer._out_channels, -1]).transpose([1, 0])
    by_group = weight.reshape([layer._groups, layer._in_channels // layer._groups, weight.shape[1], -1])
    return by_group.transpose([1, 3, 0, 2]).reshape([-1, layer._out_channels])


def matrix_to_kernel(layer: Layer, matrix: Values) -> Values:
    """Undoes `kernel_to_matrix`."""
    group_inputs = layer._in_channels // layer._groups
    group_outputs = layer._out_channels // layer._groups
    if isinstance(layer, Conv2D):
        return matrix.transpose([1, 0]).reshape([-1, group_inputs, *layer._kernel_size])
    by_group = matrix.reshape([group_inputs, -1, layer._groups, group_outputs])
    return by_group.transpose([2, 0, 3, 1]).reshape([-1, group_outputs, *layer._kernel_size])


def fold_batch_norm(
    layer: Layer, norm: Layer | None, accumulator_scales: paddle.Tensor | None
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Returns the factor and the bias of each output channel, with the batch norm after the layer folded in.

    An integer kernel adds its bias to its accumulators, so the bias is rounded to their scales if
    `accumulator_scales` is given. It holds input scale × weight scale, before the norm is folded in.
    """
    factor = paddle.ones([layer._out_channels])
    bias = paddle.zeros([layer._out_channels])
    if norm is not None:
        factor, bias = batch_norm_terms(norm)
    if layer.bias is not None:
        bias = layer.bias * factor + bias
    if accumulator_scales is None:
        return factor, bias
    with paddle.no_grad():
        scales = (accumulator_scales * factor.abs()).clip(1e-20)
        change = (bias / scales).round() * scales - bias
    return factor, bias + change


class LayerProxy:
    """A proxy on which a layer's own `forward` runs with another weight and bias."""

    def __init__(self, layer: Layer, weight: paddle.Tensor, bias: paddle.Tensor | None) -> None:
        self._layer = layer
        self.weight = weight
        self.bias = bias

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> paddle.Tensor:
        return type(self._layer).forward(self, *args, **kwargs)


class _CastSafeLayer(Layer):
    """A layer whose integer buffers survive a cast of the model."""

    def _apply(self, transform: Callable, *options: Any) -> None:
        """Casts only float tensors. Otherwise the integers would become floats, and an export would store those."""

        def transform_floats(tensor: paddle.Tensor, device: object, dtype: object, blocking: bool) -> paddle.Tensor:
            return transform(tensor, device, dtype if tensor.is_floating_point() else None, blocking)

        super()._apply(transform_floats, *options)


class StaticFakeQuant(_CastSafeLayer):
    """Quantize/dequantize with a static scale and zero point. The ONNX export finds it by its sequence of operators."""

    def __init__(self, grid: ByteGrid, symmetric: bool = False) -> None:
        super().__init__()
        self.bits = 8
        self.for_onnx = False
        self._symmetric = symmetric
        self._zero = float(grid.zero)
        self.register_buffer("scale", paddle.to_tensor([grid.step], "float32"))
        self.register_buffer("zero_point", paddle.to_tensor([grid.zero], "int32"))

    def forward(self, values: paddle.Tensor) -> paddle.Tensor:
        if paddle.in_dynamic_mode():
            self._zero = float(self.zero_point)  # a state dict may have been loaded
        low, high = (-127.0, 127.0) if self._symmetric else (-self._zero, 255 - self._zero)
        return fake_quantize(values, self.scale, low, high, self.for_onnx)


def packed_buffers(codes: np.ndarray) -> dict[str, paddle.Tensor]:
    """Returns the buffers in which a convolution keeps its 4-bit codes."""
    return dict(zip((PACKED_KERNEL, KERNEL_OFFSETS), map(paddle.to_tensor, pack_kernel(codes)), strict=True))


class QuantizedConvolution(_CastSafeLayer):
    """The replacement of a convolution and of the batch `norm` after it. Its weight is `qweight` × `weight_scales`.

    With 4 bits it stores two codes in a byte, and `qweight` is unpacked from those whenever it is read.
    """

    def __init__(
        self, layer: Layer, weight: QuantizedWeight, norm: Layer | None = None, grids: ActivationGrids | None = None
    ) -> None:
        super().__init__()
        self.weight_bits = weight.format.bits
        self.input_rounding = StaticFakeQuant(grids.input) if grids else None
        self.output_rounding = StaticFakeQuant(grids.output) if grids else None

        # A layer of the same class with only the settings, such as its strides and padding. It is no sublayer.
        settings = object.__new__(type(layer))
        Layer.__init__(settings)
        names = vars(layer).keys() - vars(settings).keys() - _NOT_SETTINGS
        vars(settings).update({name: copy.copy(vars(layer)[name]) for name in names})
        self.__dict__["settings"] = settings

        # A factor on an output channel commutes with that channel's rounding: only its sign reaches the integer codes.
        scales = weight.grid.scales[0]
        accumulator_scales = paddle.to_tensor(np.float32(grids.input.step) * scales) if grids else None
        factor, bias = (each.numpy() for each in fold_batch_norm(layer, norm, accumulator_scales))
        signed_codes = weight.codes.astype(np.int16) - weight.grid.zeros
        codes = (signed_codes * np.sign(factor)).astype(np.int8)
        scales = matrix_to_kernel(layer, np.broadcast_to(scales * np.abs(factor), codes.shape))
        scales = scales[:, :1, :1, :1] if isinstance(layer, Conv2D) else scales[:, :, :1, :1]

        kernel = np.ascontiguousarray(matrix_to_kernel(layer, codes))
        self._kernel_shape = list(kernel.shape)
        buffers = packed_buffers(kernel) if self.weight_bits == 4 else {"qweight": paddle.to_tensor(kernel)}
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self.register_buffer("weight_scales", paddle.to_tensor(np.ascontiguousarray(scales)))
        self.register_buffer("bias", paddle.to_tensor(bias, "float32"))

    def _float_codes(self) -> paddle.Tensor:
        """Returns the codes in float, by operators that an inference engine folds as it loads a traced model."""
        if self.weight_bits != 4:
            return self.qweight.astype("float32")
        pairs = self.packed_qweight.astype("float32")
        high = paddle.floor(pairs / 16)
        nibbles = paddle.stack([pairs - 16 * high, high], 1).reshape([-1])[: math.prod(self._kernel_shape)]
        return nibbles.reshape(self._kernel_shape) + self.qweight_offsets.astype("float32")

    @property
    def weight(self) -> paddle.Tensor:
        return self._float_codes().astype(self.weight_scales.dtype) * self.weight_scales

    def __getattr__(self, name: str) -> Any:
        """Falls back on the float layer's settings, such as `_out_channels`, which models read off convolutions."""
        if name == "qweight" and self.weight_bits == 4:
            return self._float_codes().astype("int8")
        try:
            return super().__getattr__(name)
        except AttributeError:
            settings = vars(self).get("settings")
            if settings is None or name not in vars(settings):
                raise
            return vars(settings)[name]

    def unpack(self) -> QuantizedWeight:
        """Returns the weight as a matrix [one group's inputs, outputs]."""
        bits = self.weight_bits
        codes = kernel_to_matrix(self.settings, self.qweight.numpy())
        scales = kernel_to_matrix(self.settings, np.broadcast_to(self.weight_scales.numpy(), self._kernel_shape))[:1]
        zeros = np.full(scales.shape, 1 << (bits - 1), np.uint8)
        is_shifted = codes.max(0) >= zeros  # a batch norm's negative factor has turned the 4-bit code -8 into 8
        zeros -= is_shifted
        unsigned = (codes.astype(np.int16) + zeros).astype(np.uint8)
        format = GraphFormat(7) if bits == 7 else WeightFormat(bits, symmetric=not is_shifted.any())
        return QuantizedWeight(unsigned, Grid(np.array(scales), zeros), format)

    def forward(self, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
        if self.input_rounding is not None:
            x = self.input_rounding(x)
        y = LayerProxy(self.settings, self.weight, self.bias)(x, *args, **kwargs)
        return y if self.output_rounding is None else self.output_rounding(y)


def weight_to_matrix(layer: Layer, spec: LayerSpec, weight: np.ndarray) -> np.ndarray:
    """Returns any layer's weight as the matrix [inputs, outputs] that is quantized."""
    if spec.kind == "convolution":
        return kernel_to_matrix(layer, weight)
    return weight.T if spec.transposed else weight


def matrix_to_weight(layer: Layer, spec: LayerSpec, matrix: np.ndarray) -> np.ndarray:
    """Undoes `weight_to_matrix`, into a contiguous array."""
    if spec.kind == "convolution":
        return np.ascontiguousarray(matrix_to_kernel(layer, matrix))
    return np.ascontiguousarray(matrix.T if spec.transposed else matrix)
