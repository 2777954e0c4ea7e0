"""Builds layers without their weights, in this thread alone.

The hosts' own guards for this (`LazyGuard`, `no_init_weights` and `dtype_guard`) set globals, so a float model that
another thread built meanwhile would be left without weights. Here the readers of those globals are wrapped once, and
ask a context variable first.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from paddle.nn import Layer

from ..context import holding
from ..errors import QuantizationError
from ..nn.surgery import replace_everywhere
from ..nn.tensors import release
from .patches import Feature
from .patching import apply_on_first_use

_LIMITS = {
    "layers?$|^depths?$|experts$|^block_(sizes|repeats)$|hidden_groups$": 4096,
    "positions?(_embeddings)?$": 1 << 24,
}


@dataclass
class _Building:
    """`rotaries` are by their class and arguments. `repeats` are empty layers, each with the one that it stands for."""

    is_lazy: bool = True
    rotaries: dict[str, Layer] = field(default_factory=dict)
    repeats: dict[Layer, Layer] = field(default_factory=dict)


_building: ContextVar[_Building | None] = ContextVar("building", default=None)


def lazy_state(original: Callable) -> Callable:
    def state(helper: object) -> bool:
        building = _building.get()
        return (building is not None and building.is_lazy) or original(helper)

    return state


def default_dtype(original: Callable) -> Callable:
    return lambda cls: "float32" if _building.get() else original(cls)


def skipping_init(original: Callable) -> Callable:
    def init_weights(self: Layer) -> None:
        if not _building.get():
            original(self)

    return init_weights


def building_once(construct: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Layer, *args: object, **kwargs: object) -> None:
        building = _building.get()
        if building:
            key = repr((construct, type(self), args, kwargs))
            first = building.rotaries.setdefault(key, self)
            if first is not self:
                Layer.__init__(self)
                building.repeats[self] = first
                return
        construct(self, *args, **kwargs)

    return __init__


def _build(construct: Callable[[], Layer], building: _Building) -> Layer:
    with holding(_building, building):
        model = construct()
    return replace_everywhere(model, building.repeats)


def require_buildable(settings: Mapping[str, Any]) -> None:
    """Layers and rotary tables are built before any tensor can show that the config is absurd."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            require_buildable(value)
        for pattern, limit in _LIMITS.items():
            values = value if isinstance(value, list) else [value]
            if re.search(pattern, str(name)) and any(isinstance(each, int | float) and each > limit for each in values):
                raise QuantizationError(f"The model's config sets {name} to {value}, and the limit is {limit:,}.")


def set_up_for_one_cpu(config: Any, accelerator_options: Iterable[str]) -> None:
    """The `accelerator_options` of a host's config ask for kernels that a CPU lacks."""
    config.dtype = "float32"
    config.tensor_parallel_degree = 1
    for option in accelerator_options:
        if getattr(config, option, False):
            setattr(config, option, False)


def without_weights(construct: Callable[[], Layer], lazy_weights: Feature, shared_rotary: Feature) -> Layer:
    """The model in float32, its parameters not yet allocated.

    Args:
        construct: Builds it.
        lazy_weights: The host's patches that keep it from initializing weights.
        shared_rotary: Those that let its blocks share one rotary layer, which only saves memory.
    """
    apply_on_first_use(lazy_weights)
    apply_on_first_use(shared_rotary, is_required=False)
    try:
        return _build(construct, _Building())
    except (RuntimeError, ValueError):  # some constructors use a parameter, as Pegasus's fills its table of positions
        model = _build(construct, _Building(is_lazy=False))
    for parameter in model.parameters():
        release(parameter)
    return model
