"""Walks a PaddleX pipeline config, and reads its `quantize:` keys."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import QuantizationError
from ...recipe import Recipe, as_recipe

KEY = "quantize"
_SECTIONS = ("SubPipelines", "SubModules")
Config = dict[str, Any]


def plain(config: Any) -> Any:
    """A copy in ordinary dicts and lists. PaddleX's own dicts deep-copy wrongly, and YAML cannot write them."""
    if isinstance(config, Mapping):
        return {key: plain(value) for key, value in config.items()}
    return list(map(plain, config)) if isinstance(config, list | tuple) else config


def walk(config: Config, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Config]]:
    """The pipeline, then all of its sub-pipelines and modules."""
    yield path, config
    for section in _SECTIONS:
        for name, part in (config.get(section) or {}).items():
            if isinstance(part, dict):
                yield from walk(part, (*path, str(name)))


def recipe_of(part: Mapping[str, Any]) -> Recipe | None:
    for key in map(str, part):
        if key != KEY and difflib.get_close_matches(key.lower(), (KEY, "quantization", "quant"), 1, 0.85):
            raise QuantizationError(f"The config has the key {key!r}, which PaddleX would ignore. Write {KEY!r}.")
    return None if part.get(KEY) is None or part[KEY] is False else as_recipe(part[KEY])


def checked(config: Mapping[str, Any], file: str | None) -> Config:
    """A copy whose recipes all hold, and whose data paths may have been relative to its file."""
    copy = plain(config)
    for _, part in walk(copy):
        recipe_of(part)
        for name in ("calib", "eval") if file and isinstance(part.get(KEY), dict) else ():
            value = part[KEY].get(name)
            if isinstance(value, str) and not os.path.exists(value) and (Path(file or "").parent / value).exists():
                part[KEY][name] = str(Path(file or "").parent / value)
    return copy
