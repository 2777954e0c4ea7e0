"""Adds fake quantization to a float layer for QAT. The layer stays the same object, with its hooks and names."""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle.nn import Layer

from ..kernels.layout import PackedLayout
from ..numerics.schemes import LayerSpec
from ..numerics.weight import Grid
from .accelerated import rotate_inputs
from .convolution import ActivationGrids, LayerProxy, fold_batch_norm, kernel_to_matrix, matrix_to_kernel
from .fake_quant import ActivationFakeQuant, WeightFakeQuant, fake_quantize_blocks
from .surgery import override

_ATTRIBUTE = "_fake_quantization"
# Users' state dicts hold the names below, so they must not change. A "rounder" is a fake quantizer.
FROZEN_QUANTIZER = "frozen_rounder"  # it keeps the calibrated grid of a weight that is not learned
CONV_FUSIONS = "quantization_wires"  # the model's buffer that records the conv fusions
_QUANTIZERS = ("weight_rounder", "input_rounder", "output_rounder", FROZEN_QUANTIZER)


@dataclass
class _LayerSetup:
    """How a layer is fake-quantized.

    A convolution may fold in a batch `norm`, and quantize its output with the input scale of the next convolution, its
    `reader`.
    """

    spec: LayerSpec
    norm: Layer | None = None
    reader: Layer | None = None


def add_fake_quantization(layer: Layer, spec: LayerSpec, grid: Grid | None) -> None:
    """Makes the layer compute what its quantized form will.

    `grid` has the weight's initial scales and zero points. If it is None, the weight is taken to be rounded already,
    and gets no fake quantizer.
    """
    vars(layer)[_ATTRIBUTE] = _LayerSetup(spec)
    is_convolution = spec.kind == "convolution"
    if grid is not None:
        layer.weight_rounder = WeightFakeQuant(grid, spec.format)
    if spec.activations == "static":
        layer.input_rounder = ActivationFakeQuant(symmetric=not is_convolution)
        if is_convolution:
            layer.output_rounder = ActivationFakeQuant(symmetric=False)
    override(layer, "forward", _convolution_forward if is_convolution else _linear_forward)


def freeze_grid(layer: Layer, spec: LayerSpec, grid: Grid) -> None:
    """Stores the calibrated scales and zero points of an untrained weight in its layer, and so in the state dict."""
    quantizer = layer.add_sublayer(FROZEN_QUANTIZER, WeightFakeQuant(grid, spec.format))
    quantizer.log_scales.stop_gradient = True


def is_training_state(tensor_name: str) -> bool:
    """Returns whether a state dict has this tensor only while its model is being trained."""
    *owners, name = tensor_name.split(".")
    return name == CONV_FUSIONS or not set(owners).isdisjoint(_QUANTIZERS)


def remove_fake_quantization(model: Layer) -> None:
    for layer in model.sublayers(include_self=True):
        vars(layer).pop(_ATTRIBUTE, None)
        for name in _QUANTIZERS:
            if isinstance(layer._sub_layers.get(name), WeightFakeQuant | ActivationFakeQuant):
                del layer._sub_layers[name]


def fuse_convolution(convolution: Layer, norm: Layer | None, reader: Layer | None) -> None:
    """Folds the batch norm into the convolution, with frozen statistics.

    If a `reader`, the next convolution, is given, the output is quantized with that reader's input scale.
    """
    setup = vars(convolution)[_ATTRIBUTE]
    setup.norm = norm
    setup.reader = reader
    if norm is not None:
        override(norm, "forward", _identity_forward)


def activation_grids(convolution: Layer) -> ActivationGrids:
    """Returns the scales and zero points that a convolution has learned for its input and output."""
    return ActivationGrids(convolution.input_rounder.grid(), _output_quantizer(convolution).grid())


def _identity_forward(layer: Layer, input: paddle.Tensor) -> paddle.Tensor:
    return input


def _output_quantizer(convolution: Layer) -> ActivationFakeQuant:
    reader = vars(convolution)[_ATTRIBUTE].reader
    return convolution.output_rounder if reader is None else reader.input_rounder


def _linear_forward(layer: Layer, input: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """Replaces the `forward` of a linear layer, with fake quantization of its input and weight as its spec asks."""
    spec = vars(layer)[_ATTRIBUTE].spec
    if spec.rotated:
        input = rotate_inputs(input)
    if spec.activations == "static":
        input = layer.input_rounder(input)
    elif spec.activations == "int8":
        input = fake_quantize_blocks(input, PackedLayout(spec.inputs, spec.outputs, spec.format))
    if "weight_rounder" not in layer._sub_layers:
        return type(layer).forward(layer, input, *args, **kwargs)
    weight = rotate_inputs(layer.weight.T).T if spec.rotated else layer.weight
    return paddle.nn.functional.linear(input, layer.weight_rounder(weight), layer.bias)


def _convolution_forward(layer: Layer, x: paddle.Tensor, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """Replaces the `forward` of a convolution, with fake quantization and its batch norm folded in."""
    setup = vars(layer)[_ATTRIBUTE]
    is_static = setup.spec.activations == "static"
    accumulator_scales = None
    if is_static:
        x = layer.input_rounder(x)
        accumulator_scales = (layer.input_rounder.log_step.exp() * layer.weight_rounder.log_scales.exp()[0]).detach()
    factor, bias = fold_batch_norm(layer, setup.norm, accumulator_scales)
    weight = matrix_to_kernel(layer, layer.weight_rounder(kernel_to_matrix(layer, layer.weight)) * factor)
    y = LayerProxy(layer, weight, bias)(x, *args, **kwargs)
    if not is_static:
        return y
    if setup.reader is not None and paddle.distributed.is_initialized():
        y = y + 0 * layer.output_rounder.log_step  # DataParallel waits for every parameter's gradient
    return _output_quantizer(layer)(y)
