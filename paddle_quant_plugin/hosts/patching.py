"""Applies the table in `patches.py` to the hosts (PaddleNLP, PaddleX and paddleocr), feature by feature.

A *feature* is a group of patches. If they cannot all be applied, none is, and the feature is *lost*.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ..errors import QuantizationError
from ..workflows.keyword import KEY, has_key, is_requested
from .patches import FEATURES, Feature, Patch

_failures: dict[Feature, str | None] = {}  # each feature that has been tried: why it is lost, or None if it is active
_replacements: dict[tuple[str, Callable], Callable] = {}  # by the wrapper's name and the original
_first_use_lock = threading.RLock()


class _Target(NamedTuple):
    """An attribute of a host. `value` is as its `owner` stores it, so it may be a classmethod or a property."""

    owner: object
    name: str
    value: Any


def find_target(target: str) -> _Target:
    """Imports and returns the attribute that `module:attribute` names."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, import_module(module))
    return _Target(owner, name, inspect.getattr_static(owner, name) if owners else getattr(owner, name))


def _wrap(value: Any, wrapper: Callable, wrapper_name: str) -> Any:
    """Returns the value's replacement. All aliases of a function share one replacement, and none is wrapped twice."""
    if isinstance(value, classmethod):
        return classmethod(_wrap(value.__func__, wrapper, wrapper_name))
    if isinstance(value, property):
        return property(_wrap(value.fget, wrapper, wrapper_name))
    if not inspect.isroutine(value):
        return wrapper(value)
    if (wrapper_name, getattr(value, "__wrapped__", None)) in _replacements:
        return value
    if (wrapper_name, value) not in _replacements:
        _replacements[wrapper_name, value] = functools.wraps(value)(wrapper(value))
    return _replacements[wrapper_name, value]


def _replace(target: _Target, wrapper: Callable, wrapper_name: str) -> None:
    replacement = _wrap(target.value, wrapper, wrapper_name)
    if replacement is not target.value:
        setattr(target.owner, target.name, replacement)


def _wrap_lost_target(feature: Feature, original: Callable) -> Callable:
    """Returns a function that raises if it is asked to quantize, and otherwise calls the host's `original`."""

    def refuse_quantize(*args: object, **kwargs: object) -> object:
        if is_requested(kwargs.get(KEY)) or any(map(has_key, (*args, *kwargs.values()))):
            raise QuantizationError(f"The feature {_describe_loss(feature)}")
        return original(*args, **kwargs)

    return refuse_quantize


def apply_patches(feature: Feature) -> str | None:
    """Applies the feature's patches, unless that has been tried. Returns why it is lost, or None if it is active.

    Every target and wrapper is found before any target is changed, so that no host is left half patched.
    """
    if feature in _failures:
        return _failures[feature]
    targets: list[tuple[Patch, _Target]] = []
    wrappers: dict[str, Callable] = {}
    failure = apply_patches(feature.needs) if feature.needs else None
    for patch in feature.patches:
        for name in patch.targets:
            try:
                targets.append((patch, find_target(name)))
                if patch.wrapper and not failure:
                    module, _, function = patch.wrapper.partition(":")
                    wrappers[patch.wrapper] = getattr(import_module(f".{module}", __package__), function)
            except Exception as error:  # whatever an unknown version has changed, the host must still import
                failure = failure or f"{name.replace(':', '.')} cannot be patched ({error!r})"
    _failures[feature] = failure
    for patch, target in targets:
        if not failure and patch.wrapper:
            _replace(target, wrappers[patch.wrapper], patch.wrapper)
        elif failure and patch.takes_quantize:
            _replace(target, functools.partial(_wrap_lost_target, feature), feature.name)
    if failure:
        print(f"paddle-quant-plugin: {_describe_loss(feature)}", file=sys.stderr)
    return failure


def apply_on_first_use(feature: Feature, is_required: bool = True) -> None:
    """Applies the feature's patches under a lock. If `is_required` is set, a lost feature raises an error."""
    with _first_use_lock:
        if apply_patches(feature) and is_required:
            raise QuantizationError(f"The feature {_describe_loss(feature)}")


def is_active(feature: Feature) -> bool:
    return feature in _failures and _failures[feature] is None


def _describe_loss(feature: Feature) -> str:
    return f'"{feature.name}" is unavailable, because {_failures[feature]}. Run `paddle-quant doctor`.'


def find_features(module_name: str) -> list[Feature]:
    """Returns the features whose patches wait for this module's import."""
    return [feature for feature in FEATURES if feature.module == module_name]
