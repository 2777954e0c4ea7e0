"""Hooks that watch the inputs and outputs of a float model's layers while data runs through it."""

from collections.abc import Mapping, Sequence

import paddle
from paddle.nn import Layer

from ..nn.conv_fusion import ConvFusion
from ..nn.convolution import ActivationGrids
from ..numerics.observers import Observer
from ..numerics.rotation import rotate_inputs
from .ranges import Range


class _Hook:
    """An object, not a closure, so that a copy of the model gets ranges of its own."""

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
    """It watches from now until it is closed. The `rotated` layers round their inputs after rotating them."""

    def __init__(self, layers: Mapping[str, Layer], rotated: Sequence[Layer] = ()) -> None:
        self.is_paused = False
        self.rotated = rotated
        self.inputs = {name: Range(f"The input of {name}") for name in layers}
        self.outputs = {name: Range(f"The output of {name}") for name in layers}
        self._input_hooks = [_Hook(self, layer, self.inputs[name], on_input=True) for name, layer in layers.items()]
        self._output_hooks = {
            name: _Hook(self, layer, self.outputs[name], on_input=False) for name, layer in layers.items()
        }

    def follow(self, wires: Mapping[str, ConvFusion], layers: Mapping[str, Layer]) -> None:
        """A folded convolution's output is its norm's."""
        for name, wire in wires.items():
            if wire.norm and name in self.outputs:
                self._output_hooks[name].remove()
                self._output_hooks[name] = _Hook(self, layers[wire.norm], self.outputs[name], on_input=False)

    def grids(self, name: str, observer: Observer) -> ActivationGrids:
        return ActivationGrids(self.inputs[name].grid(observer), self.outputs[name].grid(observer))

    def close(self) -> None:
        for hook in (*self._input_hooks, *self._output_hooks.values()):
            hook.remove()
