"""A model on its way to integers: calibrated by hooks, or trained with fake quantization, and then converted."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...calibration.layer_ranges import LayerRanges
from ...calibration.parts import in_memory
from ...calibration.static_steps import unreached
from ...checkpoints import encoding
from ...checkpoints.encoding import encode_grids
from ...checkpoints.lazy_tensors import QuantizedState
from ...errors import QuantizationError
from ...manifest import Manifest
from ...nn import trainable
from ...nn.conv_fusion import ConvFusion, find_conv_fusions, is_batch_norm
from ...nn.convolution import matrix_to_weight, weight_to_matrix
from ...nn.state import ModelState, find_state, state_of
from ...nn.surgery import evaluating, remove_overrides, sublayer
from ...numerics.activations import ByteGrid
from ...numerics.rotation import rotate_weight
from ...numerics.rounding import min_max_grid, round_to_nearest
from ...numerics.weight import Grid, WeightFormat
from ...recipe import Recipe, as_recipe, has_budget, weight_scheme
from ..dynamic.adapter import adapter_of
from ..dynamic.building import build_model
from ..dynamic.plan import ConvolutionPolicy, plan

SYMMETRIC_ZERO = 128
_FUSIONS_FOUND = [1, 1]  # the last row of the table of conv fusions, once they are known


def trainable_recipe(recipe: Recipe, static: bool) -> Recipe:
    """Returns the recipe for training, and refuses what only `quantize` does. `static` fixes 8-bit inputs' scales."""
    scheme = weight_scheme(recipe)
    if not scheme or has_budget(recipe) or recipe.static_kv:
        raise QuantizationError(
            "This takes a weight scheme, and neither a budget nor static KV scales. Leave them out."
        )
    return as_recipe(recipe, static_activations=True) if static and scheme.activations == "int8" else recipe


def plan_for_training(model: Layer, recipe: Recipe) -> Manifest:
    """Returns the plan for training. Convolutions take the scheme as it is, each with its own scales even if tied."""
    scheme = weight_scheme(recipe)
    assert scheme
    policy = ConvolutionPolicy(scheme.weights.bits, static=scheme.activations == "int8")
    manifest = plan(adapter_of(model), recipe, policy)
    for name, spec in manifest.layers.items():
        if spec.kind == "convolution":
            manifest.layers[name] = replace(spec, tied_to=None)
    return manifest


class Preparation:
    """The state of a model that is being calibrated or trained, which lives in the model until that is converted.

    Attributes:
        static: The layers whose activations get fixed scales.
        conv_fusions: What is fused into each convolution, once data or a checkpoint has shown it.
        ranges: The observers of the activations, while the model is calibrated.
        teacher: The float model, if the loss is the distance from it.
        first_grid: Gives a weight the grid that it starts on.
    """

    def __init__(self, model: Layer, recipe: Recipe, manifest: Manifest) -> None:
        self.model = model
        self.recipe = recipe
        self.manifest = manifest
        self.convolutions = [name for name, spec in manifest.layers.items() if spec.kind == "convolution"]
        self.static = [name for name, spec in manifest.layers.items() if spec.activations == "static"]
        self.norms = [name for name, layer in model.named_sublayers() if is_batch_norm(layer)]
        self.wires: dict[str, ConvFusion] | None = None
        self.ranges: LayerRanges | None = None
        self.teacher: Layer | None = None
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

    def find_wires(self, run: Callable[[], Any]) -> None:
        """Finds the conv fusions by calling `run` a few times. The observers ignore those calls."""
        assert self.ranges
        self.ranges.is_paused = True
        try:
            with evaluating(self.model):
                self.wires = find_conv_fusions(self.model, run, self.convolutions) if self.convolutions else {}
        finally:
            self.ranges.is_paused = False
        self.ranges.follow(self.wires, dict(self.model.named_sublayers()))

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
        """Ends the calibration, and sets each static scale from the range that was observed."""
        ranges = self.ranges
        assert ranges
        missed = [name for name in self.static if not ranges.inputs[name].samples]
        if missed and missed == self.static:
            raise QuantizationError(
                "No data has run through the model, so it has no scales. Call it on calibration batches first."
            )
        if missed:
            raise unreached(missed[0])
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

    def apply_fusions(self) -> None:
        """Makes each convolution's fake quantization include its batch norm and its ReLU."""
        for name, fusion in (self.wires or {}).items():
            norm = None if fusion.norm is None else self.layer(fusion.norm)
            reader = None if fusion.reader is None else self.layer(fusion.reader)
            trainable.fuse_convolution(self.layer(name), norm, reader)

    def create_fusion_table(self) -> None:
        """Adds the buffer that keeps the conv fusions in the state dict, so a checkpoint resumes as it was trained.

        A state dict holds only tensors. So each convolution has a row with the indices of its norm and its reader, or
        -1, and a last row says whether the fusions are known. Users' checkpoints hold this table, so its form is fixed.
        """
        self.model.register_buffer(trainable.CONV_FUSIONS, paddle.zeros([len(self.convolutions) + 1, 2]))

    def store_fusions(self) -> None:
        """Writes the conv fusions into the model's table, and marks them as known."""
        norms = [None, *self.norms]
        readers = [None, *self.convolutions]
        fusions = ((self.wires or {}).get(name, ConvFusion()) for name in self.convolutions)
        rows = [[norms.index(fusion.norm) - 1, readers.index(fusion.reader) - 1] for fusion in fusions]
        self.model._buffers[trainable.CONV_FUSIONS].set_value(np.array([*rows, _FUSIONS_FOUND], np.float32))

    def restore_fusions(self) -> bool:
        """Applies the conv fusions of the model's table. Returns False if it has seen neither data nor a checkpoint."""
        *rows, last_row = self.model._buffers[trainable.CONV_FUSIONS].numpy().astype(int).tolist()
        if last_row != _FUSIONS_FOUND:
            return False
        norms = [*self.norms, None]
        readers = [*self.convolutions, None]
        stored = (ConvFusion(norms[norm], readers[reader]) for norm, reader in rows)
        fusions = dict(zip(self.convolutions, stored, strict=True))
        if fusions != self.wires:
            self.wires = fusions
            self.apply_fusions()
        return True

    def _encode_layers(self) -> encoding.Tensors:
        """Returns the stored tensors of the quantized layers, with the scales that they have learned."""
        tensors: encoding.Tensors = {}
        for name, spec in self.manifest.layers.items():
            layer = self.layer(name)
            if spec.activations == "static" and spec.kind == "convolution":
                tensors |= encode_grids(name, trainable.activation_grids(layer))
            elif spec.activations == "static":
                tensors[encoding.input_step_name(name)] = np.array([layer.input_rounder.grid().step], np.float32)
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
        fusions = self.wires or {}
        self.manifest.batch_norms = {name: fusion.norm for name, fusion in fusions.items() if fusion.norm}

        remove_overrides(model)
        trainable.remove_fake_quantization(model)
        model._buffers.pop(trainable.CONV_FUSIONS, None)
        tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()} | quantized
        tokenizer = state_of(model).tokenizer
        ModelState(self.manifest).attach(model)  # ends the preparation, also for a lone layer that is replaced
        model = build_model(model, QuantizedState(self.manifest, in_memory(tensors)))
        state_of(model).keep_tokenizer(tokenizer)
        for name in self.manifest.layers.keys() - self.convolutions:
            sublayer(model, name).output_step = self._output_scales.get(name)
        return model


def preparation_of(model: Layer) -> Preparation:
    """Returns the preparation of a model, which may be wrapped in `DataParallel`, and refuses one without any."""
    model = model._layers if isinstance(model, paddle.DataParallel) else model
    state = find_state(model) if isinstance(model, Layer) else None
    if not (state and state.preparation):
        raise QuantizationError("convert takes the model that prepare_qat or ImperativePTQ.quantize returned, once.")
    return state.preparation
