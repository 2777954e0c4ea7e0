"""Describes a text model, and interprets its labels and outputs by its task.

An `Answer` is a model's output in the form that the task's metric compares. Its `brief` is a short form for the
report's examples.
"""

import ast
import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from paddle.nn import Layer

from ...datasets.records import is_number
from ...datasets.samples import LabelledPassage, TokenAnnotation, TokenSample
from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.metrics import FoundItems, PassageScore, PooledEmbedding
from ...evaluation.questions import TokenSpan, find_answer
from ...evaluation.tasks import Answer, Task
from ...nn.tensors import to_tensor

SHORT_TOKENS = 64  # the length of a random sample, and of the sample that traces the model's layout
_LEVEL_SEPARATOR = "##"  # PaddleNLP joins the levels of a hierarchical label with it

PROMPT_TOKENS = 24  # the length of a language model's prompt in the report's examples
SHOWN_TOKENS = 32  # the tokens that the report's examples show of any other model
_MIN_PROBABILITY = 0.5  # that a span's start and end need, as in Taskflow
_TAG = re.compile(r"(?P<role>[BIMESLU])([-_](?P<kind>.+))?|(?P<first_kind>.+)-(?P<last_role>[BIMES])")


class LabelList(NamedTuple):
    """A label from multi-label data. `given` is the label as the data has it, not yet parsed."""

    given: object


@dataclass(frozen=True)
class TextModel:
    """What its library, such as PaddleNLP, knows about a text model.

    Attributes:
        context_limit: The most tokens that it takes, if its config says.
        pad_id: The padding token.
        ends_with_pad: The padding token is also the EOS token, so the two cannot be told apart.
        has_token_types: Whether it tells the two texts of a pair apart.
        class_names: The names that its config gives, which may be fewer than `class_count`.
        predicts_tokens: Its classes are its vocabulary.
        pool: Makes the texts' embeddings from their hidden states and their attention mask.
    """

    task: Task
    causal: bool
    vocabulary: int
    context_limit: int | None
    pad_id: int | None
    ends_with_pad: bool
    has_token_types: bool
    class_count: int
    class_names: Mapping[int, str]
    predicts_tokens: bool
    pool: Layer | None = None

    @property
    def short_length(self) -> int:
        """Returns a short prompt length that leaves room in the context for as many new tokens."""
        return min(SHORT_TOKENS, (self.context_limit or SHORT_TOKENS) // 2)

    @property
    def is_classifier(self) -> bool:
        return self.task in (tasks.SEQUENCE_CLASSIFICATION, tasks.MULTI_LABEL)

    def label_class(self, sample: TokenSample) -> int | None:
        """Returns a single-label classifier's class for the sample. A blank label and GLUE's -1 count as none."""
        if self.task is not tasks.SEQUENCE_CLASSIFICATION or self.has_several_labels(sample):
            return None
        return next(iter(self.label_classes(sample)), None)

    def has_several_labels(self, sample: TokenSample) -> bool:
        return isinstance(sample.label, LabelList) or len(self._split_label(sample.label)) > 1

    def label_classes(self, sample: TokenSample) -> frozenset[int]:
        """Returns the sample's classes. A hierarchical label also gives those of its ancestors that are classes."""
        label = sample.label.given if isinstance(sample.label, LabelList) else sample.label
        classes = set()
        for name in self._split_label(label):
            classes.add(self.class_index(name, sample.where))
            if isinstance(sample.label, LabelList):
                classes.update(self._levels_above(name))
        return frozenset(classes)

    def _levels_above(self, label: object) -> list[int]:
        levels = str(label).split(_LEVEL_SEPARATOR)
        indices = (self._find_index(_LEVEL_SEPARATOR.join(levels[:depth])) for depth in range(1, len(levels)))
        return [index for index in indices if index is not None]

    def _split_label(self, label: object) -> list[object]:
        """Returns the single labels in a list, in a multi-hot vector, or in a comma-separated string."""
        if isinstance(label, str) and label.lstrip().startswith("[") and self._find_index(label) is None:
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                label = ast.literal_eval(label.strip())  # as pandas writes a list into a CSV file
        if isinstance(label, list | tuple):
            is_flags = len(label) == self.class_count and all(flag in (0, 1) for flag in label)
            return [index for index, flag in enumerate(label) if flag] if is_flags else list(label)
        text = "" if label is None else str(label).strip()
        if text in ("", "-1"):
            return []
        is_decimal = self.task is tasks.SEQUENCE_CLASSIFICATION and is_number(text)
        if self._find_index(text) is not None and (is_decimal or not is_number(text)):
            return [label]
        return [part for part in re.split(r"[,，]", text) if part.strip()]

    def _find_index(self, label: object) -> int | None:
        """Returns the index of the class that a label gives by name or by number, or None."""
        text = str(label).strip().lower()
        for index, name in self.class_names.items():
            if name.lower() == text:
                return index
        text = {"false": "0", "true": "1"}.get(text, text)
        value = float(text.replace(",", ".")) if is_number(text) else None
        return int(value or 0) if value in range(self.class_count) else None

    def class_index(self, label: object, where: str) -> int:
        """Returns the index of a label's class, or raises an error that says `where` the label stood."""
        index = self._find_index(label)
        if index is None:
            names = ", ".join(name.lower() for name in list(self.class_names.values())[:10])
            raise QuantizationError(
                f"{where}: the model has no label {label!r}. Use 0 to {self.class_count - 1}, or: {names}."
            )
        return index


def text_answer(model: TextModel, sample: TokenSample, outputs: list[np.ndarray]) -> Answer:
    """Turns a model's outputs for one sample into the answer that its task compares."""
    task = model.task
    if task is tasks.FEATURES:
        return Answer(task, outputs)
    if task is tasks.RANKING:
        score = outputs[0].ravel()
        return Answer(task, PassageScore(score, sample.query), brief=f"{score.item():.2f}")
    if task in (tasks.ENTITIES, tasks.TOKEN_CLASSIFICATION) and outputs[0].dtype.kind == "i":
        return _tag_answer(model, sample, outputs[0].ravel())
    rows = [output.reshape(-1, output.shape[-1]) for output in outputs]
    logits = np.concatenate(rows) if len(rows) > 1 else rows[0]
    if task is tasks.TEXT_EMBEDDING:
        assert model.pool
        (vector,) = model.pool(to_tensor(logits[None]), to_tensor(np.ones((1, len(logits)), np.float32))).numpy()
        return Answer(task, PooledEmbedding(vector, logits))
    if task is tasks.LANGUAGE_MODEL:
        next_token = int(logits[:PROMPT_TOKENS][-1].argmax())
        return Answer(task, logits[:-1], truth=sample.ids[1:], brief=(next_token,))
    if task is tasks.INFORMATION_EXTRACTION:
        return _extraction_answer(sample, logits)
    if task is tasks.SPAN_EXTRACTION:
        return _question_answer(sample, logits)
    if task is tasks.ENTITIES:
        found, truth = _find_entities(model, sample, logits.argmax(1))
        return Answer(task, FoundItems(found, logits), truth, brief=tuple(sorted(found)))
    if task is tasks.MULTI_LABEL or isinstance(sample.label, LabelList):
        return _multi_label_answer(model, sample, logits[0])
    label = model.label_class(sample)
    choices = tuple(logits[:SHOWN_TOKENS].argmax(1).tolist())
    return Answer(task, logits, truth=None if label is None else np.array([label]), brief=choices)


def _question_answer(sample: TokenSample, logits: np.ndarray) -> Answer:
    """Returns the span of the passage that a question-answering model chooses, from its start and end logits."""
    passage = sample.label
    if not isinstance(passage, LabelledPassage):
        found = find_answer(logits, sample.token_type_ids == sample.token_type_ids.max())
        return Answer(tasks.SPAN_EXTRACTION, found, brief=found.best)
    found = find_answer(logits, passage.has_token)
    return Answer(tasks.SPAN_EXTRACTION, found._replace(text=passage.quote(*found.best)), passage.answers, found.best)


def _multi_label_answer(model: TextModel, sample: TokenSample, logits: np.ndarray) -> Answer:
    chosen = tuple(np.flatnonzero(logits > 0).tolist())
    yes_and_no = np.stack([logits, np.zeros_like(logits)], axis=1)  # whose softmax is the sigmoid
    truth = model.label_classes(sample) if isinstance(sample.label, LabelList) else None
    return Answer(tasks.MULTI_LABEL, FoundItems(frozenset(chosen), yes_and_no), truth, brief=chosen)


def _extraction_answer(sample: TokenSample, probabilities: np.ndarray) -> Answer:
    """Returns the spans that a UIE model extracts, from each token's probabilities of starting and ending a span."""
    starts, ends = (np.flatnonzero(row > _MIN_PROBABILITY) for row in probabilities)
    spans = frozenset(_pair_spans(starts, ends))
    truth = frozenset(sample.label.spans) if isinstance(sample.label, TokenAnnotation) else None
    return Answer(tasks.INFORMATION_EXTRACTION, FoundItems(spans, probabilities), truth, brief=tuple(sorted(spans)))


def _pair_spans(starts: np.ndarray, ends: np.ndarray) -> Iterable[TokenSpan]:
    """Pairs each end with the last start that is not past it, unless an earlier end has taken that start."""
    previous_end = -1
    for end in ends.tolist():
        open_starts = starts[(previous_end < starts) & (starts <= end)]
        if open_starts.size:
            yield int(open_starts[-1]), end
        previous_end = end


def _tag_answer(model: TextModel, sample: TokenSample, tags: np.ndarray) -> Answer:
    """Returns the answer of a model that gives tags rather than their logits, as a model with a CRF does."""
    if model.task is not tasks.ENTITIES:
        return Answer(tasks.DECODED_TAGS, FoundItems(frozenset(), tags), brief=tuple(tags[:SHOWN_TOKENS].tolist()))
    found, truth = _find_entities(model, sample, tags)
    return Answer(tasks.DECODED_TAGS, FoundItems(found, tags), truth, brief=tuple(sorted(found)))


def _find_entities(model: TextModel, sample: TokenSample, tags: np.ndarray) -> tuple[frozenset, frozenset | None]:
    """Returns the entities in the model's `tags`, and in the sample's label. A word has the tag of its first token."""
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
    """Splits a tag such as B-PER or PER-B into its role (the position in an entity, B) and its kind of entity (PER)."""
    match = _TAG.fullmatch(tag)
    if match is None:
        return "O", ""
    return match["role"] or match["last_role"], match["kind"] or match["first_kind"] or ""


def _join_tags(model: TextModel, tags: Sequence[int], words: Sequence[TokenSpan]) -> frozenset[tuple[int, int, str]]:
    """Returns each entity's first token, last token and kind.

    As in CoNLL's scorer, a stray inner tag begins an entity.
    """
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
