"""Lists the tasks, and how each compares a quantized model's output with the float model's output and with labels.

An "answer" is a model's output for one sample, and the "truth" is that sample's label.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from . import metrics
from .metrics import Totals

FAR_FROM_FLOAT = 10.0  # percent


class Limits(NamedTuple):
    """The limits of a grade: a loss is negligible up to the first, and serious past the second."""

    negligible: float
    serious: float


ANSWER_LIMITS = Limits(2, FAR_FROM_FLOAT)  # percent of the answers
LABEL_LIMITS = Limits(1, 5)  # points of accuracy or F1; a changed answer is not always worse
CHARACTER_LIMITS = Limits(1, 5)  # percent
KL_LIMITS = Limits(0.02, 0.2)  # the perplexity rises by about 2% and 20%

# How many samples a sound evaluation needs. A fault that spoils 2% of the answers shows in 150 samples with a chance of
# 95%. A page or a vector reveals more than a single answer does, so fewer of them are needed.
_ENOUGH_ANSWERS = 150
_ENOUGH_VECTORS = 30
_ENOUGH_PAGES = 10


@dataclass(frozen=True, eq=False)
class Task:
    """How one kind of model is evaluated.

    Attributes:
        name: The task's name in the report.
        add: Adds one sample to the totals, given the float answer, the quantized answer and the truth or None.
        limits: The grade's limits on the distance from float, in percent. If None, the KL divergence is graded.
        enough_samples: An evaluation on fewer samples is reported as weak.
        has_small_answers: Whether the float answers to thousands of samples can be kept in memory.
        tolerance: A cap on the distance from float, in percent, that is accepted by default when we search for layers
            that need more bits. It is set for measures that change little even when the model is damaged.
    """

    name: str
    add: Callable[[Totals, Any, Any, Any], None]
    limits: Limits | None = ANSWER_LIMITS
    enough_samples: int = _ENOUGH_ANSWERS
    has_small_answers: bool = True
    tolerance: float = math.inf


@dataclass(frozen=True)
class Answer:
    """A model's output for one sample.

    Attributes:
        value: The answer, in the form that the task compares.
        truth: What the sample's label says, if it has one.
        brief: A short form, for the report's examples. If it is None, the answer is never shown.
        sample_count: The samples that it answers, which are several for a caller's own batch.
    """

    task: Task
    value: Any
    truth: Any = None
    brief: Hashable = None
    sample_count: int = 1


def _scored_by(match: metrics.Match) -> Callable[[Totals, Any, Any, Any], None]:
    """Returns a `Task.add` that compares answers by the function `match`."""
    return partial(metrics.add_match, match)


# The answer is a list of arrays.
OUTPUT_ERROR = Task("output error", metrics.add_outputs, enough_samples=_ENOUGH_VECTORS, has_small_answers=False)
CLASS_SCORES = Task(
    OUTPUT_ERROR.name, metrics.add_class_scores, enough_samples=_ENOUGH_VECTORS, has_small_answers=False
)
FEATURES = Task("features", metrics.add_outputs, Limits(10, 30), _ENOUGH_VECTORS, has_small_answers=False)

# The answer is logits [predictions, classes], and the truth a class for each prediction.
LANGUAGE_MODEL = Task("language model", metrics.add_next_tokens, limits=None, has_small_answers=False)
SEQUENCE_CLASSIFICATION = Task("sequence classification", metrics.add_classes)
TOKEN_CLASSIFICATION = Task("token classification", metrics.add_classes, has_small_answers=False)
SPAN_EXTRACTION = Task("span extraction", metrics.add_span, limits=None)

# The answer is one of the named tuples in metrics.py. The truth, if there is one, is the set of items to find.
INFORMATION_EXTRACTION = Task("information extraction", metrics.add_spans)
MULTI_LABEL = Task("multi-label classification", metrics.add_choices)
ENTITIES = Task(TOKEN_CLASSIFICATION.name, metrics.add_choices)
DECODED_TAGS = Task(TOKEN_CLASSIFICATION.name, metrics.add_tags)
TEXT_EMBEDDING = Task("text embedding", metrics.add_embedding, Limits(0.5, 5), _ENOUGH_VECTORS, has_small_answers=False)
RANKING = Task("ranking", metrics.add_score)
TEXT_TO_TEXT = Task(
    "text to text", metrics.add_generated_tokens, limits=None, enough_samples=_ENOUGH_VECTORS, has_small_answers=False
)

# The answer is a `GeneratedText`.
DOCUMENT_READING = Task(
    "document reading", metrics.add_generated_text, limits=None, enough_samples=_ENOUGH_PAGES, has_small_answers=False
)

# The answer is what postprocessing made of the outputs.
TOP_1 = Task("top-1", _scored_by(metrics.equality))
TEXT_MATCH = Task("text match", _scored_by(metrics.text_equality))
LINES = Task("line F-score", _scored_by(metrics.line_f_score), enough_samples=_ENOUGH_PAGES)
BOXES = Task("box F-score", _scored_by(partial(metrics.box_f_score, min_overlap=0.5)), enough_samples=_ENOUGH_PAGES)
# In a pipeline, a box that has moved gives the next model a different crop, so boxes must match almost exactly.
CROPS = Task("box F-score", _scored_by(partial(metrics.box_f_score, min_overlap=0.95)), enough_samples=_ENOUGH_PAGES)
TABLE_STRUCTURE = Task(
    "table structure", _scored_by(metrics.edit_similarity), CHARACTER_LIMITS, _ENOUGH_VECTORS, tolerance=2
)
FORMULA = Task(
    "formula edit similarity", _scored_by(metrics.edit_similarity), CHARACTER_LIMITS, _ENOUGH_VECTORS, tolerance=2
)
# A cosine of 0.995 is an error of 10%. The tolerance is stricter than that limit, because the search is measured on
# samples that the weights were also calibrated on.
EMBEDDING = Task("embedding cosine", _scored_by(metrics.cosine), Limits(0.5, 1), _ENOUGH_VECTORS, tolerance=0.3)
MASKS = Task("mask overlap", _scored_by(metrics.mask_overlap), enough_samples=_ENOUGH_PAGES, has_small_answers=False)
