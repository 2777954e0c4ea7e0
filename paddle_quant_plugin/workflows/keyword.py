"""Reads the value of `quantize`, given as a keyword or a config key to PaddleNLP, PaddleX or PaddleOCR.

This module is imported whenever one of those libraries is.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..recipe import Recipe

KEY = "quantize"


def is_requested(quantize: object) -> bool:
    """Returns whether a value of `quantize` turns quantization on."""
    return quantize is not None and quantize is not False


def has_key(config: object) -> bool:
    """Returns whether a config asks to quantize, at any depth."""
    if not isinstance(config, Mapping):
        return False
    return is_requested(config.get(KEY)) or any(map(has_key, config.values()))


def requested_recipe(quantize: Any) -> Recipe | None:
    """Returns the recipe that a value of `quantize` names, or None if it turns quantization off."""
    if not is_requested(quantize):
        return None
    from ..recipe import make_recipe  # a process that quantizes nothing need not import it

    return make_recipe(quantize)
