"""The hooks of the entry-point group `paddle_quant`. Each returns the things that a plugin adds."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from .algorithms.interface import Algorithm
    from .architectures.tables import Architecture
    from .exporter import Exporter
    from .host import Host
    from .kernels.interface import Kernels
    from .numerics.observers import Observer
    from .numerics.schemes import Scheme

GROUP = "paddle_quant"
hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)


@_hookspec
def paddle_quant_schemes() -> Iterable[Scheme]:
    """Returns values for `--scheme`."""


@_hookspec
def paddle_quant_algorithms() -> Iterable[Algorithm]:
    """Returns values for `--algorithm`, alone or in a chain."""


@_hookspec
def paddle_quant_observers() -> Iterable[Observer]:
    """Returns values for `--observer`."""


@_hookspec
def paddle_quant_kernels() -> Iterable[Kernels]:
    """Returns the kernels that run on this machine."""


@_hookspec
def paddle_quant_architectures() -> Iterable[Architecture]:
    """Returns model families, each named by its config's `model_type` or its class name."""


@_hookspec
def paddle_quant_exporters() -> Iterable[Exporter]:
    """Returns values for `export --format`."""


@_hookspec
def paddle_quant_commands() -> Iterable[Callable[..., None]]:
    """Returns Typer command functions. Each becomes a subcommand under its own name."""


@_hookspec
def paddle_quant_hosts() -> Iterable[Host]:
    """Returns libraries whose models the commands take."""
