"""Compares the boxes that two detectors find: as a set, by their scores, and by their reading order."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .estimates import Terms
from .totals import Totals

if TYPE_CHECKING:
    from shapely.geometry import Polygon

_MIN_OVERLAP = 0.5
_LEAST_SURENESS = 0.05  # so that a detector whose scores are all low still has something to lose


class Box(NamedTuple):
    """A detected or labelled region. A labelled box without a class is "don't care": it may be found or missed."""

    class_id: int | None
    outline: "Polygon"
    score: float = 1.0

    @classmethod
    def from_points(cls, class_id: int | None, points: ArrayLike, score: float = 1.0) -> "Box":
        """Makes a box from a polygon's corners, or from two opposite corners of a rectangle."""
        from shapely import geometry

        corners = np.asarray(points, float).reshape(-1, 2)
        outline = geometry.box(*corners.ravel()) if len(corners) == 2 else geometry.Polygon(corners)
        return cls(class_id, outline.buffer(0), float(score))

    @property
    def sureness(self) -> float:
        """Returns by how much the detector holds the box likelier than its absence."""
        return max(2 * self.score - 1, _LEAST_SURENESS)

    def overlap(self, wanted: "Box") -> float:
        """Returns the intersection over union, or 0 for a box of another class."""
        if wanted.class_id not in (self.class_id, None) or not self.outline.intersects(wanted.outline):
            return 0.0
        shared = self.outline.intersection(wanted.outline).area
        return shared / max(self.outline.area + wanted.outline.area - shared, 1e-9)


class Detections(NamedTuple):
    """The boxes of one image. `is_ordered` says that the model has put them in reading order."""

    boxes: Sequence[Box]
    is_ordered: bool = False


def _pair_boxes(found: Sequence[Box], wanted: Sequence[Box]) -> dict[int, int]:
    """Maps the found boxes' indices to those of the wanted. Each takes the free one that it overlaps most."""
    free = list(range(len(wanted)))
    pairs = {}
    for index, box in enumerate(found):
        overlaps = [box.overlap(wanted[other]) for other in free]
        if max(overlaps, default=0) >= _MIN_OVERLAP:
            pairs[index] = free.pop(int(np.argmax(overlaps)))
    return pairs


def box_f_score(found: Sequence[Box], wanted: Sequence[Box]) -> Terms:
    """Returns the terms of the F-score against labelled boxes."""
    pairs = _pair_boxes(found, wanted)
    ignored = sum(wanted[other].class_id is None for other in pairs.values())
    required = sum(box.class_id is not None for box in wanted)
    return 2 * (len(pairs) - ignored), len(found) - ignored + required


def add_boxes(totals: Totals, reference: Detections, quantized: Detections, truth: Sequence[Box] | None) -> None:
    """Adds one image. A box that is lost or gained counts as far as the model that found it was sure of it."""
    found = quantized.boxes
    wanted = reference.boxes
    pairs = _pair_boxes(found, wanted)
    totals.agreement.add(2 * len(pairs), len(found) + len(wanted))
    in_all = sum(box.sureness for box in (*found, *wanted))
    in_both = sum(found[index].sureness + wanted[other].sureness for index, other in pairs.items())
    totals.harms["answers"].add(in_all - in_both, in_all)
    shift = sum(abs(found[index].score - wanted[other].score) for index, other in pairs.items())
    totals.harms["scores"].add(shift, len(pairs))
    if reference.is_ordered:
        neighbours = list(itertools.pairwise(pairs.values()))
        totals.harms["order"].add(sum(first > second for first, second in neighbours), len(neighbours))
    if truth is not None:
        totals.float_accuracy.add(*box_f_score(wanted, truth))
        totals.accuracy.add(*box_f_score(found, truth))
