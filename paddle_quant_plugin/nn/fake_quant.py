"""Fake quantization: quantize/dequantize in float, which computes what the integer kernels do and passes gradients."""

from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.autograd import PyLayer

from ..kernels.layout import PackedLayout
from ..numerics.activations import ByteGrid
from ..numerics.weight import Grid, QuantizedWeight, WeightFormat, round_to_nearest, to_storable_scales

Bound: TypeAlias = float | paddle.Tensor

_MAX_CODE = 127.0


def fake_quantize(
    values: paddle.Tensor, scale: paddle.Tensor, low: Bound, high: Bound, for_onnx: bool = False
) -> paddle.Tensor:
    """Quantizes the values to the integers from `low` to `high`, and dequantizes them again.

    When it is traced for Paddle Inference, and not `for_onnx`, it multiplies by 1 / scale instead of dividing. With
    oneDNN, Paddle Inference lets `divide` and `reciprocal` overwrite their first operand even while another operator,
    such as a residual sum, has yet to read it.
    """
    divides = for_onnx or paddle.in_dynamic_mode()
    nearest = paddle.round(values / scale if divides else values * (paddle.ones([1]) / scale))
    if isinstance(low, float):
        return paddle.clip(nearest, low, high) * scale
    return paddle.minimum(paddle.maximum(nearest, low), high) * scale


class _LSQ(PyLayer):
    """Fake quantization whose gradients pass to the values that were not clipped, and to the scale's logarithm.

    This is learned step size quantization (Esser et al., 2020).
    """

    @staticmethod
    def forward(ctx: Any, values: paddle.Tensor, log_scale: paddle.Tensor, low: Bound, high: Bound) -> paddle.Tensor:
        scale = log_scale.exp()
        quantized = fake_quantize(values, scale, low, high)
        is_clipped = quantized != paddle.round(values / scale) * scale
        inside = 1 - is_clipped.astype(values.dtype)
        ctx.save_for_backward(inside, quantized - values * inside)
        # The axes over which the scale was broadcast, counted from the end.
        ctx.shared_axes = [axis for axis in range(-values.ndim, 0) if -axis > scale.ndim or scale.shape[axis] == 1]
        ctx.scale_shape = scale.shape
        ctx.trains_values = not values.stop_gradient
        ctx.trains_scale = not log_scale.stop_gradient
        ctx.has_tensor_bounds = not isinstance(low, float)
        return quantized

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        inside, error = ctx.saved_tensor()
        to_values = gradient * inside if ctx.trains_values else None
        to_scale = None
        if ctx.trains_scale:
            to_scale = gradient * error
            if ctx.shared_axes:
                to_scale = to_scale.sum(ctx.shared_axes)
            to_scale = to_scale.reshape(ctx.scale_shape)
        return (to_values, to_scale, None, None) if ctx.has_tensor_bounds else (to_values, to_scale)


def _create_parameter(layer: paddle.nn.Layer, values: np.ndarray) -> paddle.Tensor:
    parameter = layer.create_parameter(list(values.shape), dtype="float32")
    parameter.set_value(values.astype(np.float32))
    return parameter


def is_learned_scale(parameter_name: str) -> bool:
    return parameter_name.endswith((".log_scales", ".log_step"))


class WeightFakeQuant(paddle.nn.Layer):
    """Fake quantization of a matrix [inputs, outputs], with learned scales.

    It learns their logarithms, so that one learning rate suits scales of any size.
    """

    def __init__(self, grid: Grid, format: WeightFormat) -> None:
        super().__init__()
        self.format = format
        self.log_scales = _create_parameter(self, np.log(np.maximum(grid.scales, 1e-30)))
        self.register_buffer("zero_points", paddle.to_tensor(grid.zeros.astype(np.float32)))

    def forward(self, matrix: paddle.Tensor) -> paddle.Tensor:
        inputs, outputs = matrix.shape
        length = self.format.group_length(inputs)
        missing = -inputs % length
        if missing:
            matrix = paddle.concat([matrix, paddle.zeros([missing, outputs])])
        zeros = 2.0 ** (self.format.bits - 1) if self.format.symmetric else self.zero_points.unsqueeze(1)
        lowest_code, highest_code = self.format.code_range
        groups = matrix.reshape([-1, length, outputs])
        groups = _LSQ.apply(groups, self.log_scales.unsqueeze(1), lowest_code - zeros, highest_code - zeros)
        quantized = groups.reshape([-1, outputs])
        return quantized[:inputs] if missing else quantized

    def quantize(self, matrix: np.ndarray) -> QuantizedWeight:
        """Returns the integer codes that `forward` gives this matrix, with scales that can be stored."""
        grid = Grid(self.log_scales.exp().numpy(), self.zero_points.numpy().astype(np.uint8))
        codes = round_to_nearest(matrix, self.format, grid).codes
        return QuantizedWeight(codes, Grid(to_storable_scales(grid.scales, self.format), grid.zeros), self.format)


class ActivationFakeQuant(paddle.nn.Layer):
    """Fake quantization with one learned scale: to int8 if `symmetric`, else to uint8 with a zero point.

    The parameter `log_step` is the logarithm of the scale.
    """

    def __init__(self, symmetric: bool) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.log_step = _create_parameter(self, np.zeros(1))
        self.register_buffer("zero_point", paddle.zeros([1]))

    def start_at(self, grid: ByteGrid) -> None:
        """Sets the scale and the zero point that training starts from."""
        self.log_step.set_value(np.log([grid.step], dtype=np.float32))
        self.zero_point.set_value(np.array([grid.zero], np.float32))

    def grid(self) -> ByteGrid:
        """Returns the current scale and zero point."""
        return ByteGrid(float(self.log_step.exp()), int(self.zero_point))

    def forward(self, values: paddle.Tensor) -> paddle.Tensor:
        if self.symmetric:
            return _LSQ.apply(values, self.log_step, -_MAX_CODE, _MAX_CODE)
        zero = float(self.zero_point)
        return _LSQ.apply(values, self.log_step, -zero, 255 - zero)


def fake_quantize_blocks(values: paddle.Tensor, layout: PackedLayout) -> paddle.Tensor:
    """Fake-quantizes to int8 with a dynamic scale for each activation block, as the kernels do, on any device.

    Gradients pass straight through.
    """
    with paddle.no_grad():
        rows = values.reshape([-1, layout.inputs])
        missing = -layout.inputs % layout.block
        if missing:
            rows = paddle.concat([rows, paddle.zeros([len(rows), missing])], 1)
        blocks = rows.reshape([-1, layout.block])
        pair_sums = blocks[:, 0::2] + blocks[:, 1::2]
        peaks = paddle.maximum(blocks.abs().max(1, keepdim=True), pair_sums.abs().max(1, keepdim=True))
        scales = peaks.clip(2.0**-120) / _MAX_CODE
        quantized = fake_quantize(blocks, scales, -_MAX_CODE, _MAX_CODE).reshape(rows.shape)[:, : layout.inputs]
        change = quantized.reshape(values.shape) - values
    return values + change
