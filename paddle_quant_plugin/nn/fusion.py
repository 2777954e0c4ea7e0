"""Decides whether a model's blocks can run in one native call, and keeps that call in step with the layers."""

import logging
from collections.abc import Sequence
from itertools import chain

import numpy as np
import paddle

from .. import plugins
from ..kernels.cache import CacheFormat
from ..kernels.interface import Stack
from ..kernels.operands import Block
from .family import Family, sublayer
from .layers import QuantizedLayer, has_hooks, matrix_of
from .tensors import Derived, view

_log = logging.getLogger(__name__)


class _Snapshot:
    """The layers as they were when the stack was built. A swapped layer, tensor or hook makes it stale."""

    def __init__(self, roots: list[paddle.nn.Layer]) -> None:
        self.layers = [layer for root in roots for layer in root.sublayers(include_self=True)]
        slots = ("_sub_layers", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_post_hooks")
        self._slots = [getattr(layer, slot) for layer in self.layers for slot in slots]
        self._held = list(chain.from_iterable(map(dict.values, self._slots)))  # held, so that no id is reused
        self.parameters = [parameter for root in roots for parameter in root.parameters()]
        self._tensors = self.parameters + [layer.qweight for layer in self.layers if isinstance(layer, QuantizedLayer)]
        self._state = self._now()

    def _now(self) -> list[int]:
        members = chain.from_iterable(map(dict.values, filter(None, self._slots)))
        return [*map(id, members), *map(paddle.Tensor.data_ptr, self._tensors)]

    def is_current(self) -> bool:
        return self._now() == self._state


class Fusion:
    def __init__(self, family: Family, cache_formats: Sequence[CacheFormat]) -> None:
        self.family, self.cache_formats = family, tuple(cache_formats)
        self.int8_cache = any(format.int8 for format in cache_formats)
        self._types = self._layer_types()
        self._built = Derived()
        self._noted: set[str] = set()

    def _roots(self) -> list[paddle.nn.Layer]:
        """The layers that the fused path never calls."""
        family = self.family
        return list(family.base.children()) if family.architecture.causal else [family.blocks]

    def _layer_types(self) -> list[type]:
        layers = (layer for root in self._roots() for layer in root.sublayers(include_self=True))
        return [type(layer) for layer in layers]

    def stack(self) -> Stack | str:
        """The stack to run now, or the reason for going layer by layer."""
        kernels = plugins.kernels()
        if kernels._stack is None or kernels.name == "portable":
            return f"the {kernels.name} kernels have no fused block"
        if self.family.base.training:
            return "the model is in training mode"
        built = self._built.value
        roots = self._roots()
        if built is None or self._built.key != (kernels, roots) or not built[0].is_current():
            snapshot = _Snapshot(roots)
            built = self._built.value = snapshot, self._obstacle(snapshot) or kernels._stack(self._blocks())
            self._built.key = kernels, roots
        if paddle.is_grad_enabled() and not all(parameter.stop_gradient for parameter in built[0].parameters):
            return "a parameter needs gradients"
        return built[1]

    def note_slow_path(self, reason: str) -> None:
        if reason not in self._noted:
            self._noted.add(reason)
            _log.warning("The quantized model runs layer by layer, which is slower, because %s.", reason)

    def _obstacle(self, snapshot: _Snapshot) -> str | None:
        if any(map(has_hooks, snapshot.layers)):
            return "a layer has forward hooks"
        if self._layer_types() != self._types:
            return "a layer was replaced after quantization"
        return None

    def _blocks(self) -> list[Block]:
        return [self._block(index, layer) for index, layer in enumerate(self.family.blocks)]

    def _block(self, index: int, layer: paddle.nn.Layer) -> Block:
        parameters = dict(layer.named_parameters())

        def array(name: str) -> np.ndarray | None:
            return view(parameters[name]) if name in parameters else None

        return self.family.block(index, lambda name: matrix_of(sublayer(layer, name)), array)
