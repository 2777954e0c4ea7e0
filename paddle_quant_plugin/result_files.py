"""How a quantized folder is told from a float one. The host patches need this without the rest of the package."""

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
REPORT_FILES = (REPORT_NAME, PAGE_NAME, LOG_NAME)  # they tell of one run, and nothing that loads reads them

DATA_FIELDS = ("calib", "eval")  # of a recipe
YOUR_DATA = "YOUR_DATA"  # stands for the path of the user's data
_MANIFEST_KEYS = {"format_version", "recipe", "float_layers", "versions", "files"}
_FEWEST_KEYS = 3


def is_manifest(path: Path) -> bool:
    """Other tools and users have files of this name too. One that is no JSON may be ours, damaged, so it counts."""
    if not path.is_file():
        return False
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return True
    return isinstance(document, dict) and len(_MANIFEST_KEYS & document.keys()) >= _FEWEST_KEYS


def has_manifest(folder: str | Path) -> bool:
    return is_manifest(Path(folder, MANIFEST_NAME))


def without_data_paths(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe's record as a result may hold it."""
    return {name: YOUR_DATA if name in DATA_FIELDS and value else value for name, value in recipe.items()}
