"""Hooks that watch a float model's layers while data runs through it."""

from collections.abc import Mapping
from typing import Any

import paddle

from ...nn.wiring import Wire
from ..spans import Span


class _Watch:
    """An object, not a closure, so that a copy of the model gets ranges of its own."""

    def __init__(self, ranges: "LayerRanges", span: Span, on_input: bool) -> None:
        self._ranges, self._span, self._on_input = ranges, span, on_input

    def __call__(self, layer: paddle.nn.Layer, inputs: tuple, output: Any) -> None:
        if not self._ranges.paused and (inputs or not self._on_input):
            self._span.add((inputs[0] if self._on_input else output).astype("float32").numpy())


class LayerRanges:
    def __init__(self, layers: Mapping[str, paddle.nn.Layer]) -> None:
        self.inputs = {name: Span(f"The input of {name}") for name in layers}
        self.outputs = {name: Span(f"The output of {name}") for name in layers}
        self.paused, self._hooked = False, dict[tuple[str, bool], paddle.nn.Layer]()
        for name, layer in layers.items():
            self._watch(name, layer, True)
            self._watch(name, layer, False)

    def _watch(self, name: str, layer: paddle.nn.Layer, on_input: bool) -> None:
        self._hooked[name, on_input] = layer
        layer.register_forward_post_hook(_Watch(self, (self.inputs if on_input else self.outputs)[name], on_input))

    def _unhook(self, layer: paddle.nn.Layer, span: Span | None = None) -> None:
        for key, hook in list(layer._forward_post_hooks.items()):
            if isinstance(hook, _Watch) and span in (None, hook._span):
                del layer._forward_post_hooks[key]

    def follow(self, wires: Mapping[str, Wire], layers: Mapping[str, paddle.nn.Layer]) -> None:
        """A folded convolution's output is its norm's."""
        for name, wire in wires.items():
            if wire.norm and name in self.outputs:
                self._unhook(self._hooked[name, False], self.outputs[name])
                self._watch(name, layers[wire.norm], False)

    def close(self) -> None:
        for layer in self._hooked.values():
            self._unhook(layer)
