"""Prepares a model for quantization-aware training in any loop, and converts it afterwards."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.moments import Moments
from ...checkpoints import encoding
from ...checkpoints.assemble import input_step, reader_of
from ...checkpoints.float_model import FloatModel
from ...errors import QuantizationError
from ...nn import trainable
from ...nn.convolution import is_convolution, matrix_to_weight
from ...nn.copying import copy_of
from ...nn.fake_quant import ActivationFakeQuant, is_learned_scale
from ...nn.state import state_of
from ...nn.surgery import evaluating, has_override, overridden, override, replacing_forward
from ...nn.tensors import move
from ...numerics.activations import ByteGrid
from ...numerics.rotation import unrotate_weight
from ...recipe import Recipe, as_recipe, recipe_of_call
from ...runtime.devices import solving_on
from ...runtime.disks import scratch_folder
from ...runtime.threads import compute_context
from ..data import Purpose, read_samples
from ..dynamic.adapter import adapter_of
from ..dynamic.building import build_on_current_device
from ..dynamic.in_memory import InMemoryBackend
from ..dynamic.plan import warn_of_float_layers
from ..dynamic.runner import BatchReader, call
from ..dynamic.solve import uses_asymmetric_calibration
from ..dynamic.source import LiveModel, float32_model
from ..dynamic.text_runner import TextRunner
from .distillation import forward_with_distillation
from .preparation import SYMMETRIC_ZERO, Preparation, plan_for_training, preparation_of, trainable_recipe

GradientFinder = Callable[[Collection[str]], Mapping[str, Moments]]  # by the names of the layers


def prepare_qat(
    model: Layer,
    scheme: str | Mapping[str, Any] | Recipe = "w8a8",
    calib: Any = None,
    *,
    tokenizer: Any = None,
    distill: bool = False,
    inplace: bool = False,
    **options: Any,
) -> Layer:
    """Returns the model in training mode, computing what its quantized form will. Make the optimizer afterwards.

    Args:
        model: Any dynamic model.
        scheme: The name of a scheme, or a whole recipe as a dict or a `Recipe`. It may have no budget.
        calib: Data as `quantize` takes it, to start from calibrated scales. Without it, training starts from the
            weights' ranges and the first batch.
        tokenizer: The model's own, if `calib` holds text.
        distill: In training mode the model then returns (loss, output), the loss being its distance from float.
        inplace: Changes `model` itself, which saves a copy of it.
        **options: Further fields of `Recipe`.
    """
    recipe = recipe_of_call(scheme, calib, options)
    model = float32_model(model, inplace)
    if "weight" in model._parameters and not model._sub_layers:
        model = paddle.nn.Sequential(model)  # the model and each of its layers get a `forward` of their own
    teacher = copy_of(model) if distill else None
    has_convolutions = not adapter_of(model).keeps_convolutions and any(map(is_convolution, model.sublayers()))
    preparation = prepare(model, trainable_recipe(recipe, static=has_convolutions), tokenizer)
    preparation.teacher = teacher
    state_of(model).keep_tokenizer(tokenizer)
    for name, parameter in model.named_parameters():
        if is_learned_scale(name):
            parameter.name = name  # the same in the run that resumes this one
    warn_of_float_layers(preparation.manifest)
    override(model, "forward", _training_forward)
    model.train()
    return model


def prepare(model: Layer, recipe: Recipe, tokenizer: Any, find_gradients: GradientFinder | None = None) -> Preparation:
    """Adds fake quantization to the model in place, and calibrates it if the recipe has data.

    With `find_gradients`, a start with asymmetric calibration weighs each layer's error by its effect on the output.
    """
    FloatModel.live(model).fingerprint()  # refuses a diverged model
    names_a_solver = recipe.algorithm not in ("auto", "rtn")
    uses_data = recipe.calib is not None and (recipe.algorithm == "auto" or recipe.static_activations)
    if isinstance(adapter_of(model).runner(), TextRunner) and (names_a_solver or uses_data):
        preparation = _start_from_solution(model, recipe, tokenizer, find_gradients)
    elif names_a_solver:
        raise QuantizationError("Only a text model starts from another algorithm than rtn. Leave it out.")
    else:
        recipe = as_recipe(recipe, algorithm="rtn")
        preparation = Preparation(model, recipe, plan_for_training(model, recipe))
        preparation.make_trainable()

    preparation.create_fusion_table()
    needs_data = preparation.wires is None and (preparation.static or preparation.convolutions)
    if not needs_data:
        preparation.store_fusions()
    elif recipe.calib is not None:
        batches = read_samples(BatchReader(recipe), Purpose.CALIBRATION, recipe.calib_samples)
        _calibrate(preparation, [partial(call, model, batch.inputs) for batch in batches])
    return preparation


def _start_from_solution(
    model: Layer, recipe: Recipe, tokenizer: Any, find_gradients: GradientFinder | None
) -> Preparation:
    """Quantizes a text model as `quantize` would, and makes that solution the start of training."""
    device = paddle.get_device()
    move(model, "cpu")
    with evaluating(model), compute_context(), solving_on(device), scratch_folder() as scratch:
        backend = InMemoryBackend(LiveModel(model, tokenizer), recipe, scratch)
        planned = plan_for_training(model, recipe)
        if find_gradients is not None and uses_asymmetric_calibration(recipe, planned):
            backend.gradients = find_gradients([name for name, spec in planned.layers.items() if spec.format.bits < 8])
        contents = backend.run()
    move(model, device)
    preparation = Preparation(model, recipe, contents.manifest)
    preparation.wires = {}

    # The solution gives the weights, the scales, and whatever its scale search folded elsewhere.
    read = reader_of(model, contents.tensors)
    grids = {}
    for name, spec in contents.manifest.layers.items():
        if not spec.tied_to:
            layer = preparation.layer(name)
            weight = encoding.decode(name, spec, read)
            values = unrotate_weight(weight.dequantize()) if spec.rotated else weight.dequantize()
            layer.weight.set_value(matrix_to_weight(layer, spec, values))
            grids[name] = weight.grid
    for name, tensor in model.state_dict().items():
        is_float = name in contents.tensors and name + encoding.SCALES not in contents.tensors
        if is_float and tensor.dtype == paddle.float32:
            tensor.set_value(np.array(read(name), np.float32))
    preparation.make_trainable(grids)
    for name in preparation.static:
        scale = input_step(name, contents.manifest.layers[name], read)
        preparation.layer(name).input_rounder.start_at(ByteGrid(scale, SYMMETRIC_ZERO))
    return preparation


def _calibrate(preparation: Preparation, runs: Sequence[Callable[[], object]]) -> None:
    """Finds the conv fusions and the static scales, with fake quantization off. Every rank takes the first rank's."""
    model = preparation.model
    faked = [layer for layer in model.sublayers(include_self=True) if has_override(layer, "forward")]
    with replacing_forward({layer: overridden(layer, "forward") for layer in faked}), evaluating(model):
        preparation.watch()
        try:
            preparation.find_wires(runs[0])
            for run in runs:
                run()
            preparation.start_from_ranges()
        finally:
            if preparation.ranges:
                preparation.ranges.close()

    preparation.store_fusions()
    if paddle.distributed.is_initialized():
        paddle.distributed.broadcast(model._buffers[trainable.CONV_FUSIONS], 0)
        for layer in model.sublayers():
            if isinstance(layer, ActivationFakeQuant):
                paddle.distributed.broadcast(layer.log_step, 0)
                paddle.distributed.broadcast(layer.zero_point, 0)
    preparation.wires = None
    preparation.restore_fusions()


def _training_forward(model: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces a prepared model's `forward`. It calibrates on the first batch if need be, and adds distillation."""
    preparation = preparation_of(model)
    run = partial(overridden(model, "forward"), *args, **kwargs)
    if not preparation.restore_fusions():
        _calibrate(preparation, [run])
    if preparation.teacher is not None and model.training:
        return forward_with_distillation(model, preparation.teacher, args, kwargs)
    return run()


def convert_layer(model: Layer) -> Layer:
    """Converts a model that was trained, or calibrated by hooks, to integer weights, on the current device."""
    preparation = preparation_of(model)
    if not preparation.is_trainable:
        preparation.start_from_ranges()
        preparation.apply_fusions()
    elif not preparation.restore_fusions() and preparation.static:
        raise QuantizationError("No data has run through the model, so it has no scales. Train it first.")
    move(preparation.model, "cpu")
    return build_on_current_device(preparation.convert)
