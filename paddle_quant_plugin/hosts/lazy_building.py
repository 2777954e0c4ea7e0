"""Builds layers without their weights, in this thread alone.

The hosts' own guards for this (`LazyGuard`, `no_init_weights` and `dtype_guard`) set globals, so a float model that
another thread built meanwhile would be left without weights. Here the readers of those globals are wrapped once, and
ask a context variable first.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from paddle.base.layer_helper_base import LayerHelperBase
from paddle.nn import Layer
from paddle.nn.initializer.lazy_init import LazyInitHelper

from ..context import holding
from ..nn.surgery import replace_everywhere
from ..nn.tensors import release


@dataclass
class _Building:
    """`rotaries` are by their class and arguments. `repeats` are empty layers, each with the one that it stands for."""

    is_lazy: bool = True
    rotaries: dict[str, Layer] = field(default_factory=dict)
    repeats: dict[Layer, Layer] = field(default_factory=dict)


_building: ContextVar[_Building | None] = ContextVar("building", default=None)
_wrapping = threading.Lock()


def _builds_lazily() -> bool:
    building = _building.get()
    return building is not None and building.is_lazy


@functools.cache
def _wrap_guards() -> None:
    is_lazy = LazyInitHelper.state.fget
    default_dtype = LayerHelperBase.get_default_dtype.__func__
    LazyInitHelper.state = property(lambda self: _builds_lazily() or is_lazy(self))
    LayerHelperBase.get_default_dtype = classmethod(lambda cls: "float32" if _building.get() else default_dtype(cls))


@functools.cache
def _wrap_init_weights(base_class: Any) -> None:
    init_weights = base_class.init_weights

    @functools.wraps(init_weights)
    def init_weights_unless_building(self: Layer) -> None:
        if not _building.get():
            init_weights(self)

    base_class.init_weights = init_weights_unless_building


def _building_once(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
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


@functools.cache
def _wrap_rotary_classes(module: ModuleType) -> None:
    """Each attention layer builds the same cosine and sine tables; together they outweigh a small int4 model."""
    for name, member in vars(module).items():
        if name.endswith("RotaryEmbedding") and isinstance(member, type):
            member.__init__ = _building_once(member.__init__)  # type: ignore[misc]


def _build(construct: Callable[[], Layer], building: _Building) -> Layer:
    with holding(_building, building):
        model = construct()
    return replace_everywhere(model, building.repeats)


def set_up_for_one_cpu(config: Any, accelerator_options: Iterable[str]) -> None:
    """The `accelerator_options` of a host's config ask for kernels that a CPU lacks."""
    config.dtype = "float32"
    config.tensor_parallel_degree = 1
    for option in accelerator_options:
        if getattr(config, option, False):
            setattr(config, option, False)


def without_weights(construct: Callable[[], Layer], base_class: Any, modules: Sequence[ModuleType]) -> Layer:
    """The model in float32, its parameters not yet allocated.

    Args:
        construct: Builds it.
        base_class: The host's `PretrainedModel`.
        modules: Those of the families whose blocks can share one rotary layer.
    """
    with _wrapping:
        _wrap_guards()
        _wrap_init_weights(base_class)
        for module in modules:
            _wrap_rotary_classes(module)
    try:
        return _build(construct, _Building())
    except (RuntimeError, ValueError):  # some constructors use a parameter, as Pegasus's fills its table of positions
        model = _build(construct, _Building(is_lazy=False))
    for parameter in model.parameters():
        release(parameter)
    return model
