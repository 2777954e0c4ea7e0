"""Decides whether a model can take the fused path, which runs all its transformer blocks in one native call.

The decision, and the kernels' view of the weights, are renewed whenever the model's layers change.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...kernels.cache import CacheFormat
from ...kernels.interface import Stack
from ...kernels.operands import Block
from ..surgery import override, sublayer
from ..tensors import CachedValue
from .change_detection import IN_TRAINING, Snapshot, describe_difference
from .transformer import Transformer

_log = logging.getLogger(__name__)
_ATTRIBUTE = "_paddle_quant_fusion"
CACHE_SCALES = "kv_cache_steps"  # the buffer of an attention layer whose cache has static scales


@dataclass(frozen=True)
class Route:
    """How a call runs: through the fused `stack`, or layer by layer for a fallback reason."""

    stack: Stack | None = None
    fallback_reason: str | None = None


class _CachedRoute(NamedTuple):
    """A route, which holds while its snapshot is current."""

    snapshot: Snapshot
    route: Route


class Fusion:
    """The fused path of one model. `cache_formats` has the format of each transformer block's KV cache.

    Attributes:
        last_fallback_reason: Why the latest call went layer by layer, if it did.
    """

    def __init__(self, transformer: Transformer, cache_formats: Sequence[CacheFormat]) -> None:
        self.transformer = transformer
        self.block_count = len(cache_formats)
        self.has_int8_cache = any(format.int8 for format in cache_formats)
        self.last_fallback_reason: str | None = None
        self._cache_formats = tuple(cache_formats)
        for attention, format in zip(self._attentions(), cache_formats, strict=True):
            if format.static_scales is not None:
                attention.register_buffer(CACHE_SCALES, paddle.to_tensor(format.static_scales))
        self._warned_reasons: set[str] = set()
        self.record_baseline()

    def override(self, layer: Layer, name: str, function: Callable) -> None:
        """Replaces one of a layer's methods with a function that finds this object through `get_fusion`."""
        vars(layer)[_ATTRIBUTE] = self
        override(layer, name, function)

    def record_baseline(self) -> None:
        """Records the layers' present classes and settings as the state that the fused path reproduces.

        After any later change to them, calls fall back to running layer by layer.
        """
        self._original = self.transformer.describe(self.transformer.bypassed_layers())
        self._original_surroundings = self.transformer.describe(self.transformer.surroundings())
        self._route = CachedValue()
        self._surroundings = CachedValue()
        self._base_surroundings = CachedValue()

    def _attentions(self) -> list[Layer]:
        return [sublayer(block, self.transformer.table.attention) for block in self.transformer.blocks]

    @property
    def cache_formats(self) -> tuple[CacheFormat, ...]:
        """Returns each block's cache format. Static scales come from their buffers, which a state dict may refill."""
        if all(format.static_scales is None for format in self._cache_formats):
            return self._cache_formats
        buffers = (layer._buffers.get(CACHE_SCALES) for layer in self._attentions())
        return tuple(
            format if format.static_scales is None else CacheFormat(True, scales.astype("float32").numpy())
            for format, scales in zip(self._cache_formats, buffers, strict=True)
        )

    def route(self) -> Route:
        """Returns whether a call would run fused at this moment, or else why not."""
        kernels = plugins.kernels()
        if kernels._stack is None or kernels.name == "portable":
            return Route(fallback_reason=f"the {kernels.name} kernels have no fused block")
        if self.transformer.base.training:
            return Route(fallback_reason=IN_TRAINING)

        key = (kernels, self.transformer.bypassed_roots())
        cached: _CachedRoute | None = self._route.value
        if cached is None or self._route.key != key or not cached.snapshot.is_current():
            snapshot = self.transformer.snapshot()
            cached = _CachedRoute(snapshot, self._build_route(kernels._stack, snapshot))
            self._route.value = cached
            self._route.key = key
        return (
            Route(fallback_reason="a parameter needs gradients") if cached.snapshot.needs_gradients() else cached.route
        )

    def may_skip_surroundings(self, owner: Layer | None = None) -> bool:
        """Returns whether the layers around the blocks, such as the head, may be computed without calling them.

        They may not if a call would do more, for example run a hook or a user's code, or track gradients. The layers in
        question are the `owner`, which is the model (by default) or its base model, and its layers outside the fused
        path.
        """
        transformer = self.transformer
        slot = self._base_surroundings if owner is transformer.base else self._surroundings
        cached: _CachedRoute | None = slot.value
        if cached is None or not cached.snapshot.is_current():
            snapshot = Snapshot(transformer.surroundings(owner), transformer.host_packages)
            reason = snapshot.fallback_reason()
            # An encoder's embeddings and head were verified as they stood. A decoder's head is checked for each call.
            if not (reason or transformer.table.causal):
                current = transformer.describe(transformer.surroundings())
                reason = describe_difference(self._original_surroundings, current)
            cached = _CachedRoute(snapshot, Route(fallback_reason=reason))
            slot.value = cached
        return cached.route.fallback_reason is None and not cached.snapshot.needs_gradients()

    def static_cache_scales(self) -> dict[str, np.ndarray]:
        """Returns the scales [keys and values, heads] of each attention layer whose KV cache has static scales."""
        formats = zip(self.transformer.attention_names(), self.cache_formats, strict=True)
        return {name: format.static_scales for name, format in formats if format.static_scales is not None}

    def note_path(self, reason: str | None) -> None:
        """Records a call's fallback reason, or None for the fused path, and warns once of each reason."""
        self.last_fallback_reason = reason
        if reason and reason not in self._warned_reasons:
            self._warned_reasons.add(reason)
            warn_of_slow_path(reason)

    def _build_route(self, make_stack: Callable[[Sequence[Block]], Stack], snapshot: Snapshot) -> Route:
        """Returns a route through a new stack of the current blocks, or the reason why they cannot run fused."""
        transformer = self.transformer
        changed = describe_difference(self._original, transformer.describe(snapshot.layers))
        if changed:
            return Route(fallback_reason=f"{changed} was replaced after quantization")
        reason = snapshot.fallback_reason() or transformer.find_unlike_block()
        if reason:
            return Route(fallback_reason=reason)
        return Route(make_stack([transformer.current_block(index) for index in range(len(transformer.blocks))]))


def warn_of_slow_path(reason: str) -> None:
    _log.warning("The quantized model runs layer by layer, which is slower, because %s.", reason)


def find_fusion(layer: Layer) -> Fusion | None:
    """Returns the fused path that replaces one of the layer's methods, if any does."""
    return vars(layer).get(_ATTRIBUTE)


def get_fusion(layer: Layer) -> Fusion:
    """Returns the fused path of a layer that is known to have one."""
    return vars(layer)[_ATTRIBUTE]
