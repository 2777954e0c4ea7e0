"""Applies the table of patches, feature by feature."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ..errors import QuantizationError
from ..workflows.keyword import KEY, has_key, is_asked_for
from .patches import FEATURES, PATCHES, Feature, Patch

# Each feature that has been tried, with the reason why it is lost, or None if it is active.
_losses: dict[Feature, str | None] = {}
_replacements: dict[tuple[str, Callable], Callable] = {}  # by the wrapper's name and the original
_first_use = threading.RLock()


class _Seam(NamedTuple):
    """`value` is as its `owner` stores it, so it may be a classmethod or a property."""

    owner: object
    name: str
    value: Any


def find_seam(target: str) -> _Seam:
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, import_module(module))
    return _Seam(owner, name, inspect.getattr_static(owner, name) if owners else getattr(owner, name))


def _wrapped(value: Any, wrap: Callable, wrapper_name: str) -> Any:
    """Every name of a function gets the same replacement, and a replacement is not wrapped again."""
    if isinstance(value, classmethod):
        return classmethod(_wrapped(value.__func__, wrap, wrapper_name))
    if isinstance(value, property):
        return property(_wrapped(value.fget, wrap, wrapper_name))
    if not inspect.isroutine(value):
        return wrap(value)
    if (wrapper_name, getattr(value, "__wrapped__", None)) in _replacements:
        return value
    if (wrapper_name, value) not in _replacements:
        _replacements[wrapper_name, value] = functools.wraps(value)(wrap(value))
    return _replacements[wrapper_name, value]


def _replace(seam: _Seam, wrap: Callable, wrapper_name: str) -> None:
    replacement = _wrapped(seam.value, wrap, wrapper_name)
    if replacement is not seam.value:
        setattr(seam.owner, seam.name, replacement)


def _wrapper(name: str) -> Callable:
    module, _, function = name.partition(":")
    return getattr(import_module(f".{module}", __package__), function)


def _refusing(feature: Feature, original: Callable) -> Callable:
    def refuse_quantize(*args: object, **kwargs: object) -> object:
        if is_asked_for(kwargs.get(KEY)) or any(map(has_key, (*args, *kwargs.values()))):
            raise unavailable(feature)
        return original(*args, **kwargs)

    return refuse_quantize


def _install(feature: Feature) -> None:
    """Every seam and wrapper is found before any is changed, so that no host is left half patched."""
    seams: list[tuple[Patch, _Seam]] = []
    wrappers: dict[str, Callable] = {}
    cause = feature.needs and why_lost(feature.needs)
    for patch in PATCHES:
        for target in patch.targets if patch.feature is feature else ():
            try:
                seams.append((patch, find_seam(target)))
                if patch.wrapper and not cause:
                    wrappers[patch.wrapper] = _wrapper(patch.wrapper)
            except Exception as error:  # whatever an unknown version has changed, the host must still import
                cause = cause or f"{target.replace(':', '.')} cannot be patched ({error!r})"
    _losses[feature] = cause or None
    for patch, seam in seams:
        if not cause and patch.wrapper:
            _replace(seam, wrappers[patch.wrapper], patch.wrapper)
        elif cause and patch.takes_quantize:
            _replace(seam, functools.partial(_refusing, feature), feature.name)
    if cause:
        print(f"paddle-quant-plugin: {_loss(feature)}", file=sys.stderr)


def why_lost(feature: Feature) -> str | None:
    """Applies the feature's patches unless that has been tried. Returns None if the feature is active."""
    if feature not in _losses:
        _install(feature)
    return _losses[feature]


def is_active(feature: Feature) -> bool:
    return _losses.get(feature, "It has not been tried.") is None


def _loss(feature: Feature) -> str:
    return f'"{feature.name}" is unavailable, because {_losses[feature]}. Run `paddle-quant doctor`.'


def unavailable(feature: Feature) -> QuantizationError:
    return QuantizationError(f"The feature {_loss(feature)}")


def apply_on_first_use(feature: Feature, is_required: bool = True) -> None:
    with _first_use:
        if why_lost(feature) and is_required:
            raise unavailable(feature)


def features_of(module_name: str) -> list[Feature]:
    """Returns the features that wait for this module's import."""
    return [feature for feature in FEATURES if feature.module == module_name]
