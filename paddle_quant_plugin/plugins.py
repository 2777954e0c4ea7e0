"""Loads the plugins, and looks up what they add."""

from __future__ import annotations

import difflib
import functools
import importlib
import logging
import os
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from . import hookspecs
from .errors import QuantizationError

if TYPE_CHECKING:
    from .kernels.interface import Kernels

KINDS = ("schemes", "algorithms", "observers", "kernels", "architectures", "exporters", "commands", "hosts")
_SLOW_KERNELS = ("portable", "generic")
_CHOSEN_KERNELS = "PADDLE_QUANT_KERNELS"
_BUILTIN = "builtin"
_log = logging.getLogger(__name__)
problems: list[str] = []  # why each skipped plugin was skipped, for `doctor`


def _skip(plugin: str, error: BaseException) -> None:
    message = f"Skipped the plugin {plugin!r}: {type(error).__name__}: {error}"
    problems.append(message)
    _log.warning(message)


@functools.cache
def manager() -> pluggy.PluginManager:
    """Holds the built-in plugin and every installed one that loads."""
    plugins = pluggy.PluginManager(hookspecs.GROUP)
    plugins.add_hookspecs(hookspecs)
    plugins.register(importlib.import_module(f"{__package__}.{_BUILTIN}"), _BUILTIN)
    for entry in sorted(entry_points(group=hookspecs.GROUP), key=lambda entry: entry.name):
        _register(plugins, entry)
    return plugins


def _register(plugins: pluggy.PluginManager, entry: EntryPoint) -> None:
    name_was_free = not plugins.has_plugin(entry.name)
    try:
        plugins.register(entry.load(), entry.name)
        plugins.check_pending()  # refuses a misspelt hook
    except (Exception, SystemExit) as error:
        if name_was_free and plugins.has_plugin(entry.name):
            plugins.unregister(name=entry.name)
        _skip(entry.name, error)


@functools.cache
def provided(kind: str) -> dict[str, Any]:
    """Everything of one of the `KINDS`, by name and alias.

    No plugin can take a name that is in use. But its table replaces a built-in one, so that a plugin keeps working
    when its family becomes built in.
    """
    implementations = getattr(manager().hook, f"paddle_quant_{kind}").get_hookimpls()
    built_in = next(hook for hook in implementations if hook.plugin_name == _BUILTIN)
    others = [hook for hook in implementations if hook is not built_in]

    found = _by_name(kind, _items_of(built_in))
    expected = _base_class(next(iter(found.values())))
    in_use = set() if kind == "architectures" else set(found)
    for hook in sorted(others, key=lambda hook: hook.plugin_name):
        try:
            items = _items_of(hook)
            _check_items(kind, items, expected)
            added = _by_name(kind, items)
            taken = added.keys() & in_use
            if taken:
                raise ValueError(f"the name {min(taken)!r} is in use")
        except Exception as error:
            _skip(hook.plugin_name, error)
        else:
            found.update(added)
            in_use.update(added)
    return found


def _items_of(hook: pluggy.HookImpl) -> list[Any]:
    items: Any = hook.function()
    return list(items or ())


def _base_class(item: object) -> type:
    """Its last ancestor before `object`. All things of its kind derive from that."""
    return type(item).__mro__[-2]


def _check_items(kind: str, items: list[Any], expected: type) -> None:
    for item in items:
        if not isinstance(item, expected):
            raise TypeError(f"paddle_quant_{kind} gave a {type(item).__name__}, not a {expected.__name__}")
    if kind == "commands":
        for command in items:
            _try_command(command)


def _try_command(command: Callable[..., None]) -> None:
    """A signature that Typer rejects would take every verb down, so it is tried alone first."""
    import typer

    trial = typer.Typer()
    trial.command()(command)
    typer.main.get_command(trial)


def _by_name(kind: str, items: list[Any]) -> dict[str, Any]:
    if kind == "commands":
        return {command.__name__.replace("_", "-"): command for command in items}
    named = {}
    for item in items:
        named[item.name] = item
        for alias in getattr(item, "aliases", ()):
            named[alias] = item
    return named


def lookup(kind: str, name: str) -> Any:
    """The thing of that kind and name. An unknown name is bad input."""
    known = provided(kind)
    if name in known:
        return known[name]
    close = difflib.get_close_matches(name, known, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise QuantizationError(f"Unknown {kind.removesuffix('s')} {name!r}.{hint} Choose from: {', '.join(known)}.")


def kernels() -> Kernels:
    """Those that PADDLE_QUANT_KERNELS names, or else the best that run on this machine."""
    return _choose_kernels(os.environ.get(_CHOSEN_KERNELS))


def describe_kernels() -> str:
    name = kernels().name
    return f"{name} (the slow path: {_why_slow()})" if has_slow_kernels() else name


def has_slow_kernels() -> bool:
    return kernels().name in _SLOW_KERNELS


def _why_slow() -> str:
    from .kernels import native

    if os.environ.get(_CHOSEN_KERNELS):
        return f"{_CHOSEN_KERNELS} asks for it"
    return native.why_missing() or "this CPU has neither AVX2 nor NEON's dot products"


@functools.cache
def _choose_kernels(name: str | None) -> Kernels:
    if name:
        return lookup("kernels", name)
    best = max(provided("kernels").values(), key=lambda kernels: kernels.priority)
    if best.name in _SLOW_KERNELS:
        _log.warning("Quantized layers are on the slow path: %s.", _why_slow())
    return best
