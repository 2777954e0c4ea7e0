"""PaddleX's document models, by name and by class. It is imported with PaddleX, so it must stay light."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle.nn import Layer

MODELING = "paddlex.inference.models.doc_vlm.modeling"


@dataclass(frozen=True)
class Series:
    """The models that share a class.

    Attributes:
        name: That of their group in PaddleX.
        query: What sample pages are asked.
        in_hugging_face_layout: Whether the predictor reads their safetensors so.
        reads_whole_images: A sample is not cut into bands.
    """

    name: str
    class_name: str
    query: str
    in_hugging_face_layout: bool = False
    reads_whole_images: bool = False

    def model_class(self) -> type[Layer]:
        return getattr(import_module(MODELING), self.class_name)


PADDLEOCR_VL = Series("PaddleOCR-VL", "PaddleOCRVLForConditionalGeneration", "OCR:", in_hugging_face_layout=True)
READ_THE_TEXT = "识别图中的文字。"
_SERIES = (
    PADDLEOCR_VL,
    Series("PP-DocBee", "PPDocBeeInference", READ_THE_TEXT),
    Series("PP-DocBee2", "PPDocBee2Inference", READ_THE_TEXT),
    Series("PP-Chart2Table", "PPChart2TableInference", "", in_hugging_face_layout=True, reads_whole_images=True),
)


def series_of(model_name: str | None) -> Series | None:
    from paddlex.inference.models.doc_vlm.utils import is_in_group

    return next((series for series in _SERIES if is_in_group(model_name, series.name)), None)


def host_classes(layer_class: type) -> list[str]:
    """The names of those among a class and its bases that belong to the document models."""
    return [kind.__name__ for kind in layer_class.__mro__ if kind.__module__.startswith(MODELING)]


def is_document_class(model_class: type) -> bool:
    return any(series.class_name in host_classes(model_class) for series in _SERIES)
