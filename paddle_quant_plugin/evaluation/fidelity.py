"""How close a quantized model stays to float, in the terms of its task."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from ..errors import QuantizationError
from ..runtime.progress import track
from .metrics import Ratio, Totals
from .report import Example, Fidelity
from .tasks import Answer, Task
from .text_metrics import neighbour_overlap, rank_correlation

Sample = TypeVar("Sample")

_FIRST_EXAMPLES = 3  # further ones are shown only if the two models differ on them
_MOST_EXAMPLES = 8
_POOR_KL = 0.5
_POOR_ERROR = 0.3
_NONSENSE_DISTANCE = 50.0
_LARGEST_LOSS = 700  # whose exponential is still a float


class NothingMeasured(QuantizationError):
    """Neither model gave anything to compare, as a detector does on blank pages."""


class Reference(Generic[Sample]):
    """The float model's answers to some samples. Each iteration gives every sample with its answer, in any order."""

    def __init__(self, samples: Sequence[Sample], answer: Callable[[Sample], Answer]) -> None:
        self.samples = samples
        self._answer = answer
        self._remembered: dict[int, Answer] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[tuple[Sample, Answer]]:
        for index, sample in enumerate(self.samples):
            answer = self._remembered.get(index) or self._answer(sample)
            if answer.task.has_small_answers:
                self._remembered[index] = answer
            yield sample, answer

    def close(self) -> None:
        self._remembered.clear()


@dataclass(frozen=True)
class Comparison(Generic[Sample]):
    """A sample, and the brief forms of the two answers to it."""

    sample: Sample
    exact: Any
    rounded: Any


class Measurement(NamedTuple):
    task: Task
    fidelity: Fidelity

    @property
    def distance(self) -> float:
        """From float, in percent, whatever the labels say."""
        agreement = self.fidelity.agreement if self.fidelity.f1_agreement is None else self.fidelity.f1_agreement
        return self.fidelity.drop if agreement is None else 100 * (1 - agreement)

    @property
    def pessimistic_drop(self) -> float:
        """On few samples a drop is often lucky. KL is steadier, and is the expected rise of the log-perplexity."""
        if self.fidelity.kl is None and self.fidelity.f1_agreement is None:
            return self.fidelity.drop
        if self.fidelity.kl is None or self.fidelity.perplexity is None:
            return max(self.fidelity.drop, self.distance)
        return max(self.fidelity.drop, 100 * math.expm1(min(self.fidelity.kl, _LARGEST_LOSS)))

    @property
    def is_nonsense(self) -> bool:
        """A model that is unsure can change most of its answers and hardly its outputs, so those must agree."""
        kl = self.fidelity.kl
        error = self.fidelity.relative_error
        has_other_outputs = (kl is None or kl > _POOR_KL) and (error is None or error > _POOR_ERROR)
        return self.distance > _NONSENSE_DISTANCE and has_other_outputs


def measure(
    reference: Reference[Sample],
    answer: Callable[[Sample], Answer],
    description: str = "",
    in_words: Callable[[Sequence[Comparison[Sample]]], list[Example]] | None = None,
) -> Measurement:
    """Compares a model's answers with the reference's. `in_words` turns a few of them into the report's examples."""
    totals = Totals()
    shown: list[Comparison[Sample]] = []
    for sample, exact in track(reference, description):
        rounded = answer(sample)
        task = exact.task
        task.add(totals, exact.value, rounded.value, exact.truth)
        room = _FIRST_EXAMPLES if rounded.brief == exact.brief else _MOST_EXAMPLES
        if exact.brief is not None and len(shown) < room:
            shown.append(Comparison(sample, exact.brief, rounded.brief))
        del exact, rounded  # a language model's are large
    if totals.is_empty:
        raise NothingMeasured(
            f"Nothing was measured: on all {len(reference)} samples, both the float and the quantized model give an "
            f"empty result ({task.name}). Give data in which the model finds something."
        )
    examples = in_words(shown) if in_words else []
    return Measurement(task, Fidelity(task=task.name, samples=len(reference), examples=examples, **_figures(totals)))


def _perplexity(loss: Ratio) -> float:
    return math.exp(min(loss.value, _LARGEST_LOSS))


def _dropping(drop: float, unit: str) -> dict:
    return {"drop": drop, "drop_unit": unit}


def _figures(totals: Totals) -> dict:
    """The drop is measured by the most telling figure that there is, which is the last."""
    if totals.squared_error.is_used:
        error = math.sqrt(totals.squared_error.value)
        figures = {"relative_error": error} | _dropping(100 * error, "% output error")
        figures["agreement"] = totals.agreement.value if totals.agreement.is_used else None
    else:
        figures = _figures_of_choices(totals)
    return figures | _figures_of_items(totals) | _figures_of_search(totals)


def _figures_of_choices(totals: Totals) -> dict:
    agreement = totals.agreement.value
    figures = {"agreement": agreement} | _dropping(100 * (1 - agreement), "points of agreement")
    if totals.kl.is_used:
        figures |= {"kl": max(0.0, totals.kl.value), "predictions": int(totals.agreement.denominator)}
    if totals.text_similarity.denominator:
        figures["edit_distance"] = 1 - totals.text_similarity.value
    if totals.equal_outputs.is_used:
        figures["equal_outputs"] = totals.equal_outputs.value
    if totals.loss.is_used:
        exact = _perplexity(totals.float_loss)
        rounded = _perplexity(totals.loss)
        figures |= {"float_perplexity": exact, "perplexity": rounded}
        figures |= _dropping(100 * (rounded / exact - 1), "% perplexity")
    elif totals.accuracy.denominator:
        exact = totals.float_accuracy.value
        rounded = totals.accuracy.value
        figures |= {"float_accuracy": exact, "accuracy": rounded}
        if exact > 0:  # labels that the float model never meets leave no accuracy to lose
            figures |= _dropping(100 * (exact - rounded), "points of accuracy")
    return figures


def _figures_of_items(totals: Totals) -> dict:
    """Where neither model finds anything, there is no F1 to compare them by."""
    figures: dict = {}
    if totals.f1_agreement.is_used:
        figures["findings"] = int(totals.f1_agreement.denominator / 2)
    if totals.f1_agreement.denominator:
        agreement = totals.f1_agreement.value
        figures |= {"f1_agreement": agreement} | _dropping(100 * (1 - agreement), "points of F1 against float")
    if totals.f1.denominator or totals.float_f1.denominator:
        exact = totals.float_f1.value
        figures |= {"float_f1": exact, "f1": totals.f1.value}
        if exact > 0:
            figures |= _dropping(100 * (exact - totals.f1.value), "points of F1")
    return figures


def _figures_of_search(totals: Totals) -> dict:
    if totals.cosine.denominator:
        cosine = min(1.0, totals.cosine.value)
        figures = {"cosine": cosine, "top5_overlap": neighbour_overlap(list(totals.vectors.values()))}
        return figures | _dropping(100 * (1 - cosine), "points of cosine")
    correlation = rank_correlation(totals.scores) if totals.scores else None
    if correlation is None:
        return {}
    return {"rank_correlation": correlation} | _dropping(100 * (1 - correlation), "points of rank correlation")
