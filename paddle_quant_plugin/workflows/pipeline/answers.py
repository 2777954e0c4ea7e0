"""Converts PaddleX's predictions, and the labels of its data sets, into the answers that evaluation compares.

An `Answer` holds the value that a task's metric takes. Its `brief` is a short form for the report's examples, such as a
`PageView`: a page with its boxes (`Finding`s) to draw.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.metrics import Box, remove_spaces
from ...evaluation.pages import Corners, Finding, PageView, Thumbnail
from ...evaluation.tasks import Answer, Task
from ..static.samples import GraphSample

Prediction = Mapping[str, Any]

_UNREADABLE = "###"  # the transcription of a box that a detector may find or miss
_TEXT_CLASS = 0  # the one class of a text detector
_OCR_KEYS = ("rec_texts", "overall_ocr_res", "seal_res_list")  # a pipeline that reads text gives one of these
_THUMBNAIL_SIDE = 1000
_JPEG_QUALITY = 60


class _ValueKind(NamedTuple):
    """A kind of main value that a prediction may hold, and how to read it.

    Attributes:
        read_value: Turns the value into what the task compares.
        read_label: Turns a data set's label into what the task compares.
        read_finding: Turns one item of the value into a box for the report to draw.
    """

    task: Task
    read_value: Callable[[Any], Any]
    read_label: Callable[[str], Any] | None = None
    read_finding: Callable[[Any], Finding] | None = None


def _read_labelled_boxes(label: str) -> list[Box]:
    """Parses a text detection label: a JSON list of boxes, each with its `points` and its `transcription`.

    An unreadable box gets the class None, so that the metric counts neither finding nor missing it.
    """
    return [
        Box.from_points(None if box.get("transcription") == _UNREADABLE else _TEXT_CLASS, box["points"])
        for box in json.loads(label)
    ]


def _read_text_boxes(outlines: list[np.ndarray]) -> list[Box]:
    return [Box.from_points(_TEXT_CLASS, each) for each in outlines]


def _read_object_boxes(boxes: list[Prediction]) -> list[Box]:
    return [Box.from_points(box["cls_id"], box["coordinate"]) for box in boxes]


def _read_object_finding(box: Prediction) -> Finding:
    return Finding(_to_corners(box["coordinate"]), str(box.get("label", box["cls_id"])))


def _read_line_text(text: str | tuple[str, object]) -> str:
    """Returns a recognizer's text without spaces. With `return_word_box`, PaddleX gives a pair of text and words."""
    return remove_spaces(text if isinstance(text, str) else text[0])


def _read_table_tokens(structure: list[str]) -> list[str]:
    """Returns a table's tags, without those that PaddleX puts around every table, which no model can get wrong."""
    return [token for token in structure if token.strip("</>") not in ("html", "body", "table")]


_KIND_BY_KEY = {
    "class_ids": _ValueKind(tasks.TOP_1, lambda ranked: int(np.ravel(ranked)[0]), int),
    "rec_text": _ValueKind(tasks.TEXT_MATCH, _read_line_text, remove_spaces),
    "dt_polys": _ValueKind(tasks.BOXES, _read_text_boxes, _read_labelled_boxes, lambda box: Finding(_to_corners(box))),
    "boxes": _ValueKind(tasks.BOXES, _read_object_boxes, read_finding=_read_object_finding),
    "pred": _ValueKind(tasks.MASKS, np.asarray),
    "structure": _ValueKind(tasks.TABLE_STRUCTURE, _read_table_tokens),
    "rec_formula": _ValueKind(tasks.FORMULA, remove_spaces, remove_spaces),
    "feature": _ValueKind(tasks.EMBEDDING, np.ravel),
}


def to_answer(prediction: Prediction, sample: GraphSample) -> Answer | None:
    """Returns a prediction as an answer, with the sample's label, or None if no task measures its kind."""
    if any(key in prediction for key in _OCR_KEYS):
        return _read_ocr_lines(prediction, sample)
    key = _find_main_key(prediction)
    if key is None:
        return None
    if key == "boxes" and "masks" in prediction:
        return Answer(tasks.MASKS, _paint_instances(prediction))
    kind = _KIND_BY_KEY[key]
    value = kind.read_value(prediction[key])
    truth = _read_label(kind, sample)
    if kind.read_finding:
        findings = tuple(map(kind.read_finding, prediction[key]))
        return Answer(kind.task, value, truth, brief=PageView(findings, lambda: _make_thumbnail(sample.load())))
    return Answer(kind.task, value, truth, brief=value if isinstance(value, str | int) else None)


def _find_main_key(prediction: Prediction) -> str | None:
    """Returns the key of `_KIND_BY_KEY` that holds the prediction's main value, or None if no task measures it."""
    # A multi-label prediction has "class_ids" too, so only the type shows that this is a single-label prediction.
    if type(prediction).__name__ == "TopkResult":
        return "class_ids"
    if any("coordinate" not in box for box in prediction.get("boxes", ())):
        return None
    return next((key for key in _KIND_BY_KEY if key in prediction and key != "class_ids"), None)


def _read_label(kind: _ValueKind, sample: GraphSample) -> Any:
    if kind.read_label is None or sample.label is None:
        return None
    try:
        return kind.read_label(sample.label)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise QuantizationError(
            f"{sample.where}: {sample.label[:60]!r} is no label for {kind.task.name}. Give this model's own list."
        ) from None


def _read_ocr_lines(prediction: Prediction, sample: GraphSample) -> Answer:
    """Returns all the lines that a pipeline read: on the whole page, and once more in its seals and tables."""
    whole_page = prediction.get("overall_ocr_res", prediction)
    tables = [table.get("table_ocr_pred", {}) for table in prediction.get("table_res_list", ())]
    readings = [whole_page, *prediction.get("seal_res_list", ()), *tables]
    lines = Counter(remove_spaces(line) for reading in readings for line in reading.get("rec_texts", ()))
    return Answer(tasks.LINES, lines, brief=_make_page_view(whole_page, sample) if "rec_polys" in whole_page else None)


def _make_page_view(reading: Prediction, sample: GraphSample) -> PageView:
    """Returns the lines for the report to draw. Their boxes refer to the page after rotation and unwarping."""
    lines = zip(reading["rec_polys"], reading["rec_texts"], strict=False)
    findings = tuple(Finding(_to_corners(outline), text) for outline, text in lines)
    page = reading.get("doc_preprocessor_res", {}).get("output_img")
    thumbnail = None if page is None else _make_thumbnail(page)  # made now, since that page is too large to keep
    return PageView(findings, lambda: thumbnail or _make_thumbnail(sample.load()))


def _paint_instances(prediction: Prediction) -> np.ndarray:
    """Returns the class of each pixel, counted from 1, from instance masks that PaddleX has cut to their boxes."""
    classes = np.zeros(prediction["input_img"].shape[:2], np.int32)
    instances = zip(prediction["boxes"], prediction["masks"], strict=True)
    for box, mask in sorted(instances, key=lambda instance: instance[0]["score"]):
        left, top = (max(0, round(edge)) for edge in box["coordinate"][:2])
        area = classes[top : top + mask.shape[0], left : left + mask.shape[1]]
        area[mask[: area.shape[0], : area.shape[1]] > 0] = box["cls_id"] + 1
    return classes


def _make_thumbnail(page: np.ndarray) -> Thumbnail:
    import cv2

    height, width = page.shape[:2]
    scale = min(1, _THUMBNAIL_SIDE / max(height, width))
    size = (max(1, round(scale * width)), max(1, round(scale * height)))
    small = cv2.resize(page, size, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return Thumbnail(jpeg.tobytes(), width, height)


def _to_corners(points: ArrayLike) -> Corners:
    """Returns all corners of a polygon, or of a rectangle that is given by two opposite ones."""
    corners = np.asarray(points, float).reshape(-1, 2).round(1).tolist()
    if len(corners) == 2:
        (left, top), (right, bottom) = corners
        return (left, top), (right, top), (right, bottom), (left, bottom)
    return tuple((x, y) for x, y in corners)
