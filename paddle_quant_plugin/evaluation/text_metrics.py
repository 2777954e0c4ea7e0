"""The metrics of text models whose users read more than one class off them: spans, labels, neighbours and ranks."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from .metrics import Terms, Totals, add_classes, add_outputs, cosine

_NEIGHBOURS = 5
_FEWEST_RANKED = 3


class Found(NamedTuple):
    """The spans, entities or labels that a model finds, and the `outputs` that they are read from."""

    items: frozenset
    outputs: np.ndarray


def _f_score(found: frozenset, wanted: frozenset) -> Terms:
    return Terms(2 * len(found & wanted), len(found) + len(wanted))


def _add_items(totals: Totals, exact: Found, rounded: Found, truth: frozenset | None) -> None:
    totals.f1_agreement.add(*_f_score(rounded.items, exact.items))
    if truth is not None:
        totals.float_f1.add(*_f_score(exact.items, truth))
        totals.f1.add(*_f_score(rounded.items, truth))


def add_spans(totals: Totals, exact: Found, rounded: Found, truth: frozenset | None) -> None:
    add_outputs(totals, [exact.outputs], [rounded.outputs], None)
    _add_items(totals, exact, rounded, truth)


def add_choices(totals: Totals, exact: Found, rounded: Found, truth: frozenset | None) -> None:
    """The outputs are logits [choices, alternatives]: a tag for each token, or yes and no for each label."""
    add_classes(totals, exact.outputs, rounded.outputs, None)
    _add_items(totals, exact, rounded, truth)


def add_tags(totals: Totals, exact: Found, rounded: Found, truth: frozenset | None) -> None:
    """The outputs are the tags themselves, which a CRF has chosen."""
    totals.agreement.add(np.sum(exact.outputs == rounded.outputs), len(exact.outputs))
    if exact.items or rounded.items or truth:  # not every set of tags marks entities
        _add_items(totals, exact, rounded, truth)


class Embedded(NamedTuple):
    """A text's `vector`, and the hidden `states` that it is pooled from."""

    vector: np.ndarray
    states: np.ndarray


def add_embedding(totals: Totals, exact: Embedded, rounded: Embedded, truth: None) -> None:
    add_outputs(totals, [exact.states], [rounded.states], None)
    totals.cosine.add(*cosine(rounded.vector, exact.vector))
    totals.vectors[exact.vector.tobytes()] = exact.vector, rounded.vector  # a repeated text is no neighbour


def neighbour_overlap(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> float | None:
    """The share of each text's five nearest others that both models find. None for too few texts to choose among."""
    if len(pairs) <= 2 * _NEIGHBOURS:
        return None
    exact, rounded = (_nearest(np.stack(vectors)) for vectors in zip(*pairs, strict=True))
    return float((exact[:, :, None] == rounded[:, None]).any(2).mean())


def _nearest(vectors: np.ndarray) -> np.ndarray:
    directions = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    nearest = np.empty((len(vectors), _NEIGHBOURS), int)
    for place, direction in enumerate(directions):
        similarities = directions @ direction
        similarities[place] = -np.inf
        nearest[place] = np.argpartition(-similarities, _NEIGHBOURS)[:_NEIGHBOURS]
    return nearest


class Scored(NamedTuple):
    """A passage's `score`, [1], for a `query`."""

    score: np.ndarray
    query: Hashable


def add_score(totals: Totals, exact: Scored, rounded: Scored, truth: None) -> None:
    add_outputs(totals, [exact.score], [rounded.score], None)
    totals.scores.append((exact.query, exact.score.item(), rounded.score.item()))


def rank_correlation(scores: Sequence[tuple[Hashable, float, float]]) -> float | None:
    """Spearman's, as the mean over the queries if most have several passages, and else over all samples at once."""
    from scipy.stats import spearmanr

    by_query = defaultdict(list)
    for query, *pair in scores:
        by_query[query].append(pair)
    rankings = [pairs for pairs in by_query.values() if len(pairs) >= _FEWEST_RANKED]
    if 2 * sum(map(len, rankings)) < len(scores):
        rankings = [[pair for _, *pair in scores]]

    correlations = []
    for exact, rounded in (np.array(pairs).T for pairs in rankings):
        if len(exact) >= _FEWEST_RANKED and np.ptp(exact) > 0:
            correlations.append(spearmanr(exact, rounded)[0] if np.ptp(rounded) > 0 else 0)
    return float(np.mean(correlations)) if correlations else None


class Written(NamedTuple):
    """The `tokens` that a model wrote, and its `logits` for each token of what the float model wrote."""

    tokens: tuple[int, ...]
    logits: np.ndarray


def add_written(totals: Totals, exact: Written, rounded: Written, truth: None) -> None:
    add_classes(totals, exact.logits, rounded.logits, None)
    totals.equal_outputs.add(exact.tokens == rounded.tokens, 1)
