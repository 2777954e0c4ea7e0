"""Serves the calls of `from_pretrained` that a document model's folder can answer without its float weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle.nn import Layer

from ....errors import QuantizationError
from ....graphs.files import PADDLEX_CONFIG
from ....importers.paddlex_config import name_in
from ....recipe import Recipe
from ....runtime.disks import scratch_folder
from ....workflows.documents.crops import is_pictures
from ....workflows.dynamic.building import build_on_current_device
from .checkpoint import DocumentCheckpoint
from .models import series_of

_OF_THE_LOADER = ("dtype", "convert_from_hf", "use_safetensors", "low_cpu_mem_usage")
_OF_THE_PREDICTOR = (*_OF_THE_LOADER, "pad_token_id")  # all that it passes
_FLOAT_ONLY = ("config", "state_dict", "variant", "subfolder", "ignore_mismatched_sizes")


def _overrides(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in (*_OF_THE_LOADER, *_FLOAT_ONLY)}


def load_result(model_class: type[Layer], folder: Path, options: Mapping[str, Any]) -> Layer:
    name = name_in(folder)
    series = series_of(name)
    if not (name and series):
        raise QuantizationError(
            f"{folder} is no quantized document model, or its {PADDLEX_CONFIG} is missing or damaged. Copy it again."
        )
    if not issubclass(model_class, series.model_class()):
        raise QuantizationError(f"{folder} holds {name}, whose class is {series.class_name}. Load it with that.")
    for option in _FLOAT_ONLY:
        if options.get(option):
            raise QuantizationError(f"A quantized model cannot be loaded with {option}. Leave it out.")
    return build_on_current_device(DocumentCheckpoint(folder, name, model_class, _overrides(options)).load)


def load_cached(model_class: type[Layer], folder: Path, options: Mapping[str, Any], recipe: Recipe) -> Layer | None:
    """None unless the call reads an official model's folder as the predictor does, and any data is pictures."""
    name = name_in(folder)
    series = series_of(name)
    if not (name and series and model_class is series.model_class()):
        return None
    is_like_predictors = options.keys() <= set(_OF_THE_PREDICTOR) and options.get("use_safetensors") is not False
    if not (is_like_predictors and is_pictures(recipe.calib) and is_pictures(recipe.eval)):
        return None
    checkpoint = DocumentCheckpoint(folder, name, model_class, _overrides(options))
    asks_for_other_layout = bool(options.get("convert_from_hf")) != series.in_hugging_face_layout
    if asks_for_other_layout and checkpoint.weights[0].suffix == ".safetensors":
        return None
    from ....workflows.cache import cached_result

    def load() -> Layer:
        with scratch_folder() as scratch:
            folder = cached_result(checkpoint.open(recipe, scratch))
        return checkpoint.at(folder).load()

    return build_on_current_device(load)
