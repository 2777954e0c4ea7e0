"""Walks a PaddleX pipeline config, and reads its `quantize:` keys."""

from __future__ import annotations

import difflib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import QuantizationError
from ...recipe import Recipe, recipe_record
from ...result_files import DATA_FIELDS, has_manifest
from ..keyword import KEY, recipe_asked_for

if TYPE_CHECKING:
    pass

_log = logging.getLogger(__name__)

PIPELINE_CONFIG = "pipeline.yaml"
_SECTIONS = ("SubPipelines", "SubModules")
_NEAR_MISSES = (KEY, "quantization", "quant")

PipelineConfig = dict[str, Any]
StagePath = tuple[str, ...]  # the names that lead to a part of a config

# A module's config may hold a function of its model's name and options, which gives the pipeline its predictor.
STAND_IN = "_paddle_quant_stand_in"
# These change nothing that reaches any model. A model counts by its content, wherever it lies.
_RUNNING_KEYS = ("batch_size", "score_thresh", "return_word_box", "model_dir", "engine", "engine_config", "Serving")


def to_plain(config: Any) -> Any:
    """A copy in ordinary dicts and lists. PaddleX's own dicts deep-copy wrongly, and YAML cannot write them."""
    if isinstance(config, Mapping):
        return {key: to_plain(value) for key, value in config.items()}
    return list(map(to_plain, config)) if isinstance(config, list | tuple) else config


def walk(config: PipelineConfig, path: StagePath = ()) -> Iterator[tuple[StagePath, PipelineConfig]]:
    """The pipeline, then all of its sub-pipelines and modules."""
    yield path, config
    for section in _SECTIONS:
        for name, part in (config.get(section) or {}).items():
            if isinstance(part, dict):
                yield from walk(part, (*path, str(name)))


def recipe_of(part: Mapping[str, Any]) -> Recipe | None:
    for key in map(str, part):
        if key != KEY and difflib.get_close_matches(key.lower(), _NEAR_MISSES, n=1, cutoff=0.85):
            raise QuantizationError(f"The config has the key {key!r}, which PaddleX would ignore. Write {KEY!r}.")
    return recipe_asked_for(part.get(KEY))


def names_data(part: Mapping[str, Any]) -> bool:
    recipe = recipe_of(part)
    return recipe is not None and any(getattr(recipe, name) is not None for name in DATA_FIELDS)


def ready_config(config: PipelineConfig, folder: Path, engines: Mapping[str, str | None]) -> PipelineConfig:
    """Returns the config in which the quantized stages come from `folder`. `engines` has each by its folder's name."""
    config = to_plain(config)
    for path, part in walk(config):
        if folder_name(path) in engines:
            part["model_dir"] = str(folder / folder_name(path))
            part.pop(KEY, None)
            set_engine(part, engines[folder_name(path)])
    return config


def as_written(value: Any) -> object:
    """What `quantize=` was given, as a config file holds it."""
    from ...recipe import as_recipe

    if isinstance(value, str | bool):
        return value
    recipe = as_recipe(value)
    record = recipe_record(recipe)
    for name in DATA_FIELDS:
        if getattr(recipe, name) is not None and record[name] is None:
            _log.warning("A config cannot hold %s that is in memory. Give it a path in the file.", name)
    chosen = recipe.model_dump(mode="json", exclude_defaults=True, exclude=set(DATA_FIELDS))
    paths = {name: os.path.abspath(record[name]) for name in DATA_FIELDS if record[name]}
    return {"scheme": recipe.scheme} | chosen | paths


def checked(config: Mapping[str, Any], file: str | None) -> PipelineConfig:
    """A copy whose recipes all hold, and whose data paths may have been relative to its file."""
    if file and os.path.isfile(file):
        _refuse_repeated_keys(Path(file))
    copy = to_plain(config)
    for _, part in walk(copy):
        recipe_of(part)
        if file and isinstance(part.get(KEY), dict):
            _resolve_data_paths(part[KEY], Path(file).parent)
    return copy


def set_engine(module: PipelineConfig, engine: str | None) -> None:
    """Names any engine but PaddleX's default, and drops the former engine's settings, which it would reject."""
    if engine not in (None, "paddle_static"):
        module |= {"engine": engine, "engine_config": {}}
        module.pop("use_hpip", None)


def whole_pipeline(name: str) -> QuantizationError:
    return QuantizationError(f"{name} holds a whole pipeline. Give the folder of one of its stages.")


def follow_move(config: PipelineConfig, file: str) -> None:
    """A ready config's paths are absolute. Wherever its folder now lies, its stages are the ones beside it."""
    folder = Path(file).absolute().parent
    if Path(file).name != PIPELINE_CONFIG or not has_manifest(folder):
        return
    for path, part in walk(config):
        stage = folder / folder_name(path)
        if part.get("model_dir") and Path(part["model_dir"]).name == stage.name and has_manifest(stage):
            part["model_dir"] = str(stage)


def stage_name(path: StagePath) -> str:
    """As messages and reports give it."""
    return ".".join(path)


def folder_name(path: StagePath) -> str:
    """Of a quantized stage."""
    return ".".join(re.sub(r"[^\w-]", "_", name) for name in path)


def _refuse_repeated_keys(path: Path) -> None:
    """Of ours. PaddleX has read the file already, and what it makes of its own keys is its affair."""
    import yaml

    from ...recipe import option_name
    from ...runtime.yaml_keys import repeated_option

    pending = [yaml.compose(path.read_bytes(), yaml.SafeLoader)]
    visited = set()  # an alias leads to the same node again
    while pending:
        node = pending.pop()
        if not isinstance(node, yaml.MappingNode) or id(node) in visited:
            continue
        visited.add(id(node))
        recipes = [value for key, value in node.value if key.value == KEY]
        repeated = recipes and repeated_option(recipes[0], option_name)
        if len(recipes) > 1:
            repeated = f"line {recipes[1].start_mark.line + 1} gives {KEY!r} a second time"
        if repeated:
            raise QuantizationError(f"In {path}, {repeated}. Keep one.")
        pending += [value for _, value in node.value]


def _resolve_data_paths(options: dict[str, Any], folder: Path) -> None:
    for name in DATA_FIELDS:
        path = options.get(name)
        if isinstance(path, str) and not os.path.exists(path) and (folder / path).exists():
            options[name] = str(folder / path)


def without_running_keys(config: PipelineConfig) -> PipelineConfig:
    config = to_plain(config)
    for path, part in walk(config):
        for key in (*_RUNNING_KEYS, *[KEY] * (not path or names_data(part))):
            part.pop(key, None)
    return config
