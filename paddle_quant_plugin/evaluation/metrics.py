"""The metrics that tasks are scored by. Each adds one sample's terms to sums over all samples."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import QuantizationError

if TYPE_CHECKING:
    from shapely.geometry import Polygon

_CACHED_VALUES = 1 << 17


class Terms(NamedTuple):
    """What one sample adds to a ratio."""

    numerator: float
    denominator: float


Match = Callable[[Any, Any], Terms]


@dataclass
class Ratio:
    numerator: float = 0.0
    denominator: float = 0.0
    is_used: bool = False

    def add(self, numerator: float, denominator: float) -> None:
        self.numerator += float(numerator)
        self.denominator += float(denominator)
        self.is_used = True

    @property
    def value(self) -> float:
        return self.numerator / max(self.denominator, 1e-30)


@dataclass
class Totals:
    """A task uses the ratios that apply to it. A loss is a cross-entropy.

    Attributes:
        vectors: The float and the quantized embedding of each distinct text.
        scores: Each sample's query, and its float and its quantized score.
    """

    squared_error: Ratio = field(default_factory=Ratio)
    kl: Ratio = field(default_factory=Ratio)
    agreement: Ratio = field(default_factory=Ratio)
    float_accuracy: Ratio = field(default_factory=Ratio)
    accuracy: Ratio = field(default_factory=Ratio)
    float_loss: Ratio = field(default_factory=Ratio)
    loss: Ratio = field(default_factory=Ratio)
    text_similarity: Ratio = field(default_factory=Ratio)
    equal_outputs: Ratio = field(default_factory=Ratio)
    f1_agreement: Ratio = field(default_factory=Ratio)
    float_f1: Ratio = field(default_factory=Ratio)
    f1: Ratio = field(default_factory=Ratio)
    cosine: Ratio = field(default_factory=Ratio)
    vectors: dict[bytes, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    scores: list[tuple[Hashable, float, float]] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Whether the comparison of the two models is 0 / 0."""
        return not (self.agreement.denominator or self.squared_error.denominator or self.squared_error.numerator)


def require_finite(outputs: Sequence[np.ndarray]) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise QuantizationError("The float model's output is not finite. Check the model and the data.")


def squared_error(exact: Sequence[np.ndarray], rounded: Sequence[np.ndarray]) -> Ratio:
    """Over the energy of the exact outputs. An output that changed its shape, or is not finite, is all error."""
    require_finite(exact)
    ratio = Ratio()
    for expected, actual in zip(exact, rounded, strict=True):
        energy = np.square(expected, dtype=np.float64).sum()
        if actual.shape == expected.shape and np.isfinite(actual).all():
            ratio.add(np.square(np.subtract(expected, actual, dtype=np.float64)).sum(), energy)
        else:
            ratio.add(energy, energy)
    return ratio


def add_outputs(totals: Totals, exact: Sequence[np.ndarray], rounded: Sequence[np.ndarray], truth: None) -> None:
    error = squared_error(exact, rounded)
    totals.squared_error.add(error.numerator, error.denominator)


def add_class_scores(totals: Totals, exact: Sequence[np.ndarray], rounded: Sequence[np.ndarray], truth: None) -> None:
    """The first output has a score for each class, in a row for each sample."""
    add_outputs(totals, exact, rounded, None)
    totals.agreement.add(np.sum(exact[0].argmax(1) == rounded[0].argmax(1)), len(exact[0]))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _add_distributions(
    totals: Totals, exact: np.ndarray, rounded: np.ndarray, targets: np.ndarray | None = None
) -> None:
    """The KL divergence from float and, given `targets`, both losses. It takes rows in runs that stay in the cache."""
    step = max(1, _CACHED_VALUES // exact.shape[1])
    for start in range(0, len(exact), step):
        rows = slice(start, start + step)
        if not np.isfinite(rounded[rows]).all():
            require_finite([exact])
            raise QuantizationError(
                "The quantized model's output is not finite. Check the model, or exclude its most extreme layers."
            )
        expected = log_softmax(exact[rows])
        actual = log_softmax(rounded[rows])
        totals.kl.add(np.einsum("rc,rc->r", np.exp(expected), expected - actual).sum(), len(expected))
        if targets is not None:
            chosen = np.arange(len(expected)), targets[rows]
            totals.float_loss.add(-expected[chosen].sum(), len(expected))
            totals.loss.add(-actual[chosen].sum(), len(expected))


def add_next_tokens(totals: Totals, exact: np.ndarray, rounded: np.ndarray, next_tokens: np.ndarray) -> None:
    _add_distributions(totals, exact, rounded, next_tokens)
    totals.agreement.add(np.sum(exact.argmax(1) == rounded.argmax(1)), len(exact))


def add_classes(totals: Totals, exact: np.ndarray, rounded: np.ndarray, classes: np.ndarray | None) -> None:
    _add_distributions(totals, exact, rounded)
    totals.agreement.add(np.sum(exact.argmax(1) == rounded.argmax(1)), len(exact))
    if classes is not None:
        totals.float_accuracy.add(np.sum(exact.argmax(1) == classes), len(classes))
        totals.accuracy.add(np.sum(rounded.argmax(1) == classes), len(classes))


def add_span(totals: Totals, exact: np.ndarray, rounded: np.ndarray, truth: None) -> None:
    """The rows are the start's logits and the end's. Both must agree."""
    _add_distributions(totals, exact, rounded)
    totals.agreement.add(np.array_equal(exact.argmax(1), rounded.argmax(1)), 1)


class Reading(NamedTuple):
    """The `text` that a model wrote, and its `logits` for each token of what the float model wrote."""

    text: str
    logits: np.ndarray


def add_reading(totals: Totals, exact: Reading, rounded: Reading, truth: None) -> None:
    add_classes(totals, exact.logits, rounded.logits, None)
    totals.text_similarity.add(*edit_similarity(rounded.text, exact.text))


def add_match(match: Match, totals: Totals, exact: object, rounded: object, truth: object) -> None:
    totals.agreement.add(*match(rounded, exact))
    if truth is not None:
        totals.float_accuracy.add(*match(exact, truth))
        totals.accuracy.add(*match(rounded, truth))


def without_spaces(text: str) -> str:
    return "".join(text.split())


def equality(found: object, wanted: object) -> Terms:
    return Terms(found == wanted, 1)


def text_equality(found: str, wanted: str) -> Terms:
    """Two empty readings show nothing."""
    return equality(found, wanted) if found or wanted else Terms(0, 0)


def line_f_score(found: Counter[str], wanted: Counter[str]) -> Terms:
    return Terms(2 * (found & wanted).total(), found.total() + wanted.total())


def edit_similarity(found: Sequence[str], wanted: Sequence[str]) -> Terms:
    """The share of the longer sequence that needs no edit."""
    from rapidfuzz.distance import Levenshtein

    return Terms(Levenshtein.similarity(found, wanted), max(len(found), len(wanted)))


def cosine(found: np.ndarray, wanted: np.ndarray) -> Terms:
    require_finite([wanted])
    lengths = np.linalg.norm(found) * np.linalg.norm(wanted)
    return Terms(np.vdot(found, wanted) / lengths if 0 < lengths < np.inf else 0, bool(wanted.any()))


def mask_overlap(found: np.ndarray, wanted: np.ndarray) -> Terms:
    """Over the pixels that are background in at most one of the two."""
    foreground = (found != 0) | (wanted != 0)
    return Terms((found == wanted)[foreground].sum(), foreground.sum())


class Box(NamedTuple):
    """A wanted box without a class may be found or missed."""

    class_id: int | None
    outline: "Polygon"

    @classmethod
    def around(cls, class_id: int | None, points: ArrayLike) -> "Box":
        """`points` are a polygon's corners, or two opposite corners of a rectangle."""
        from shapely import geometry

        corners = np.asarray(points, float).reshape(-1, 2)
        outline = geometry.box(*corners.ravel()) if len(corners) == 2 else geometry.Polygon(corners)
        return cls(class_id, outline.buffer(0))

    def overlap(self, wanted: "Box") -> float:
        """Intersection over union, or 0 for another class."""
        if wanted.class_id not in (self.class_id, None):
            return 0.0
        shared = self.outline.intersection(wanted.outline).area
        return shared / max(self.outline.area + wanted.outline.area - shared, 1e-9)


def box_f_score(found: Sequence[Box], wanted: Sequence[Box], least_overlap: float) -> Terms:
    unmatched = list(wanted)
    matched = 0
    ignored = 0
    for box in found:
        overlaps = [box.overlap(other) for other in unmatched]
        if max(overlaps, default=0) < least_overlap:
            continue
        if unmatched.pop(int(np.argmax(overlaps))).class_id is None:
            ignored += 1
        else:
            matched += 1
    required = sum(box.class_id is not None for box in wanted)
    return Terms(2 * matched, len(found) - ignored + required)
