"""Measures how close a quantized model stays to the float model, by the metrics of its task.

An `Answer` is a model's output for one sample. The "drop" is the one figure of loss that `--max-drop` bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import QuantizationError
from ..runtime.progress import track
from .metrics import Totals, neighbour_overlap, rank_correlation
from .report import Example, Fidelity
from .tasks import Answer, Task

Sample = TypeVar("Sample")

_MIN_EXAMPLES = 3  # further examples are shown only if the two models differ on them
_MAX_EXAMPLES = 8
_POOR_KL = 0.5
_POOR_ERROR = 0.3
_NONSENSE_DISTANCE = 50.0
_MAX_LOG_PERPLEXITY = 700  # exp() overflows a little above this


class NothingMeasured(QuantizationError):
    """Neither model gave anything to compare, as a detector does on blank pages."""


class Reference(Generic[Sample]):
    """The float model's answers to some samples. Each iteration gives every sample with its answer, in any order.

    Answers are computed on demand, and small answers are cached for the next iteration.
    """

    def __init__(self, samples: Sequence[Sample], answer: Callable[[Sample], Answer]) -> None:
        self.samples = samples
        self._answer = answer
        self._answers: dict[int, Answer] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[tuple[Sample, Answer]]:
        for index, sample in enumerate(self.samples):
            answer = self._answers.get(index) or self._answer(sample)
            if answer.task.has_small_answers:
                self._answers[index] = answer
            yield sample, answer

    def close(self) -> None:
        """Frees the cached answers."""
        self._answers.clear()


@dataclass(frozen=True)
class Comparison(Generic[Sample]):
    """A sample, with the short form of each model's answer. It becomes an example in the report."""

    sample: Sample
    reference: Any
    quantized: Any


class Measurement(NamedTuple):
    """The figures of one comparison, with the task that they are graded by."""

    task: Task
    fidelity: Fidelity

    @property
    def distance(self) -> float:
        """Returns how far the answers are from the float model's answers, in percent. Labels play no part."""
        agreement = self.fidelity.agreement if self.fidelity.f1_agreement is None else self.fidelity.f1_agreement
        return self.fidelity.drop if agreement is None else 100 * (1 - agreement)

    @property
    def pessimistic_drop(self) -> float:
        """Returns the drop, or a less noisy estimate of it if that estimate is larger.

        On few samples, the measured drop is often low by chance. For a language model the estimate comes from the KL
        divergence, which is the expected rise of the log-perplexity. For other models it is the `distance`.
        """
        if self.fidelity.kl is None and self.fidelity.f1_agreement is None:
            return self.fidelity.drop
        if self.fidelity.kl is None or self.fidelity.perplexity is None:
            return max(self.fidelity.drop, self.distance)
        return max(self.fidelity.drop, 100 * math.expm1(min(self.fidelity.kl, _MAX_LOG_PERPLEXITY)))

    @property
    def is_nonsense(self) -> bool:
        """Returns whether both the answers and the raw outputs are far from those of the float model.

        The answers alone do not tell: if a model is unsure, a tiny change of its raw outputs can change most answers.
        """
        kl = self.fidelity.kl
        error = self.fidelity.relative_error
        has_other_outputs = (kl is None or kl > _POOR_KL) and (error is None or error > _POOR_ERROR)
        return self.distance > _NONSENSE_DISTANCE and has_other_outputs


def measure(
    reference: Reference[Sample],
    answer: Callable[[Sample], Answer],
    description: str = "",
    make_examples: Callable[[Sequence[Comparison[Sample]]], list[Example]] | None = None,
) -> Measurement:
    """Compares a quantized model's answers with the float model's answers, which `reference` gives.

    `answer` runs the quantized model on a sample. `description` labels the progress bar. `make_examples` turns a few
    comparisons into the report's examples.
    """
    totals = Totals()
    sample_count = 0
    shown: list[Comparison[Sample]] = []
    for sample, expected in track(reference, description):
        actual = answer(sample)
        task = expected.task
        sample_count += expected.sample_count
        task.add(totals, expected.value, actual.value, expected.truth)
        max_shown = _MIN_EXAMPLES if actual.brief == expected.brief else _MAX_EXAMPLES
        if expected.brief is not None and len(shown) < max_shown:
            shown.append(Comparison(sample, expected.brief, actual.brief))
        del expected, actual  # a language model's logits are large
    if totals.is_empty:
        raise NothingMeasured(
            f"Nothing was measured: on all {sample_count} samples, both the float and the quantized model give an "
            f"empty result ({task.name}). Give data in which the model finds something."
        )
    # Each group of figures may replace the drop, so the most telling group comes last.
    figures = _output_figures(totals) if totals.squared_error.is_used else _prediction_figures(totals)
    figures |= _f1_figures(totals) | _retrieval_figures(totals)
    examples = make_examples(shown) if make_examples else []
    return Measurement(task, Fidelity(task=task.name, samples=sample_count, examples=examples, **figures))


def _drop_fields(share: float, unit: str) -> dict:
    return {"drop": 100 * share, "drop_unit": unit}


def _output_figures(totals: Totals) -> dict:
    """Returns the `Fidelity` fields of a task that compares raw outputs. Its drop is their relative error."""
    error = math.sqrt(totals.squared_error.value)
    agreement = totals.agreement.value if totals.agreement.is_used else None
    return {"relative_error": error, "agreement": agreement} | _drop_fields(error, "% output error")


def _prediction_figures(totals: Totals) -> dict:
    """Returns the `Fidelity` fields of a task that compares predictions.

    Its drop is in perplexity or accuracy if those were measured, and else in agreement with the float model.
    """
    agreement = totals.agreement.value
    figures = {"agreement": agreement} | _drop_fields(1 - agreement, "points of agreement")
    if totals.kl.is_used:
        figures |= {"kl": max(0.0, totals.kl.value), "predictions": int(totals.agreement.denominator)}
    if totals.text_similarity.denominator:
        figures["edit_distance"] = 1 - totals.text_similarity.value
    if totals.equal_outputs.is_used:
        figures["equal_outputs"] = totals.equal_outputs.value
    if totals.loss.is_used:
        before = math.exp(min(totals.float_loss.value, _MAX_LOG_PERPLEXITY))
        after = math.exp(min(totals.loss.value, _MAX_LOG_PERPLEXITY))
        figures |= {"float_perplexity": before, "perplexity": after} | _drop_fields(after / before - 1, "% perplexity")
    elif totals.accuracy.denominator:
        figures |= {"float_accuracy": totals.float_accuracy.value, "accuracy": totals.accuracy.value}
        if totals.float_accuracy.value > 0:  # if the float model gets no label right, there is no accuracy to lose
            figures |= _drop_fields(totals.float_accuracy.value - totals.accuracy.value, "points of accuracy")
    return figures


def _f1_figures(totals: Totals) -> dict:
    """Returns the F1 against the float model and against the labels. An F1 of 0 / 0 is left out."""
    figures: dict = {}
    if totals.f1_agreement.is_used:
        figures["findings"] = int(totals.f1_agreement.denominator / 2)
    if totals.f1_agreement.denominator:
        agreement = totals.f1_agreement.value
        figures |= {"f1_agreement": agreement} | _drop_fields(1 - agreement, "points of F1 against float")
    if totals.f1.denominator or totals.float_f1.denominator:
        figures |= {"float_f1": totals.float_f1.value, "f1": totals.f1.value}
        if totals.float_f1.value > 0:
            figures |= _drop_fields(totals.float_f1.value - totals.f1.value, "points of F1")
    return figures


def _retrieval_figures(totals: Totals) -> dict:
    """Returns the `Fidelity` fields of an embedding model or a reranker, and no fields for any other model."""
    if totals.cosine.denominator:
        cosine = min(1.0, totals.cosine.value)
        overlap = neighbour_overlap(list(totals.vectors.values()))
        return {"cosine": cosine, "top5_overlap": overlap} | _drop_fields(1 - cosine, "points of cosine")
    correlation = rank_correlation(totals.scores) if totals.scores else None
    if correlation is None:
        return {}
    return {"rank_correlation": correlation} | _drop_fields(1 - correlation, "points of rank correlation")
