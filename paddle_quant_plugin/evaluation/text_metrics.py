"""The metrics of text models whose users read more than one class off them: spans, labels, neighbours and ranks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .metrics import Terms, Totals, add_classes, add_outputs, cosine

_NEIGHBOURS = 5
_MIN_RANKED = 3


class Found(NamedTuple):
    """The spans, entities or labels that a model finds, and the `outputs` that they are read from."""

    items: frozenset
    outputs: np.ndarray


def _f_score(found: frozenset, wanted: frozenset) -> Terms:
    return 2 * len(found & wanted), len(found) + len(wanted)


def _add_items(totals: Totals, reference: Found, quantized: Found, truth: frozenset | None) -> None:
    totals.f1_agreement.add(*_f_score(quantized.items, reference.items))
    if truth is not None:
        totals.float_f1.add(*_f_score(reference.items, truth))
        totals.f1.add(*_f_score(quantized.items, truth))


def add_spans(totals: Totals, reference: Found, quantized: Found, truth: frozenset | None) -> None:
    """Adds the F1 of extracted spans, and the error of the probabilities that they are read from."""
    add_outputs(totals, [reference.outputs], [quantized.outputs], None)
    _add_items(totals, reference, quantized, truth)


def add_choices(totals: Totals, reference: Found, quantized: Found, truth: frozenset | None) -> None:
    """Adds the F1 of what is read from logits [choices, alternatives]: a token's tag, or a label's yes or no."""
    add_classes(totals, reference.outputs, quantized.outputs, None)
    _add_items(totals, reference, quantized, truth)


def add_tags(totals: Totals, reference: Found, quantized: Found, truth: frozenset | None) -> None:
    """Adds the agreement and the F1 of tags that a CRF has decoded."""
    totals.agreement.add(np.sum(reference.outputs == quantized.outputs), len(reference.outputs))
    if reference.items or quantized.items or truth:  # not every set of tags marks entities
        _add_items(totals, reference, quantized, truth)


class Embedded(NamedTuple):
    """A text's `vector`, and the hidden `states` that it is pooled from."""

    vector: np.ndarray
    states: np.ndarray


def add_embedding(totals: Totals, reference: Embedded, quantized: Embedded, truth: None) -> None:
    add_outputs(totals, [reference.states], [quantized.states], None)
    totals.cosine.add(*cosine(quantized.vector, reference.vector))
    totals.vectors[reference.vector.tobytes()] = reference.vector, quantized.vector  # a repeated text is no neighbour


def neighbour_overlap(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """Returns the share of each text's five nearest neighbours that both models find, or None for too few texts."""
    if len(pairs) <= 2 * _NEIGHBOURS:
        return None
    reference, quantized = (_nearest(np.stack(vectors)) for vectors in zip(*pairs, strict=True))
    return float((reference[:, :, None] == quantized[:, None]).any(2).mean())


def _nearest(vectors: np.ndarray) -> np.ndarray:
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    nearest = np.empty((len(vectors), _NEIGHBOURS), int)
    for index, direction in enumerate(directions):
        similarities = directions @ direction
        similarities[index] = -np.inf
        nearest[index] = np.argpartition(-similarities, _NEIGHBOURS)[:_NEIGHBOURS]
    return nearest


class Scored(NamedTuple):
    """A passage's `score`, [1], for a `query`."""

    score: np.ndarray
    query: Hashable


def add_score(totals: Totals, reference: Scored, quantized: Scored, truth: None) -> None:
    add_outputs(totals, [reference.score], [quantized.score], None)
    totals.scores.append((reference.query, reference.score.item(), quantized.score.item()))


def rank_correlation(scores: Sequence[tuple[Hashable, float, float]]) -> float | None:
    """Returns Spearman's correlation: the mean over queries if most have several passages, or else over all samples."""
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


class Written(NamedTuple):
    """The `tokens` that a model wrote, and its `logits` for each token of what the float model wrote."""

    tokens: tuple[int, ...]
    logits: np.ndarray


def add_written(totals: Totals, reference: Written, quantized: Written, truth: None) -> None:
    add_classes(totals, reference.logits, quantized.logits, None)
    totals.equal_outputs.add(reference.tokens == quantized.tokens, 1)
