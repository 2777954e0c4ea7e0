"""Grades a quantized model's loss of quality by its task's limits, and says how much the evaluation proves."""

import math
from collections.abc import Iterable, Mapping

from . import tasks
from .fidelity import Measurement
from .report import Caveat, Harm, Loss, Report, Verdict

_GRADES_BEST_FIRST: tuple[Loss, ...] = ("negligible", "unknown", "noticeable", "serious")
_LEAST_ROOM = 0.25  # of a limit. A loss that is known to lie this near it would gain nothing from more data.


def _rank(loss: Loss) -> int:
    return _GRADES_BEST_FIRST.index(loss)


def grade(measured: Measurement, data_doubts: Iterable[Caveat] = ()) -> Verdict:
    """Grades a measurement by its worst harm. `data_doubts` say what is wrong with the evaluation data."""
    harm = max(measured.deciding_harms, key=lambda each: (_rank(each.grade()), _rank(each.grade(each.high))))
    verdict = Verdict(loss=harm.grade(), doubts=list(data_doubts), harm=harm)
    if "poor labels" in verdict.doubts:
        verdict.loss = max(verdict.loss, "unknown", key=_rank)
    if _has_little_data(measured):
        verdict.doubts.append("little data")
        verdict.samples_needed = measured.task.enough_samples
    elif harm.grade(harm.low) != harm.grade(harm.high):
        verdict.doubts.append("close call")
        verdict.samples_needed = _count_samples_to_settle(harm, measured.fidelity.samples)
    return verdict


def grade_by_stages(stages: Mapping[str, Report], whole: Verdict | None = None) -> Verdict:
    """Returns the worst among the verdicts on some models of a PaddleX pipeline (`stages`) and any on the `whole`.

    Without any verdict, the grade is "unknown".
    """
    verdicts = [whole] if whole else []
    verdicts += [stage.verdict.model_copy(update={"stage": name}) for name, stage in stages.items() if stage.verdict]
    return max(verdicts, key=lambda each: _rank(each.loss), default=Verdict(loss="unknown"))


def _count_samples_to_settle(harm: Harm, samples: int) -> int | None:
    """Returns with how many samples the interval would lie within one grade, since it narrows with their root."""
    limit = min((harm.negligible, harm.serious), key=lambda limit: abs(harm.value - limit))
    margin = harm.high - harm.value
    if margin <= _LEAST_ROOM * limit:
        return None
    room = max(abs(harm.value - limit), _LEAST_ROOM * limit)
    needed = samples * max((margin / room) ** 2, 2)  # the loss itself will move, so a few more would seldom do
    unit = 10 ** max(0, int(math.log10(needed)) - 1)  # two digits are all that is known of it
    return unit * math.ceil(needed / unit)


def _has_little_data(measured: Measurement) -> bool:
    """Returns whether too few tokens, samples or found items were compared for the interval to be trusted."""
    fidelity = measured.fidelity
    enough = measured.task.enough_samples
    if measured.task is tasks.LANGUAGE_MODEL:
        return (fidelity.predictions or 0) < tasks.ENOUGH_TOKENS
    has_few_findings = fidelity.findings is not None and fidelity.findings < enough  # an F1 counts only found items
    return fidelity.samples < enough or has_few_findings
