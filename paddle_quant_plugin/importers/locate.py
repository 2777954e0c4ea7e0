"""Finds a model's files, on disk or on a hub, through PaddleNLP's own resolution."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from paddlenlp.utils import env

from ..checkpoints.weight_files import SUFFIXES
from ..errors import QuantizationError
from ..result_files import MANIFEST_NAME
from ..runtime.json_io import read_json
from ..runtime.model_folders import own_file
from . import companions
from .built_in_names import base_class_name, download_built_in
from .folder_kinds import ModelConfig, holds_our_model
from .hubs import HUBS, Repository, Unreachable, login_advice

_Finder = Callable[[list[str]], Path | None]  # of the first of these file names that a model has
_OptionalFinder = Callable[[str], Path | None]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_AUTO_HUBS = ("huggingface", "bos")

_CONFIGS = [env.CONFIG_NAME, env.LEGACY_CONFIG_NAME]
_WEIGHTS = [
    env.SAFE_WEIGHTS_NAME,
    env.SAFE_WEIGHTS_INDEX_NAME,
    env.PADDLE_WEIGHTS_NAME,
    env.PADDLE_WEIGHTS_INDEX_NAME,
    env.PYTORCH_WEIGHTS_NAME,
    env.PYTORCH_WEIGHTS_INDEX_NAME,
]
_ADAPTERS = [
    env.LORA_WEIGHTS_NAME,
    env.SAFE_PEFT_WEIGHTS_NAME,
    env.SAFE_PEFT_WEIGHTS_INDEX_NAME,
    "adapter_model.safetensors",
    "adapter_model.bin",
]


@dataclass
class ModelFiles:
    """A model's files on this machine.

    Attributes:
        name: Its folder, its id on a hub, or PaddleNLP's name for it.
        companions: The tokenizer's and its other files, by the name that they take in a model folder.
        manifest: Only a quantized model of ours has one.
        hub: Where the files were downloaded from, if `name` is an id.
        built_in: `name` is one of PaddleNLP's own, whose config is in its code.
        is_offline: The hub could not be reached, so it may have more companions than the cache does.
    """

    name: str
    config: ModelConfig
    weights: list[Path]
    companions: dict[str, Path] = field(default_factory=dict)
    manifest: Path | None = None
    hub: str | None = None
    built_in: bool = False
    is_offline: bool = False


def locate(
    model: str | os.PathLike,
    subfolder: str = "",
    hub: str = "auto",
    cache_dir: str | None = None,
    config: ModelConfig | None = None,
    has_adapter: bool = False,
) -> ModelFiles:
    """Finds a model's files, and downloads them if need be.

    Args:
        model: A folder, a config or weights file in one, a PaddleNLP name or a hub id.
        subfolder: The model's place within that folder or repository.
        hub: One of `HUBS`, or "auto" to try Hugging Face and then Baidu.
        cache_dir: Where downloads go, if not into the host's own cache.
        config: Stands in for the model's config file.
        has_adapter: The caller has named one, so one that lies in the folder is not overlooked.
    """
    name = os.path.expanduser(model)
    if hub != "auto" and hub not in HUBS:
        raise QuantizationError(f"Unknown source {hub!r}. Choose from: auto, {', '.join(HUBS)}.")
    if os.path.exists(name):
        return _on_disk(Path(name).absolute(), subfolder, config, has_adapter)
    if hub in ("auto", "bos"):
        base_name = base_class_name(name)
        if base_name:
            built_in = download_built_in(name, base_name, cache_dir)
            return ModelFiles(name, built_in.config, [built_in.weights], built_in=True)
    if not _HUB_ID.fullmatch(name):
        raise QuantizationError(
            f"{name} does not exist. Give a model folder, a weights file, a PaddleNLP name or a hub id."
        )
    repository = _repository_of(name, hub, subfolder, cache_dir)
    files = _gather(name, repository.download, repository.download_optional, config)
    files.companions = companions.on_a_hub(repository.download_optional)
    files.hub = repository.hub
    files.is_offline = repository.is_offline
    return files


def _on_disk(path: Path, subfolder: str, config: ModelConfig | None, has_adapter: bool) -> ModelFiles:
    folder = path / subfolder if path.is_dir() else path.parent
    find = partial(_find_in_folder, folder)
    if find(_ADAPTERS) and not has_adapter:
        raise QuantizationError(
            f"{folder} holds an adapter, which would go unused. Give the base model, and this folder as --adapter."
        )
    if not find(_CONFIGS):
        _refuse_trainer_output(folder)

    weights = None
    if path.is_file() and path.name not in _CONFIGS:
        _require_weights_file(path)
        weights = path
    elif not find(_WEIGHTS):
        weights = _only_weights_file(folder)
    files = _gather(str(folder), find, lambda file_name: find([file_name]), config, weights)
    files.companions = companions.in_folder(folder)
    return files


def _find_in_folder(folder: Path, file_names: list[str]) -> Path | None:
    path = next((folder / name for name in file_names if os.path.isfile(folder / name)), None)
    return path and own_file(path, folder)


def _refuse_trainer_output(folder: Path) -> None:
    checkpoints = list(folder.glob("checkpoint-*"))
    if checkpoints:
        latest = max(checkpoints, key=lambda path: (len(path.name), path))  # a longer number is a later step
        raise QuantizationError(f"{folder} is a Trainer's output folder. Give one checkpoint, such as {latest}.")


def _require_weights_file(path: Path) -> None:
    if not path.name.endswith((*SUFFIXES, ".index.json")):
        raise QuantizationError(
            f"{path} is no weights file. Give the model's folder, or a file ending in {', '.join(SUFFIXES)}, "
            ".onnx, .pdmodel or .pdiparams, in lower case."
        )


def _only_weights_file(folder: Path) -> Path | None:
    """For weights under a name of their own. PyTorch's suffixes do not count, since other files have them too."""
    candidates = [*folder.glob("*.safetensors"), *folder.glob("*.pdparams")]
    return own_file(candidates[0], folder) if len(candidates) == 1 else None


def _repository_of(name: str, hub: str, subfolder: str, cache_dir: str | None) -> Repository:
    hubs = _AUTO_HUBS if hub == "auto" else (hub,)
    failures = []
    for candidate in hubs:
        repository = Repository(name, candidate, subfolder, cache_dir)
        try:
            if repository.download(_CONFIGS):
                return repository
        except QuantizationError as failure:  # the next hub may have it
            failures.append(failure)

    refusals = [failure for failure in failures if not isinstance(failure, Unreachable)]
    if refusals:
        raise QuantizationError(f"{name} is no local path, so it was taken for a hub id. {refusals[0]}")
    served = "the hubs serve" if hub == "auto" else f"{hub} serves"
    # To a stranger, a hub shows a private model as it shows none.
    details = failures[0] if len(failures) == len(hubs) else login_advice(hubs[0])
    raise QuantizationError(
        f"{name} is no local path, no PaddleNLP name, and no model that {served} to this machine. "
        f"Check the name, or choose a hub with --source. {details}"
    )


def _gather(
    name: str, find: _Finder, find_optional: _OptionalFinder, config: ModelConfig | None, weights: Path | None = None
) -> ModelFiles:
    """Finds whichever of the config and the weights are not given, and any manifest."""
    if config is None:
        config = _read_config(name, find)
    weights = weights or find(_WEIGHTS)
    if not weights:
        raise QuantizationError(f"{name} has no weights. Expected one of: {', '.join(_WEIGHTS)}.")
    shards = _shards(weights, find) if weights.suffix == ".json" else [weights]

    manifest = find_optional(MANIFEST_NAME)
    if manifest and not holds_our_model(manifest.parent):
        manifest = None
    return ModelFiles(name, config, shards, manifest=manifest)


def _read_config(name: str, find: _Finder) -> ModelConfig:
    path = find(_CONFIGS)
    if not path:
        raise QuantizationError(
            f"{name} has no {' or '.join(_CONFIGS)}. Give the folder that holds the model's config and weights."
        )
    return read_json(path)


def _shards(index: Path, find: _Finder) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    file_names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not file_names or not all(isinstance(name, str) for name in file_names):
        raise QuantizationError(f"The index {index} has no usable weight_map. Download or save the model again.")

    shards = []
    for name in sorted(set(file_names)):
        if _leaves_its_folder(name):
            raise QuantizationError(
                f"The index {index} points outside its folder, to {name!r}. Keep the shards beside the index."
            )
        shard = find([name])
        if not shard:
            raise QuantizationError(f"The shard {name}, which {index} lists, is missing. Download or copy it again.")
        shards.append(shard)
    return shards


def _leaves_its_folder(file_name: str) -> bool:
    """On any system. A colon may follow a Windows drive, or start an address that the host would download."""
    path = PurePosixPath(file_name.replace("\\", "/"))
    return path.is_absolute() or ".." in path.parts or ":" in file_name or "\0" in file_name
