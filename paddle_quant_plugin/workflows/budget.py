"""Enforces the budget, which is the user's limit on loss (`max_drop`) or on size (`max_size`)."""

from ..errors import BudgetError
from ..evaluation.fidelity import Measurement
from ..evaluation.report import Budget, Report
from ..evaluation.text import pluralize, size_text
from ..evaluation.wording import opening_lines
from ..recipe import Recipe, has_budget
from .backend import Promoted
from .data import DataSplits
from .search import SearchOutcome, judge_by_max_drop


def enforce_budget(
    report: Report, recipe: Recipe, search: SearchOutcome, measured: Measurement | None, data: DataSplits
) -> None:
    """Adds the budget's outcome to the report, and raises BudgetError if the budget is missed.

    Without a `max_drop`, it also raises if the quantized model is too far from float to be of any use.
    """
    failure = _explain_missed_budget(report, recipe, search.promoted, measured, data)
    if has_budget(recipe):
        report.budget = Budget(
            max_drop=recipe.max_drop,
            max_size=recipe.max_size,
            met=failure is None,
            raised=search.promoted,
            drop=measured.fidelity.drop if measured and recipe.max_drop is not None else None,
            limit=search.limit,
            unit=search.unit,
            candidates=search.candidates,
        )
    if failure is None and recipe.max_drop is None and measured and measured.is_nonsense:
        failure = (
            f"The quantized model is {measured.distance:.0f}% away from float ({measured.task.name}), so it was "
            "not written. Calibrate on data like the evaluation data, use more bits, or leave layers in float."
        )
    if failure:
        raise BudgetError(failure, {"fidelity": None} | report.as_json())


def refuse_serious_loss(report: Report, recipe: Recipe) -> None:
    """Keeps the keyword `quantize=` from serving a result with a serious loss, unless a `max_drop` has allowed it."""
    if report.verdict and report.verdict.loss == "serious" and recipe.max_drop is None:
        verdict = "\n".join(opening_lines(report))
        raise BudgetError(
            f"The quantized model is not served, since its loss is serious.\n{verdict}\n"
            'To accept the loss, add a "max_drop" that allows it.',
            report.as_json(),
        )


def is_too_large(report: Report, recipe: Recipe) -> bool:
    return recipe.max_size is not None and report.size.bytes > recipe.max_size


def _explain_missed_budget(
    report: Report, recipe: Recipe, promoted: Promoted, measured: Measurement | None, data: DataSplits
) -> str | None:
    size = size_text(report.size.bytes)
    if recipe.max_size is not None and is_too_large(report, recipe):
        return f"The smallest result takes {size}, over --max-size {size_text(recipe.max_size)}. Allow more."
    if recipe.max_drop is None or not measured or judge_by_max_drop(recipe.max_drop, measured).excess <= 1:
        return None
    attempt = f"The best attempt ({size}, with more bits for {pluralize(len(promoted), 'layer')})"
    if round(measured.fidelity.drop, 9) <= recipe.max_drop:
        worst = max(measured.deciding_harms[1:], key=lambda harm: harm.value / harm.serious)
        return f"{attempt} meets --max-drop, but its loss in {worst.measure} is serious. Use more bits."
    remedy = "Calibrate on more data like the evaluation data, choose a scheme with more bits, or allow more."
    if data.is_built_in:
        remedy = "That says little about your own data, so give some as --eval."
    elif "no prompts" in data.doubts:
        remedy = "Its texts have no prompt, and UIE always gets one. Give rows with `prompt` and `content` as --eval."
    return (
        f"{attempt} loses "
        f"{measured.fidelity.drop:.3g} {measured.fidelity.drop_unit} on {data.evaluation_name}, over --max-drop "
        f"{recipe.max_drop:g}. {remedy}"
    )
