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

PROMPT_TOKENS = 24  # of an example
SHOWN_TOKENS = 32
_LEAST_PROBABILITY = 0.5  # of a span's start and end, as in Taskflow
_TAG = re.compile(r"(?P<role>[BIMESLU])([-_](?P<kind>.+))?|(?P<first_kind>.+)-(?P<last_role>[BIMES])")

TokenSpan = tuple[int, int]  # its first and its last token


def text_answer(model: TextModel, sample: TokenSample, outputs: list[np.ndarray]) -> Answer:
    task = model.task
    if task is tasks.FEATURES:
        return Answer(task, outputs)
    if task is tasks.RANKING:
        score = outputs[0].ravel()
        return Answer(task, Scored(score, sample.query), brief=f"{score.item():.2f}")
    if task in (tasks.ENTITIES, tasks.TOKEN_CLASSIFICATION) and outputs[0].dtype.kind == "i":
        return _decoded_tags(model, sample, outputs[0].ravel())
    rows = [output.reshape(-1, output.shape[-1]) for output in outputs]
    logits = np.concatenate(rows) if len(rows) > 1 else rows[0]
    if task is tasks.TEXT_EMBEDDING:
        assert model.pool
        return Answer(task, Embedded(model.pool(logits), logits))
    if task is tasks.LANGUAGE_MODEL:
        next_token = int(logits[:PROMPT_TOKENS][-1].argmax())
        return Answer(task, logits[:-1], truth=sample.ids[1:], brief=(next_token,))
    if task is tasks.INFORMATION_EXTRACTION:
        return _extraction(sample, logits)
    if task is tasks.ENTITIES:
        found, truth = _entities(model, sample, logits.argmax(1))
        return Answer(task, Found(found, logits), truth, brief=tuple(sorted(found)))
    if task is tasks.MULTI_LABEL or isinstance(sample.label, LabelList):
        return _labels(model, sample, logits[0])
    label = model.class_of(sample)
    choices = tuple(logits[:SHOWN_TOKENS].argmax(1).tolist())
    return Answer(task, logits, truth=None if label is None else np.array([label]), brief=choices)


def _labels(model: TextModel, sample: TokenSample, logits: np.ndarray) -> Answer:
    chosen = tuple(np.flatnonzero(logits > 0).tolist())
    yes_and_no = np.stack([logits, np.zeros_like(logits)], axis=1)  # whose softmax is the sigmoid
    truth = model.classes_of(sample) if isinstance(sample.label, LabelList) else None
    return Answer(tasks.MULTI_LABEL, Found(frozenset(chosen), yes_and_no), truth, brief=chosen)


def _extraction(sample: TokenSample, probabilities: np.ndarray) -> Answer:
    starts, ends = (np.flatnonzero(row > _LEAST_PROBABILITY) for row in probabilities)
    spans = frozenset(_paired(starts, ends))
    truth = frozenset(sample.label.spans) if isinstance(sample.label, TokenAnnotation) else None
    return Answer(tasks.INFORMATION_EXTRACTION, Found(spans, probabilities), truth, brief=tuple(sorted(spans)))


def _paired(starts: np.ndarray, ends: np.ndarray) -> Iterable[TokenSpan]:
    """Each end takes the last start that is not past it, unless an earlier end has."""
    previous_end = -1
    for end in ends.tolist():
        open_starts = starts[(previous_end < starts) & (starts <= end)]
        if open_starts.size:
            yield int(open_starts[-1]), end
        previous_end = end


def _decoded_tags(model: TextModel, sample: TokenSample, tags: np.ndarray) -> Answer:
    if model.task is not tasks.ENTITIES:
        return Answer(tasks.DECODED_TAGS, Found(frozenset(), tags), brief=tuple(tags[:SHOWN_TOKENS].tolist()))
    found, truth = _entities(model, sample, tags)
    return Answer(tasks.DECODED_TAGS, Found(found, tags), truth, brief=tuple(sorted(found)))


def _entities(model: TextModel, sample: TokenSample, tags: np.ndarray) -> tuple[frozenset, frozenset | None]:
    """Those in the model's `tags`, and those in the data's. Each word of the data has the tag of its first token."""
    words = [(token, token) for token in range(len(tags))]
    truth = None
    if isinstance(sample.label, TokenAnnotation):
        words = list(sample.label.spans)
        true_tags = [_name(model, model.number_of(tag, sample.where)) for tag in sample.label.tags or ()]
        truth = entities_in(true_tags, words)
    found = entities_in([_name(model, int(tags[first])) for first, _ in words], words)
    return found, truth


def _name(model: TextModel, number: int) -> str:
    return model.class_names.get(number, "O")


def marks_entities(class_names: Iterable[str]) -> bool:
    """Whether some are tags such as B-PER, which begin an entity."""
    return any(_role_and_kind(name)[0] == "B" for name in class_names)


def _role_and_kind(tag: str) -> tuple[str, str]:
    match = _TAG.fullmatch(tag)
    if match is None:
        return "O", ""
    return match["role"] or match["last_role"], match["kind"] or match["first_kind"] or ""


def entities_in(tags: Sequence[str], words: Sequence[TokenSpan]) -> frozenset[tuple[int, int, str]]:
    """Each as its first token, its last token and its kind. As in CoNLL's scorer, a stray inner tag begins one."""
    entities: list[tuple[int, int, str]] = []
    open_kind = None
    for tag, (first, last) in zip(tags, words, strict=True):
        role, kind = _role_and_kind(tag)
        if role in "IMEL" and kind == open_kind:
            entities[-1] = (entities[-1][0], last, kind)
        elif role != "O":
            entities.append((first, last, kind))
        open_kind = kind if role in "BIM" else None
    return frozenset(entities)
