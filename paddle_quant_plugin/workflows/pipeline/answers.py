"""PaddleX's results, and the labels of its datasets, in the terms of the table of tasks."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.metrics import Box, without_spaces
from ...evaluation.pages import Corners, Finding, PageView, Thumbnail
from ...evaluation.tasks import Answer, Task
from ..static.samples import GraphSample

_UNREADABLE = "###"  # the transcription of a box that a detector may find or miss
_TEXT = 0  # the one class of a text detector
_OCR_KEYS = ("rec_texts", "overall_ocr_res", "seal_res_list")  # a pipeline that reads text gives one of these

Prediction = Mapping[str, Any]

_LONGEST_SIDE = 1000
_JPEG_QUALITY = 60


@dataclass(frozen=True)
class _ResultKind:
    """A kind of result: its task, how to get the answer out of the value under its key, and how to read a label."""

    task: Task
    answer: Callable[[Any], Any]
    truth: Callable[[str], Any] | None = None
    view: Callable[[Any, GraphSample], Any] | None = None


def _thumbnail(page: np.ndarray) -> Thumbnail:
    import cv2

    height, width = page.shape[:2]
    scale = min(1, _LONGEST_SIDE / max(height, width))
    small = cv2.resize(
        page, (max(1, round(scale * width)), max(1, round(scale * height))), interpolation=cv2.INTER_AREA
    )
    _, jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
    return Thumbnail(jpeg.tobytes(), width, height)


def _thumbnail_of(sample: GraphSample) -> Thumbnail:
    return _thumbnail(sample.load())


def _corners(points: ArrayLike) -> Corners:
    """`points` are a polygon's corners, or two opposite corners of a rectangle."""
    corners = np.asarray(points, float).reshape(-1, 2).round(1).tolist()
    if len(corners) == 2:
        (left, top), (right, bottom) = corners
        return (left, top), (right, top), (right, bottom), (left, bottom)
    return tuple((x, y) for x, y in corners)


def view_of_outlines(outlines: Sequence[np.ndarray], sample: GraphSample) -> PageView:
    return PageView(tuple(Finding(_corners(each)) for each in outlines), partial(_thumbnail_of, sample))


def view_of_boxes(boxes: Sequence[Mapping[str, Any]], sample: GraphSample) -> PageView:
    findings = (Finding(_corners(box["coordinate"]), str(box.get("label", box["cls_id"]))) for box in boxes)
    return PageView(tuple(findings), partial(_thumbnail_of, sample))


def view_of_lines(result: Mapping[str, Any], sample: GraphSample) -> PageView:
    """The boxes lie on the page as it was after turning and unwarping."""
    lines = zip(result["rec_polys"], result["rec_texts"], strict=False)
    findings = tuple(Finding(_corners(outline), text) for outline, text in lines)
    page = result.get("doc_preprocessor_res", {}).get("output_img")
    if page is None:
        return PageView(findings, partial(_thumbnail_of, sample))
    thumbnail = _thumbnail(page)  # now, since the page itself is too large to keep
    return PageView(findings, lambda: thumbnail)


def _labelled_boxes(label: str) -> list[Box]:
    return [
        Box.around(None if box.get("transcription") == _UNREADABLE else _TEXT, box["points"])
        for box in json.loads(label)
    ]


def _text_boxes(outlines: list[np.ndarray]) -> list[Box]:
    return [Box.around(_TEXT, each) for each in outlines]


def _object_boxes(boxes: list[Prediction]) -> list[Box]:
    return [Box.around(box["cls_id"], box["coordinate"]) for box in boxes]


def _line_text(text: str | tuple[str, object]) -> str:
    """With `return_word_box`, the text comes with its words."""
    return without_spaces(text if isinstance(text, str) else text[0])


def _table_tokens(structure: list[str]) -> list[str]:
    """Without the tags that PaddleX puts around every table, which no model can get wrong."""
    return [token for token in structure if token.strip("</>") not in ("html", "body", "table")]


_BY_KEY = {
    "class_ids": _ResultKind(tasks.TOP_1, lambda ranked: int(np.ravel(ranked)[0]), int),
    "rec_text": _ResultKind(tasks.TEXT_MATCH, _line_text, without_spaces),
    "dt_polys": _ResultKind(tasks.BOXES, _text_boxes, _labelled_boxes, view_of_outlines),
    "boxes": _ResultKind(tasks.BOXES, _object_boxes, view=view_of_boxes),
    "pred": _ResultKind(tasks.MASKS, np.asarray),
    "structure": _ResultKind(tasks.TABLE_STRUCTURE, _table_tokens),
    "rec_formula": _ResultKind(tasks.FORMULA, without_spaces, without_spaces),
    "feature": _ResultKind(tasks.EMBEDDING, np.ravel),
}


def _key_of(result: Prediction) -> str | None:
    if type(result).__name__ == "TopkResult":  # a multi-label result has the same keys
        return "class_ids"
    if any("coordinate" not in box for box in result.get("boxes", ())):
        return None
    return next((key for key in _BY_KEY if key in result and key != "class_ids"), None)


def prediction_answer(result: Prediction, sample: GraphSample) -> Answer | None:
    """None for a kind of result that has no task."""
    if any(key in result for key in _OCR_KEYS):
        return _lines(result, sample)
    key = _key_of(result)
    if key is None:
        return None
    if key == "boxes" and "masks" in result:
        return Answer(tasks.MASKS, _painted_instances(result))
    kind = _BY_KEY[key]
    value = kind.answer(result[key])
    truth = _truth(kind, sample)
    if kind.view:
        return Answer(kind.task, value, truth, brief=kind.view(result[key], sample))
    return Answer(kind.task, value, truth, brief=value if isinstance(value, str | int) else None)


def _lines(result: Prediction, sample: GraphSample) -> Answer:
    """All that the pipeline read: on the whole page, and once more in its seals and tables."""
    whole_page = result.get("overall_ocr_res", result)
    tables = [table.get("table_ocr_pred", {}) for table in result.get("table_res_list", ())]
    readings = [whole_page, *result.get("seal_res_list", ()), *tables]
    lines = Counter(without_spaces(line) for reading in readings for line in reading.get("rec_texts", ()))
    return Answer(tasks.LINES, lines, brief=view_of_lines(whole_page, sample) if "rec_polys" in whole_page else None)


def _painted_instances(result: Prediction) -> np.ndarray:
    """The class of each pixel, from 1. PaddleX cuts each mask to its box."""
    classes = np.zeros(result["input_img"].shape[:2], np.int32)
    for box, mask in sorted(zip(result["boxes"], result["masks"], strict=True), key=lambda each: each[0]["score"]):
        left, top = (max(0, round(edge)) for edge in box["coordinate"][:2])
        area = classes[top : top + mask.shape[0], left : left + mask.shape[1]]
        area[mask[: area.shape[0], : area.shape[1]] > 0] = box["cls_id"] + 1
    return classes


def _truth(kind: _ResultKind, sample: GraphSample) -> Any:
    if kind.truth is None or sample.label is None:
        return None
    try:
        return kind.truth(sample.label)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise QuantizationError(
            f"{sample.where}: {sample.label[:60]!r} is no label for {kind.task.name}. Give this model's own list."
        ) from None
