"""The folder of a document model, float or quantized."""

from pathlib import Path
from typing import Any

from paddlex.inference.models.common.transformers.transformers import PretrainedModel

from ....errors import QuantizationError
from ....graphs.files import PADDLEX_CONFIG
from ....runtime.documents import read_json, write_json
from ....runtime.model_folders import licence_and_card, needed_files, own_file

CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
_QUANTIZATION = "quantization_config"
# PaddleX reads no quantization_config, and would take the integers for floats. It does fail on a class that is no
# number, and prints it.
_MARKS = {_QUANTIZATION: {"quant_method": "paddle-quant-plugin"}, "id2label": {"needs-paddle-quant-plugin": ""}}
_COMPANIONS = (
    PADDLEX_CONFIG,
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    "preprocessor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "qwen.tiktoken",
)


def companions_in(folder: Path) -> dict[str, Path]:
    """Returns all that the predictor reads besides the weights, with the licence and the model card."""
    return needed_files(folder, _COMPANIONS) | licence_and_card(folder)


def weights_in(folder: Path) -> list[Path]:
    """The files that the host would load."""
    try:
        lone_file, shards, _, is_sharded = PretrainedModel._resolve_model_file_path(str(folder))
    except Exception as error:  # whatever a damaged index makes the host raise
        raise QuantizationError(
            f"PaddleX finds no weights in {folder} ({error!r}). Download or copy the model again."
        ) from None
    paths = list(map(Path, shards if is_sharded else [lone_file]))
    for path in paths:
        if not path.is_file():
            raise QuantizationError(f"{path}, which the folder's index lists, is missing. Download or copy it again.")
    return [own_file(path, folder) for path in paths]


def mark_config(folder: Path) -> dict[str, Any]:
    """Marks the copy of the source's config as a quantized model's. Returns the source's settings."""
    settings = without_marks(read_json(folder / CONFIG_NAME))
    write_json(folder / CONFIG_NAME, settings | _MARKS)
    return settings


def without_marks(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _MARKS}


def is_marked(settings: dict[str, Any]) -> bool:
    """By us or by another tool."""
    return bool(settings.get(_QUANTIZATION))
