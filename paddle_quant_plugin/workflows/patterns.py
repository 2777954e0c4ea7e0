"""The layer patterns of `include`, `exclude` and `bits`."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain

from ..errors import QuantizationError
from ..recipe import Recipe

_REGEX_PREFIX = "re:"
_NAMES_IN_A_HINT = 3


def matches(name: str, pattern: str) -> bool:
    """Matches a regular expression after `re:`, or a glob for the whole name or for some of its dotted parts."""
    if pattern.startswith(_REGEX_PREFIX):
        try:
            return bool(re.search(pattern.removeprefix(_REGEX_PREFIX), name))
        except re.error as error:
            raise QuantizationError(f"The pattern {pattern!r} is no regular expression: {error}.") from None
    parts = pattern.strip(".")
    return fnmatchcase(name, pattern) or fnmatchcase(f".{name}.", f"*.{parts}.*")


def _matches_any(names: Collection[str], pattern: str) -> bool:
    return any(matches(name, pattern) for name in names)


def check_patterns(names: Collection[str], recipe: Recipe) -> None:
    """Refuses a pattern that matches none of the layers' `names`."""
    for pattern in (*recipe.include, *recipe.exclude, *recipe.bits):
        if not _matches_any(names, pattern):
            examples = ", ".join(list(names)[:_NAMES_IN_A_HINT])
            raise QuantizationError(f"The pattern {pattern!r} matches no layer. Layers have names such as {examples}.")


def why_left_out(names: Sequence[str], recipe: Recipe) -> str | None:
    """Returns why the patterns leave out the layer that answers to any of `names`, or None if they do not."""
    for pattern in recipe.exclude:
        if _matches_any(names, pattern):
            return f"excluded by {pattern!r}"
    if recipe.include and not any(_matches_any(names, pattern) for pattern in recipe.include):
        return "not among the included layers"
    return None


def select(layers: Mapping[str, Sequence[str]], recipe: Recipe) -> dict[str, str]:
    """Returns the reason for each layer that the patterns leave out. `layers` gives the names that each answers to."""
    check_patterns(dict.fromkeys(chain.from_iterable(layers.values())), recipe)
    reasons = {layer: why_left_out(names, recipe) for layer, names in layers.items()}
    return {layer: reason for layer, reason in reasons.items() if reason}
