"""Prepares a model for quantization-aware training in any loop."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from ...checkpoints import encoding
from ...checkpoints.source import float32_model, live_source
from ...errors import QuantizationError
from ...nn.convolution import is_convolution
from ...nn.fake import StaticRounder
from ...nn.family import is_paddlenlp
from ...nn.install import override
from ...nn.surgery import evaluating
from ...nn.tensors import move
from ...nn.wiring import Wire
from ...numerics.activations import ByteGrid
from ...recipe import Recipe, as_recipe, recipe_of_call
from ..plan import plan, warn_of_float_layers
from .distillation import with_distillation
from .state import Quantizing


def _start_from_ptq(model: paddle.nn.Layer, recipe: Recipe, tokenizer: Any) -> Quantizing:
    """The calibrated solution gives the weights, the scales, and whatever its scale search folded elsewhere."""
    from ..devices import solving_on
    from ..job import Job
    from ..parts import Parts
    from ..ranks import Ranks
    from ..resources import computing

    device = paddle.get_device()
    move(model, "cpu")
    with evaluating(model), computing(), solving_on(device):
        job = Job(live_source(model), recipe, tokenizer)
        tensors = job.run(Parts(), lambda: model, Ranks())[0].tensors
    move(model, device)

    def read(name: str) -> np.ndarray:
        return tensors[name].read()

    state, grids = Quantizing(model, recipe, job.manifest), {}
    for name, spec in job.manifest.layers.items():
        if spec.kind == "linear" and not spec.tied_to:
            weight = encoding.decode(name, spec, read)
            state.layer(name).weight.set_value(np.ascontiguousarray(weight.dequantize()))
            grids[name] = weight.grid
    for name, tensor in model.state_dict().items():
        if name in tensors and name + encoding.SCALES not in tensors and tensor.dtype == paddle.float32:
            tensor.set_value(np.array(read(name), np.float32))
    state.make_trainable(grids)
    for name in state.static:
        state.layer(name).input_rounder.start_at(ByteGrid(float(read(encoding.input_step_name(name))[0]), 128))
    state.wires = {}
    return state


def _store_wires(state: Quantizing) -> None:
    """In the state dict, so that a checkpoint resumes and converts as it was trained. The last row marks them found."""
    wires = [(state.wires or {}).get(name, Wire()) for name in state.convolutions]
    rows = [
        [
            -1 if name is None else names.index(name)
            for name, names in ((x.norm, state.norms), (x.reader, state.convolutions))
        ]
        for x in wires
    ]
    state.model.quantization_wires.set_value(np.array([*rows, [1, 1]], np.float32))


def restore_wires(state: Quantizing) -> bool:
    """False if the model has seen neither data nor a checkpoint."""
    *rows, found = state.model.quantization_wires.numpy().astype(int)
    if found[0]:
        pairs = (([*state.norms, None][norm], [*state.convolutions, None][reader]) for norm, reader in rows)
        wires = {name: Wire(*pair) for name, pair in zip(state.convolutions, pairs, strict=True)}
        if wires != state.wires:
            state.wires = wires
            state.connect()
    return bool(found[0])


def _calibrate(state: Quantizing, runs: Sequence[Any]) -> None:
    """On the float arithmetic. Every rank takes the first rank's ranges."""
    layers = [layer for layer in state.model.sublayers() if "forward" in vars(layer)]
    forwards, state.is_busy = [vars(layer).pop("forward") for layer in layers], True
    try:
        state.watch()
        state.find_wires(runs[0])
        with evaluating(state.model):
            for run in runs:
                run()
        state.start_from_ranges()
    finally:
        state.is_busy = False
        if state.ranges:
            state.ranges.close()
        for layer, forward in zip(layers, forwards, strict=True):
            vars(layer)["forward"] = forward
    _store_wires(state)
    if paddle.distributed.is_initialized():
        rounders = [layer for layer in state.model.sublayers() if isinstance(layer, StaticRounder)]
        for tensor in (
            state.model.quantization_wires,
            *(x for each in rounders for x in (each.log_step, each.zero_point)),
        ):
            paddle.distributed.broadcast(tensor, 0)
    state.wires = None
    restore_wires(state)


def _training(model: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    state, run = model._quantizing, partial(type(model).forward, model, *args, **kwargs)
    if state.is_busy:
        return run()
    if not restore_wires(state):
        _calibrate(state, [run])
    return with_distillation(model, state.teacher, args, kwargs) if state.teacher and model.training else run()


def prepare(model: paddle.nn.Layer, recipe: Recipe, tokenizer: Any) -> Quantizing:
    from ..any_model import call
    from ..data import batches_of

    live_source(model).fingerprint()  # refuses a diverged model
    solves = recipe.algorithm != "rtn" and (recipe.algorithm != "auto" or recipe.calib is not None)
    if is_paddlenlp(model) and (solves or (recipe.static_activations and recipe.calib is not None)):
        state = _start_from_ptq(model, recipe, tokenizer)
    elif recipe.algorithm not in ("auto", "rtn"):
        raise QuantizationError("Only a PaddleNLP model starts from another algorithm than rtn. Leave it out.")
    else:
        recipe = as_recipe(recipe, algorithm="rtn")
        state = Quantizing(model, recipe, plan(model, recipe, convolutions=True))
        state.make_trainable({})
    model.register_buffer("quantization_wires", paddle.zeros([len(state.convolutions) + 1, 2]))
    if state.wires is not None or not (state.static or state.convolutions):
        _store_wires(state)
    elif recipe.calib is not None:
        _calibrate(
            state, [partial(call, model, x) for x in batches_of(recipe.calib, recipe.calib_samples, "calibration")]
        )
    return state


def prepare_qat(
    model: paddle.nn.Layer,
    scheme: str | Mapping[str, Any] | Recipe = "w8a8",
    calib: Any = None,
    *,
    tokenizer: Any = None,
    distill: bool = False,
    inplace: bool = False,
    **options: Any,
) -> paddle.nn.Layer:
    """Returns the model in training mode, computing what its quantized form will. Make the optimizer afterwards.

    With `calib` it starts from calibrated scales; without, from the weights' ranges and the first batch. With
    `distill` it returns (loss, output) in training mode, the loss being its distance from the float model.
    """
    from .ptq import trainable_recipe

    recipe = recipe_of_call(scheme, calib, options)
    model = float32_model(model, inplace)
    if "weight" in model._parameters and not model._sub_layers:
        model = paddle.nn.Sequential(model)  # the model and each of its layers get a `forward` of their own
    teacher = copy.deepcopy(model) if distill else None
    recipe = trainable_recipe(recipe, static=not is_paddlenlp(model) and any(map(is_convolution, model.sublayers())))
    if tokenizer is not None:
        from ...checkpoints.tokenizer import Tokenizer

        tokenizer = Tokenizer(host=tokenizer)
    state = prepare(model, recipe, tokenizer)
    state.teacher = teacher
    for name, parameter in model.named_parameters():
        if ".log_s" in name:
            parameter.name = name  # the same in the run that resumes this one
    warn_of_float_layers(state.manifest)
    override(model, "forward", _training)
    model.train()
    return model
