"""Decides whether a model's blocks can run in one native call, and keeps that call in step with the layers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...kernels.cache import CacheFormat
from ...kernels.interface import Stack
from ...kernels.operands import Block
from ..layers import matrix_of
from ..surgery import override, sublayer
from ..tensors import CachedValue, view
from .change_detection import IN_TRAINING, Snapshot, difference
from .transformer import Transformer

_log = logging.getLogger(__name__)
_ATTRIBUTE = "_paddle_quant_fusion"
CACHE_STEPS = "kv_cache_steps"  # the buffer of an attention layer whose cache has static scales


@dataclass(frozen=True)
class Route:
    """How a call runs: through the fused `stack`, or layer by layer because of an `obstacle`."""

    stack: Stack | None = None
    obstacle: str | None = None


@dataclass(frozen=True)
class _Built:
    snapshot: Snapshot
    route: Route


@dataclass(frozen=True)
class _Surroundings:
    snapshot: Snapshot
    obstacle: str | None


class Fusion:
    """The fused path of one model. It is given a cache format for each block.

    Attributes:
        last_obstacle: Why the latest call went layer by layer, if it did.
    """

    def __init__(self, transformer: Transformer, cache_formats: Sequence[CacheFormat]) -> None:
        self.transformer = transformer
        self.block_count = len(cache_formats)
        self.has_int8_cache = any(format.int8 for format in cache_formats)
        self.last_obstacle: str | None = None
        self._cache_formats = tuple(cache_formats)
        for attention, format in zip(self._attentions(), cache_formats, strict=True):
            if format.steps is not None:
                attention.register_buffer(CACHE_STEPS, paddle.to_tensor(format.steps))
        self._noted_obstacles: set[str] = set()
        self.take_as_original()

    def override(self, layer: Layer, name: str, function: Callable) -> None:
        """Replaces one of a layer's methods with a function that finds this object through `fusion_of`."""
        vars(layer)[_ATTRIBUTE] = self
        override(layer, name, function)

    def take_as_original(self) -> None:
        """The fused path computes the layers as they are now. Any later change is an obstacle."""
        self._original = self.transformer.describe(self.transformer.bypassed_layers())
        self._original_surroundings = self.transformer.describe(self.transformer.surroundings())
        self._built = CachedValue()
        self._surroundings = CachedValue()
        self._base_surroundings = CachedValue()

    def _attentions(self) -> list[Layer]:
        return [sublayer(block, self.transformer.table.attention) for block in self.transformer.blocks]

    @property
    def cache_formats(self) -> tuple[CacheFormat, ...]:
        """Static steps are read from their buffers, into which a state dict may have been loaded."""
        if all(format.steps is None for format in self._cache_formats):
            return self._cache_formats
        return tuple(
            format if format.steps is None else CacheFormat(True, layer._buffers[CACHE_STEPS].astype("float32").numpy())
            for layer, format in zip(self._attentions(), self._cache_formats, strict=True)
        )

    def route(self) -> Route:
        """How a call would run at this moment."""
        kernels = plugins.kernels()
        if kernels._stack is None or kernels.name == "portable":
            return Route(obstacle=f"the {kernels.name} kernels have no fused block")
        if self.transformer.base.training:
            return Route(obstacle=IN_TRAINING)

        key = (kernels, self.transformer.bypassed_roots())
        built: _Built | None = self._built.value
        if built is None or self._built.key != key or not built.snapshot.is_current():
            snapshot = self.transformer.snapshot()
            obstacle = self._obstacle(snapshot)
            route = Route(obstacle=obstacle) if obstacle else Route(kernels._stack(self._blocks()))
            built = _Built(snapshot, route)
            self._built.value = built
            self._built.key = key

        if built.snapshot.needs_gradients():
            return Route(obstacle="a parameter needs gradients")
        return built.route

    def may_skip_surroundings(self, owner: Layer | None = None) -> bool:
        """Whether nothing would be missed if the layers around the blocks were not called.

        They are those of the `owner`, itself included. That is the model, by default, or its base model.
        """
        watched = self._base_surroundings if owner is self.transformer.base else self._surroundings
        surroundings: _Surroundings | None = watched.value
        if surroundings is None or not surroundings.snapshot.is_current():
            snapshot = Snapshot(self.transformer.surroundings(owner), self.transformer.host_packages)
            surroundings = _Surroundings(snapshot, snapshot.obstacle() or self._changed_surroundings())
            watched.value = surroundings
        return surroundings.obstacle is None and not surroundings.snapshot.needs_gradients()

    def _changed_surroundings(self) -> str | None:
        """An encoder's embeddings and head were tried as they stood. A decoder's head is looked at for each call."""
        if self.transformer.table.causal:
            return None
        return difference(self._original_surroundings, self.transformer.describe(self.transformer.surroundings()))

    def static_cache_steps(self) -> dict[str, np.ndarray]:
        """The steps [keys and values, heads] of each attention layer whose cache has static scales."""
        formats = zip(self.transformer.attention_names(), self.cache_formats, strict=True)
        return {name: format.steps for name, format in formats if format.steps is not None}

    def note_path(self, obstacle: str | None) -> None:
        """Each call says whether it went layer by layer. It warns once of each obstacle."""
        self.last_obstacle = obstacle
        if obstacle and obstacle not in self._noted_obstacles:
            self._noted_obstacles.add(obstacle)
            warn_of_slow_path(obstacle)

    def _obstacle(self, snapshot: Snapshot) -> str | None:
        changed = difference(self._original, self.transformer.describe(snapshot.layers))
        if changed:
            return f"{changed} was replaced after quantization"
        return snapshot.obstacle() or self.transformer.unlike_blocks()

    def _blocks(self) -> list[Block]:
        return [self._block(index, layer) for index, layer in enumerate(self.transformer.blocks)]

    def _block(self, index: int, layer: Layer) -> Block:
        arrays = {name: view(parameter) for name, parameter in layer.named_parameters()}
        return self.transformer.block(index, lambda name: matrix_of(sublayer(layer, name)), arrays.get)


def warn_of_slow_path(obstacle: str) -> None:
    _log.warning("The quantized model runs layer by layer, which is slower, because %s.", obstacle)


def find_fusion(layer: Layer) -> Fusion | None:
    """Returns the fused path that stands in for one of the layer's methods, if any does."""
    return vars(layer).get(_ATTRIBUTE)


def fusion_of(layer: Layer) -> Fusion:
    return vars(layer)[_ATTRIBUTE]
