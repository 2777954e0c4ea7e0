"""Fake quantization: rounding in float that computes what the integer kernels do, and that gradients pass through."""

from typing import Any, TypeAlias

import numpy as np
import paddle
from paddle.autograd import PyLayer

from ..kernels.layout import PackedLayout
from ..numerics.activations import ByteGrid
from ..numerics.rounding import round_to_nearest, storable
from ..numerics.weight import Grid, QuantizedWeight, WeightFormat

Bound: TypeAlias = float | paddle.Tensor

_LARGEST_CODE = 127.0


def round_to_step(
    values: paddle.Tensor, step: paddle.Tensor, low: Bound, high: Bound, for_onnx: bool = False
) -> paddle.Tensor:
    """The nearest multiple of `step` from `low` to `high` steps. Every fake quantizer rounds here.

    A Paddle program multiplies by 1 / step. With oneDNN, Paddle Inference lets `divide` and `reciprocal` overwrite
    their first operand even while another operator, such as a residual sum, has yet to read it.
    """
    divides = for_onnx or paddle.in_dynamic_mode()
    nearest = paddle.round(values / step if divides else values * (paddle.ones([1]) / step))
    if isinstance(low, float):
        return paddle.clip(nearest, low, high) * step
    return paddle.minimum(paddle.maximum(nearest, low), high) * step


class _LearnedRounding(PyLayer):
    """Gradients pass to the values that were not clipped, and to the step's logarithm.

    This is learned step size quantization (Esser et al., 2020).
    """

    @staticmethod
    def forward(context: Any, values: paddle.Tensor, log_step: paddle.Tensor, low: Bound, high: Bound) -> paddle.Tensor:
        step = log_step.exp()
        rounded = round_to_step(values, step, low, high)
        is_clipped = rounded != paddle.round(values / step) * step
        inside = 1 - is_clipped.astype(values.dtype)
        context.save_for_backward(inside, rounded - values * inside)
        # The axes over which the step was broadcast, counted from the end.
        context.shared_axes = [axis for axis in range(-values.ndim, 0) if -axis > step.ndim or step.shape[axis] == 1]
        context.step_shape = step.shape
        context.wants_values = not values.stop_gradient
        context.wants_step = not log_step.stop_gradient
        context.has_tensor_bounds = not isinstance(low, float)
        return rounded

    @staticmethod
    def backward(context: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        inside, error = context.saved_tensor()
        to_values = gradient * inside if context.wants_values else None
        to_step = None
        if context.wants_step:
            to_step = gradient * error
            if context.shared_axes:
                to_step = to_step.sum(context.shared_axes)
            to_step = to_step.reshape(context.step_shape)
        if context.has_tensor_bounds:
            return to_values, to_step, None, None
        return to_values, to_step


def _parameter(layer: paddle.nn.Layer, values: np.ndarray) -> paddle.Tensor:
    parameter = layer.create_parameter(list(values.shape), dtype="float32")
    parameter.set_value(values.astype(np.float32))
    return parameter


def is_learned_scale(parameter_name: str) -> bool:
    return parameter_name.endswith((".log_scales", ".log_step"))


class WeightRounder(paddle.nn.Layer):
    """Rounds a matrix [inputs, outputs]. Its scales are learned as logarithms, which any learning rate suits."""

    def __init__(self, grid: Grid, format: WeightFormat) -> None:
        super().__init__()
        self.format = format
        self.log_scales = _parameter(self, np.log(np.maximum(grid.scales, 1e-30)))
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
        groups = _LearnedRounding.apply(groups, self.log_scales.unsqueeze(1), lowest_code - zeros, highest_code - zeros)
        rounded = groups.reshape([-1, outputs])
        return rounded[:inputs] if missing else rounded

    def frozen(self, matrix: np.ndarray) -> QuantizedWeight:
        """The codes that `forward` rounds this matrix to, with scales that can be stored."""
        grid = Grid(self.log_scales.exp().numpy(), self.zero_points.numpy().astype(np.uint8))
        codes = round_to_nearest(matrix, self.format, grid).codes
        return QuantizedWeight(codes, Grid(storable(grid.scales, self.format), grid.zeros), self.format)


class StaticRounder(paddle.nn.Layer):
    """Rounds an activation with one learned step: to int8 if `symmetric`, else to uint8 about a zero point."""

    def __init__(self, symmetric: bool) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.log_step = _parameter(self, np.zeros(1))
        self.register_buffer("zero_point", paddle.zeros([1]))

    def start_at(self, grid: ByteGrid) -> None:
        self.log_step.set_value(np.log([grid.step], dtype=np.float32))
        self.zero_point.set_value(np.array([grid.zero], np.float32))

    def grid(self) -> ByteGrid:
        return ByteGrid(float(self.log_step.exp()), int(self.zero_point))

    def forward(self, values: paddle.Tensor) -> paddle.Tensor:
        if self.symmetric:
            return _LearnedRounding.apply(values, self.log_step, -_LARGEST_CODE, _LARGEST_CODE)
        zero = float(self.zero_point)
        return _LearnedRounding.apply(values, self.log_step, -zero, 255 - zero)


def round_blocks(values: paddle.Tensor, layout: PackedLayout) -> paddle.Tensor:
    """What `numerics.activations.round_activations` does for int8, on any device."""
    with paddle.no_grad():
        rows = values.reshape([-1, layout.inputs])
        missing = -layout.inputs % layout.block
        if missing:
            rows = paddle.concat([rows, paddle.zeros([len(rows), missing])], 1)
        blocks = rows.reshape([-1, layout.block])
        pair_sums = blocks[:, 0::2] + blocks[:, 1::2]
        peaks = paddle.maximum(blocks.abs().max(1, keepdim=True), pair_sums.abs().max(1, keepdim=True))
        steps = peaks.clip(2.0**-120) / _LARGEST_CODE
        rounded = round_to_step(blocks, steps, -_LARGEST_CODE, _LARGEST_CODE).reshape(rows.shape)[:, : layout.inputs]
        change = rounded.reshape(values.shape) - values
    return values + change
