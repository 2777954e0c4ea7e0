"""What a text model's outputs mean, in the terms of its task."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from ...datasets.annotations import TokenAnnotation
from ...datasets.samples import TokenSample
from ...evaluation import tasks
from ...evaluation.tasks import Answer
from ...evaluation.text_metrics import Embedded, Found, Scored
from .text_model import LabelList, TextModel

PROMPT_TOKENS = 24  # of a language model's example in the report
SHOWN_TOKENS = 32
_MIN_PROBABILITY = 0.5  # that a span's start and end need, as in Taskflow
_TAG = re.compile(r"(?P<role>[BIMESLU])([-_](?P<kind>.+))?|(?P<first_kind>.+)-(?P<last_role>[BIMES])")

TokenSpan = tuple[int, int]  # its first and its last token


def text_answer(model: TextModel, sample: TokenSample, outputs: list[np.ndarray]) -> Answer:
    """Turns a model's outputs for one sample into the answer that its task compares."""
    task = model.task
    if task is tasks.FEATURES:
        return Answer(task, outputs)
    if task is tasks.RANKING:
        score = outputs[0].ravel()
        return Answer(task, Scored(score, sample.query), brief=f"{score.item():.2f}")
    if task in (tasks.ENTITIES, tasks.TOKEN_CLASSIFICATION) and outputs[0].dtype.kind == "i":
        return _tag_answer(model, sample, outputs[0].ravel())
    rows = [output.reshape(-1, output.shape[-1]) for output in outputs]
    logits = np.concatenate(rows) if len(rows) > 1 else rows[0]
    if task is tasks.TEXT_EMBEDDING:
        assert model.pool
        return Answer(task, Embedded(model.pool(logits), logits))
    if task is tasks.LANGUAGE_MODEL:
        next_token = int(logits[:PROMPT_TOKENS][-1].argmax())
        return Answer(task, logits[:-1], truth=sample.ids[1:], brief=(next_token,))
    if task is tasks.INFORMATION_EXTRACTION:
        return _extraction_answer(sample, logits)
    if task is tasks.ENTITIES:
        found, truth = _find_entities(model, sample, logits.argmax(1))
        return Answer(task, Found(found, logits), truth, brief=tuple(sorted(found)))
    if task is tasks.MULTI_LABEL or isinstance(sample.label, LabelList):
        return _multi_label_answer(model, sample, logits[0])
    label = model.class_of(sample)
    choices = tuple(logits[:SHOWN_TOKENS].argmax(1).tolist())
    return Answer(task, logits, truth=None if label is None else np.array([label]), brief=choices)


def _multi_label_answer(model: TextModel, sample: TokenSample, logits: np.ndarray) -> Answer:
    chosen = tuple(np.flatnonzero(logits > 0).tolist())
    yes_and_no = np.stack([logits, np.zeros_like(logits)], axis=1)  # whose softmax is the sigmoid
    truth = model.label_classes(sample) if isinstance(sample.label, LabelList) else None
    return Answer(tasks.MULTI_LABEL, Found(frozenset(chosen), yes_and_no), truth, brief=chosen)


def _extraction_answer(sample: TokenSample, probabilities: np.ndarray) -> Answer:
    starts, ends = (np.flatnonzero(row > _MIN_PROBABILITY) for row in probabilities)
    spans = frozenset(_pair_spans(starts, ends))
    truth = frozenset(sample.label.spans) if isinstance(sample.label, TokenAnnotation) else None
    return Answer(tasks.INFORMATION_EXTRACTION, Found(spans, probabilities), truth, brief=tuple(sorted(spans)))


def _pair_spans(starts: np.ndarray, ends: np.ndarray) -> Iterable[TokenSpan]:
    """Pairs each end with the last start that is not past it, unless an earlier end has taken that."""
    previous_end = -1
    for end in ends.tolist():
        open_starts = starts[(previous_end < starts) & (starts <= end)]
        if open_starts.size:
            yield int(open_starts[-1]), end
        previous_end = end


def _tag_answer(model: TextModel, sample: TokenSample, tags: np.ndarray) -> Answer:
    """Returns the answer of a model that gives tags rather than their logits, as one with a CRF does."""
    if model.task is not tasks.ENTITIES:
        return Answer(tasks.DECODED_TAGS, Found(frozenset(), tags), brief=tuple(tags[:SHOWN_TOKENS].tolist()))
    found, truth = _find_entities(model, sample, tags)
    return Answer(tasks.DECODED_TAGS, Found(found, tags), truth, brief=tuple(sorted(found)))


def _find_entities(model: TextModel, sample: TokenSample, tags: np.ndarray) -> tuple[frozenset, frozenset | None]:
    """Returns the entities in the model's `tags` and in the data's. A word has the tag of its first token."""
    words = [(token, token) for token in range(len(tags))]
    truth = None
    if isinstance(sample.label, TokenAnnotation):
        words = list(sample.label.spans)
        true_tags = [model.class_index(tag, sample.where) for tag in sample.label.tags or ()]
        truth = _join_tags(model, true_tags, words)
    found = _join_tags(model, [int(tags[first]) for first, _ in words], words)
    return found, truth


def marks_entities(class_names: Iterable[str]) -> bool:
    """Returns whether some of the classes are tags such as B-PER, which begin an entity."""
    return any(_parse_tag(name)[0] == "B" for name in class_names)


def _parse_tag(tag: str) -> tuple[str, str]:
    """Splits a tag such as B-PER or PER-B into its role and its kind of entity."""
    match = _TAG.fullmatch(tag)
    if match is None:
        return "O", ""
    return match["role"] or match["last_role"], match["kind"] or match["first_kind"] or ""


def _join_tags(model: TextModel, tags: Sequence[int], words: Sequence[TokenSpan]) -> frozenset[tuple[int, int, str]]:
    """Returns each entity's first token, last token and kind. As in CoNLL's scorer, a stray inner tag begins one."""
    entities: list[tuple[int, int, str]] = []
    open_kind = None
    for tag, (first, last) in zip(tags, words, strict=True):
        role, kind = _parse_tag(model.class_names.get(tag, "O"))
        if role in "IMEL" and kind == open_kind:
            entities[-1] = (entities[-1][0], last, kind)
        elif role != "O":
            entities.append((first, last, kind))
        open_kind = kind if role in "BIM" else None
    return frozenset(entities)
