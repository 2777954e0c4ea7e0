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

Sample = TypeVar("Sample")

_FIRST_EXAMPLES = 3  # further ones are shown only if the two models differ on them
_MOST_EXAMPLES = 8
_POOR_KL = 0.5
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
        agreement = self.fidelity.agreement
        return self.fidelity.drop if agreement is None else 100 * (1 - agreement)

    @property
    def pessimistic_drop(self) -> float:
        """On few samples a drop is often lucky. KL is steadier, and is the expected rise of the log-perplexity."""
        if self.fidelity.kl is None:
            return self.fidelity.drop
        if self.fidelity.perplexity is None:
            return max(self.fidelity.drop, self.distance)
        return max(self.fidelity.drop, 100 * math.expm1(min(self.fidelity.kl, _LARGEST_LOSS)))

    @property
    def is_poor(self) -> bool:
        is_far = self.task.poor_past is not None and self.distance > self.task.poor_past
        return is_far or (self.fidelity.kl or 0) > _POOR_KL

    @property
    def is_nonsense(self) -> bool:
        """A model that is unsure can change most of its answers and hardly its distribution, so KL must agree."""
        kl = self.fidelity.kl
        return self.distance > _NONSENSE_DISTANCE and (kl is None or kl > _POOR_KL)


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


def _figures(totals: Totals) -> dict:
    """The drop is measured by the most telling figure that there is."""
    if totals.squared_error.is_used:
        error = math.sqrt(totals.squared_error.value)
        return {"relative_error": error, "drop": 100 * error, "drop_unit": "% output error"}

    agreement = totals.agreement.value
    figures: dict = {"agreement": agreement, "drop": 100 * (1 - agreement), "drop_unit": "points of agreement"}
    if totals.kl.is_used:
        figures |= {"kl": max(0.0, totals.kl.value), "predictions": int(totals.agreement.denominator)}
    if totals.text_similarity.denominator:
        figures["edit_distance"] = 1 - totals.text_similarity.value
    if totals.loss.is_used:
        exact = _perplexity(totals.float_loss)
        rounded = _perplexity(totals.loss)
        figures |= {"float_perplexity": exact, "perplexity": rounded}
        figures |= {"drop": 100 * (rounded / exact - 1), "drop_unit": "% perplexity"}
    elif totals.accuracy.denominator:
        exact = totals.float_accuracy.value
        rounded = totals.accuracy.value
        figures |= {"float_accuracy": exact, "accuracy": rounded}
        if exact > 0:  # labels that the float model never meets leave no accuracy to lose
            figures |= {"drop": 100 * (exact - rounded), "drop_unit": "points of accuracy"}
    return figures
