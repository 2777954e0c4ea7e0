"""Compares a quantized model's classes, tokens, tags and vectors with the float model's, and with labels.

Each `add_*` function adds one sample to the running `Totals`. Its `reference` is the float model's output, and its last
argument is the sample's label, or None. A `Match` function scores a `found` value against a `wanted` value.

Without labels, a changed answer costs the accuracy that it is expected to lose if one of the two answers is right. That
is (p - q) / (p + q), where float gave p to its own answer and q to the new one. So a change between equals is free.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import QuantizationError
from .estimates import Ratio, Terms
from .outputs import Arrays, require_finite
from .totals import Totals

Match = Callable[[Any, Any], Terms]

_CHUNK_VALUES = 1 << 17
_NEIGHBOURS = 5
_MIN_RANKED = 3
# Fine-tuned text models are too sure of themselves, so their logits are divided by this (Guo et al., "On Calibration of
# Modern Neural Networks", arXiv:1706.04599). The value was set on the development half of the verdict's benchmark.
FINE_TUNED_TEMPERATURE = 2


def add_outputs(totals: Totals, reference: Arrays, quantized: Arrays, truth: None) -> None:
    """Adds the error of a graph's output arrays, any of which may join several things."""
    totals.outputs.add(reference, quantized, may_be_joined=True)


def add_features(totals: Totals, reference: Arrays, quantized: Arrays, truth: None) -> None:
    totals.outputs.add(reference, quantized)


def add_class_scores(totals: Totals, reference: Arrays, quantized: Arrays, truth: None) -> None:
    """Adds the output error, and the top-1 agreement of the first output, which is [samples, classes]."""
    totals.outputs.add(reference, quantized)
    totals.agreement.add(*_argmax_matches(quantized[0], reference[0].argmax(1)))


def _argmax_matches(scores: np.ndarray, classes: np.ndarray) -> Terms:
    return np.sum(scores.argmax(1) == classes), len(classes)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def add_distributions(
    totals: Totals, reference: np.ndarray, quantized: np.ndarray, targets: np.ndarray | None = None
) -> None:
    """Adds the KL divergence of two sets of logits and, given `targets`, both cross-entropies.

    It takes the rows in chunks that stay in the CPU's cache.
    """
    chunk_rows = max(1, _CHUNK_VALUES // reference.shape[1])
    kl = float_loss = loss = 0.0
    for start in range(0, len(reference), chunk_rows):
        rows = slice(start, start + chunk_rows)
        if not np.isfinite(quantized[rows]).all():
            require_finite([reference])
            raise QuantizationError(
                "The quantized model's output is not finite. Check the model, or exclude its most extreme layers."
            )
        expected = log_softmax(reference[rows])
        actual = log_softmax(quantized[rows])
        kl += float(np.einsum("rc,rc->r", np.exp(expected), expected - actual).sum())
        if targets is not None:
            chosen = np.arange(len(expected)), targets[rows]
            float_loss -= float(expected[chosen].sum())
            loss -= float(actual[chosen].sum())
    totals.kl.add(kl, len(reference))
    if targets is not None:
        totals.float_loss.add(float_loss, len(reference))
        totals.loss.add(loss, len(reference))


def add_next_tokens(
    totals: Totals, reference: np.ndarray, quantized: np.ndarray, next_tokens: np.ndarray | None = None
) -> None:
    """Adds the KL divergence, the top-1 agreement and any cross-entropies of logits [tokens, vocabulary]."""
    add_distributions(totals, reference, quantized, next_tokens)
    totals.agreement.add(*_argmax_matches(quantized, reference.argmax(1)))


def _cost_changes(
    reference: np.ndarray, quantized: np.ndarray, temperature: float = FINE_TUNED_TEMPERATURE
) -> np.ndarray:
    """Returns the cost of each row of logits whose best class has changed."""
    chosen = quantized.argmax(1)
    (changed,) = np.nonzero(chosen != reference.argmax(1))
    margins = reference[changed].max(1) - reference[changed, chosen[changed]]
    return np.tanh(margins / (2 * temperature))


def add_classes(totals: Totals, reference: np.ndarray, quantized: np.ndarray, classes: np.ndarray | None) -> None:
    """Adds logits [predictions, classes]. Given the true `classes`, it also adds each model's accuracy."""
    add_next_tokens(totals, reference, quantized)
    totals.harms["answers"].add(_cost_changes(reference, quantized).sum(), len(reference))
    if classes is not None:
        totals.float_accuracy.add(*_argmax_matches(reference, classes))
        totals.accuracy.add(*_argmax_matches(quantized, classes))


def add_top_class(
    totals: Totals, reference: Mapping[int, float], quantized: Mapping[int, float], truth: int | None
) -> None:
    """Adds a classifier's likeliest classes, which map to their probabilities with the best one first."""
    expected = next(iter(reference))
    chosen = next(iter(quantized))
    at_most = max(0, min(*reference.values(), 1 - sum(reference.values())))  # for a class that float does not list
    own, other = reference[expected], reference.get(chosen, at_most / 2)
    totals.agreement.add(chosen == expected, 1)
    totals.harms["answers"].add((own - other) / (own + other) if own else 0, 1)
    if truth is not None:
        totals.float_accuracy.add(expected == truth, 1)
        totals.accuracy.add(chosen == truth, 1)


class GeneratedText(NamedTuple):
    """The `text` that a model generated, and its `logits` when teacher-forced on the float model's tokens."""

    text: str
    logits: np.ndarray


def add_generated_text(totals: Totals, reference: GeneratedText, quantized: GeneratedText, truth: None) -> None:
    """Adds a text. Each changed character costs the mean of the changed tokens, or in full if no token explains it."""
    add_next_tokens(totals, reference.logits, quantized.logits)
    same, characters = edit_similarity(quantized.text, reference.text)
    totals.edit_distance.add(characters - same, characters)
    costs = _cost_changes(reference.logits, quantized.logits, temperature=1)
    totals.harms["characters"].add((characters - same) * (costs.mean() if costs.size else 1), characters)


class GeneratedTokens(NamedTuple):
    """The `tokens` that a model generated, and its `logits` when teacher-forced on the float model's tokens."""

    tokens: tuple[int, ...]
    logits: np.ndarray


def add_generated_tokens(totals: Totals, reference: GeneratedTokens, quantized: GeneratedTokens, truth: None) -> None:
    add_next_tokens(totals, reference.logits, quantized.logits)
    totals.equal_outputs.add(reference.tokens == quantized.tokens, 1)


def add_match(match: Match, totals: Totals, reference: object, quantized: object, truth: object) -> None:
    """Adds outputs that come without probabilities, so that each change counts in full. `match` compares two."""
    same, compared = match(quantized, reference)
    totals.agreement.add(same, compared)
    totals.harms["changes"].add(compared - same, compared)
    if truth is not None:
        totals.float_accuracy.add(*match(reference, truth))
        totals.accuracy.add(*match(quantized, truth))


def edit_similarity(found: Sequence[str], wanted: Sequence[str]) -> Terms:
    """Returns the terms of the Levenshtein similarity: the share of the longer sequence that needs no edit."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.similarity(found, wanted), max(len(found), len(wanted))


def mask_overlap(found: np.ndarray, wanted: np.ndarray) -> Terms:
    """Returns the share of equal pixels, among those that are foreground in either mask."""
    foreground = (found != 0) | (wanted != 0)
    return (found == wanted)[foreground].sum(), foreground.sum()


class FoundItems(NamedTuple):
    """The spans, entities or labels that a model finds, and the `outputs` that they are read from."""

    items: frozenset
    outputs: np.ndarray


def _f_score(found: frozenset, wanted: frozenset) -> Terms:
    return 2 * len(found & wanted), len(found) + len(wanted)


def _add_items(
    totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None, costs: np.ndarray
) -> None:
    """Adds the F1 between the two models' items and, given labels, each model's F1 against the labels.

    `costs` are those of the changed choices that the items are read from. Each changed item costs their mean.
    """
    same, found = _f_score(quantized.items, reference.items)
    totals.f1_agreement.add(same, found)
    totals.harms["answers"].add((found - same) * costs.sum() / max(1, costs.size), found)
    if truth is not None:
        totals.float_f1.add(*_f_score(reference.items, truth))
        totals.f1.add(*_f_score(quantized.items, truth))


def add_spans(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the F1 of extracted spans, and the error of the probabilities that they are read from."""
    totals.outputs.add([reference.outputs], [quantized.outputs])
    leads = 2 * reference.outputs - 1  # of yes over no
    is_changed = (leads > 0) != (2 * quantized.outputs > 1)
    _add_items(totals, reference, quantized, truth, np.abs(leads[is_changed]))


def add_choices(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the KL divergence and agreement of logits [choices, alternatives], and the F1 of the items read from them.

    A choice is a token's tag, or a label's yes or no.
    """
    add_next_tokens(totals, reference.outputs, quantized.outputs)
    _add_items(totals, reference, quantized, truth, _cost_changes(reference.outputs, quantized.outputs))


def add_tags(totals: Totals, reference: FoundItems, quantized: FoundItems, truth: frozenset | None) -> None:
    """Adds the agreement and the F1 of tags that a CRF has decoded. They come without probabilities."""
    changed = np.sum(reference.outputs != quantized.outputs)
    totals.agreement.add(len(reference.outputs) - changed, len(reference.outputs))
    totals.harms["changes"].add(changed, len(reference.outputs))
    if reference.items or quantized.items or truth:  # not every set of tags marks entities
        _add_items(totals, reference, quantized, truth, np.ones(1))


def add_vector(totals: Totals, reference: np.ndarray, quantized: np.ndarray, truth: None) -> None:
    """Adds the cosine of two embeddings. If float's is all zeros, the sample does not count."""
    require_finite([reference])
    is_counted = bool(reference.any())
    lengths = np.linalg.norm(quantized) * np.linalg.norm(reference)
    cosine = np.vdot(quantized, reference) / lengths if 0 < lengths < np.inf else 0
    totals.harms["cosine"].add(is_counted - float(cosine), is_counted)


def add_image_embedding(totals: Totals, reference: np.ndarray, quantized: np.ndarray, truth: None) -> None:
    add_vector(totals, reference, quantized, None)
    lost, count = totals.harms["cosine"].terms[-1]
    totals.agreement.add(count - lost, count)


class PooledEmbedding(NamedTuple):
    """A text's `vector`, and the hidden `states` that it is pooled from."""

    vector: np.ndarray
    states: np.ndarray


def add_embedding(totals: Totals, reference: PooledEmbedding, quantized: PooledEmbedding, truth: None) -> None:
    """Adds the hidden states' error and the vectors' cosine, and keeps the vectors for `neighbour_overlap`."""
    totals.outputs.add([reference.states], [quantized.states])
    add_vector(totals, reference.vector, quantized.vector, None)
    totals.vectors[reference.vector.tobytes()] = reference.vector, quantized.vector  # a repeated text is no neighbour


def neighbour_overlap(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """Returns the share of each text's five nearest neighbours that both models find, or None for too few texts."""
    if len(pairs) <= 2 * _NEIGHBOURS:
        return None
    reference, quantized = (_nearest_neighbours(np.stack(vectors)) for vectors in zip(*pairs, strict=True))
    return float((reference[:, :, None] == quantized[:, None]).any(2).mean())


def mean_distance(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float:
    """Returns 1 minus the mean cosine between float's vectors. Many embedders crowd all texts into a narrow cone."""
    return 1 - float(np.square(_to_directions(np.stack([reference for reference, _ in pairs])).mean(0)).sum())


def _to_directions(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)


def _nearest_neighbours(vectors: np.ndarray) -> np.ndarray:
    """Returns the indices of each vector's nearest other vectors, by cosine."""
    directions = _to_directions(vectors)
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
    """Adds the error of a passage's score, and keeps both scores for `lost_rank_correlation`."""
    totals.outputs.add([reference.score], [quantized.score])
    totals.scores.append((reference.query, reference.score.item(), quantized.score.item()))


def lost_rank_correlation(scores: Sequence[tuple[Hashable, float, float]]) -> Ratio:
    """Returns 1 minus Spearman's correlation between the float and the quantized scores.

    If at least half of the samples belong to queries with three or more passages, it is the mean over those queries.
    Otherwise all samples are ranked together.
    """
    by_query = defaultdict(list)
    for query, *pair in scores:
        by_query[query].append(pair)
    rankings = [pairs for pairs in by_query.values() if len(pairs) >= _MIN_RANKED]
    if 2 * sum(map(len, rankings)) < len(scores):
        rankings = [[pair for _, *pair in scores]]

    losses = [each for pairs in rankings if len(each := _rank_losses(*np.array(pairs).T))]
    return Ratio([(float(loss), 1) for loss in (losses[0] if len(losses) == 1 else map(np.mean, losses))])


def _rank_losses(reference: np.ndarray, quantized: np.ndarray) -> np.ndarray:
    """Returns a value for each passage, whose mean is the lost correlation. It is empty if float has no ranking."""
    from scipy.stats import rankdata, zscore

    if len(reference) < _MIN_RANKED or np.ptp(reference) == 0:
        return np.empty(0)
    if np.ptp(quantized) == 0:
        return np.ones(len(reference))
    return np.square(zscore(rankdata(reference)) - zscore(rankdata(quantized))) / 2
