"""Lists the tasks, and how each compares a quantized model's output with the float model's output and with labels.

An "answer" is a model's output for one sample, and the "truth" is that sample's label.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from . import boxes, metrics, questions, readings
from .report import Measure
from .totals import Totals


class Limits(NamedTuple):
    """The limits of a grade: a loss is negligible up to the first, and serious past the second."""

    negligible: float
    serious: float


POINT_LIMITS = Limits(1, 5)  # points of accuracy or F1
PAGE_LIMITS = Limits(0.5, 3)  # points of the characters on a page
CHANGE_LIMITS = Limits(2, 10)  # percent. A changed answer is not always a worse one.
TEXT_LIMITS = Limits(1, 5)  # percent of the characters or tags that a model generates
KL_LIMITS = Limits(0.02, 0.2)  # the perplexity rises by about 2% and 20%
# These are for what a user gets beside a task's main answer, in percent.
SIDE_LIMITS: dict[Measure, Limits] = {
    "characters": TEXT_LIMITS,
    "scores": Limits(5, 15),
    "order": CHANGE_LIMITS,
    "extra text": Limits(5, 15),
}

# How many samples a sound evaluation needs. A fault that spoils 2% of the answers shows in 150 samples with a chance of
# 95%. A page or a vector reveals more than a single answer does, so fewer of them are needed.
ENOUGH_ANSWERS = 150
ENOUGH_VECTORS = 30
ENOUGH_PAGES = 10
ENOUGH_TOKENS = 2000


@dataclass(frozen=True, eq=False)
class Task:
    """How one kind of model is evaluated.

    Attributes:
        name: The task's name in the report.
        add: Adds one sample to the totals, given the float answer, the quantized answer and the truth or None.
        measure: What its loss is graded in where there are no labels, within `limits`.
        score: What labels score, within `label_limits`.
        enough_samples: An evaluation on fewer samples is reported as weak.
        has_small_answers: Whether the float answers to thousands of samples can be kept in memory.
        is_delicate: A static graph gets more bits by default for any loss above negligible, and not only a serious one.
        chance_score: What a model scores on labels that belong to other data.
    """

    name: str
    add: Callable[[Totals, Any, Any, Any], None]
    measure: Measure = "answers"
    limits: Limits = POINT_LIMITS
    enough_samples: int = ENOUGH_ANSWERS
    score: str = "accuracy"
    label_limits: Limits = POINT_LIMITS
    has_small_answers: bool = True
    is_delicate: bool = False
    chance_score: float = 0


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


_LargeTask = partial(Task, has_small_answers=False)

# The answer is a list of arrays.
OUTPUT_ERROR = _LargeTask("output error", metrics.add_outputs, "outputs", CHANGE_LIMITS, ENOUGH_VECTORS)
CLASS_SCORES = _LargeTask(OUTPUT_ERROR.name, metrics.add_class_scores, "outputs", CHANGE_LIMITS, ENOUGH_VECTORS)
FEATURES = _LargeTask("features", metrics.add_features, "outputs", Limits(10, 30), ENOUGH_VECTORS)

# The answer is logits [predictions, classes], and the truth a class for each prediction.
LANGUAGE_MODEL = _LargeTask("language model", metrics.add_next_tokens, "kl", KL_LIMITS)
SEQUENCE_CLASSIFICATION = Task("sequence classification", metrics.add_classes)
TOKEN_CLASSIFICATION = _LargeTask("token classification", metrics.add_classes)

# The answer is a named tuple from the module of the task's `add`.
SPAN_EXTRACTION = Task("span extraction", questions.add_answer, score="F1")
INFORMATION_EXTRACTION = Task("information extraction", metrics.add_spans, score="F1")
MULTI_LABEL = Task("multi-label classification", metrics.add_choices, score="F1")
ENTITIES = Task(TOKEN_CLASSIFICATION.name, metrics.add_choices, score="F1")
DECODED_TAGS = Task(TOKEN_CLASSIFICATION.name, metrics.add_tags, "changes", CHANGE_LIMITS, score="F1")
# Retrieval loses a point at about 6, and five at 25. Stored vectors and thresholds on similarity feel a loss sooner.
TEXT_EMBEDDING = _LargeTask("text embedding", metrics.add_embedding, "cosine", Limits(2, 25), ENOUGH_VECTORS)
RANKING = Task("ranking", metrics.add_score, "ranking", CHANGE_LIMITS)
TEXT_TO_TEXT = _LargeTask("text to text", metrics.add_generated_tokens, "kl", KL_LIMITS, ENOUGH_VECTORS)
DOCUMENT_READING = _LargeTask("document reading", metrics.add_generated_text, "kl", KL_LIMITS, ENOUGH_PAGES)

# The answer is what postprocessing made of the outputs.
TOP_1 = Task("top-1", metrics.add_top_class)
TEXT_MATCH = Task("text match", readings.add_line)
PAGE_READING = Task(
    "page reading",
    readings.add_page,
    limits=PAGE_LIMITS,
    enough_samples=ENOUGH_PAGES,
    score="character accuracy",
    label_limits=PAGE_LIMITS,
    chance_score=0.4,  # any line resembles some stretch of a page
)
BOXES = Task("box F-score", boxes.add_boxes, enough_samples=ENOUGH_PAGES)
_add_edits = partial(metrics.add_match, metrics.edit_similarity)
TABLE_STRUCTURE = Task("table structure", _add_edits, "changes", TEXT_LIMITS, ENOUGH_VECTORS, is_delicate=True)
FORMULA = Task("formula edit similarity", _add_edits, "changes", TEXT_LIMITS, ENOUGH_VECTORS, is_delicate=True)
EMBEDDING = Task(
    "embedding cosine", metrics.add_image_embedding, "cosine", Limits(0.5, 1), ENOUGH_VECTORS, is_delicate=True
)
MASKS = _LargeTask(
    "mask overlap", partial(metrics.add_match, metrics.mask_overlap), "changes", CHANGE_LIMITS, ENOUGH_PAGES
)
