"""PaddleX's boxes and lines, as the report draws them on their page."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...evaluation.pages import Corners, Finding, PageView, Thumbnail
from ...workflows.static.samples import GraphSample

_LONGEST_SIDE = 1000
_JPEG_QUALITY = 60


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
