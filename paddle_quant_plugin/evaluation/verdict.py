"""Grades a result's loss by the limits of its task, and says how much the check behind that proves."""

from collections.abc import Iterable, Iterator, Mapping

from .fidelity import Measurement
from .report import Doubt, Gauge, Loss, Report, Verdict
from .tasks import CHARACTER_LIMITS, KL_LIMITS, LABEL_LIMITS, LANGUAGE_MODEL, Limits

ENOUGH_TOKENS = 2000
_FROM_BEST_TO_WORST: tuple[Loss, ...] = ("negligible", "unknown", "noticeable", "serious")
_LABEL_UNITS = ("points of accuracy", "points of F1")


def grade(measured: Measurement, doubts_of_data: Iterable[Doubt] = ()) -> Verdict:
    """The worst gauge decides."""
    gauge = max(_gauges(measured), key=lambda each: _FROM_BEST_TO_WORST.index(_loss_by(each)))
    doubts = list(doubts_of_data)
    if _has_little_data(measured):
        doubts.append("little data")
    return Verdict(loss=_loss_by(gauge), doubts=doubts, gauge=gauge, enough_samples=measured.task.enough_samples)


def ungraded(stages: Mapping[str, Report]) -> Verdict:
    """For a result that was not measured as a whole. A pipeline is then as good as its worst stage."""
    verdicts = [stage.verdict.model_copy(update={"stage": name}) for name, stage in stages.items() if stage.verdict]
    return max(verdicts, key=lambda each: _FROM_BEST_TO_WORST.index(each.loss), default=Verdict(loss="unknown"))


def _loss_by(gauge: Gauge) -> Loss:
    value = round(gauge.value, 9)  # 1 - 0.98 is a little over 2%
    if value <= gauge.negligible:
        return "negligible"
    return "noticeable" if value <= gauge.serious else "serious"


def _gauges(measured: Measurement) -> Iterator[Gauge]:
    fidelity = measured.fidelity
    if measured.task.limits is None:
        yield Gauge("kl", fidelity.kl or 0, *KL_LIMITS)
        if fidelity.edit_distance is not None:
            yield Gauge("characters", 100 * fidelity.edit_distance, *CHARACTER_LIMITS)
    else:
        yield from _gauges_of_answers(measured, measured.task.limits)


def _gauges_of_answers(measured: Measurement, limits: Limits) -> Iterator[Gauge]:
    """Labels forgive changed answers that are as often right, unless a great many have changed."""
    distance = Gauge("answers", measured.distance, *limits)
    has_labels = measured.fidelity.drop_unit in _LABEL_UNITS
    if has_labels:
        yield Gauge("labels", measured.fidelity.drop, *LABEL_LIMITS)
    if not has_labels or _loss_by(distance) == "serious":
        yield distance


def _has_little_data(measured: Measurement) -> bool:
    fidelity = measured.fidelity
    enough = measured.task.enough_samples
    if measured.task is LANGUAGE_MODEL:
        return (fidelity.predictions or 0) < ENOUGH_TOKENS
    has_few_findings = fidelity.findings is not None and fidelity.findings < enough  # an F1 rests on these alone
    return fidelity.samples < enough or has_few_findings
