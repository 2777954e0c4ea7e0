"""Prepares a model for quantization-aware training in any loop, or for calibration by hooks, and converts it.

A grid is a tensor's scales and zero points, and a `step` is a scale. A conv fusion names the batch norm that folds into
a convolution, and the convolution (its reader) that takes its output through a ReLU.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...calibration.ranges import LayerRanges, no_data_error
from ...calibration.solved_tensors import to_lazy_tensors
from ...checkpoints import encoding
from ...checkpoints.assemble import make_reader, read_input_scale
from ...checkpoints.encoding import encode_grids
from ...checkpoints.float_model import FloatModel
from ...checkpoints.lazy_tensors import QuantizedState
from ...errors import QuantizationError
from ...manifest import Manifest
from ...nn import trainable
from ...nn.conv_fusion import ConvFusion, find_conv_fusions, is_batch_norm
from ...nn.convolution import is_convolution, matrix_to_weight, weight_to_matrix
from ...nn.copying import copy_model
from ...nn.fake_quant import ActivationFakeQuant, is_learned_scale
from ...nn.state import ModelState, find_state, get_state
from ...nn.surgery import (
    evaluating,
    has_override,
    original_method,
    override,
    remove_overrides,
    replacing_forward,
    sublayer,
)
from ...nn.tensors import move
from ...numerics.activations import SYMMETRIC_ZERO, ByteGrid
from ...numerics.rotation import rotate_weight, unrotate_weight
from ...numerics.weight import Grid, QuantizedWeight, WeightFormat, min_max_grid, round_to_nearest
from ...recipe import Recipe, has_budget, make_recipe, make_recipe_from_arguments, needs_calibration, weight_scheme
from ...runtime.devices import solving_on
from ...runtime.staging import scratch_folder
from ...runtime.threads import compute_context
from ..data import Purpose, read_samples
from ..dynamic.adapter import get_adapter
from ..dynamic.building import build_model, build_on_current_device
from ..dynamic.in_memory import InMemoryBackend
from ..dynamic.plan import ConvolutionPolicy, plan_layers, warn_of_float_layers
from ..dynamic.runner import BatchReader, call_model
from ..dynamic.source import LiveModel, to_float32_model
from ..dynamic.text_runner import TextRunner
from .distillation import forward_with_distillation
from .held_out import HeldOutCheck

_FUSIONS_FOUND = [1, 1]  # the last row of the buffer of `create_fusion_table`, once the conv fusions are known


def trainable_recipe(recipe: Recipe, static: bool) -> Recipe:
    """Returns the recipe for training, and refuses the options that only `quantize` supports.

    If `static` is set, int8 activations get static scales.
    """
    scheme = weight_scheme(recipe)
    if not scheme or has_budget(recipe) or recipe.static_kv:
        raise QuantizationError(
            "This takes a weight scheme such as w8a8 or w4a16, and neither `auto`, a budget nor static KV scales."
        )
    return make_recipe(recipe, static_activations=True) if static and scheme.activations == "int8" else recipe


def _convolution_policy(recipe: Recipe) -> ConvolutionPolicy:
    """Gives convolutions the scheme's own bits, which `quantize` does only if it is asked by name."""
    scheme = weight_scheme(recipe)
    assert scheme
    return ConvolutionPolicy(scheme.weights.bits, static=scheme.activations == "int8")


def _untie_convolutions(manifest: Manifest) -> Manifest:
    """Returns a manifest in which convolutions that share a weight each have scales of their own."""
    layers = manifest.layers
    untied = {name: replace(spec, tied_to=None) for name, spec in layers.items() if spec.kind == "convolution"}
    return manifest.model_copy(update={"layers": layers | untied})


def plan_for_training(model: Layer, recipe: Recipe) -> Manifest:
    """Returns the manifest that gives each layer's format in training."""
    return _untie_convolutions(plan_layers(get_adapter(model), recipe, _convolution_policy(recipe)))


class Preparation:
    """The state of a model that is being calibrated or trained. It is attached to the model until `convert`.

    Attributes:
        static: The layers whose activations get static scales.
        conv_fusions: What is fused into each convolution, once data or a checkpoint has shown it.
        ranges: The observers of the activations, while the model is calibrated.
        teacher: The float model, if the training distills from it.
        held_out: Keeps the best state, if the training was given held-out data.
        first_grid: Gives a weight the grid that it starts on.
    """

    def __init__(self, model: Layer, recipe: Recipe, manifest: Manifest) -> None:
        self.model = model
        self.recipe = recipe
        self.manifest = manifest
        self.convolutions = [name for name, spec in manifest.layers.items() if spec.kind == "convolution"]
        self.static = [name for name, spec in manifest.layers.items() if spec.activations == "static"]
        self.norms = [name for name, layer in model.named_sublayers() if is_batch_norm(layer)]
        self.conv_fusions: dict[str, ConvFusion] | None = None
        self.ranges: LayerRanges | None = None
        self.teacher: Layer | None = None
        self.held_out: HeldOutCheck | None = None
        self.first_grid: Callable[[np.ndarray, WeightFormat], Grid] = min_max_grid
        self.is_trainable = False
        self._output_scales: dict[str, float] = {}
        ModelState(manifest, preparation=self).attach(model)

    def layer(self, name: str) -> Layer:
        return sublayer(self.model, name)

    def watch(self) -> None:
        """Starts to observe the activations that get static scales."""
        rotated = [self.layer(name) for name in self.static if self.manifest.layers[name].rotated]
        self.ranges = LayerRanges({name: self.layer(name) for name in self.static}, rotated)

    def trace_conv_fusions(self, run: Callable[[], Any]) -> None:
        """Finds the conv fusions by calling `run` a few times. The observers ignore those calls."""
        assert self.ranges
        self.ranges.is_paused = True
        try:
            with evaluating(self.model):
                self.conv_fusions = find_conv_fusions(self.model, run, self.convolutions) if self.convolutions else {}
        finally:
            self.ranges.is_paused = False
        self.ranges.measure_after_norms(self.conv_fusions, dict(self.model.named_sublayers()))

    def make_trainable(self, grids: Mapping[str, Grid] | None = None) -> None:
        """Adds fake quantization to each layer. A weight starts on its entry of `grids`, or on its `first_grid`."""
        for name, spec in self.manifest.layers.items():
            layer = self.layer(name)
            given = (grids or {}).get(spec.tied_to or name)
            grid = None
            if self._is_learned(name):
                grid = given or self.first_grid(self._matrix(name), spec.format)
            else:
                if given and not spec.tied_to:
                    trainable.freeze_grid(layer, spec, given)
                quantized = round_to_nearest(self._matrix(name), spec.format, given).dequantize()
                layer.weight.set_value(matrix_to_weight(layer, spec, quantized))
                layer.weight.stop_gradient = True
            if spec.kind != "embedding":
                trainable.add_fake_quantization(layer, spec, grid)
        self.is_trainable = True

    def _is_learned(self, name: str) -> bool:
        """Returns whether a weight is trained. Embeddings, heads and shared weights are quantized once, and frozen."""
        kind = self.manifest.layers[name].kind
        if kind != "linear":
            return kind == "convolution"
        layer = self.layer(name)
        others = (self.layer(each) for each in self.manifest.layers)
        return not any(other.weight is layer.weight and other is not layer for other in others)

    def _matrix(self, name: str) -> np.ndarray:
        """Returns a layer's current weight as the matrix that is quantized."""
        layer = self.layer(name)
        spec = self.manifest.layers[name]
        matrix = weight_to_matrix(layer, spec, layer.weight.numpy())
        return rotate_weight(matrix) if spec.rotated else matrix

    def start_from_ranges(self) -> None:
        """Ends the calibration, adds any missing fake quantization, and sets each static scale from its range."""
        ranges = self.ranges
        assert ranges
        missed = [name for name in self.static if not ranges.inputs[name].samples]
        if missed and missed == self.static:
            raise QuantizationError(
                "No data has run through the model, so it has no scales. Call it on calibration batches first."
            )
        if missed:
            raise no_data_error(missed[0])
        ranges.close()
        self.ranges = None
        if not self.is_trainable:
            self.make_trainable()

        observer = plugins.lookup("observers", self.recipe.observer)
        for name in self.static:
            layer = self.layer(name)
            if name in self.convolutions:
                grids = ranges.grids(name, observer)
                layer.input_rounder.start_at(grids.input)
                layer.output_rounder.start_at(grids.output)
            else:
                layer.input_rounder.start_at(ByteGrid(ranges.inputs[name].symmetric_step(observer), SYMMETRIC_ZERO))
                self._output_scales[name] = ranges.outputs[name].symmetric_step(observer)

    def apply_conv_fusions(self) -> None:
        """Makes each convolution's fake quantization include its batch norm and its ReLU."""
        for name, fusion in (self.conv_fusions or {}).items():
            norm = None if fusion.norm is None else self.layer(fusion.norm)
            reader = None if fusion.reader is None else self.layer(fusion.reader)
            trainable.fuse_convolution(self.layer(name), norm, reader)

    def create_fusion_table(self) -> None:
        """Adds the buffer that keeps the conv fusions in the state dict, so a checkpoint resumes as it was trained.

        A state dict holds only tensors. So each convolution has a row with the indices of its norm and its reader, or
        -1, and a last row says whether the fusions are known. Users' checkpoints hold this table, so its form is fixed.
        """
        self.model.register_buffer(trainable.CONV_FUSIONS, paddle.zeros([len(self.convolutions) + 1, 2]))

    def store_conv_fusions(self) -> None:
        """Writes the conv fusions into the model's fusion table, and marks them as known."""
        norms = [None, *self.norms]
        readers = [None, *self.convolutions]
        fusions = ((self.conv_fusions or {}).get(name, ConvFusion()) for name in self.convolutions)
        rows = [[norms.index(fusion.norm) - 1, readers.index(fusion.reader) - 1] for fusion in fusions]
        self.model._buffers[trainable.CONV_FUSIONS].set_value(np.array([*rows, _FUSIONS_FOUND], np.float32))

    def restore_conv_fusions(self) -> bool:
        """Applies the conv fusions of the model's fusion table.

        Returns False if they are not known yet, because the model has seen neither data nor a checkpoint.
        """
        *rows, last_row = self.model._buffers[trainable.CONV_FUSIONS].numpy().astype(int).tolist()
        if last_row != _FUSIONS_FOUND:
            return False
        norms = [*self.norms, None]
        readers = [*self.convolutions, None]
        stored = (ConvFusion(norms[norm], readers[reader]) for norm, reader in rows)
        fusions = dict(zip(self.convolutions, stored, strict=True))
        if fusions != self.conv_fusions:
            self.conv_fusions = fusions
            self.apply_conv_fusions()
        return True

    def _encode_layers(self) -> encoding.Tensors:
        """Returns the stored tensors of the quantized layers, with the scales that they have learned."""
        tensors: encoding.Tensors = {}
        for name, spec in self.manifest.layers.items():
            layer = self.layer(name)
            if spec.activations == "static" and spec.kind == "convolution":
                tensors |= encode_grids(name, trainable.activation_grids(layer))
            elif spec.activations == "static":
                tensors[encoding.input_scale_name(name)] = np.array([layer.input_rounder.grid().step], np.float32)
            if not spec.tied_to:
                quantizer = layer._sub_layers.get("weight_rounder") or layer._sub_layers.get(trainable.FROZEN_QUANTIZER)
                matrix = self._matrix(name)
                weight = round_to_nearest(matrix, spec.format) if quantizer is None else quantizer.quantize(matrix)
                tensors |= encoding.encode(name, spec, weight)
        return tensors

    def convert(self) -> Layer:
        """Removes the fake quantization, and returns the model with integer weights."""
        model = self.model
        for name, tensor in model.state_dict().items():
            if not np.isfinite(tensor.numpy()).all():
                raise QuantizationError(
                    f"The tensor {name} holds NaN or infinity. Go back to a checkpoint from before that."
                )
        quantized = self._encode_layers()
        fusions = self.conv_fusions or {}
        self.manifest.batch_norms = {name: fusion.norm for name, fusion in fusions.items() if fusion.norm}

        remove_overrides(model)
        trainable.remove_fake_quantization(model)
        model._buffers.pop(trainable.CONV_FUSIONS, None)
        tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()} | quantized
        tokenizer = get_state(model).tokenizer
        ModelState(self.manifest).attach(model)  # ends the preparation, also for a lone layer that is replaced
        model = build_model(model, QuantizedState(self.manifest, to_lazy_tensors(tensors)))
        get_state(model).keep_tokenizer(tokenizer)
        for name in self.manifest.layers.keys() - self.convolutions:
            sublayer(model, name).output_step = self._output_scales.get(name)
        return model


def get_preparation(model: Layer) -> Preparation:
    """Returns the preparation of a model, which may be wrapped in `DataParallel`. Refuses an unprepared model."""
    model = model._layers if isinstance(model, paddle.DataParallel) else model
    state = find_state(model) if isinstance(model, Layer) else None
    if not (state and state.preparation):
        raise QuantizationError("convert takes the model that prepare_qat or ImperativePTQ.quantize returned, once.")
    return state.preparation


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
        model: Any dynamic-graph (eager) model.
        scheme: The name of a scheme, or a whole recipe as a dict or a `Recipe`, without `max_drop` or `max_size`.
        calib: Data as `quantize` takes it, to start from what `quantize` gives. Without it, training starts from the
            weights' ranges and the first batch.
        tokenizer: The model's tokenizer, if `calib` or `eval` holds text.
        distill: In training mode the model then returns (loss, output), the loss being its distance from float.
        inplace: Changes `model` itself, which saves a copy of it.
        **options: Further fields of `Recipe`. With `eval`, which is held-out data, `convert` returns the state that has
            done best on it, be that the start.
    """
    recipe = make_recipe_from_arguments(scheme, calib, options)
    model = to_float32_model(model, inplace)
    if "weight" in model._parameters and not model._sub_layers:
        model = paddle.nn.Sequential(model)  # the model and its layer each need their own `forward`
    float_model = copy_model(model) if distill or recipe.eval is not None else None
    has_convolutions = not get_adapter(model).keeps_convolutions and any(map(is_convolution, model.sublayers()))
    preparation = prepare(model, trainable_recipe(recipe, static=has_convolutions), tokenizer)
    preparation.teacher = float_model if distill else None
    if float_model is not None and recipe.eval is not None:
        preparation.held_out = HeldOutCheck(model, float_model, recipe, tokenizer, distill)
        if preparation.restore_conv_fusions():  # or else it has no scales before the first batch
            preparation.held_out.check()
    get_state(model).keep_tokenizer(tokenizer)
    for name, parameter in model.named_parameters():
        if is_learned_scale(name):
            parameter.name = name  # optimizer checkpoints are keyed by this name, so it must survive a resume
    warn_of_float_layers(preparation.manifest)
    override(model, "forward", _training_forward)
    model.train()
    return model


def prepare(model: Layer, recipe: Recipe, tokenizer: Any) -> Preparation:
    """Adds fake quantization to the model in place. If the recipe has data, it starts as `quantize` would leave it."""
    FloatModel.live(model).fingerprint()  # refuses a diverged model
    is_text = isinstance(get_adapter(model).runner(), TextRunner)
    batches = []
    if recipe.calib is not None and not is_text:  # they are needed twice, and may come from a generator
        batches = [each.inputs for each in read_samples(BatchReader(recipe), Purpose.CALIBRATION, recipe.calib_samples)]
        recipe = make_recipe(recipe, calib=batches)

    solution = None
    if recipe.algorithm not in ("auto", "rtn") or (recipe.calib is not None and needs_calibration(recipe)):
        solution = _solve(model, recipe, tokenizer)
        preparation = Preparation(model, recipe, _untie_convolutions(solution.manifest))
        preparation.make_trainable({name: weight.grid for name, weight in _read_weights(model, solution)})
    else:
        recipe = make_recipe(recipe, algorithm="rtn")
        preparation = Preparation(model, recipe, plan_for_training(model, recipe))
        preparation.make_trainable()

    preparation.create_fusion_table()
    if not (preparation.static or preparation.convolutions) or (solution and is_text):
        preparation.store_conv_fusions()
    elif batches:
        _calibrate(preparation, [partial(call_model, model, batch) for batch in batches])
    if solution:
        _start_from_solution(preparation, solution)
    return preparation


def _solve(model: Layer, recipe: Recipe, tokenizer: Any) -> QuantizedState:
    """Returns what `quantize` makes of the model, which stays as it is."""
    device = paddle.get_device()
    move(model, "cpu")
    with evaluating(model), compute_context(), solving_on(device), scratch_folder() as scratch:
        backend = InMemoryBackend(LiveModel(model, tokenizer), recipe, scratch)
        backend.convolutions = _convolution_policy(recipe)
        solution = backend.run()
    move(model, device)
    return solution


def _read_weights(model: Layer, solution: QuantizedState) -> Iterator[tuple[str, QuantizedWeight]]:
    """Yields each quantized layer's name and weight."""
    read = make_reader(model, solution.tensors)
    for name, spec in solution.manifest.layers.items():
        owner = spec.tied_to or name
        yield name, encoding.decode(owner, solution.manifest.layers[owner], read)


def _start_from_solution(preparation: Preparation, solution: QuantizedState) -> None:
    """Sets the weights, the linear layers' static scales, and the tensors that AWQ or SmoothQuant changed."""
    model = preparation.model
    read = make_reader(model, solution.tensors)
    for name, weight in _read_weights(model, solution):
        spec = solution.manifest.layers[name]
        layer = preparation.layer(name)
        if not spec.tied_to:
            values = unrotate_weight(weight.dequantize()) if spec.rotated else weight.dequantize()
            layer.weight.set_value(matrix_to_weight(layer, spec, values))
        if spec.activations == "static" and spec.kind != "convolution":
            layer.input_rounder.start_at(ByteGrid(read_input_scale(name, spec, read), SYMMETRIC_ZERO))
    for name, tensor in model.state_dict().items():
        is_float = name in solution.tensors and name + encoding.SCALES not in solution.tensors
        if is_float and tensor.dtype == paddle.float32:
            tensor.set_value(np.array(read(name), np.float32))


def _calibrate(preparation: Preparation, runs: Sequence[Callable[[], object]]) -> None:
    """Finds the conv fusions and the static scales, with fake quantization off.

    Each of `runs` is one forward pass. In distributed training, every rank then takes the first rank's values.
    """
    model = preparation.model
    faked = [layer for layer in model.sublayers(include_self=True) if has_override(layer, "forward")]
    with replacing_forward({layer: original_method(layer, "forward") for layer in faked}), evaluating(model):
        preparation.watch()
        try:
            preparation.trace_conv_fusions(runs[0])
            for run in runs:
                run()
            preparation.start_from_ranges()
        finally:
            if preparation.ranges:
                preparation.ranges.close()

    preparation.store_conv_fusions()
    if paddle.distributed.is_initialized():
        paddle.distributed.broadcast(model._buffers[trainable.CONV_FUSIONS], 0)
        for layer in model.sublayers():
            if isinstance(layer, ActivationFakeQuant):
                paddle.distributed.broadcast(layer.log_step, 0)
                paddle.distributed.broadcast(layer.zero_point, 0)
    preparation.conv_fusions = None
    preparation.restore_conv_fusions()


def _training_forward(model: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces a prepared model's `forward`. It calibrates on the first batch if need be, and adds distillation."""
    preparation = get_preparation(model)
    run = partial(original_method(model, "forward"), *args, **kwargs)
    if not preparation.restore_conv_fusions():
        _calibrate(preparation, [run])
    if preparation.held_out and model.training:
        preparation.held_out.count_step()
    if preparation.teacher is not None and model.training:
        return forward_with_distillation(model, preparation.teacher, args, kwargs)
    return run()


def record_training(manifest: Manifest) -> None:
    """Notes in the manifest that the model was trained, and drops the layers' errors, which predate the training."""
    manifest.errors = {}
    manifest.recipe["algorithm"] += ", then QAT"


def convert_prepared(model: Layer) -> Layer:
    """Converts a model that was trained, or calibrated by hooks, to integer weights, on the current device."""
    preparation = get_preparation(model)
    if not preparation.is_trainable:
        preparation.start_from_ranges()
        preparation.apply_conv_fusions()
    elif not preparation.restore_conv_fusions() and preparation.static:
        raise QuantizationError("No data has run through the model, so it has no scales. Train it first.")
    kept_step = preparation.held_out.restore_best() if preparation.held_out else None
    if preparation.is_trainable and kept_step != 0:
        record_training(preparation.manifest)
    move(preparation.model, "cpu")
    return build_on_current_device(preparation.convert)
