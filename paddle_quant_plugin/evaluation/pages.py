"""What a model found on a page, in a form that the report can draw."""

import base64
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from .metrics import without_spaces
from .report import Example, Outline, Picture

Corners = tuple[tuple[float, float], ...]


class Finding(NamedTuple):
    """A box, with its text or its class."""

    corners: Corners
    text: str = ""


class Thumbnail(NamedTuple):
    """`width` and `height` are the page's own, in which boxes are measured."""

    jpeg: bytes
    width: int
    height: int


@dataclass(frozen=True, eq=False)
class PageView:
    """Two views are equal if they say the same, wherever their boxes lie."""

    findings: tuple[Finding, ...]
    thumbnail: Callable[[], Thumbnail] = field(repr=False)

    @property
    def texts(self) -> Counter[str]:
        return Counter(without_spaces(finding.text) for finding in self.findings)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PageView) and self.texts == other.texts

    def __hash__(self) -> int:
        return hash(frozenset(self.texts.items()))


def _outlines(view: PageView, other: PageView) -> list[Outline]:
    unmatched = other.texts
    outlines = []
    for corners, text in view.findings:
        outlines.append(
            Outline(corners=corners, text=text, differs=bool(text) and unmatched[without_spaces(text)] <= 0)
        )
        unmatched[without_spaces(text)] -= 1
    return outlines


def _in_words(outlines: list[Outline]) -> str:
    differing = [outline.text for outline in outlines if outline.differs]
    heading = f"{len(outlines)} found" + (", and only here:" if differing else "")
    return "\n".join([heading, *differing])


def page_example(where: str, exact: PageView, rounded: PageView) -> Example:
    """It names only the texts that differ."""
    thumbnail = exact.thumbnail()
    picture = Picture(
        jpeg_base64=base64.b64encode(thumbnail.jpeg).decode(),
        width=thumbnail.width,
        height=thumbnail.height,
        exact=_outlines(exact, rounded),
        rounded=_outlines(rounded, exact),
    )
    return Example(input=where, float=_in_words(picture.exact), quantized=_in_words(picture.rounded), picture=picture)
