"""The names of the files in a quantized folder, and how to recognize such a folder.

Our patches to PaddleNLP and PaddleX import this module, so it must stay quick to import.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

CONFIG_NAME = "config.json"
MANIFEST_NAME = "quantization.json"
TRAINING_PLAN_NAME = "quantization_training.json"  # the manifest of a model that is still being trained
WEIGHTS_FORMAT = "paddle-quant"  # other loaders refuse a safetensors file whose format they do not know
REPORT_NAME = "report.json"
PAGE_NAME = "report.html"
LOG_NAME = "quantize.log"
REPORT_FILES = (REPORT_NAME, PAGE_NAME, LOG_NAME)  # they describe one quantization job; no loader reads them

DATA_FIELDS = ("calib", "eval")  # the fields of a recipe that name data
YOUR_DATA = "YOUR_DATA"  # stands for the path of the user's data
_MANIFEST_KEYS = {"format_version", "recipe", "float_layers", "versions", "files"}
_MIN_MANIFEST_KEYS = 3


def is_manifest(path: Path) -> bool:
    """Returns whether a file is our manifest, and not another tool's file of the same name.

    Invalid JSON counts as ours, since it may be a damaged manifest.
    """
    if not path.is_file():
        return False
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return True
    return isinstance(document, dict) and len(_MANIFEST_KEYS & document.keys()) >= _MIN_MANIFEST_KEYS


def has_manifest(folder: str | Path) -> bool:
    return is_manifest(Path(folder, MANIFEST_NAME))


def redact_data_paths(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe's options with the paths of the user's data replaced by a placeholder."""
    return {name: YOUR_DATA if name in DATA_FIELDS and value else value for name, value in recipe.items()}
