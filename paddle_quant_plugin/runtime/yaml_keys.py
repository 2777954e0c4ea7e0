"""Finds repeated keys in YAML. PyYAML would silently keep only the last value of such a key."""

from collections.abc import Callable

import yaml


def _repeated_key(node: yaml.Node | None, normalize: Callable[[str], str] = str) -> yaml.ScalarNode | None:
    """Returns the first key of a mapping that equals an earlier key, once both are normalized."""
    if not isinstance(node, yaml.MappingNode):
        return None
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if normalize(key.value) in seen:
                return key
            seen.add(normalize(key.value))
    return None


def describe_repeated_option(options: yaml.Node | None, normalize: Callable[[str], str]) -> str | None:
    """Describes the first repeated key among a recipe file's options or within an option's value, or returns None.

    `normalize` maps the different spellings of an option to one name.
    """
    values = [value for _, value in options.value] if isinstance(options, yaml.MappingNode) else []
    repeats = [_repeated_key(options, normalize), *map(_repeated_key, values)]
    key = next(filter(None, repeats), None)
    return None if key is None else f"line {key.start_mark.line + 1} gives {key.value!r} a second time"
