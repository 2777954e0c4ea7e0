"""Builds a skeleton, which is a model without allocated weights, in a way that affects no other thread.

The hosts, PaddleNLP and PaddleX, have guards for this (`LazyGuard`, `no_init_weights` and `dtype_guard`). But those set
globals, so a float model that another thread built meanwhile would be left without weights. The `wrap_` functions here
patch the readers of those globals once, so that they ask a context variable first.
"""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from paddle.nn import Layer

from ..context import set_context
from ..errors import QuantizationError
from ..nn.surgery import replace_everywhere
from ..nn.tensors import release
from .patches import LAZY_PADDLENLP, LAZY_PADDLEX, PADDLENLP_ROTARY, PADDLEX_ROTARY
from .patching import apply_on_first_use

# These config options ask for kernels that a CPU lacks.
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
# The largest value of each setting whose name matches the pattern.
_LIMITS = {
    "layers?$|^depths?$|experts$|^block_(sizes|repeats)$|hidden_groups$": 4096,
    "positions?(_embeddings)?$": 1 << 24,
}
# By package: the host's name, its patches that skip weight initialization, and its patches that share RoPE tables.
_HOSTS = {
    "paddlenlp": ("PaddleNLP", LAZY_PADDLENLP, PADDLENLP_ROTARY),
    "paddlex": ("PaddleX", LAZY_PADDLEX, PADDLEX_ROTARY),
}


@dataclass
class _BuildState:
    """The state of one skeleton's construction.

    Attributes:
        is_lazy: Whether parameters are created without memory.
        rotaries: The first rotary layer of each class and set of arguments.
        duplicates: Maps each later rotary layer, which is left empty, to the equal first layer that will replace it.
    """

    is_lazy: bool
    rotaries: dict[str, Layer] = field(default_factory=dict)
    duplicates: dict[Layer, Layer] = field(default_factory=dict)


_build_state: ContextVar[_BuildState | None] = ContextVar("build_state", default=None)


def wrap_lazy_state(original: Callable) -> Callable:
    """Makes Paddle create a skeleton's parameters without memory, as it does under `LazyGuard`."""

    def state(helper: object) -> bool:
        build = _build_state.get()
        return (build is not None and build.is_lazy) or original(helper)

    return state


def wrap_get_default_dtype(original: Callable) -> Callable:
    """Makes float32 the default dtype while a skeleton is built."""
    return lambda cls: "float32" if _build_state.get() else original(cls)


def wrap_init_weights(original: Callable) -> Callable:
    """Makes the host skip the initialization of a skeleton's weights."""
    return lambda model: None if _build_state.get() else original(model)


def wrap_rotary_init(original: Callable) -> Callable:
    """Returns a constructor that leaves a skeleton's rotary layer empty if an equal one has been built."""

    def __init__(self: Layer, *args: object, **kwargs: object) -> None:
        build = _build_state.get()
        if build:
            key = repr((original, type(self), args, kwargs))
            first = build.rotaries.setdefault(key, self)
            if first is not self:
                Layer.__init__(self)
                build.duplicates[self] = first
                return
        original(self, *args, **kwargs)

    return __init__


def build_skeleton(
    model_class: Any, settings: Mapping[str, Any], overrides: Mapping[str, Any], construct: Callable[..., Layer]
) -> Layer:
    """Builds a model of either host in float32 and eval mode, without allocating its parameters.

    Args:
        settings: The content of the checkpoint's config.json.
        overrides: Changes to the config. Any key that the config lacks is passed to `construct`.
        construct: Makes the model, given the config object and those keywords.
    """
    packages = (base.__module__.partition(".")[0] for base in model_class.__mro__)
    host, lazy_weights, shared_rotary = next(_HOSTS[package] for package in packages if package in _HOSTS)
    apply_on_first_use(lazy_weights)
    apply_on_first_use(shared_rotary, is_required=False)  # it only saves memory
    _check_limits(settings)
    try:
        config, keywords = model_class.config_class.from_dict(settings, return_unused_kwargs=True, **overrides)
        _configure_for_cpu(config)
        model = _construct_without_weights(partial(construct, config, **keywords))
    except QuantizationError:
        raise
    except Exception as error:  # whatever a config's values make the host's constructors raise
        raise QuantizationError(
            f"{host} cannot build a {model_class.__name__} from this config ({error!r}). "
            f"Either the config is damaged, or {host} lacks this form of the model."
        ) from None
    model.eval()
    return model


def _check_limits(settings: Mapping[str, Any]) -> None:
    """Refuses an absurd number of layers or positions, which would be built before any tensor's shape is checked."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _check_limits(value)
        for pattern, limit in _LIMITS.items():
            values = value if isinstance(value, list) else [value]
            if re.search(pattern, str(name)) and any(isinstance(each, int | float) and each > limit for each in values):
                raise QuantizationError(f"The model's config sets {name} to {value}, and the limit is {limit:,}.")


def _configure_for_cpu(config: Any) -> None:
    """Sets a config and its nested configs to float32, without tensor parallelism or accelerator-only kernels."""
    config.dtype = "float32"
    config.tensor_parallel_degree = 1
    for option in _ACCELERATOR_OPTIONS:
        if getattr(config, option, False):
            setattr(config, option, False)
    for part in vars(config).values():
        if hasattr(part, "model_type"):  # a nested config, such as a vision encoder's
            _configure_for_cpu(part)


def _construct_without_weights(construct: Callable[[], Layer]) -> Layer:
    """Constructs the model lazily. If that fails, it is constructed with real parameters, which are then freed."""
    try:
        return _construct_with_state(construct, _BuildState(is_lazy=True))
    # some constructors use a parameter, as Pegasus's does to fill its position embedding
    except (RuntimeError, ValueError):
        model = _construct_with_state(construct, _BuildState(is_lazy=False))
    for parameter in model.parameters():
        release(parameter)
    return model


def _construct_with_state(construct: Callable[[], Layer], build: _BuildState) -> Layer:
    """Constructs the model under `build`, and then makes its equal rotary layers share one instance."""
    with set_context(_build_state, build):
        model = construct()
    return replace_everywhere(model, build.duplicates)
