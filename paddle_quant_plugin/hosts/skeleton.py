"""Builds layers without their weights, in this thread alone.

The hosts' own guards for this (`LazyGuard`, `no_init_weights` and `dtype_guard`) set globals, so a float model that
another thread built meanwhile would be left without weights. Here the readers of those globals are wrapped once, and
ask a context variable first.
"""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from paddle.nn import Layer

from ..context import set_context
from ..errors import QuantizationError
from ..nn.surgery import replace_everywhere
from ..nn.tensors import release
from .patches import LAZY_PADDLENLP, LAZY_PADDLEX, PADDLENLP_ROTARY, PADDLEX_ROTARY, Feature
from .patching import apply_on_first_use

# These ask for kernels that a CPU lacks.
_ACCELERATOR_OPTIONS = (
    "fuse_rms_norm",
    "use_flash_attention",
    "use_flash_attention_for_generation",
    "use_fused_rms_norm",
    "use_fused_rope",
    "use_fused_linear",
    "use_fused_dropout_add",
    "use_fused_linear_cross_entropy",
    "use_fast_layer_norm",
)
_LIMITS = {
    "layers?$|^depths?$|experts$|^block_(sizes|repeats)$|hidden_groups$": 4096,
    "positions?(_embeddings)?$": 1 << 24,
}


class _HostPatches(NamedTuple):
    title: str
    lazy_weights: Feature
    shared_rotary: Feature


_HOSTS = {
    "paddlenlp": _HostPatches("PaddleNLP", LAZY_PADDLENLP, PADDLENLP_ROTARY),
    "paddlex": _HostPatches("PaddleX", LAZY_PADDLEX, PADDLEX_ROTARY),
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
    with set_context(_building, building):
        model = construct()
    return replace_everywhere(model, building.repeats)


def _require_buildable(settings: Mapping[str, Any]) -> None:
    """Layers and rotary tables are built before any tensor can show that the config is absurd."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _require_buildable(value)
        for pattern, limit in _LIMITS.items():
            values = value if isinstance(value, list) else [value]
            if re.search(pattern, str(name)) and any(isinstance(each, int | float) and each > limit for each in values):
                raise QuantizationError(f"The model's config sets {name} to {value}, and the limit is {limit:,}.")


def _set_up_for_one_cpu(config: Any) -> None:
    config.dtype = "float32"
    config.tensor_parallel_degree = 1
    for option in _ACCELERATOR_OPTIONS:
        if getattr(config, option, False):
            setattr(config, option, False)
    for part in vars(config).values():
        if hasattr(part, "model_type"):  # the config of a vision encoder, for one
            _set_up_for_one_cpu(part)


def build_skeleton(
    model_class: Any, settings: Mapping[str, Any], overrides: Mapping[str, Any], construct: Callable[..., Layer]
) -> Layer:
    """Builds a model of either host in float32 and eval mode, without allocating its parameters.

    Args:
        settings: The content of the checkpoint's config.json.
        overrides: Changes to the config. Those that it has no place for go to `construct`.
        construct: Makes the model, given the config object and those keywords.
    """
    host = next(filter(None, (_HOSTS.get(kind.__module__.partition(".")[0]) for kind in model_class.__mro__)))
    apply_on_first_use(host.lazy_weights)
    apply_on_first_use(host.shared_rotary, is_required=False)  # it only saves memory
    _require_buildable(settings)
    try:
        config, keywords = model_class.config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
        _set_up_for_one_cpu(config)
        model = _build_without_weights(partial(construct, config, **keywords))
    except QuantizationError:
        raise
    except Exception as error:  # whatever a config's values make the host's constructors raise
        raise QuantizationError(
            f"{host.title} cannot build a {model_class.__name__} from this config ({error!r}). "
            f"Either the config is damaged, or {host.title} lacks this form of the model."
        ) from None
    model.eval()
    return model


def _build_without_weights(construct: Callable[[], Layer]) -> Layer:
    try:
        return _build(construct, _Building())
    except (RuntimeError, ValueError):  # some constructors use a parameter, as Pegasus's fills its table of positions
        model = _build(construct, _Building(is_lazy=False))
    for parameter in model.parameters():
        release(parameter)
    return model
