"""Which files a predictor would run. It is imported with PaddleX, so it must stay light."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import QuantizationError
from .catalog import is_static
from .documents.models import series_of
from .engine_options import STATIC_PADDLE_ENGINES, PredictorOptions

if TYPE_CHECKING:
    from ...graphs.files import GraphFiles
    from ...recipe import Recipe

_GRAPH_ENGINES = (*STATIC_PADDLE_ENGINES, "onnxruntime", "hpi")
_DYNAMIC = ("safetensors", "paddle_dyn")  # the formats that its dynamic engine asks for
# These say where a model is and how it runs. The other options of a predictor bear on what it computes.
_RUNNING_OPTIONS = (
    "model_dir",
    "device",
    "engine",
    "engine_config",
    "batch_size",
    "decode_batch_size",
    "pp_option",
    "use_hpip",
    "hpi_config",
    "genai_config",
)


def model_options(options: PredictorOptions) -> PredictorOptions:
    return {key: value for key, value in options.items() if key not in _RUNNING_OPTIONS}


def official_folder(name: str, engine: str | None = None) -> Path:
    """PaddleX downloads it, unless it has it already. Its ONNX edition is a download of its own."""
    from paddlex.inference.models.bindings import try_get_binding
    from paddlex.inference.utils.official_models import official_models

    in_onnx = engine == "onnxruntime" and try_get_binding(name, engine) is not None
    formats = ("onnx" if in_onnx else "paddle",)
    try:
        return Path(official_models.get_model_path(name, model_formats=_DYNAMIC if series_of(name) else formats))
    except Exception as error:  # the host raises plain exceptions
        raise QuantizationError(f"PaddleX cannot download {name}: {error} Give the model's folder instead.") from None


def convertible(name: str, options: PredictorOptions, recipe: Recipe) -> PredictorOptions:
    """Where nothing can convert an official model to ONNX, these options ask for its ONNX edition."""
    from paddlex.inference.utils.official_models import ONNX_SUPPORTED_MODELS

    from ...runtime.extras import why_no_converter
    from ...workflows.static.backend import needs_data

    is_official = name in ONNX_SUPPORTED_MODELS and not options.get("model_dir")
    if is_official and options.get("engine") in STATIC_PADDLE_ENGINES and needs_data(recipe) and why_no_converter():
        return options | {"engine": "onnxruntime"}
    return options


def static_model(name: str, options: PredictorOptions) -> GraphFiles | None:
    """The graph that a predictor with these options would run. None for a dynamic model."""
    from ...graphs.files import find_graph, in_onnx

    if options.get("engine") not in _GRAPH_ENGINES:
        return None
    if not options.get("model_dir"):
        return find_graph(official_folder(name, options.get("engine"))) if is_static(name) else None
    files = find_graph(existing_folder(name, options["model_dir"]))
    return in_onnx(files) if files and options.get("engine") == "onnxruntime" else files


def existing_folder(name: str, model_dir: str | Path) -> Path:
    folder = Path(model_dir)
    if not folder.exists():
        raise QuantizationError(f"The folder of {name}, {folder}, does not exist. Check its model_dir.")
    return folder


def no_name_in(folder: Path) -> QuantizationError:
    from ...graphs.files import PADDLEX_CONFIG

    return QuantizationError(f"{folder / PADDLEX_CONFIG} is missing or names no Global.model_name. Restore it.")


def name_mismatch(folder: Path, found: str | None, expected: str) -> QuantizationError:
    return QuantizationError(f"Model name mismatch: {folder} holds {found}, not {expected}. Check both.")
