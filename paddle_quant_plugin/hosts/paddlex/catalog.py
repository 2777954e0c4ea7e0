"""What PaddleX's name for a model says about it, and where that model's files are.

A *static* model here is a static graph (a Paddle program or ONNX), and a *dynamic* model is an eager `Layer`. An
*official* model is one that PaddleX downloads by its name.

This module is imported with PaddleX, and also where PaddleX is not installed. So it imports PaddleX only inside its
functions, and Paddle not at all.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from ...architectures.ocr import Role
from ...errors import QuantizationError
from ...evaluation.tasks import ENOUGH_ANSWERS, ENOUGH_PAGES, ENOUGH_VECTORS
from ...graphs.files import GraphFiles, find_graph, prefer_onnx

PredictorOptions = dict[str, Any]  # the keyword arguments of `create_predictor`

STATIC_PADDLE_ENGINES = (None, "paddle", "paddle_static")  # None is PaddleX's default
_GRAPH_ENGINES = (*STATIC_PADDLE_ENGINES, "onnxruntime", "hpi")
_DYNAMIC_FORMATS = ("safetensors", "paddle_dyn")  # the downloads that PaddleX's dynamic engine asks for
_DOCUMENT_MODELING = "paddlex.inference.models.doc_vlm.modeling"

_ROLE_BY_SUFFIX = {
    "_doc_ori": Role.PAGE_ORIENTATION,
    "_textline_ori": Role.LINE_ORIENTATION,
    "_seal_det": Role.SEAL_DETECTION,
}
_ROLE_BY_TASK = {
    "image_unwarping": Role.UNWARPING,
    "text_detection": Role.TEXT_DETECTION,
    "text_recognition": Role.TEXT_RECOGNITION,
}
_LAYOUT_TASKS = {"object_detection", "layout_analysis"}
# What the models of these tasks read, in a message's words. Those of all other tasks read plain images.
INPUT_BY_TASK = {
    "m_3d_bev_detection": "point clouds",
    "open_vocabulary_detection": "a prompt with each image",
    "open_vocabulary_segmentation": "a prompt with each image",
    "text_to_speech_acoustic": "phonemes",
    "text_to_speech_vocoder": "spectrograms",
    "ts_anomaly_detection": "time series",
    "ts_classification": "time series",
    "ts_forecasting": "time series",
    "video_classification": "videos",
    "video_detection": "videos",
}


@dataclass(frozen=True)
class DocumentSeries:
    """A series of document models (vision-language models that read pages) that share one class.

    Attributes:
        name: The name of the series' group in PaddleX.
        query: The text prompt that goes with a sample page.
        is_transposed: Whether the predictor takes the series' safetensors to be in Hugging Face's transposed layout.
        reads_whole_images: Whether a sample page stays whole. Otherwise it is cut into horizontal bands.
    """

    name: str
    class_name: str
    query: str
    is_transposed: bool = False
    reads_whole_images: bool = False

    def import_class(self) -> type:
        return getattr(import_module(_DOCUMENT_MODELING), self.class_name)


PADDLEOCR_VL = DocumentSeries("PaddleOCR-VL", "PaddleOCRVLForConditionalGeneration", "OCR:", is_transposed=True)
READ_TEXT_QUERY = "识别图中的文字。"
_DOCUMENT_SERIES = (
    PADDLEOCR_VL,
    DocumentSeries("PP-DocBee", "PPDocBeeInference", READ_TEXT_QUERY),
    DocumentSeries("PP-DocBee2", "PPDocBee2Inference", READ_TEXT_QUERY),
    DocumentSeries("PP-Chart2Table", "PPChart2TableInference", "", is_transposed=True, reads_whole_images=True),
)


def find_series(name: str | None) -> DocumentSeries | None:
    """Returns the series of a document model, or None for any other model."""
    from paddlex.inference.models.doc_vlm.utils import is_in_group

    return next((series for series in _DOCUMENT_SERIES if is_in_group(name, series.name)), None)


def list_document_classes(layer_class: type) -> list[str]:
    """Returns the names of the class and its bases, keeping only the classes that PaddleX's document models define."""
    return [base.__name__ for base in layer_class.__mro__ if base.__module__.startswith(_DOCUMENT_MODELING)]


def is_document_class(model_class: type) -> bool:
    """Returns whether a class is that of a whole document model, or a subclass of one."""
    return any(series.class_name in list_document_classes(model_class) for series in _DOCUMENT_SERIES)


def _find_binding(name: str, engine: str = "paddle_static") -> Any:
    """Returns PaddleX's record of the predictor that runs a model on an engine, or None if it has none."""
    from paddlex.inference.models.bindings import try_get_binding

    return try_get_binding(name, engine)


def get_task(name: str) -> str:
    """Returns the package name of a static model's predictor, such as "text_detection", or "" for any other model."""
    binding = _find_binding(name)
    return binding.predictor.__module__.split(".")[-2] if binding else ""


def get_role(name: str) -> Role:
    """Returns the job that a model does in an OCR pipeline."""
    if get_task(name) in _LAYOUT_TASKS and "layout" in name.lower():
        return Role.LAYOUT
    by_suffix = (role for suffix, role in _ROLE_BY_SUFFIX.items() if name.endswith(suffix))
    return next(by_suffix, _ROLE_BY_TASK.get(get_task(name), Role.OTHER))


def count_enough_samples(name: str) -> int:
    """Returns how many samples a sound evaluation of a model needs, going by what its task answers."""
    task = get_task(name)
    if "classification" in task or task == "text_recognition":
        return ENOUGH_ANSWERS
    return ENOUGH_PAGES if task in (*_LAYOUT_TASKS, "text_detection") or not task else ENOUGH_VECTORS


def do_same_job(name: str, other: str) -> bool:
    """Returns whether one model can replace the other in a pipeline."""
    tasks = {get_task(name), get_task(other)}
    return tasks <= _LAYOUT_TASKS or (len(tasks) == 1 and get_role(name) is get_role(other))


def needs_paddle_engine(name: str) -> bool:
    """Returns whether a model runs only on Paddle, because PaddleX has a special runner for it.

    For example, BEVFusion's runner loads CUDA operators into Paddle.
    """
    binding = _find_binding(name)
    return binding is not None and binding.runner_binding is not None


def bind_onnx_runtime(name: str) -> None:
    """Lets a static model run on ONNX Runtime. PaddleX offers that engine only for the models that it ships in ONNX."""
    from paddlex.inference.models.bindings import register_predictor_binding_map

    if get_task(name) and not needs_paddle_engine(name) and _find_binding(name, "onnxruntime") is None:
        register_predictor_binding_map(_find_binding(name).predictor, {"onnxruntime": [name]})


def allows_onednn(name: str) -> bool:
    """Returns whether PaddleX runs a model with oneDNN by default. It bars the models that oneDNN gets wrong."""
    from paddlex.inference.models.runners.paddle_static.config.pp_option import get_default_run_mode

    return get_default_run_mode(name, "cpu") != "paddle"


@contextlib.contextmanager
def explaining_errors(explain: Callable[[Exception], str]) -> Iterator[None]:
    """Turns any error in PaddleX, which raises plain exceptions, into a QuantizationError with `explain`'s message."""
    try:
        yield
    except QuantizationError:
        raise
    except Exception as error:
        raise QuantizationError(explain(error)) from None


def fetch_official_model(name: str, engine: str | None = None) -> Path:
    """Returns an official model's folder, which PaddleX downloads once. Its ONNX edition is a separate download."""
    from paddlex.inference.utils.official_models import official_models

    static_format = "onnx" if engine == "onnxruntime" and _find_binding(name, engine) else "paddle"
    formats = _DYNAMIC_FORMATS if find_series(name) else (static_format,)
    with explaining_errors(lambda error: f"PaddleX cannot download {name}: {error} Give the model's folder instead."):
        return Path(official_models.get_model_path(name, model_formats=formats))


def find_static_graph(name: str, options: PredictorOptions) -> GraphFiles | None:
    """Returns the graph that a predictor with these options would run, or None for a dynamic model."""
    engine = options.get("engine")
    if engine not in _GRAPH_ENGINES:
        return None
    if not options.get("model_dir"):
        return find_graph(fetch_official_model(name, engine)) if get_task(name) else None
    files = find_graph(require_folder(name, options["model_dir"]))
    return prefer_onnx(files) if files and engine == "onnxruntime" else files


def require_folder(name: str, model_dir: str | Path) -> Path:
    folder = Path(model_dir)
    if not folder.exists():
        raise QuantizationError(f"The folder of {name}, {folder}, does not exist. Check its model_dir.")
    return folder
