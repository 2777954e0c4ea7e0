"""Rounding that gradients pass straight through. It computes in float what the integer kernels compute."""

from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from ..kernels.layout import Layout
from ..numerics.activations import ByteGrid
from ..numerics.rounding import round_to_nearest, storable
from ..numerics.weight import Grid, QuantizedWeight, WeightFormat

_TOP = 127.0


class _Round(PyLayer):
    """Also gives the step's logarithm its gradient, as learned step size quantization does."""

    @staticmethod
    def forward(context: Any, values: paddle.Tensor, log_step: paddle.Tensor, low: Any, high: Any) -> paddle.Tensor:
        step = log_step.exp()
        nearest = (values / step).round_()
        codes = nearest.clip(low, high) if isinstance(low, float) else paddle.maximum(nearest, low).minimum(high)
        rounded, inside = codes * step, (codes == nearest).astype(values.dtype)
        context.save_for_backward(inside, rounded - values * inside)
        context.axes = [axis for axis in range(-values.ndim, 0) if -axis > step.ndim or step.shape[axis] == 1]
        context.shape, context.wants = step.shape, (not values.stop_gradient, not log_step.stop_gradient)
        context.bounds = () if isinstance(low, float) else (None, None)
        return rounded

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> Any:
        inside, error = context.saved_tensor()
        to_values = gradient * inside if context.wants[0] else None
        to_step = gradient * error if context.wants[1] else None
        if to_step is not None:
            to_step = (to_step.sum(context.axes) if context.axes else to_step).reshape(context.shape)
        return to_values, to_step, *context.bounds


def learned(layer: paddle.nn.Layer, values: np.ndarray) -> paddle.Tensor:
    parameter = layer.create_parameter(list(values.shape), dtype="float32")
    parameter.set_value(values.astype(np.float32))
    return parameter


class WeightRounder(paddle.nn.Layer):
    """Rounds a matrix [inputs, outputs]. Its scales are learned as logarithms, which any learning rate suits."""

    def __init__(self, grid: Grid, format: WeightFormat) -> None:
        super().__init__()
        self.format, self.log_scales = format, learned(self, np.log(np.maximum(grid.scales, 1e-30)))
        self.register_buffer("zero_points", paddle.to_tensor(grid.zeros.astype(np.float32)))

    def forward(self, matrix: paddle.Tensor) -> paddle.Tensor:
        inputs, outputs = matrix.shape
        length = self.format.group_length(inputs)
        if missing := -inputs % length:
            matrix = paddle.concat([matrix, paddle.zeros([missing, outputs])])
        zeros = 2.0 ** (self.format.bits - 1) if self.format.symmetric else self.zero_points.unsqueeze(1)
        low, high = (end - zeros for end in self.format.code_range)
        groups = _Round.apply(matrix.reshape([-1, length, outputs]), self.log_scales.unsqueeze(1), low, high)
        rounded = groups.reshape([-1, outputs])
        return rounded[:inputs] if missing else rounded

    def frozen(self, matrix: np.ndarray) -> QuantizedWeight:
        grid = Grid(self.log_scales.exp().numpy(), self.zero_points.numpy().astype(np.uint8))
        codes = round_to_nearest(matrix, self.format, grid).codes
        return QuantizedWeight(codes, Grid(storable(grid.scales, self.format), grid.zeros), self.format)


class StaticRounder(paddle.nn.Layer):
    """Rounds an activation with one learned step: to uint8 about a zero point, or to int8."""

    def __init__(self, symmetric: bool) -> None:
        super().__init__()
        self.symmetric, self.log_step = symmetric, learned(self, np.zeros(1))
        self.register_buffer("zero_point", paddle.zeros([1]))

    def start_at(self, grid: ByteGrid) -> None:
        self.log_step.set_value(np.log([grid.step], dtype=np.float32))
        self.zero_point.set_value(np.array([grid.zero], np.float32))

    def grid(self) -> ByteGrid:
        return ByteGrid(float(self.log_step.exp()), int(self.zero_point))

    def forward(self, values: paddle.Tensor) -> paddle.Tensor:
        zero = float(self.zero_point)
        return _Round.apply(values, self.log_step, *((-_TOP, _TOP) if self.symmetric else (-zero, 255 - zero)))


def round_blocks(values: paddle.Tensor, layout: Layout) -> paddle.Tensor:
    """What `numerics.activations.round_activations` does for int8, on any device."""
    with paddle.no_grad():
        rows = values.reshape([-1, layout.inputs])
        if missing := -layout.inputs % layout.block:
            rows = paddle.concat([rows, paddle.zeros([len(rows), missing])], 1)
        blocks = rows.reshape([-1, layout.block])
        pairs = blocks[:, 0::2] + blocks[:, 1::2]
        peaks = paddle.maximum(blocks.abs().max(1, keepdim=True), pairs.abs().max(1, keepdim=True))
        steps = peaks.clip(2.0**-120) / _TOP
        rounded = ((blocks / steps).round_() * steps).reshape(rows.shape)[:, : layout.inputs]
        change = rounded.reshape(values.shape) - values
    return values + change
