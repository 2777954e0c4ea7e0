"""Measures a written result against the float model."""

import contextlib
from pathlib import Path

from ..evaluation.fidelity import Measurement, NothingMeasured, measure
from ..evaluation.report import Report, Verdict
from ..evaluation.verdict import grade
from ..runtime.progress import working
from .backend import Backend, NotComparable, Result
from .data import Data, Sample


def prove(
    backend: Backend[Sample],
    result: Result[Sample],
    data: Data[Sample],
    report: Report,
    timed: bool = True,
    scratch: Path | None = None,
) -> Measurement | None:
    """Adds the figures and the verdict to the report. Returns the measurement, if it is one to judge the result by."""
    try:
        if not data.evaluation:
            raise NotComparable("The result loads, but there was no data to compare it on. Give --eval.")
        reference = backend.reference(data.evaluation, scratch)
    except NotComparable as reason:
        report.runtime = result.load()
        report.notes.append(str(reason))
        return None

    # The float model runs first, so that a large one is gone by the time that the result is in memory.
    with contextlib.closing(reference):
        report.runtime = result.load()
        try:
            measured = measure(reference, result.answer, "Comparing with float", result.in_words)
        except NothingMeasured as reason:
            if backend.recipe.max_drop is not None:
                raise
            measured = None
            report.notes.append(str(reason))
    del reference
    if measured:
        _add_fidelity(report, measured, data)

    if timed:
        with working("Timing"):
            timing = result.time(data.evaluation)
        report.speed = timing.speed
        report.notes += timing.notes
        if report.fidelity and timing.examples:
            report.fidelity.examples = timing.examples
    return None if data.is_noise else measured


def _add_fidelity(report: Report, measured: Measurement, data: Data) -> None:
    report.fidelity = measured.fidelity.model_copy(update={"data": data.judged_on, "stored_data": data.stored_name})
    verdict = grade(measured, ["built-in data"] if data.is_built_in else data.doubts)
    report.verdict = Verdict(loss="unknown", doubts=["noise"]) if data.is_noise else verdict
    if data.is_noise and verdict.loss == "serious":
        report.notes.append("Even on random input, the result is far from float.")
