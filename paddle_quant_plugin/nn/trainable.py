"""Makes a float layer compute what its quantized form will. It stays the same object, with its hooks and names."""

from typing import Any

import numpy as np
import paddle

from ..kernels.layout import Layout
from ..numerics.spec import LayerSpec
from ..numerics.weight import Grid, WeightFormat
from .convolution import QuantizedConvolution, Rounding, WithParameters, as_matrix, as_weight
from .fake import StaticRounder, WeightRounder, round_blocks
from .install import override
from .wiring import norm_terms


def make_matrix_trainable(layer: paddle.nn.Layer, spec: LayerSpec, grid: Grid | None) -> None:
    """Without a grid, the weight is taken to be on its grid already."""
    layer._spec = spec
    if grid is not None:
        layer.weight_rounder = WeightRounder(grid, spec.format)
    if spec.activations == "static":
        layer.input_rounder = StaticRounder(symmetric=True)
    override(layer, "forward", _matrix_forward)


def _matrix_forward(layer: paddle.nn.Layer, input: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    spec, parts = layer._spec, layer._sub_layers
    if spec.activations == "static":
        input = parts["input_rounder"](input)
    elif spec.activations == "int8":
        input = round_blocks(input, Layout(spec.inputs, spec.outputs, spec.format))
    if "weight_rounder" not in parts:
        return type(layer).forward(layer, input, *args, **kwargs)
    return paddle.nn.functional.linear(input, parts["weight_rounder"](layer.weight), layer.bias)


def make_convolution_trainable(layer: paddle.nn.Layer, grid: Grid, format: WeightFormat, rounds_input: bool) -> None:
    layer.weight_rounder = WeightRounder(grid, format)
    if rounds_input:
        layer.input_rounder, layer.output_rounder = StaticRounder(symmetric=False), StaticRounder(symmetric=False)
    connect(layer, None, None)
    override(layer, "forward", _convolution_forward)


def connect(convolution: paddle.nn.Layer, norm: paddle.nn.Layer | None, reader: paddle.nn.Layer | None) -> None:
    """The convolution takes over the norm's work, on frozen statistics, and rounds to its reader's grid."""
    vars(convolution).update(_norm=norm, _reader=reader)
    if norm is not None:
        override(norm, "forward", _unchanged)


def _unchanged(layer: paddle.nn.Layer, input: paddle.Tensor) -> paddle.Tensor:
    return input


def _output_rounder(layer: paddle.nn.Layer) -> StaticRounder:
    return layer.output_rounder if layer._reader is None else layer._reader.input_rounder


def _folded(layer: paddle.nn.Layer) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The factor and the bias of each output channel. An integer kernel adds its bias in whole steps of its sums."""
    zeros = paddle.zeros([layer._out_channels])
    factor, shift = (zeros + 1, zeros) if layer._norm is None else norm_terms(layer._norm)
    bias = shift if layer.bias is None else layer.bias * factor + shift
    if "input_rounder" not in layer._sub_layers:
        return factor, bias
    with paddle.no_grad():
        steps = (layer.input_rounder.log_step.exp() * layer.weight_rounder.log_scales.exp()[0] * factor.abs()).clip(
            1e-20
        )
        change = (bias / steps).round() * steps - bias
    return factor, bias + change


def _convolution_forward(layer: paddle.nn.Layer, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    rounds, (factor, bias) = "input_rounder" in layer._sub_layers, _folded(layer)
    weight = as_weight(layer, layer.weight_rounder(as_matrix(layer, layer.weight)) * factor)
    y = WithParameters(layer, weight, bias)(layer.input_rounder(x) if rounds else x, *args, **kwargs)
    if rounds and layer._reader is not None and paddle.distributed.is_initialized():
        y = y + 0 * layer.output_rounder.log_step  # DataParallel waits for every parameter's gradient
    return _output_rounder(layer)(y) if rounds else y


def frozen_convolution(layer: paddle.nn.Layer) -> QuantizedConvolution:
    weight = layer.weight_rounder.frozen(as_matrix(layer, layer.weight.numpy()))
    factor, bias = (each.numpy() for each in _folded(layer))  # a factor for each channel commutes with its rounding
    codes = ((weight.codes.astype(np.int16) - weight.grid.zeros) * np.sign(factor)).astype(np.int8)
    scales = layer.weight_rounder.log_scales.exp().numpy()[0] * np.abs(factor)
    frozen = QuantizedConvolution(layer, codes, scales, bias, weight.format)
    if "input_rounder" in layer._sub_layers:
        frozen.input_rounding = Rounding(layer.input_rounder.grid())
        frozen.output_rounding = Rounding(_output_rounder(layer).grid())
    return frozen
