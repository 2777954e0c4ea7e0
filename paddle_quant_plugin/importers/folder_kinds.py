"""Tells what kind of local folder `from_pretrained` was given. It runs on every such call, so it imports little.

`name` and `subfolder` are that call's arguments. A name that is no local path is none of these kinds.
"""

import json
import os
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from ..result_files import CONFIG_NAME, MANIFEST_NAME, WEIGHTS_FORMAT

ModelName = str | os.PathLike
ModelConfig = dict[str, Any]  # the JSON of config.json

# Our marker: the `quantization_config` of each folder that we write. PaddleNLP refuses an algorithm that it does not
# know, and prints its name. So without this package the folder fails to load, with a message that names the package.
CONFIG_MARKER = {"weight_quantize_algo": "needs-paddle-quant-plugin"}

# These keywords of `from_pretrained` say how to find and read the files, and mean nothing to a constructor.
LOADER_OPTIONS = (
    "convert_from_torch",
    "low_cpu_mem_usage",
    "use_safetensors",
    "load_state_as_np",
    "force_download",
    "from_hf_hub",
    "from_aistudio",
    "subfolder",
    "cache_dir",
    "config",
)
_FUSED_EXPORT_FILES = ("export.json", "act_scales.json")
_FLOAT_WEIGHTS = ("model_state*.pdparams", "model*.safetensors", "pytorch_model*.bin")


def resolve_folder(name: ModelName, subfolder: str | None) -> Path:
    """Returns the folder that holds the model's files, which need not exist. `name` may be one of those files."""
    return Path(name).parent if os.path.isfile(name) else Path(name, subfolder or "")


def is_quantized(name: object, subfolder: str | None = None) -> bool:
    """Returns whether the name leads to a folder that we or another tool quantized."""
    if not isinstance(name, ModelName):  # PaddleNLP takes None, along with a config and a state dict
        return False
    folder = resolve_folder(name, subfolder)
    return holds_our_model(folder) or is_foreign(read_quantization_config(folder))


def is_gpu_inference_export(name: object, subfolder: str | None) -> bool:
    """Returns whether the name leads to a folder that we exported for PaddleNLP's fused GPU inference."""
    if not isinstance(name, ModelName):
        return False
    return all(os.path.isfile(resolve_folder(name, subfolder) / file) for file in _FUSED_EXPORT_FILES)


def holds_our_model(folder: Path) -> bool:
    """Returns whether the folder holds a model that we quantized.

    A manifest (quantization.json) is no proof, since it remains when a float model is saved over ours.
    """
    if not os.path.isfile(folder / MANIFEST_NAME):
        return False
    return has_our_marker(read_quantization_config(folder)) or any(map(_is_our_weights, folder.glob("*.safetensors")))


def _is_our_weights(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():  # opening a named pipe would block
        return False
    try:
        with safe_open(path, "np") as file:
            return (file.metadata() or {}).get("format") == WEIGHTS_FORMAT
    except (OSError, SafetensorError):
        return False


def read_quantization_config(folder: Path) -> Any:
    return read_setting(folder / CONFIG_NAME, "quantization_config")


def read_setting(config_path: Path, name: str) -> Any:
    """Returns one setting of a JSON config, or None. A missing or damaged config is left for PaddleNLP to report."""
    if not os.path.isfile(config_path):
        return None
    try:
        return json.loads(config_path.read_bytes()).get(name)
    except (OSError, ValueError, AttributeError, RecursionError):
        return None


def has_our_marker(quantization_config: object) -> bool:
    """Returns whether we wrote this `quantization_config`."""
    return isinstance(quantization_config, dict) and CONFIG_MARKER.items() <= quantization_config.items()


def is_foreign(quantization_config: object) -> bool:
    """Returns whether another quantization tool wrote this config, so that PaddleNLP would skip the packed weights.

    fp8 does not count, since PaddleNLP reads it.
    """
    return isinstance(quantization_config, dict) and quantization_config.get("quant_method") not in (None, "", "fp8")


def refuse_second_model(folder: Path) -> None:
    """Raises if a float model was saved over one of our quantized folders.

    Saving replaces the config, but our quantized weights remain, and would be found before the float weights.
    """
    paths = [path for pattern in _FLOAT_WEIGHTS for path in sorted(folder.glob(pattern))]
    float_weights = [path for path in paths if not _is_our_weights(path)]
    if float_weights and (folder / CONFIG_NAME).is_file() and not has_our_marker(read_quantization_config(folder)):
        raise QuantizationError(
            f"{folder} holds two models: a float one ({float_weights[0].name}) was saved over a quantized one. "
            "Save it to a folder of its own, or delete quantization.json and the quantized model*.safetensors."
        )
