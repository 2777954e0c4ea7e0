"""What a host knows about a text model, and which of its classes a sample's label names."""

import ast
import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...datasets.records import is_number
from ...datasets.samples import TokenSample
from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.tasks import Task

SHORT_TOKENS = 64  # the length of a random sample, and of one that traces the layout
_LEVEL_SEPARATOR = "##"  # PaddleNLP joins the levels of a hierarchical label with it


class LabelList(NamedTuple):
    """A label from data in which some samples have several, as it was `given`."""

    given: object


@dataclass(frozen=True)
class TextModel:
    """What its host knows about a text model.

    Attributes:
        context_limit: The most tokens that it takes, if it says.
        pad_id: What pads a batch.
        ends_with_pad: The same token also ends a text, so it cannot be told from padding.
        takes_segments: Whether it tells the two texts of a pair apart.
        class_names: The names that its config gives, which may be fewer than `class_count`.
        predicts_tokens: Its classes are its vocabulary.
        pool: Makes a text's embedding of its hidden states, [tokens, width].
    """

    task: Task
    causal: bool
    vocabulary: int
    context_limit: int | None
    pad_id: int | None
    ends_with_pad: bool
    takes_segments: bool
    class_count: int
    class_names: Mapping[int, str]
    predicts_tokens: bool
    pool: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def short_length(self) -> int:
        """Returns a short prompt length that leaves room in the context for as many new tokens."""
        return min(SHORT_TOKENS, (self.context_limit or SHORT_TOKENS) // 2)

    @property
    def is_classifier(self) -> bool:
        return self.task in (tasks.SEQUENCE_CLASSIFICATION, tasks.MULTI_LABEL)

    def class_of(self, sample: TokenSample) -> int | None:
        """Returns a single-label classifier's class for the sample. A blank label and GLUE's -1 count as none."""
        if self.task is not tasks.SEQUENCE_CLASSIFICATION or self.has_several_labels(sample):
            return None
        return next(iter(self.label_classes(sample)), None)

    def has_several_labels(self, sample: TokenSample) -> bool:
        return isinstance(sample.label, LabelList) or len(self._split_label(sample.label)) > 1

    def label_classes(self, sample: TokenSample) -> frozenset[int]:
        """Returns the sample's classes, with the levels above a hierarchical label where the model has those."""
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
        """Returns the single labels in a list, in a 0 or 1 for each class, or in a text with commas."""
        if isinstance(label, str) and label.lstrip().startswith("[") and self._find_index(label) is None:
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                label = ast.literal_eval(label.strip())  # as pandas writes a list into a table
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
