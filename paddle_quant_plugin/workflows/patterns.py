"""The layer patterns of `include`, `exclude` and `bits`."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from ..errors import QuantizationError
from ..recipe import Recipe


def matches(name: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        try:
            return bool(re.search(pattern[3:], name))
        except re.error as error:
            raise QuantizationError(f"The pattern {pattern!r} is no regular expression: {error}.") from None
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def check_patterns(names: Collection[str], recipe: Recipe) -> None:
    for pattern in (*recipe.include, *recipe.exclude, *recipe.bits):
        if not any(matches(name, pattern) for name in names):
            raise QuantizationError(
                f"The pattern {pattern!r} matches no layer. Layers have names such as {', '.join(list(names)[:3])}."
            )


def why_left_out(names: Sequence[str], recipe: Recipe) -> str | None:
    """For a layer that answers to any of `names`."""
    if pattern := next((each for each in recipe.exclude if any(matches(name, each) for name in names)), None):
        return f"excluded by {pattern!r}"
    if recipe.include and not any(matches(name, each) for each in recipe.include for name in names):
        return "not among the included layers"
    return None


def select(layers: Mapping[str, Sequence[str]], recipe: Recipe) -> dict[str, str]:
    """The reason for each layer that the patterns leave out."""
    check_patterns(dict.fromkeys(name for names in layers.values() for name in names), recipe)
    return {layer: reason for layer, names in layers.items() if (reason := why_left_out(names, recipe))}
