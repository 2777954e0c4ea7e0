"""The boxes that an OCR or layout model found on a page, in a form that the report can draw."""

import base64
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .readings import remove_spaces
from .report import Example, Outline, Picture

Corners = tuple[tuple[float, float], ...]


class Finding(NamedTuple):
    """A box that a model found, with its recognized text or its class."""

    corners: Corners
    text: str = ""


class Thumbnail(NamedTuple):
    """A small image of a page. `width` and `height` are those of the full page, in whose pixels boxes are measured."""

    jpeg: bytes
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class PageView:
    """The boxes that one model found on a page.

    Two such objects are equal if their texts are equal, wherever the boxes are.
    """

    findings: tuple[Finding, ...]
    thumbnail: Callable[[], Thumbnail] = field(repr=False)

    @property
    def texts(self) -> Counter[str]:
        return Counter(remove_spaces(finding.text) for finding in self.findings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PageView) and self.texts == other.texts

    def __hash__(self) -> int:
        return hash(frozenset(self.texts.items()))


def _mark_differences(view: PageView, other: PageView) -> list[Outline]:
    """Returns an outline for each box of `view`. It is marked as differing if `other` lacks the box's text."""
    unmatched = other.texts
    outlines = []
    for corners, text in view.findings:
        differs = bool(text) and unmatched[remove_spaces(text)] <= 0
        outlines.append(Outline(corners=corners, text=text, differs=differs))
        unmatched[remove_spaces(text)] -= 1
    return outlines


def _describe_outlines(outlines: list[Outline]) -> str:
    differing = [outline.text for outline in outlines if outline.differs]
    heading = f"{len(outlines)} found" + (", and only here:" if differing else "")
    return "\n".join([heading, *differing])


def page_example(where: str, reference: PageView, quantized: PageView) -> Example:
    """Returns a page as an example for the report: a picture with both models' boxes, and the texts that differ."""
    thumbnail = reference.thumbnail()
    picture = Picture(
        jpeg_base64=base64.b64encode(thumbnail.jpeg).decode(),
        width=thumbnail.width,
        height=thumbnail.height,
        reference=_mark_differences(reference, quantized),
        quantized=_mark_differences(quantized, reference),
    )
    return Example(
        input=where,
        float=_describe_outlines(picture.reference),
        quantized=_describe_outlines(picture.quantized),
        picture=picture,
    )
