"""The metrics that compare a quantized model's outputs with the float model's outputs, and with labels.

Each `add_*` function adds one sample to the running `Totals`. Its `reference` is the float model's output, and its last
argument is the sample's label, or None. A `Match` function scores a `found` value against a `wanted` value.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..errors import QuantizationError

if TYPE_CHECKING:
    from shapely.geometry import Polygon

_CHUNK_VALUES = 1 << 17


Arrays = Sequence[np.ndarray]
Terms = tuple[float, float]  # what one sample adds to a ratio's numerator and denominator
Match = Callable[[Any, Any], Terms]


_NEIGHBOURS = 5
_MIN_RANKED = 3


@dataclass
class Ratio:
    """A quotient of two sums over samples. `is_used` says whether any sample has added to it."""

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
    """The running sums of an evaluation. A task uses the ratios that apply to it.

    `agreement` ratios compare the two models. `accuracy`, `f1` and `loss` (a cross-entropy) compare the quantized model
    with the labels, and their `float_` versions compare the float model with the labels.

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
        """Returns whether neither model gave anything to compare, so that the agreement or the error is 0 / 0."""
        return not (self.agreement.denominator or self.squared_error.denominator or self.squared_error.numerator)


def require_finite(outputs: Sequence[np.ndarray]) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise QuantizationError("The float model's output is not finite. Check the model and the data.")


def squared_error(reference: Sequence[np.ndarray], quantized: Sequence[np.ndarray]) -> Ratio:
    """Returns the squared error over the reference's sum of squares.

    An output that has the wrong shape, or is not finite, counts as an error of 100%.
    """
    require_finite(reference)
    ratio = Ratio()
    for expected, actual in zip(reference, quantized, strict=True):
        energy = np.square(expected, dtype=np.float64).sum()
        if actual.shape == expected.shape and np.isfinite(actual).all():
            ratio.add(np.square(np.subtract(expected, actual, dtype=np.float64)).sum(), energy)
        else:
            ratio.add(energy, energy)
    return ratio


def add_outputs(totals: Totals, reference: Arrays, quantized: Arrays, truth: None) -> None:
    """Adds the relative squared error of a model's output arrays."""
    error = squared_error(reference, quantized)
    totals.squared_error.add(error.numerator, error.denominator)


def add_class_scores(totals: Totals, reference: Arrays, quantized: Arrays, truth: None) -> None:
    """Adds the output error, and the top-1 agreement of the first output, which is [samples, classes]."""
    add_outputs(totals, reference, quantized, None)
    totals.agreement.add(*_argmax_matches(quantized[0], reference[0].argmax(1)))


def _argmax_matches(scores: np.ndarray, classes: np.ndarray) -> Terms:
    return np.sum(scores.argmax(1) == classes), len(classes)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _add_distributions(
    totals: Totals, reference: np.ndarray, quantized: np.ndarray, targets: np.ndarray | None = None
) -> None:
    """Adds the KL divergence of two sets of logits and, given `targets`, both cross-entropies.

    It takes the rows in chunks that stay in the CPU's cache.
    """
    chunk_rows = max(1, _CHUNK_VALUES // reference.shape[1])
    for start in range(0, len(reference), chunk_rows):
        rows = slice(start, start + chunk_rows)
        if not np.isfinite(quantized[rows]).all():
            require_finite([reference])
            raise QuantizationError(
                "The quantized model's output is not finite. Check the model, or exclude its most extreme layers."
            )
        expected = log_softmax(reference[rows])
        actual = log_softmax(quantized[rows])
        totals.kl.add(np.einsum("rc,rc->r", np.exp(expected), expected - actual).sum(), len(expected))
        if targets is not None:
            chosen = np.arange(len(expected)), targets[rows]
            totals.float_loss.add(-expected[chosen].sum(), len(expected))
            totals.loss.add(-actual[chosen].sum(), len(expected))


def add_next_tokens(totals: Totals, reference: np.ndarray, quantized: np.ndarray, next_tokens: np.ndarray) -> None:
    """Adds the KL divergence, the top-1 agreement and both cross-entropies of logits [tokens, vocabulary]."""
    _add_distributions(totals, reference, quantized, next_tokens)
    totals.agreement.add(*_argmax_matches(quantized, reference.argmax(1)))


def add_classes(totals: Totals, reference: np.ndarray, quantized: np.ndarray, classes: np.ndarray | None) -> None:
    """Adds the KL divergence and top-1 agreement of logits [predictions, classes].

    Given the true `classes`, it also adds each model's accuracy.
    """
    _add_distributions(totals, reference, quantized)
    totals.agreement.add(*_argmax_matches(quantized, reference.argmax(1)))
    if classes is not None:
        totals.float_accuracy.add(*_argmax_matches(reference, classes))
        totals.accuracy.add(*_argmax_matches(quantized, classes))


def add_span(totals: Totals, reference: np.ndarray, quantized: np.ndarray, truth: None) -> None:
    """Adds an extractive QA sample, whose two rows of logits are for the span's start and for its end.

    The models agree only if they choose the same start and the same end.
    """
    _add_distributions(totals, reference, quantized)
    totals.agreement.add(np.array_equal(reference.argmax(1), quantized.argmax(1)), 1)


class GeneratedText(NamedTuple):
    """The `text` that a model generated, and its `logits` when teacher-forced on the float model's tokens."""

    text: str
    logits: np.ndarray


def add_generated_text(totals: Totals, reference: GeneratedText, quantized: GeneratedText, truth: None) -> None:
    add_classes(totals, reference.logits, quantized.logits, None)
    totals.text_similarity.add(*edit_similarity(quantized.text, reference.text))


def add_match(match: Match, totals: Totals, reference: object, quantized: object, truth: object) -> None:
    """Adds how well the quantized output matches the float output, and how well each matches the label, by `match`."""
    totals.agreement.add(*match(quantized, reference))
    if truth is not None:
        totals.float_accuracy.add(*match(reference, truth))
        totals.accuracy.add(*match(quantized, truth))


def remove_spaces(text: str) -> str:
    return "".join(text.split())


def equality(found: object, wanted: object) -> Terms:
    return found == wanted, 1


def text_equality(found: str, wanted: str) -> Terms:
    """Compares two recognized texts. If both are empty, the sample does not count."""
    return equality(found, wanted) if found or wanted else (0, 0)


def line_f_score(found: Counter[str], wanted: Counter[str]) -> Terms:
    """Returns the terms of the F-score between two multisets of text lines."""
    return 2 * (found & wanted).total(), found.total() + wanted.total()


def edit_similarity(found: Sequence[str], wanted: Sequence[str]) -> Terms:
    """Returns the terms of the Levenshtein similarity: the share of the longer sequence that needs no edit."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.similarity(found, wanted), max(len(found), len(wanted))


def cosine(found: np.ndarray, wanted: np.ndarray) -> Terms:
    """Returns the cosine of two vectors, and a count of 1. The count is 0 if the wanted vector is all zeros."""
    require_finite([wanted])
    lengths = np.linalg.norm(found) * np.linalg.norm(wanted)
    return np.vdot(found, wanted) / lengths if 0 < lengths < np.inf else 0, bool(wanted.any())


def mask_overlap(found: np.ndarray, wanted: np.ndarray) -> Terms:
    """Returns the share of equal pixels, among those that are foreground in either mask."""
    foreground = (found != 0) | (wanted != 0)
    return (found == wanted)[foreground].sum(), foreground.sum()


class Box(NamedTuple):
    """A detected or labelled region. A labelled box without a class is "don't care": it may be found or missed."""

    class_id: int | None
    outline: "Polygon"

    @classmethod
    def from_points(cls, class_id: int | None, points: ArrayLike) -> "Box":
        """Makes a box from a polygon's corners, or from two opposite corners of a rectangle."""
        from shapely import geometry

        corners = np.asarray(points, float).reshape(-1, 2)
        outline = geometry.box(*corners.ravel()) if len(corners) == 2 else geometry.Polygon(corners)
        return cls(class_id, outline.buffer(0))

    def overlap(self, wanted: "Box") -> float:
        """Returns the intersection over union, or 0 for a box of another class."""
        if wanted.class_id not in (self.class_id, None):
            return 0.0
        shared = self.outline.intersection(wanted.outline).area
        return shared / max(self.outline.area + wanted.outline.area - shared, 1e-9)


def box_f_score(found: Sequence[Box], wanted: Sequence[Box], min_overlap: float) -> Terms:
    """Returns the F-score, where each found box takes the unmatched wanted box that it overlaps most."""
    unmatched = list(wanted)
    matched = 0
    ignored = 0
    for box in found:
        overlaps = [box.overlap(other) for other in unmatched]
        if max(overlaps, default=0) < min_overlap:
            continue
        if unmatched.pop(int(np.argmax(overlaps))).class_id is None:
            ignored += 1
        else:
            matched += 1
    required = sum(box.class_id is not None for box in wanted)
    return 2 * matched, len(found) - ignored + required


class FoundItems(NamedTuple):
    """The spans, entities or labels that a model finds, and the `outputs` that they are read from."""

    items: frozenset
    outputs: np.ndarray


def _f_score(found: frozenset, wanted: frozenset) -> Terms:
    return 2 * len(found & wanted), len(found) + len(wanted)


def _add_items(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the F1 between the two models' items and, given labels, each model's F1 against the labels."""
    totals.f1_agreement.add(*_f_score(quantized.items, reference.items))
    if truth is not None:
        totals.float_f1.add(*_f_score(reference.items, truth))
        totals.f1.add(*_f_score(quantized.items, truth))


def add_spans(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the F1 of extracted spans, and the error of the probabilities that they are read from."""
    add_outputs(totals, [reference.outputs], [quantized.outputs], None)
    _add_items(totals, reference, quantized, truth)


def add_choices(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the KL divergence and agreement of logits [choices, alternatives], and the F1 of the items read from them.

    A choice is a token's tag, or a label's yes or no.
    """
    add_classes(totals, reference.outputs, quantized.outputs, None)
    _add_items(totals, reference, quantized, truth)


def add_tags(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the agreement and the F1 of tags that a CRF has decoded."""
    totals.agreement.add(np.sum(reference.outputs == quantized.outputs), len(reference.outputs))
    if reference.items or quantized.items or truth:  # not every set of tags marks entities
        _add_items(totals, reference, quantized, truth)


class PooledEmbedding(NamedTuple):
    """A text's `vector`, and the hidden `states` that it is pooled from."""

    vector: np.ndarray
    states: np.ndarray


def add_embedding(totals: Totals, reference: PooledEmbedding, quantized: PooledEmbedding, truth: None) -> None:
    """Adds the hidden states' error and the vectors' cosine, and keeps the vectors for `neighbour_overlap`."""
    add_outputs(totals, [reference.states], [quantized.states], None)
    totals.cosine.add(*cosine(quantized.vector, reference.vector))
    totals.vectors[reference.vector.tobytes()] = reference.vector, quantized.vector  # a repeated text is no neighbour


def neighbour_overlap(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """Returns the share of each text's five nearest neighbours that both models find, or None for too few texts."""
    if len(pairs) <= 2 * _NEIGHBOURS:
        return None
    reference, quantized = (_nearest_neighbours(np.stack(vectors)) for vectors in zip(*pairs, strict=True))
    return float((reference[:, :, None] == quantized[:, None]).any(2).mean())


def _nearest_neighbours(vectors: np.ndarray) -> np.ndarray:
    """Returns the indices of each vector's nearest other vectors, by cosine."""
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    nearest = np.empty((len(vectors), _NEIGHBOURS), int)
    for index, direction in enumerate(directions):
        similarities = directions @ direction
        similarities[index] = -np.inf
        nearest[index] = np.argpartition(-similarities, _NEIGHBOURS)[:_NEIGHBOURS]
    return nearest


class PassageScore(NamedTuple):
    """A reranker's `score` of a passage, as an array of shape [1], and the `query` that it was scored for."""

    score: np.ndarray
    query: Hashable


def add_score(totals: Totals, reference: PassageScore, quantized: PassageScore, truth: None) -> None:
    """Adds the error of a passage's score, and keeps both scores for `rank_correlation`."""
    add_outputs(totals, [reference.score], [quantized.score], None)
    totals.scores.append((reference.query, reference.score.item(), quantized.score.item()))


def rank_correlation(scores: Sequence[tuple[Hashable, float, float]]) -> float | None:
    """Returns Spearman's correlation between the float and the quantized scores, or None if it is undefined.

    If at least half of the samples belong to queries with three or more passages, it is the mean over those queries.
    Otherwise all samples are ranked together.
    """
    from scipy.stats import spearmanr

    by_query = defaultdict(list)
    for query, *pair in scores:
        by_query[query].append(pair)
    rankings = [pairs for pairs in by_query.values() if len(pairs) >= _MIN_RANKED]
    if 2 * sum(map(len, rankings)) < len(scores):
        rankings = [[pair for _, *pair in scores]]

    correlations = []
    for reference, quantized in (np.array(pairs).T for pairs in rankings):
        if len(reference) >= _MIN_RANKED and np.ptp(reference) > 0:
            correlations.append(spearmanr(reference, quantized)[0] if np.ptp(quantized) > 0 else 0)
    return float(np.mean(correlations)) if correlations else None


class GeneratedTokens(NamedTuple):
    """The `tokens` that a model generated, and its `logits` when teacher-forced on the float model's tokens."""

    tokens: tuple[int, ...]
    logits: np.ndarray


def add_generated_tokens(totals: Totals, reference: GeneratedTokens, quantized: GeneratedTokens, truth: None) -> None:
    add_classes(totals, reference.logits, quantized.logits, None)
    totals.equal_outputs.add(reference.tokens == quantized.tokens, 1)
