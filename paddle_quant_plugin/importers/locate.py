"""Finds a text model's files: on disk, on a hub, or under one of PaddleNLP's built-in names."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import paddlenlp.transformers as zoo
from paddlenlp.utils import env

from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import SUFFIXES, open_weights
from ..errors import QuantizationError
from ..result_files import MANIFEST_NAME
from ..runtime.model_folders import read_json, require_own_file
from .companions import download_companions, find_companions
from .folder_kinds import ModelConfig, holds_our_model
from .hubs import HUBS, Repository, find_repository

_Finder = Callable[[list[str]], Path | None]  # returns the first of these files that a model has

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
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

_DECODER_BASES = ("GPTModel", "LlamaModel", "Qwen2Model", "MistralModel", "GemmaModel")
# PaddleNLP lists every built-in name under a base model, even where the weights have a head. Each row has a pattern
# of names, a tensor that the weights must hold, and the class that they then belong to, with {} for the family.
_BUILT_IN_HEADS = (
    ("^uie-m", "linear_start.weight", "UIEM"),
    ("^uie-x", "linear_start.weight", "UIEX"),
    ("^uie-", "linear_start.weight", "UIE"),
    ("^utc-", "linear_q.weight", "UTC"),
    ("-finetuned-(squad|dureader)", "classifier.weight", "{}ForQuestionAnswering"),
    ("cross-encoder|-mnli$", "classifier.weight", "{}ForSequenceClassification"),
)


@dataclass
class ModelFiles:
    """A model's files on this machine.

    Attributes:
        name: Its folder, its id on a hub, or PaddleNLP's name for it.
        companions: Its tokenizer and config files, by their names in a model folder.
        manifest: The path of quantization.json, if we have quantized the model.
        hub: Where the files were downloaded from, if `name` is an id.
        is_built_in: Whether `name` is one of PaddleNLP's built-in names, whose config is in PaddleNLP's source.
        is_offline: Whether the hub could not be reached, so it may have more companions than the cache does.
    """

    name: str
    config: ModelConfig
    weights: list[Path]
    companions: dict[str, Path]
    manifest: Path | None = None
    hub: str | None = None
    is_built_in: bool = False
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
        cache_dir: Where downloads go, if not into PaddleNLP's own cache.
        config: Stands in for the model's config file.
        has_adapter: Whether the caller has named a LoRA adapter. If not, an adapter in the folder is an error.
    """
    name = os.path.expanduser(model)
    if hub != "auto" and hub not in HUBS:
        raise QuantizationError(f"Unknown source {hub!r}. Choose from: auto, {', '.join(HUBS)}.")
    if os.path.exists(name):
        return _locate_on_disk(Path(name).absolute(), subfolder, config, has_adapter)
    for names, base_name in zoo.AutoModel._pretrained_model_dict.items():
        if hub in ("auto", "bos") and name in names:
            return _download_built_in(name, base_name, cache_dir)
    if not _HUB_ID.fullmatch(name):
        raise QuantizationError(
            f"{name} does not exist. Give a model folder, a weights file, a PaddleNLP name or a hub id."
        )
    repository = find_repository(name, hub, subfolder, cache_dir, _CONFIGS)
    config = _read_config(name, repository.download) if config is None else config
    weights = _find_weights(name, repository.download)
    manifest = _confirm_manifest(repository.download_optional(MANIFEST_NAME))
    companions = download_companions(repository.download_optional)
    return ModelFiles(name, config, weights, companions, manifest, repository.hub, is_offline=repository.is_offline)


def _locate_on_disk(path: Path, subfolder: str, config: ModelConfig | None, has_adapter: bool) -> ModelFiles:
    folder = path / subfolder if path.is_dir() else path.parent
    find = partial(_find_in_folder, folder)
    if find(_ADAPTERS) and not has_adapter:
        raise QuantizationError(
            f"{folder} holds an adapter, which would go unused. Give the base model, and this folder as --adapter."
        )
    checkpoints = list(folder.glob("checkpoint-*"))
    if not find(_CONFIGS) and checkpoints:
        latest = max(checkpoints, key=lambda path: (len(path.name), path))  # a longer number is a later step
        raise QuantizationError(f"{folder} is a Trainer's output folder. Give one checkpoint, such as {latest}.")

    weights_file = None
    if path.is_file() and path.name not in _CONFIGS:
        if not path.name.endswith((*SUFFIXES, ".index.json")):
            raise QuantizationError(
                f"{path} is no weights file. Give the model's folder, or a file ending in {', '.join(SUFFIXES)}, "
                ".onnx, .pdmodel or .pdiparams, in lower case."
            )
        weights_file = path
    elif not find(_WEIGHTS):
        # The weights may have a name of their own. PyTorch's suffixes do not count, since other files have them too.
        candidates = [*folder.glob("*.safetensors"), *folder.glob("*.pdparams")]
        weights_file = require_own_file(candidates[0], folder) if len(candidates) == 1 else None

    config = _read_config(str(folder), find) if config is None else config
    weights = _find_weights(str(folder), find, weights_file)
    return ModelFiles(str(folder), config, weights, find_companions(folder), _confirm_manifest(find([MANIFEST_NAME])))


def _find_in_folder(folder: Path, file_names: list[str]) -> Path | None:
    path = next((folder / name for name in file_names if os.path.isfile(folder / name)), None)
    return path and require_own_file(path, folder)


def _confirm_manifest(path: Path | None) -> Path | None:
    """Returns the manifest's path, unless the quantized model that it described has been replaced by a float model."""
    return path if path and holds_our_model(path.parent) else None


def _read_config(name: str, find: _Finder) -> ModelConfig:
    path = find(_CONFIGS)
    if not path:
        raise QuantizationError(
            f"{name} has no {' or '.join(_CONFIGS)}. Give the folder that holds the model's config and weights."
        )
    return read_json(path)


def _find_weights(name: str, find: _Finder, weights_file: Path | None = None) -> list[Path]:
    """Returns the model's one weights file or, if that is an index, the shards that it lists."""
    path = weights_file or find(_WEIGHTS)
    if not path:
        raise QuantizationError(f"{name} has no weights. Expected one of: {', '.join(_WEIGHTS)}.")
    return _find_shards(path, find) if path.suffix == ".json" else [path]


def _find_shards(index: Path, find: _Finder) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    file_names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not file_names or not all(isinstance(name, str) for name in file_names):
        raise QuantizationError(f"The index {index} has no usable weight_map. Download or save the model again.")

    shards = []
    for name in sorted(set(file_names)):
        # A colon may follow a Windows drive, or start a URL that PaddleNLP would download.
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or ":" in name or "\0" in name:
            raise QuantizationError(
                f"The index {index} points outside its folder, to {name!r}. Keep the shards beside the index."
            )
        shard = find([name])
        if not shard:
            raise QuantizationError(f"The shard {name}, which {index} lists, is missing. Download or copy it again.")
        shards.append(shard)
    return shards


def _download_built_in(name: str, base_name: str, cache_dir: str | None) -> ModelFiles:
    """Downloads the weights of a built-in name, and takes its config from the class `base_name` that lists it."""
    base = getattr(zoo, base_name, None)
    settings = base.pretrained_init_configuration.get(name) if base else None
    url = base.pretrained_resource_files_map.get("model_state", {}).get(name) if base else None
    weights = None
    if url and isinstance(settings, dict):
        weights = Repository(name, "bos", cache_dir=cache_dir).download([url])
    if not (base and settings and weights):
        raise QuantizationError(
            f"PaddleNLP knows the name {name}, but has no weights to download for it. "
            "Save such a model with save_pretrained, and give that folder."
        )
    head = _infer_head(name, base_name, open_weights([weights]).tensors)
    config = {"model_type": base.config_class.model_type, **settings, **head}
    return ModelFiles(name, config, [weights], companions={}, is_built_in=True)


def _infer_head(name: str, base_name: str, tensors: Mapping[str, LazyTensor]) -> ModelConfig:
    """Returns the config's `architectures` for a built-in name, and `num_labels` if it has a classifier."""
    family = base_name.removesuffix("Model")
    if base_name in _DECODER_BASES:
        return {"architectures": [f"{family}ForCausalLM"]}
    for pattern, tensor, class_name in _BUILT_IN_HEADS:
        if re.search(pattern, name) and tensor in tensors:
            labels = {"num_labels": tensors[tensor].shape[1]} if tensor == "classifier.weight" else {}
            return {"architectures": [class_name.format(family)], **labels}
    return {"architectures": [base_name]}
