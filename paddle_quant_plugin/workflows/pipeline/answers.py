"""Converts PaddleX's predictions, and the labels of its data sets, into the answers that evaluation compares.

An `Answer` holds the value that a task's metric takes. Its `brief` is a short form for the report's examples, such as a
`PageView`: a page with its boxes (`Finding`s) to draw.
"""

import json
from collections.abc import Callable, Hashable, Mapping
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.boxes import Box, Detections
from ...evaluation.pages import Corners, Finding, PageView, Thumbnail
from ...evaluation.readings import Line, remove_spaces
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
        read_value: Turns the prediction into what the task compares.
        read_label: Turns a data set's label into what the task compares.
        make_brief: Turns what the task compares into a short form for the report.
        read_finding: Turns one item of the value into a box for the report to draw.
    """

    task: Task
    read_value: Callable[[Prediction], Any]
    read_label: Callable[[str], Any] | None = None
    make_brief: Callable[[Any], Hashable] = lambda value: None
    read_finding: Callable[[Any], Finding] | None = None


def _read_labelled_boxes(label: str) -> list[Box]:
    """Parses a text detection label: a JSON list of boxes, each with its `points` and its `transcription`.

    An unreadable box gets the class None, so that the metric counts neither finding nor missing it.
    """
    return [
        Box.from_points(None if box.get("transcription") == _UNREADABLE else _TEXT_CLASS, box["points"])
        for box in json.loads(label)
    ]


def _read_labelled_lines(label: str) -> list[str]:
    """Returns the readable transcriptions in a text detection label."""
    texts = [box["transcription"] for box in json.loads(label)]
    return [remove_spaces(text) for text in texts if text != _UNREADABLE]


def _read_classes(prediction: Prediction) -> dict[int, float]:
    ranked = (np.ravel(prediction[key]).tolist() for key in ("class_ids", "scores"))
    return dict(zip(*ranked, strict=True))


def _read_text_boxes(prediction: Prediction) -> Detections:
    scored = zip(prediction["dt_polys"], prediction["dt_scores"], strict=True)
    return Detections([Box.from_points(_TEXT_CLASS, outline, score) for outline, score in scored])


def _read_object_boxes(prediction: Prediction) -> Detections:
    """Returns a detector's boxes. PP-DocLayoutV2 and later give them in reading order, and number them."""
    boxes = [Box.from_points(box["cls_id"], box["coordinate"], box["score"]) for box in prediction["boxes"]]
    return Detections(boxes, is_ordered=any("order" in box for box in prediction["boxes"]))


def _read_object_finding(box: Prediction) -> Finding:
    return Finding(_to_corners(box["coordinate"]), str(box.get("label", box["cls_id"])))


def _read_line(prediction: Prediction) -> Line:
    """Returns a recognizer's line. With `return_word_box`, PaddleX gives a pair of text and words."""
    text = prediction["rec_text"]
    return Line(remove_spaces(text if isinstance(text, str) else text[0]), float(prediction["rec_score"]))


def _read_table_tokens(prediction: Prediction) -> list[str]:
    """Returns a table's tags, without those that PaddleX puts around every table, which no model can get wrong."""
    return [token for token in prediction["structure"] if token.strip("</>") not in ("html", "body", "table")]


_KIND_BY_KEY = {
    "class_ids": _ValueKind(tasks.TOP_1, _read_classes, int, lambda classes: next(iter(classes))),
    "rec_text": _ValueKind(tasks.TEXT_MATCH, _read_line, remove_spaces, lambda line: line.text),
    "dt_polys": _ValueKind(
        tasks.BOXES, _read_text_boxes, _read_labelled_boxes, read_finding=lambda box: Finding(_to_corners(box))
    ),
    "boxes": _ValueKind(tasks.BOXES, _read_object_boxes, read_finding=_read_object_finding),
    "pred": _ValueKind(tasks.MASKS, lambda found: np.asarray(found["pred"])),
    "structure": _ValueKind(tasks.TABLE_STRUCTURE, _read_table_tokens),
    "rec_formula": _ValueKind(tasks.FORMULA, lambda found: remove_spaces(found["rec_formula"]), remove_spaces, str),
    "feature": _ValueKind(tasks.EMBEDDING, lambda found: np.ravel(found["feature"])),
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
    value = kind.read_value(prediction)
    truth = _read_label(kind.task, kind.read_label, sample)
    if kind.read_finding:
        findings = tuple(map(kind.read_finding, prediction[key]))
        return Answer(kind.task, value, truth, brief=PageView(findings, lambda: _make_thumbnail(sample.load())))
    return Answer(kind.task, value, truth, brief=kind.make_brief(value))


def _find_main_key(prediction: Prediction) -> str | None:
    """Returns the key of `_KIND_BY_KEY` that holds the prediction's main value, or None if no task measures it."""
    # A multi-label prediction has "class_ids" too, so only the type shows that this is a single-label prediction.
    if type(prediction).__name__ == "TopkResult":
        return "class_ids"
    if any("coordinate" not in box for box in prediction.get("boxes", ())):
        return None
    return next((key for key in _KIND_BY_KEY if key in prediction and key != "class_ids"), None)


def _read_label(task: Task, parse: Callable[[str], Any] | None, sample: GraphSample) -> Any:
    if parse is None or sample.label is None:
        return None
    try:
        return parse(sample.label)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise QuantizationError(
            f"{sample.where}: {sample.label[:60]!r} is no label for {task.name}. Give this model's own list."
        ) from None


def _read_ocr_lines(prediction: Prediction, sample: GraphSample) -> Answer:
    """Returns all the lines that a pipeline read: on the whole page, and once more in its seals and tables."""
    whole_page = prediction.get("overall_ocr_res", prediction)
    tables = [table.get("table_ocr_pred", {}) for table in prediction.get("table_res_list", ())]
    readings = [whole_page, *prediction.get("seal_res_list", ()), *tables]
    lines = [
        Line(remove_spaces(text), float(score))
        for reading in readings
        # A table's lines may lack their scores.
        for text, score in zip(
            reading.get("rec_texts", ()), chain(reading.get("rec_scores", ()), repeat(1)), strict=False
        )
    ]
    truth = _read_label(tasks.PAGE_READING, _read_labelled_lines, sample)
    view = _make_page_view(whole_page, sample) if "rec_polys" in whole_page else None
    return Answer(tasks.PAGE_READING, lines, truth, view)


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
