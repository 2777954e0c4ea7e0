"""The table of tasks: how a quantized model's answer is compared with the float model's, and with the truth."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from . import metrics, text_metrics
from .metrics import Totals

FAR_FROM_FLOAT = 10.0  # percent


@dataclass(frozen=True, eq=False)
class Task:
    """A row of the table.

    Attributes:
        name: As the report gives it.
        add: Adds one sample to the totals, given the float answer, the quantized answer and the truth or None.
        poor_past: The distance from float, in percent, that earns a warning. None leaves it to the KL divergence.
        has_small_answers: The float answers to thousands of samples can be kept in memory.
        tolerance: The most that a search without a budget may tolerate, for a measure that moves little.
    """

    name: str
    add: Callable[[Totals, Any, Any, Any], None]
    poor_past: float | None = FAR_FROM_FLOAT
    has_small_answers: bool = True
    tolerance: float = math.inf


@dataclass(frozen=True)
class Answer:
    """What a model made of one sample.

    Attributes:
        value: In the form that the task compares.
        truth: What the sample's label says, if it has one.
        brief: A short form, for the report's examples. Without one, the answer is never shown.
    """

    task: Task
    value: Any
    truth: Any = None
    brief: Hashable = None


def _matching(match: metrics.Match) -> Callable[[Totals, Any, Any, Any], None]:
    return partial(metrics.add_match, match)


# The answer is a list of arrays.
OUTPUT_ERROR = Task("output error", metrics.add_outputs, has_small_answers=False)
FEATURES = Task("features", metrics.add_outputs, poor_past=30, has_small_answers=False)

# The answer is logits [predictions, classes], and the truth a class for each prediction.
LANGUAGE_MODEL = Task("language model", metrics.add_next_tokens, poor_past=None, has_small_answers=False)
SEQUENCE_CLASSIFICATION = Task("sequence classification", metrics.add_classes)
TOKEN_CLASSIFICATION = Task("token classification", metrics.add_classes, has_small_answers=False)
SPAN_EXTRACTION = Task("span extraction", metrics.add_span, poor_past=None)

# The answer is what text_metrics.py names, and the truth a set of the items to find.
INFORMATION_EXTRACTION = Task("information extraction", text_metrics.add_spans)
MULTI_LABEL = Task("multi-label classification", text_metrics.add_choices)
ENTITIES = Task(TOKEN_CLASSIFICATION.name, text_metrics.add_choices)
DECODED_TAGS = Task(TOKEN_CLASSIFICATION.name, text_metrics.add_tags)
TEXT_EMBEDDING = Task("text embedding", text_metrics.add_embedding, poor_past=5, has_small_answers=False)
RANKING = Task("ranking", text_metrics.add_score)
TEXT_TO_TEXT = Task("text to text", text_metrics.add_written, poor_past=None, has_small_answers=False)

# The answer is a `Reading`.
DOCUMENT_READING = Task("document reading", metrics.add_reading, poor_past=None, has_small_answers=False)

# The answer is what postprocessing made of the outputs.
TOP_1 = Task("top-1", _matching(metrics.equality))
TEXT_MATCH = Task("text match", _matching(metrics.text_equality))
LINES = Task("line F-score", _matching(metrics.line_f_score))
BOXES = Task("box F-score", _matching(partial(metrics.box_f_score, least_overlap=0.5)))
# In a pipeline, a box that has moved gives the next model another input.
CROPS = Task("box F-score", _matching(partial(metrics.box_f_score, least_overlap=0.95)))
TABLE_STRUCTURE = Task("table structure", _matching(metrics.edit_similarity), poor_past=5, tolerance=2)
FORMULA = Task("formula edit similarity", _matching(metrics.edit_similarity), poor_past=5, tolerance=2)
# A cosine of 0.995 is an error of 10%. The search aims closer, since its samples also fitted the weights.
EMBEDDING = Task("embedding cosine", _matching(metrics.cosine), poor_past=1, tolerance=0.3)
MASKS = Task("mask overlap", _matching(metrics.mask_overlap), has_small_answers=False)
