"""Reads the value of `quantize`, as a host's function or config gets it. This is imported with each host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..recipe import Recipe


def is_asked_for(quantize: object) -> bool:
    return quantize is not None and quantize is not False


def recipe_asked_for(quantize: Any) -> Recipe | None:
    if not is_asked_for(quantize):
        return None
    from ..recipe import as_recipe  # a float model's process need not import it

    return as_recipe(quantize)
