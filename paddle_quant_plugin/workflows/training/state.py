"""A model on its way to integers: calibrated, or trained with fake quantization, and then converted."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

from ... import plugins
from ...checkpoints import encoding
from ...checkpoints.assemble import assemble
from ...checkpoints.manifest import Manifest
from ...checkpoints.stored import Stored
from ...errors import QuantizationError
from ...nn import trainable
from ...nn.convolution import as_matrix, convolution_format
from ...nn.family import is_paddlenlp, sublayer
from ...nn.surgery import evaluating, replace_everywhere
from ...nn.wiring import Wire, is_norm, trace
from ...numerics.activations import ByteGrid
from ...numerics.rounding import min_max_grid, round_to_nearest
from ...numerics.weight import Grid
from ...recipe import Recipe, weight_scheme
from ..plan import CONVOLUTION
from .ranges import LayerRanges

_ROUNDERS = ("weight_rounder", "input_rounder", "output_rounder")


class Quantizing:
    """It lives on its model as `_quantizing`."""

    def __init__(self, model: paddle.nn.Layer, recipe: Recipe, manifest: Manifest) -> None:
        self.model, self.recipe, self.manifest = model, recipe, manifest
        self.convolutions = [name for name, reason in manifest.float_layers.items() if reason == CONVOLUTION]
        for name in self.convolutions:
            del manifest.float_layers[name]
        scheme = weight_scheme(recipe)
        assert scheme
        self.bits, self.rounds_inputs = scheme.weights.bits, scheme.activations == "int8"
        self.static = [name for name, spec in manifest.layers.items() if spec.activations == "static"]
        self.static += self.convolutions * self.rounds_inputs
        self.norms = [name for name, layer in model.named_sublayers() if is_norm(layer)]
        self.wires: dict[str, Wire] | None = None
        self.ranges: LayerRanges | None = None
        self.is_trainable = self.is_busy = False
        self.teacher: paddle.nn.Layer | None = None
        vars(model)["_quantizing"] = self

    def layer(self, name: str) -> paddle.nn.Layer:
        return sublayer(self.model, name)

    def watch(self) -> None:
        self.ranges = LayerRanges({name: self.layer(name) for name in self.static})

    def find_wires(self, run: Callable[[], Any]) -> None:
        assert self.ranges
        self.ranges.paused = True
        try:
            with evaluating(self.model):
                self.wires = trace(self.model, run, self.convolutions) if self.convolutions else {}
        finally:
            self.ranges.paused = False
        self.ranges.follow(self.wires, dict(self.model.named_sublayers()))

    def make_trainable(self, grids: Mapping[str, Grid]) -> None:
        """Embeddings and output heads are put on their grids and frozen."""
        for name, spec in self.manifest.layers.items():
            layer, learns = self.layer(name), spec.kind == "linear" and not self._is_shared(name)
            if not learns:
                rounded = round_to_nearest(self._matrix(name), spec.format).dequantize()
                layer.weight.set_value(np.ascontiguousarray(rounded.T if spec.transposed else rounded))
                layer.weight.stop_gradient = True
            if spec.kind != "embedding":
                grid = grids.get(name) or min_max_grid(self._matrix(name), spec.format) if learns else None
                trainable.make_matrix_trainable(layer, spec, grid)
        for layer in dict.fromkeys(map(self.layer, self.convolutions)):
            format = convolution_format(layer, self.bits, self.rounds_inputs)
            grid = min_max_grid(as_matrix(layer, layer.weight.numpy()), format)
            trainable.make_convolution_trainable(layer, grid, format, self.rounds_inputs)
        self.is_trainable = True

    def _is_shared(self, name: str) -> bool:
        weight = self.layer(name).weight
        return any(
            self.layer(x).weight is weight and self.layer(x) is not self.layer(name) for x in self.manifest.layers
        )

    def _matrix(self, name: str) -> np.ndarray:
        weight = self.layer(name).weight.numpy()
        return weight.T if self.manifest.layers[name].transposed else weight

    def start_from_ranges(self) -> None:
        """Ends the calibration."""
        assert self.ranges
        if unreached := next((name for name in self.static if not self.ranges.inputs[name].samples), None):
            reached = any(span.samples for span in self.ranges.inputs.values())
            raise QuantizationError(
                f"No calibration data reached {unreached}, so it has no scale. Exclude it, or run data that uses it."
                if reached
                else "No data has run through the model, so it has no scales. Call it on calibration batches first."
            )
        observer = plugins.lookup("observers", self.recipe.observer)
        self.ranges.close()
        if not self.is_trainable:
            self.make_trainable({})
        for name in self.static:
            layer, inputs, outputs = self.layer(name), self.ranges.inputs[name], self.ranges.outputs[name]
            if name in self.convolutions:
                layer.input_rounder.start_at(inputs.grid(observer))
                layer.output_rounder.start_at(outputs.grid(observer))
            else:
                layer.input_rounder.start_at(ByteGrid(inputs.symmetric_step(observer), 128))
                layer._output_scale = outputs.symmetric_step(observer)
        self.ranges = None

    def connect(self) -> None:
        for name, wire in (self.wires or {}).items():
            norm, reader = (None if each is None else self.layer(each) for each in (wire.norm, wire.reader))
            trainable.connect(self.layer(name), norm, reader)

    def tensors(self) -> encoding.Tensors:
        """Of the linear layers and tables."""
        tensors: encoding.Tensors = {}
        for name, spec in self.manifest.layers.items():
            parts, matrix = self.layer(name)._sub_layers, self._matrix(name)
            if spec.activations == "static":
                tensors[encoding.input_step_name(name)] = np.array([parts["input_rounder"].grid().step], np.float32)
            if not spec.tied_to:
                rounder = parts.get("weight_rounder")
                weight = round_to_nearest(matrix, spec.format) if rounder is None else rounder.frozen(matrix)
                tensors |= encoding.encode(name, spec, weight)
        return tensors

    def convert(self) -> paddle.nn.Layer:
        model = self.model
        if bad := next(
            (name for name, each in model.state_dict().items() if not np.isfinite(each.numpy()).all()), None
        ):
            raise QuantizationError(
                f"The tensor {bad} holds NaN or infinity. Go back to a checkpoint from before that."
            )
        tensors, convolutions = self.tensors(), dict.fromkeys(map(self.layer, self.convolutions))
        frozen = {layer: trainable.frozen_convolution(layer) for layer in convolutions}
        frozen |= {layer._norm: paddle.nn.Identity() for layer in convolutions if layer._norm is not None}
        scales = {name: vars(self.layer(name)).get("_output_scale") for name in self.manifest.layers}
        for layer in model.sublayers(include_self=True):
            for name in ("forward", "_quantizing"):
                vars(layer).pop(name, None)
            for name in _ROUNDERS:
                layer._sub_layers.pop(name, None)
        model._buffers.pop("quantization_wires", None)
        model = replace_everywhere(model, frozen)
        tensors = {name: each.numpy() for name, each in model.state_dict().items()} | tensors
        stored = {name: Stored(each.shape, partial(tensors.__getitem__, name)) for name, each in tensors.items()}
        model = assemble(model, self.manifest, stored)
        for name, scale in scales.items():
            sublayer(model, name).output_step = scale
        if is_paddlenlp(model):
            from ...checkpoints.folder import adopt

            adopt(model, self.manifest, {})
        return model


def state_of(model: Any) -> Quantizing:
    model = model._layers if isinstance(model, paddle.DataParallel) else model
    if not (isinstance(model, paddle.nn.Layer) and (state := vars(model).get("_quantizing"))):
        raise QuantizationError("convert takes the model that prepare_qat or ImperativePTQ.quantize returned, once.")
    return state
