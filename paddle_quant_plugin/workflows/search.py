"""Searches for the fewest promotions that keep a model's loss within a limit.

To promote a layer is to give it more bits, or to leave it in float. A solution (a quantized model that is not yet
written) predicts how much of its error each further promotion leaves. Losses grow about as that error does, so one
measurement tells where to look next, and a few suffice. A bisection on noisy measurements would chase their noise.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..evaluation.fidelity import Measurement, NothingMeasured, Reference, measure
from ..evaluation.report import Candidate, Harm
from ..recipe import has_loss_limit
from .backend import Backend, Promotable, Promoted, Solution, Step
from .data import DataSplits

_log = logging.getLogger(__name__)

_AIM = 0.88  # of the limit
# A loss falls as about this power of the predicted squared error. For a KL divergence, that is what is predicted.
_POWERS = {"kl": 1, "outputs": 0.4}
_USUAL_POWER = 0.8
_LEAST_AIM_IN_DOUBT = 0.4  # of the error stays, if the interval of the loss reaches below the limit
_MAX_HEADROOM = 1.25  # a loss that is to be negligible leaves room for its interval, up to this factor
_MAX_EXCESS = 4  # a loss that is further over its limit says little about where that is crossed
_LEAST_SAVING = 0.025  # of a passing model's cost, for which a cheaper one is tried
_MAX_STEPS_BACK = 4


class Finding(NamedTuple):
    """A loss and the limit that it is held to, in `unit`.

    Attributes:
        excess: The factor by which the model's squared error would have to shrink. Up to 1, the model passes.
        is_shown: Whether the whole interval of the loss lies over the limit.
    """

    loss: float
    limit: float
    unit: str
    excess: float
    is_shown: bool


Judge = Callable[[Measurement], Finding]


@dataclass
class SearchOutcome:
    """The `promoted` layers, and the `candidates` that were measured against the `limit` in `unit`."""

    promoted: Promoted = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    limit: float | None = None
    unit: str | None = None


def _excess(loss: float, limit: float, harm: Harm) -> float:
    ratio = max(0, round(loss, 9)) / max(limit, 1e-9)
    return ratio ** (1 / _POWERS.get(harm.measure, _USUAL_POWER))


def _judge_harms(measured: Measurement, limits: Sequence[tuple[Harm, float]], headroom: float = 1) -> Finding:
    """Holds each harm to its limit. The first one is reported, and the worst decides."""
    excess = max(_excess(min(harm.high, headroom * harm.value), limit, harm) for harm, limit in limits)
    is_shown = any(harm.low > limit for harm, limit in limits)
    main, limit = limits[0]
    return Finding(main.value, limit, "KL" if main.measure == "kl" else measured.fidelity.drop_unit, excess, is_shown)


def judge_by_max_drop(max_drop: float, measured: Measurement) -> Finding:
    """Holds the drop to `max_drop`. What the drop does not cover, such as a reading order, must not be serious."""
    main, *others = measured.deciding_harms
    drop = main.model_copy(update=measured.drop._asdict())
    limits = [(drop, max_drop), *((harm, max(harm.serious, max_drop)) for harm in others)]
    return _judge_harms(measured, limits)._replace(unit=measured.fidelity.drop_unit)


def _judge_as_negligible(measured: Measurement) -> Finding:
    return _judge_harms(measured, [(harm, harm.negligible) for harm in measured.deciding_harms], _MAX_HEADROOM)


def _judge_by_default(is_strict: bool, measured: Measurement) -> Finding:
    is_strict = is_strict or measured.task.is_delicate
    harms = measured.harms_without_labels
    return _judge_harms(measured, [(harm, harm.negligible if is_strict else harm.serious) for harm in harms])


def promote_layers(solution: Solution, backend: Backend, data: DataSplits) -> SearchOutcome:
    """Promotes as many layers as the recipe's limits ask for or, without any, as the solution needs by default."""
    recipe = backend.recipe
    if not isinstance(solution, Promotable):
        return SearchOutcome()
    if has_loss_limit(recipe) and data.evaluation and not data.is_noise:
        judge = _judge_as_negligible if recipe.max_drop is None else partial(judge_by_max_drop, recipe.max_drop)
        search = partial(_search, solution, solution.reference(data.evaluation), judge, needs_proof=False)
    elif recipe.max_size is not None:
        return SearchOutcome(solution.promote(len(solution.steps) - 1))
    elif solution.is_checked_by_default and data.calibration:
        judge = partial(_judge_by_default, solution.is_strict)
        search = partial(_search, solution, solution.reference(data.calibration), judge, needs_proof=True)
    else:
        return SearchOutcome(solution.promote(0))
    try:
        return search()
    except NothingMeasured:
        if recipe.max_drop is not None:
            raise
    _log.warning("The model finds nothing in the data, so no search could tell which layers need more bits.")
    return SearchOutcome(solution.promote(0))


def _search(solution: Promotable, reference: Reference, judge: Judge, needs_proof: bool) -> SearchOutcome:
    """Leaves the solution at the cheapest step that passed, or else at its last.

    If `needs_proof` is set, the plain model is kept unless the data shows that it fails.
    """
    findings: dict[int, Finding] = {}
    candidates: dict[int, Candidate] = {}
    step: int | None = 0
    with contextlib.closing(reference):
        while step is not None:
            solution.promote(step)
            title = f"Trying candidate {len(findings) + 1}"
            finding = findings[step] = judge(measure(reference, solution.trial(), title))
            _log.info("%s: it loses %.3g %s.", title, finding.loss, finding.unit)
            if needs_proof and step == 0 and not finding.is_shown:
                return SearchOutcome(solution.promote(0))
            layers, size = solution.describe()
            candidates[step] = Candidate(layers=layers, bytes=size, loss=finding.loss, passes=finding.excess <= 1)
            step = None if step == 0 and finding.excess <= 1 else choose_next_step(solution.steps, findings)
    chosen = min((step for step, each in candidates.items() if each.passes), default=max(candidates))
    candidates[chosen].is_chosen = True
    return SearchOutcome(solution.promote(chosen), list(candidates.values()), finding.limit, finding.unit)


def choose_next_step(steps: Sequence[Step], findings: dict[int, Finding]) -> int | None:
    """Returns the step to measure next, or None to stop. `findings` has the steps so far, of which the first failed."""
    passed = [step for step, finding in findings.items() if finding.excess <= 1]
    failing = max(findings.keys() - passed)
    failure = findings[failing]

    def first_within(error: float) -> int:
        return next((step for step in range(failing + 1, len(steps)) if steps[step].error <= error), len(steps) - 1)

    if not passed:
        aim = max(_AIM / failure.excess, 0 if failure.is_shown else _LEAST_AIM_IN_DOUBT)
        # Each failure shows the prediction too hopeful, so the strides grow.
        error = steps[failing].error * aim ** len(findings)
        return first_within(error) if failing < len(steps) - 1 else None

    passing = min(passed)
    slack = _AIM - findings[passing].excess
    share = slack / (min(failure.excess, _MAX_EXCESS) - findings[passing].excess)
    step = first_within(steps[passing].error + share * (steps[failing].error - steps[passing].error))
    steps_back = len(findings) - 1 - list(findings).index(passed[0])
    is_worth_it = steps[step].cost < (1 - _LEAST_SAVING) * steps[passing].cost and steps_back < _MAX_STEPS_BACK
    return step if is_worth_it else None
