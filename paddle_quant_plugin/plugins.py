"""Loads the built-in plugin and third parties' plugins, and looks up what they add: schemes, algorithms and so on."""

from __future__ import annotations

import difflib
import functools
import importlib
import logging
import os
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, cast

import pluggy

from . import plugin_api
from .errors import QuantizationError

if TYPE_CHECKING:
    from .kernels.interface import Kernels

KINDS = ("schemes", "algorithms", "observers", "kernels", "architectures", "exporters", "commands", "hosts")
_SLOW_KERNELS = ("portable", "generic")
_KERNELS_VARIABLE = "PADDLE_QUANT_KERNELS"
_BUILTIN = "builtin"
_log = logging.getLogger(__name__)
problems: list[str] = []  # why each skipped plugin was skipped, for `doctor`


def _skip(plugin: str, error: BaseException) -> None:
    message = f"Skipped the plugin {plugin!r}: {type(error).__name__}: {error}"
    problems.append(message)
    _log.warning(message)


@functools.cache
def manager() -> pluggy.PluginManager:
    """Returns the manager that holds the built-in plugin and every installed one that loads."""
    plugins = pluggy.PluginManager(plugin_api.GROUP)
    plugins.add_hookspecs(plugin_api)
    plugins.register(importlib.import_module(f"{__package__}.{_BUILTIN}"), _BUILTIN)
    for entry in sorted(entry_points(group=plugin_api.GROUP), key=lambda entry: entry.name):
        name_was_free = not plugins.has_plugin(entry.name)
        try:
            plugins.register(entry.load(), entry.name)
            plugins.check_pending()  # refuses a misspelt hook
        except (Exception, SystemExit) as error:
            if name_was_free and plugins.has_plugin(entry.name):
                plugins.unregister(name=entry.name)
            _skip(entry.name, error)
    return plugins


@functools.cache
def registry(kind: str) -> dict[str, Any]:
    """Returns every item of one of the `KINDS` that the plugins add, by name and alias.

    A plugin cannot take a name that is in use. The exception is an architecture, which replaces a built-in architecture
    of the same name, so that the plugin keeps working when its model family becomes built in.
    """
    hooks = {hook.plugin_name: hook for hook in getattr(manager().hook, f"paddle_quant_{kind}").get_hookimpls()}
    built_in = list(hooks.pop(_BUILTIN).function())
    base_class = type(built_in[0]).__mro__[-2]  # the topmost class below `object`; all items of a kind share it
    found = _index_by_name(kind, built_in)
    in_use = set() if kind == "architectures" else set(found)
    for plugin, hook in sorted(hooks.items()):
        try:
            items = list(hook.function() or ())
            _check_items(kind, items, base_class)
            added = _index_by_name(kind, items)
            taken = added.keys() & in_use
            if taken:
                raise ValueError(f"the name {min(taken)!r} is in use")
        except Exception as error:
            _skip(plugin, error)
        else:
            found.update(added)
            in_use.update(added)
    return found


def _check_items(kind: str, items: list[Any], expected: type) -> None:
    """Raises an error if a plugin's hook gave an item of the wrong type, or a command that Typer rejects."""
    for item in items:
        if not isinstance(item, expected):
            raise TypeError(f"paddle_quant_{kind} gave a {type(item).__name__}, not a {expected.__name__}")
        if kind == "commands":
            import typer

            # A signature that Typer rejects would break every command, so it is tried alone first.
            trial = typer.Typer()
            trial.command()(cast(Callable, item))
            typer.main.get_command(trial)


def _index_by_name(kind: str, items: list[Any]) -> dict[str, Any]:
    if kind == "commands":
        return {command.__name__.replace("_", "-"): command for command in items}
    return {name: item for item in items for name in (item.name, *getattr(item, "aliases", ()))}


def lookup(kind: str, name: str) -> Any:
    """Returns the item of that kind and name. An unknown name raises an error that lists the known ones."""
    known = registry(kind)
    if name in known:
        return known[name]
    close = difflib.get_close_matches(name.lower(), known, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise QuantizationError(f"Unknown {kind.removesuffix('s')} {name!r}.{hint} Choose from: {', '.join(known)}.")


def kernels() -> Kernels:
    """Returns the kernels that PADDLE_QUANT_KERNELS names, or else the best that run on this machine."""
    return _choose_kernels(os.environ.get(_KERNELS_VARIABLE))


def describe_kernels() -> str:
    """Returns the name of the kernels in use and, if they are slow, why no faster kernels are used."""
    name = kernels().name
    return f"{name} (the slow path: {_slow_path_reason()})" if has_slow_kernels() else name


def has_slow_kernels() -> bool:
    return kernels().name in _SLOW_KERNELS


def _slow_path_reason() -> str:
    from .kernels import native

    if os.environ.get(_KERNELS_VARIABLE):
        return f"{_KERNELS_VARIABLE} asks for it"
    return native.why_missing() or "this CPU has neither AVX2 nor NEON's dot products"


@functools.cache
def _choose_kernels(name: str | None) -> Kernels:
    if name:
        return lookup("kernels", name)
    best = max(registry("kernels").values(), key=lambda kernels: kernels.priority)
    if best.name in _SLOW_KERNELS:
        _log.warning("Quantized layers are on the slow path: %s.", _slow_path_reason())
    return best
