"""Measures how close a quantized model stays to the float model, by the metrics of its task.

An `Answer` is a model's output for one sample. The "drop" is the one figure of loss that `--max-drop` bounds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import QuantizationError
from ..runtime.progress import track
from .estimates import Estimate, Ratio
from .metrics import lost_rank_correlation, mean_distance, neighbour_overlap
from .report import Example, Fidelity, Harm, Measure
from .tasks import SIDE_LIMITS, Answer, Limits, Task
from .totals import Totals

Sample = TypeVar("Sample")

_MIN_EXAMPLES = 3  # further examples are shown only if the two models differ on them
_MAX_EXAMPLES = 8
_POOR_KL = 0.5
_POOR_ERROR = 0.3
_NONSENSE_DISTANCE = 50.0
_MAX_LOG_PERPLEXITY = 700  # exp() overflows a little above this
_LEAST_SCORE = 0.2  # above chance. If float scores less on the labels, there is too little to lose.
_LEAST_DISTANCE = 0.05  # a few texts that are nearly alike show nothing of how far apart others lie
_DROP_UNITS: dict[Measure, str] = {
    "changes": "points of agreement",
    "cosine": "points of cosine",
    "ranking": "points of rank correlation",
    "outputs": "% output error",
}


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
    """The figures of one comparison, with the task that they are graded by.

    Attributes:
        drop: The fidelity's `drop`, with its interval.
        float_score: What the float model scores on the labels, if there are any.
    """

    task: Task
    fidelity: Fidelity
    drop: Estimate
    float_score: float | None

    @property
    def harms_without_labels(self) -> list[Harm]:
        return [harm for harm in self.fidelity.harms if harm.measure != "labels"]

    @property
    def deciding_harms(self) -> list[Harm]:
        """Returns the main harm, which labels decide where they can, and then the harms beside it."""
        main, *others = self.harms_without_labels
        return [next((harm for harm in self.fidelity.harms if harm.measure == "labels"), main), *others]

    @property
    def has_poor_labels(self) -> bool:
        """Returns whether there are labels that the float model meets too seldom for them to decide."""
        return self.float_score is not None and self.deciding_harms[0].measure != "labels"

    @property
    def distance(self) -> float:
        """Returns how far the answers are from the float model's answers, in percent. Labels play no part."""
        agreement = self.fidelity.agreement if self.fidelity.f1_agreement is None else self.fidelity.f1_agreement
        return self.fidelity.drop if agreement is None else 100 * (1 - agreement)

    @property
    def is_nonsense(self) -> bool:
        """Returns whether both the answers and the raw outputs are far from those of the float model.

        The answers alone do not tell: if a model is unsure, a tiny change of its raw outputs can change most answers.
        Nor is a model nonsense that has been trained to beat the float one on the labels.
        """
        if self.drop.high < 0:
            return False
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
    if task.measure == "ranking":
        totals.harms["ranking"] = lost_rank_correlation(totals.scores)
    float_score, score = (
        (totals.float_f1, totals.f1) if task.score == "F1" else (totals.float_accuracy, totals.accuracy)
    )
    harms = list(_estimate_harms(task, totals))
    if float_score.value >= task.chance_score + _LEAST_SCORE:
        harms.append(_to_harm("labels", float_score.estimate_lead(score).times(100), task.label_limits))
    drop, unit = _find_drop(task, totals, harms)
    fidelity = Fidelity(
        task=task.name,
        samples=sample_count,
        harms=harms,
        drop=drop.value,
        drop_unit=unit,
        examples=make_examples(shown) if make_examples else [],
        **_collect_figures(totals),
    )
    return Measurement(task, fidelity, drop, float_score.value if float_score.denominator else None)


def _to_harm(measure: Measure, estimate: Estimate, limits: Limits) -> Harm:
    return Harm(measure=measure, **estimate._asdict(), **limits._asdict())


def _estimate_harms(task: Task, totals: Totals) -> Iterator[Harm]:
    """Yields the harms that need no labels: the task's own, and then any beside it."""
    if task.measure == "kl":
        yield _to_harm("kl", totals.kl.estimate(counts_errors=False), task.limits)
    elif totals.harms[task.measure].denominator:
        yield _to_harm(task.measure, _estimate_percent(task.measure, totals), _scale_limits(task, totals))
    elif not totals.outputs.is_empty:  # such a task may have found nothing, or have too few passages to rank
        yield _to_harm("outputs", totals.outputs.worst().times(100), task.limits)
    else:
        yield _to_harm("changes", totals.agreement.complement().estimate().times(100), task.limits)
    for measure, limits in SIDE_LIMITS.items():
        if totals.harms[measure].denominator:
            yield _to_harm(measure, _estimate_percent(measure, totals), limits)


def _scale_limits(task: Task, totals: Totals) -> Limits:
    """Returns a task's limits. A text embedder's are shares of the distance between texts."""
    scale = max(mean_distance(list(totals.vectors.values())), _LEAST_DISTANCE) if totals.vectors else 1
    return Limits(*(round(scale * limit, 2) for limit in task.limits))


def _estimate_percent(measure: Measure, totals: Totals) -> Estimate:
    return totals.harms[measure].estimate(counts_errors=measure not in ("cosine", "ranking", "scores")).times(100)


def _find_drop(task: Task, totals: Totals, harms: Sequence[Harm]) -> tuple[Estimate, str]:
    """Returns the loss that `max_drop` bounds, and its unit."""
    if totals.loss.terms:
        ends = totals.loss.estimate_lead(totals.float_loss, counts_errors=False)
        return Estimate(*(100 * (_exp(each) - 1) for each in ends)), "% perplexity"
    if task.measure == "kl":
        return totals.agreement.complement().estimate().times(100), _DROP_UNITS["changes"]
    harm = harms[-1] if harms[-1].measure == "labels" else harms[0]
    units = _DROP_UNITS | {"labels": f"points of {task.score}", "answers": f"estimated points of {task.score}"}
    return Estimate(harm.value, harm.low, harm.high), units[harm.measure]


def _exp(loss: float) -> float:
    return math.exp(min(loss, _MAX_LOG_PERPLEXITY))


def _collect_figures(totals: Totals) -> dict[str, Any]:
    """Returns the fields of `Fidelity` for the table of the report. A ratio of 0 / 0 is left out."""
    names = ("agreement", "edit_distance", "equal_outputs", "f1_agreement")
    ratios: dict[str, Ratio] = {name: getattr(totals, name) for name in names}
    figures: dict[str, Any] = {name: ratio.value for name, ratio in ratios.items() if ratio.denominator}
    if totals.kl.terms:
        figures |= {"kl": max(0.0, totals.kl.value), "predictions": int(totals.agreement.denominator)}
    if totals.loss.terms:
        figures |= {"float_perplexity": _exp(totals.float_loss.value), "perplexity": _exp(totals.loss.value)}
    if totals.accuracy.denominator:
        figures |= {"float_accuracy": totals.float_accuracy.value, "accuracy": totals.accuracy.value}
    if totals.f1.denominator or totals.float_f1.denominator:
        figures |= {"float_f1": totals.float_f1.value, "f1": totals.f1.value}
    if totals.f1_agreement.terms:
        figures["findings"] = int(totals.f1_agreement.denominator / 2)
    if not totals.outputs.is_empty:
        figures["relative_error"] = totals.outputs.worst().value
    if totals.vectors and totals.harms["cosine"].denominator:
        figures["cosine"] = min(1.0, 1 - totals.harms["cosine"].value)
        figures["top5_overlap"] = neighbour_overlap(list(totals.vectors.values()))
    if totals.harms["ranking"].denominator:
        figures["rank_correlation"] = 1 - totals.harms["ranking"].value
    return figures
