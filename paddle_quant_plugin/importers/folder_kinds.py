"""Tells what kind of local folder `from_pretrained` was given. Every call asks, so this imports little.

`name` and `subfolder` are that call's. A name that is no local path is none of these kinds.
"""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from ..result_files import CONFIG_NAME, MANIFEST_NAME, WEIGHTS_FORMAT

ModelName = str | os.PathLike

# PaddleNLP refuses a config whose algorithm it does not know, and prints the name: without us, nothing loads.
CONFIG_MARKER = {"weight_quantize_algo": "needs-paddle-quant-plugin"}

ModelConfig = dict[str, Any]  # the JSON of config.json


def is_quantized(name: ModelName, subfolder: str | None) -> bool:
    """By us or by another tool."""
    if _has_file(name, subfolder, MANIFEST_NAME) and holds_our_model(_path_of(name, subfolder, MANIFEST_NAME).parent):
        return True
    return foreign_settings(name, subfolder) is not None


def holds_our_model(folder: Path) -> bool:
    """A manifest alone says little: it stays behind when a float model is saved over ours."""
    if not (folder / MANIFEST_NAME).is_file():
        return False
    if is_marked(_quantization_config(folder / "config.json")):
        return True
    return any(_is_our_weights(path) for path in folder.glob("*.safetensors"))


def float_weights_in(folder: Path) -> list[Path]:
    """Under the names that the host and transformers save them by."""
    patterns = ("model_state*.pdparams", "model*.safetensors", "pytorch_model*.bin")
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return [path for path in paths if not _is_our_weights(path)]


def _is_our_weights(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():  # a pipe would never answer
        return False
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == WEIGHTS_FORMAT
    except (OSError, SafetensorError):
        return False


def is_fused_export(name: ModelName, subfolder: str | None) -> bool:
    """Whether we wrote it for PaddleNLP's fused GPU inference."""
    return _has_file(name, subfolder, "export.json") and _has_file(name, subfolder, "act_scales.json")


def foreign_settings(name: ModelName, subfolder: str | None) -> dict[str, Any] | None:
    """The `quantization_config` of another tool's folder, which the host would load without its packed weights."""
    if not _has_file(name, subfolder, "config.json"):
        return None
    settings = _quantization_config(_path_of(name, subfolder, "config.json"))
    return settings if is_foreign(settings) else None


def _quantization_config(config_path: Path) -> Any:
    return config_setting(config_path, "quantization_config")


def config_setting(config_path: Path, name: str) -> Any:
    if not config_path.is_file():
        return None
    try:
        return json.loads(config_path.read_bytes()).get(name)
    except (OSError, ValueError, AttributeError, RecursionError):
        return None  # a missing or damaged config is for the host to report


def _has_file(name: ModelName, subfolder: str | None, file_name: str) -> bool:
    if not isinstance(name, ModelName):  # the host takes None, along with a config and a state dict
        return False
    return os.path.isfile(_path_of(name, subfolder, file_name))


def _path_of(name: ModelName, subfolder: str | None, file_name: str) -> Path:
    if os.path.isfile(name):
        return Path(name).parent / file_name
    return Path(name, subfolder or "", file_name)


def is_marked(quantization_config: object) -> bool:
    return isinstance(quantization_config, dict) and CONFIG_MARKER.items() <= quantization_config.items()


def is_foreign(quantization_config: object) -> bool:
    """Whether another tool quantized it, in a way that PaddleNLP does not read. It does read fp8."""
    return isinstance(quantization_config, dict) and quantization_config.get("quant_method") not in (None, "", "fp8")


def refuse_second_model(folder: Path) -> None:
    """A float model's `save_pretrained` replaces the config, and leaves our weights, which would be found first."""
    config = folder / CONFIG_NAME
    float_weights = float_weights_in(folder)
    if float_weights and config.is_file() and not is_marked(_quantization_config(config)):
        raise QuantizationError(
            f"{folder} holds two models: a float one ({float_weights[0].name}) was saved over a quantized one. "
            "Save it to a folder of its own, or delete quantization.json and the quantized model*.safetensors."
        )
