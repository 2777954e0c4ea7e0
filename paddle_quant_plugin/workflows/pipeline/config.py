"""Walks a PaddleX pipeline config, and reads and checks its `quantize:` keys.

A stage is one model of the pipeline, and a result is the folder of a quantized pipeline.
This module is imported with PaddleX and paddleocr, so it may not import Paddle.
"""

import contextlib
import difflib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from ...errors import QuantizationError
from ...recipe import Recipe, make_recipe, option_name, recipe_record
from ...result_files import DATA_FIELDS, has_manifest
from ...runtime.yaml_keys import describe_repeated_option
from ..keyword import KEY, requested_recipe

_log = logging.getLogger(__name__)

PipelineConfig = dict[str, Any]
StagePath = tuple[str, ...]  # the names that lead to a sub-pipeline or a module of a config

PIPELINE_CONFIG = "pipeline.yaml"
# Under this key, a module's config may hold a function that takes the place of PaddleX's `create_predictor`.
PREDICTOR_FACTORY = "_paddle_quant_predictor_factory"
_LIKELY_SPELLINGS = (KEY, "quantization", "quant")


def copy_config(config: Any) -> Any:
    """Returns a copy in plain dicts and lists. PaddleX's own dicts deep-copy wrongly, and YAML cannot write them."""
    if isinstance(config, Mapping):
        return {key: copy_config(value) for key, value in config.items()}
    return list(map(copy_config, config)) if isinstance(config, list | tuple) else config


def walk(config: PipelineConfig, path: StagePath = ()) -> Iterator[tuple[StagePath, PipelineConfig]]:
    """Yields the path and the config of the pipeline, and then of all its sub-pipelines and modules."""
    yield path, config
    for section in ("SubPipelines", "SubModules"):
        for name, part in (config.get(section) or {}).items():
            if isinstance(part, dict):
                yield from walk(part, (*path, str(name)))


def stage_name(path: StagePath) -> str:
    """Returns the name that messages and reports give a stage."""
    return ".".join(path)


def folder_name(path: StagePath) -> str:
    """Returns the name of a quantized stage's folder within the pipeline's result."""
    return ".".join(re.sub(r"[^\w-]", "_", name) for name in path)


def has_quantized_model(config: PipelineConfig) -> bool:
    """Returns whether this module, or any module of this pipeline, has a quantized folder as its `model_dir`."""
    return any(has_manifest(part["model_dir"]) for _, part in walk(config) if part.get("model_dir"))


def read_recipe(part: Mapping[str, Any]) -> Recipe | None:
    """Returns the recipe of a pipeline's or a module's own `quantize:` key, and refuses a misspelling of that key."""
    for key in map(str, part):
        if key != KEY and difflib.get_close_matches(key.lower(), _LIKELY_SPELLINGS, n=1, cutoff=0.85):
            raise QuantizationError(f"The config has the key {key!r}, which PaddleX would ignore. Write {KEY!r}.")
    return requested_recipe(part.get(KEY))


def dump_recipe(quantize: Any) -> object:
    """Returns a value of `quantize=` in the form that a config file holds."""
    if isinstance(quantize, str | bool):
        return quantize
    recipe = make_recipe(quantize)
    record = recipe_record(recipe)
    for name in DATA_FIELDS:
        if getattr(recipe, name) is not None and record[name] is None:
            _log.warning("A config cannot hold %s that is in memory. Give it a path in the file.", name)
    chosen = recipe.model_dump(mode="json", exclude_defaults=True, exclude=set(DATA_FIELDS))
    paths = {name: os.path.abspath(record[name]) for name in DATA_FIELDS if record[name]}
    return {"scheme": recipe.scheme} | chosen | paths


def check_config(config: Mapping[str, Any], file: str | None) -> PipelineConfig:
    """Checks every recipe of a config. Returns a copy in which data paths that are relative to `file` are resolved."""
    if file and os.path.isfile(file):
        _refuse_repeated_keys(Path(file))
    copy = copy_config(config)
    for _, part in walk(copy):
        read_recipe(part)
        if file and isinstance(part.get(KEY), dict):
            _resolve_data_paths(part[KEY], Path(file).parent)
    return copy


def _refuse_repeated_keys(path: Path) -> None:
    """Refuses a `quantize:` key, or an option under it, that is given twice. Other keys are left to PaddleX."""
    pending = [yaml.compose(path.read_bytes(), yaml.SafeLoader)]
    visited = set()  # an alias leads to the same node again
    while pending:
        node = pending.pop()
        if not isinstance(node, yaml.MappingNode) or id(node) in visited:
            continue
        visited.add(id(node))
        recipes = [value for key, value in node.value if key.value == KEY]
        repeated = recipes and describe_repeated_option(recipes[0], option_name)
        if len(recipes) > 1:
            repeated = f"line {recipes[1].start_mark.line + 1} gives {KEY!r} a second time"
        if repeated:
            raise QuantizationError(f"In {path}, {repeated}. Keep one.")
        pending += [value for _, value in node.value]


def _resolve_data_paths(options: dict[str, Any], folder: Path) -> None:
    """Resolves each data path against `folder`, if it exists there and not in the current directory."""
    for name in DATA_FIELDS:
        path = options.get(name)
        if isinstance(path, str) and not os.path.exists(path) and (folder / path).exists():
            options[name] = str(folder / path)


def relocate_stages(config: PipelineConfig, file: str) -> None:
    """Points a result's config at the stages' folders beside `file`, since its absolute paths break if it is moved."""
    folder = Path(file).absolute().parent
    if Path(file).name != PIPELINE_CONFIG or not has_manifest(folder):
        return
    for path, part in walk(config):
        stage = folder / folder_name(path)
        if part.get("model_dir") and Path(part["model_dir"]).name == stage.name and has_manifest(stage):
            part["model_dir"] = str(stage)


@contextlib.contextmanager
def naming_stage(path: StagePath) -> Iterator[None]:
    """Puts the stage's name before the message of any QuantizationError within the block."""
    try:
        yield
    except QuantizationError as error:
        error.args = (f"{stage_name(path)}: {error}",)
        raise


def point_at_results(config: PipelineConfig, folder: Path, engines: Mapping[str, str | None]) -> PipelineConfig:
    """Returns a copy of the config whose quantized stages load from `folder`.

    `engines` maps the `folder_name` of each quantized stage to its engine.
    """
    config = copy_config(config)
    for path, part in walk(config):
        if folder_name(path) in engines:
            part["model_dir"] = str(folder / folder_name(path))
            part.pop(KEY, None)
            set_engine(part, engines[folder_name(path)])
    return config


def set_engine(module: PipelineConfig, engine: str | None) -> None:
    """Sets a module's engine, unless that is PaddleX's default.

    The former engine's settings are dropped, since the new engine would reject them.
    """
    if engine not in (None, "paddle_static"):
        module |= {"engine": engine, "engine_config": {}}
        module.pop("use_hpip", None)
