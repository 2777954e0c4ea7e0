"""Hooks that watch the inputs and outputs of a float model's layers while data runs through it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import paddle
from paddle.nn import Layer

from ..checkpoints.encoding import encode_grids
from ..checkpoints.float_model import FloatModel
from ..manifest import Manifest
from ..nn.conv_fusion import ConvFusion, find_conv_fusions
from ..nn.convolution import ActivationGrids
from ..nn.surgery import walk_layers
from ..numerics.observers import Observer
from ..numerics.rotation import rotate_inputs
from ..runtime.progress import track
from ..runtime.threads import paddle_threads
from .batches import Forward, explaining_batch_failure
from .parts import PartialResult
from .ranges import Range
from .static_steps import unreached


class _RangeHook:
    """A hook that feeds a `Range`. It is an object so that a copy of the model gets ranges of its own."""

    def __init__(self, owner: "LayerRanges", layer: Layer, range: Range, on_input: bool) -> None:
        self._owner = owner
        self._layer = layer
        self._range = range
        self._on_input = on_input
        layer.register_forward_post_hook(self)

    def __call__(self, layer: Layer, inputs: tuple, output: paddle.Tensor) -> None:
        if self._owner.is_paused or (self._on_input and not inputs):
            return
        values = (inputs[0] if self._on_input else output).astype("float32").numpy()
        self._range.add(rotate_inputs(values) if self._on_input and layer in self._owner.rotated else values)

    def remove(self) -> None:
        hooks = self._layer._forward_post_hooks
        for key in [key for key, hook in hooks.items() if hook is self]:
            del hooks[key]


class LayerRanges:
    """Records the ranges of some layers' inputs and outputs until it is closed, after any rotation of an input."""

    def __init__(self, layers: Mapping[str, Layer], rotated: Sequence[Layer] = ()) -> None:
        self.is_paused = False
        self.rotated = rotated
        self.inputs = {name: Range(f"The input of {name}") for name in layers}
        self.outputs = {name: Range(f"The output of {name}") for name in layers}
        self._input_hooks = [
            _RangeHook(self, layer, self.inputs[name], on_input=True) for name, layer in layers.items()
        ]
        self._output_hooks = {
            name: _RangeHook(self, layer, self.outputs[name], on_input=False) for name, layer in layers.items()
        }

    def follow(self, fusions: Mapping[str, ConvFusion], layers: Mapping[str, Layer]) -> None:
        """Takes a convolution's output range from the batch norm that will be folded into it."""
        for name, fusion in fusions.items():
            if fusion.norm and name in self.outputs:
                self._output_hooks[name].remove()
                self._output_hooks[name] = _RangeHook(self, layers[fusion.norm], self.outputs[name], on_input=False)

    def grids(self, name: str, observer: Observer) -> ActivationGrids:
        return ActivationGrids(self.inputs[name].grid(observer), self.outputs[name].grid(observer))

    def close(self) -> None:
        for hook in (*self._input_hooks, *self._output_hooks.values()):
            hook.remove()


def static_convolutions(manifest: Manifest) -> list[str]:
    """Returns the convolutions whose activations have static scales."""
    return [
        name for name, spec in manifest.layers.items() if spec.kind == "convolution" and spec.activations == "static"
    ]


def measure_convolution_grids(
    float_model: FloatModel, manifest: Manifest, batches: Sequence[Forward], observer: Observer
) -> PartialResult:
    """Measures the convolutions' activation grids in one pass of the float model, and fills `manifest.batch_norms`."""
    names = static_convolutions(manifest)
    layers = dict(walk_layers(float_model.model))
    with float_model.loaded(float_model.tensors), paddle_threads():
        with explaining_batch_failure(1):
            fusions = find_conv_fusions(float_model.model, batches[0], names)
        with contextlib.closing(LayerRanges({name: layers[name] for name in names})) as ranges:
            ranges.follow(fusions, layers)
            for number, forward in enumerate(track(batches, "Measuring ranges"), 1):
                with explaining_batch_failure(number):
                    forward()

    part = PartialResult()
    for name in names:
        if not ranges.inputs[name].samples:
            raise unreached(name)
        grids = ranges.grids(name, observer)
        fusion = fusions.get(name)
        if fusion and fusion.reader:
            grids = replace(grids, output=ranges.inputs[fusion.reader].grid(observer))
        if fusion and fusion.norm:
            manifest.batch_norms[name] = fusion.norm
        part.tensors |= encode_grids(name, grids)
    return part
