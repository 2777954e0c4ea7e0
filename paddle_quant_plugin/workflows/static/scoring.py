"""PaddleX's answers in the terms of their task, and how well two of them match."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

_SAME_BOX, _SAME_CROP = 0.5, 0.95  # intersection over union


@dataclass(frozen=True)
class Metric:
    """`match` gives a numerator and a denominator, which add up over samples."""

    name: str
    answer: Callable[[Any], Any]
    match: Callable[[Any, Any], tuple[float, float]]
    label: Callable[[str], Any] | None = None


def _equal(first: Any, second: Any) -> tuple[float, float]:
    return float(first == second), 1


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _same_lines(first: Counter, second: Counter) -> tuple[float, float]:
    return 2 * (first & second).total(), first.total() + second.total()


def _polygon(points: Any) -> Any:
    from shapely.geometry import Polygon

    corners = np.asarray(points, float).reshape(-1, 2)
    if len(corners) == 2:
        corners = np.stack([corners[[0, 1, 1, 0], 0], corners[[0, 0, 1, 1], 1]], 1)
    return Polygon(corners).buffer(0)


def _overlap(first: Any, second: Any) -> float:
    shared = first.intersection(second).area
    return shared / max(first.area + second.area - shared, 1e-9)


def _same_boxes(
    found: list[tuple[Any, Any]], wanted: list[tuple[Any, Any]], least: float = _SAME_BOX
) -> tuple[float, float]:
    """The F-score's terms. A wanted box of class None may be found or missed."""
    left, matched, ignored = list(wanted), 0, 0
    for kind, box in found:
        overlaps = [_overlap(box, other) if same in (kind, None) else 0 for same, other in left]
        if overlaps and max(overlaps) >= least:
            counts = left.pop(int(np.argmax(overlaps)))[0] is not None
            matched, ignored = matched + counts, ignored + (not counts)
    return 2 * matched, len(found) - ignored + sum(kind is not None for kind, _ in wanted)


def _labelled_boxes(label: str) -> list[tuple[Any, Any]]:
    return [(None if each.get("transcription") == "###" else 0, _polygon(each["points"])) for each in json.loads(label)]


def _same_masks(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    either = (first != 0) | (second != 0)
    return float((first == second)[either].sum()), float(either.sum())


TOP_1 = Metric("top-1", lambda result: int(np.ravel(result["class_ids"])[0]), _equal, int)
_BY_KEY = {
    "rec_texts": Metric("line F-score", lambda x: Counter(map(_without_spaces, x["rec_texts"])), _same_lines),
    "rec_text": Metric("text match", lambda result: _without_spaces(result["rec_text"]), _equal, _without_spaces),
    "dt_polys": Metric(
        "box F-score", lambda x: [(0, _polygon(y)) for y in x["dt_polys"]], _same_boxes, _labelled_boxes
    ),
    "boxes": Metric(
        "box F-score", lambda x: [(y["cls_id"], _polygon(y["coordinate"])) for y in x["boxes"]], _same_boxes
    ),
    "pred": Metric("mask overlap", lambda result: np.asarray(result["pred"]), _same_masks),
}


def for_cropping(metric: Metric) -> Metric:
    """In a pipeline, a box that has moved at all gives the next model another input."""
    return replace(metric, match=partial(_same_boxes, least=_SAME_CROP)) if metric.match is _same_boxes else metric


def metric_of(result: Mapping[str, Any]) -> Metric | None:
    if type(result).__name__ == "TopkResult":
        return TOP_1
    if any("coordinate" not in box for box in result.get("boxes", ())):
        return None
    return next((metric for key, metric in _BY_KEY.items() if key in result), None)
