"""Makes a float layer compute what its quantized form will. It stays the same object, with its hooks and names."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle.nn import Layer

from ..kernels.layout import PackedLayout
from ..numerics.spec import LayerSpec
from ..numerics.weight import Grid
from .accelerated import rotate_inputs, rotate_weight
from .convolution import ActivationGrids, WithParameters, as_matrix, as_weight, folded_terms
from .fake_quant import StaticRounder, WeightRounder, round_blocks
from .surgery import override

_ATTRIBUTE = "_fake_quantization"
FROZEN_ROUNDER = "frozen_rounder"  # it keeps the calibrated grid of a weight that is not learned
WIRES_BUFFER = "quantization_wires"
_ROUNDERS = ("weight_rounder", "input_rounder", "output_rounder", FROZEN_ROUNDER)


@dataclass
class _FakeQuantization:
    """A convolution does the work of the batch `norm` after it, and rounds to the grid of the layer that reads it."""

    spec: LayerSpec
    norm: Layer | None = None
    reader: Layer | None = None


def _fake_quantization(layer: Layer) -> _FakeQuantization:
    return vars(layer)[_ATTRIBUTE]


def make_trainable(layer: Layer, spec: LayerSpec, grid: Grid | None) -> None:
    """Without a `grid`, the weight is taken to be rounded already, and is not learned."""
    vars(layer)[_ATTRIBUTE] = _FakeQuantization(spec)
    is_convolution = spec.kind == "convolution"
    if grid is not None:
        layer.weight_rounder = WeightRounder(grid, spec.format)
    if spec.activations == "static":
        layer.input_rounder = StaticRounder(symmetric=not is_convolution)
        if is_convolution:
            layer.output_rounder = StaticRounder(symmetric=False)
    override(layer, "forward", _convolution_forward if is_convolution else _linear_forward)


def freeze_grid(layer: Layer, spec: LayerSpec, grid: Grid) -> None:
    rounder = layer.add_sublayer(FROZEN_ROUNDER, WeightRounder(grid, spec.format))
    rounder.log_scales.stop_gradient = True


def is_training_state(tensor_name: str) -> bool:
    """Whether a state dict has this tensor only while its model is being trained."""
    *owners, name = tensor_name.split(".")
    return name == WIRES_BUFFER or not set(owners).isdisjoint(_ROUNDERS)


def remove_rounders(model: Layer) -> None:
    for layer in model.sublayers(include_self=True):
        vars(layer).pop(_ATTRIBUTE, None)
        for name in _ROUNDERS:
            if isinstance(layer._sub_layers.get(name), WeightRounder | StaticRounder):
                del layer._sub_layers[name]


def connect(convolution: Layer, norm: Layer | None, reader: Layer | None) -> None:
    """The convolution takes over the norm's work, on frozen statistics, and rounds to its reader's grid."""
    fake = _fake_quantization(convolution)
    fake.norm = norm
    fake.reader = reader
    if norm is not None:
        override(norm, "forward", _unchanged)


def activation_grids(convolution: Layer) -> ActivationGrids:
    return ActivationGrids(convolution.input_rounder.grid(), _output_rounder(convolution).grid())


def _unchanged(layer: Layer, input: paddle.Tensor) -> paddle.Tensor:
    return input


def _output_rounder(convolution: Layer) -> StaticRounder:
    reader = _fake_quantization(convolution).reader
    return convolution.output_rounder if reader is None else reader.input_rounder


def _linear_forward(layer: Layer, input: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    spec = _fake_quantization(layer).spec
    if spec.rotated:
        input = rotate_inputs(input)
    if spec.activations == "static":
        input = layer.input_rounder(input)
    elif spec.activations == "int8":
        input = round_blocks(input, PackedLayout(spec.inputs, spec.outputs, spec.format))
    if "weight_rounder" not in layer._sub_layers:
        return type(layer).forward(layer, input, *args, **kwargs)
    weight = rotate_weight(layer.weight) if spec.rotated else layer.weight
    return paddle.nn.functional.linear(input, layer.weight_rounder(weight), layer.bias)


def _convolution_forward(layer: Layer, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    fake = _fake_quantization(layer)
    is_static = fake.spec.activations == "static"
    sum_steps = None
    if is_static:
        x = layer.input_rounder(x)
        sum_steps = (layer.input_rounder.log_step.exp() * layer.weight_rounder.log_scales.exp()[0]).detach()
    factor, bias = folded_terms(layer, fake.norm, sum_steps)
    weight = as_weight(layer, layer.weight_rounder(as_matrix(layer, layer.weight)) * factor)
    y = WithParameters(layer, weight, bias)(x, *args, **kwargs)
    if not is_static:
        return y
    if fake.reader is not None and paddle.distributed.is_initialized():
        y = y + 0 * layer.output_rounder.log_step  # DataParallel waits for every parameter's gradient
    return _output_rounder(layer)(y)
