"""The steps that quantize every kind of model: plan, read data, solve, spend the budget, write, reload, evaluate.

To solve is to choose the weights' integers and scales. The budget is the user's limit on loss or size, which is met by
giving some layers more bits. The result is the quantized model, as written to its folder.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..errors import UnfinishedError, list_names
from ..evaluation.fidelity import Measurement, NothingMeasured, measure
from ..evaluation.report import Caveat, Report, Verdict
from ..evaluation.report_files import redact_report, write_report
from ..evaluation.verdict import grade, grade_by_stages
from ..recipe import recipe_record
from ..result_files import DATA_FIELDS, REPORT_FILES
from ..runtime.progress import showing_progress
from ..runtime.staging import Staging
from .advice import advise
from .backend import Backend, Job, NotComparable, ReloadedModel, Solution, Workspace
from .budget import enforce_budget, is_too_large
from .data import DataSplits, Sample, SampleReader, choose_data
from .search import SearchOutcome, promote_layers

_FEWEST_LABELS = 10  # a model may miss fewer by chance


def run_sequence(
    backend: Backend[Sample],
    job: Job,
    destination: contextlib.AbstractContextManager[Workspace],
    reader: SampleReader[Sample] | None = None,
    searched: Solution | None = None,
) -> Report | None:
    """Quantizes one model. Returns the report, or None on every rank but the first.

    Args:
        destination: Gives the folders to work in. It is entered only once the plan and the data are known to be sound.
        reader: Gives the samples, in place of the backend's own reader.
        searched: The model's solution, if its pipeline has solved it and chosen its promotions.
    """
    backend.plan()
    is_first_rank = job.ranks.rank == 0
    data = choose_data(reader or backend.reader(), job.verify and is_first_rank)
    if not is_first_rank:
        backend.solve_on_other_rank(data, job)
        return None

    with destination as workspace:
        solution = searched or backend.solve(data, workspace)
        search = SearchOutcome() if searched else promote_layers(solution, backend, data)
        result = backend.store(solution, workspace)
        del solution  # its memory is needed for the evaluation

        report = result.facts()
        backend.annotate(report)
        _add_private_facts(report, backend, data)
        report.verdict = grade_by_stages(report.stages)
        measured = None
        if backend.recipe.max_drop is not None or (job.verify and not is_too_large(report, backend.recipe)):
            measured = evaluate_result(backend, result, data, report, timed=job.verify, scratch=workspace.scratch)
        enforce_budget(report, backend.recipe, search, measured, data)
        if backend.writes_files:
            report.work_dir = str(backend.path_to_load(workspace))
            _write_report(report, workspace)
    return report


def quantize_into_work_dir(backend: Backend, job: Job) -> Report | None:
    """Runs the sequence in a hidden folder. The result is moved to the work-dir only if every step succeeds."""
    staging = Staging(job.work_dir, job.overwrite)
    if job.ranks.rank == 0:
        staging.refuse_source(backend.source_files(), backend.owns_its_folder())
        backend.avoid_files(staging.foreign_files())
        staging.check([*REPORT_FILES, *backend.output_names()])

    @contextlib.contextmanager
    def publishing() -> Iterator[Workspace]:
        with staging.publishing() as output:
            yield Workspace(job, staging.target, output, staging.resume, staging.root)

    return run_sequence(backend, job, publishing())


def _write_report(report: Report, workspace: Workspace) -> None:
    """Adds the suggested next command, and stores a copy of the report without the user's private data."""
    job = workspace.job
    stored = redact_report(report)
    if job.invocation:
        advise(report, job.invocation)
        advise(stored, job.invocation)
    write_report(workspace.output, stored, job.log())


def _add_private_facts(report: Report, backend: Backend, data: DataSplits) -> None:
    """Adds the data's paths and the notes that name the user's files, which the result's own files leave out."""
    paths = recipe_record(backend.recipe)
    report.recipe = report.recipe | {
        name: paths[name] for name in DATA_FIELDS if report.recipe.get(name) and paths[name]
    }
    report.private_notes = data.private_notes + report.private_notes
    left_out = backend.files_left_out()
    if left_out:
        report.private_notes.append(f"No loader reads these, so the result does not have them: {list_names(left_out)}.")


def evaluate_result(
    backend: Backend[Sample],
    result: ReloadedModel[Sample],
    data: DataSplits[Sample],
    report: Report,
    timed: bool = True,
    scratch: Path | None = None,
) -> Measurement | None:
    """Compares the result with the float model, and adds the figures and the verdict to the report.

    Returns the measurement, or None if there was none or it was made on random input.
    """
    try:
        if not data.evaluation:
            raise NotComparable("The result loads, but there was no data to compare it on. Give --eval.")
        reference = backend.reference(data.evaluation, scratch)
    except NotComparable as reason:
        report.runtime = result.load()
        report.notes.append(str(reason))
        return None

    # The float model runs first, so that a large float model is freed before the result is loaded.
    with contextlib.closing(reference):
        report.runtime = result.load()
        try:
            measured = measure(reference, result.answer, "Comparing with float", result.make_examples)
        except NothingMeasured as reason:
            if backend.recipe.max_drop is not None:
                raise
            measured = None
            report.notes.append(str(reason))
    del reference
    if measured:
        _add_fidelity(report, measured, data)
        report.verdict = grade_by_stages(result.stages_beside(measured.task), report.verdict)

    if timed:
        with showing_progress("Timing"):
            timing = result.time(data.evaluation)
        report.speed = timing.speed
        report.notes += timing.notes
        if report.fidelity and timing.examples:
            report.fidelity.examples = timing.examples
    return None if data.is_noise else measured


def _require_fitting_labels(measured: Measurement, data: DataSplits) -> None:
    if (measured.float_score or 0) <= measured.task.chance_score and measured.fidelity.samples >= _FEWEST_LABELS:
        raise UnfinishedError(
            f"The float model meets none of the labels in {data.source}, beyond chance. They belong to other data or "
            "to another model, or are numbered in another way. Mend them, or give the data without labels."
        )


def _add_fidelity(report: Report, measured: Measurement, data: DataSplits) -> None:
    report.fidelity = measured.fidelity
    report.fidelity.data = data.evaluation_name
    report.fidelity.redacted_data = data.redacted_name
    doubts: list[Caveat] = ["built-in data"] if data.is_built_in else list(data.doubts)
    if measured.has_poor_labels and not data.is_built_in:  # a model for another script cannot read the built-in pages
        _require_fitting_labels(measured, data)
        doubts.append("poor labels")
    verdict = grade(measured, doubts)
    report.verdict = Verdict(loss="unknown", doubts=["noise"]) if data.is_noise else verdict
    if data.is_noise and verdict.loss == "serious":
        report.notes.append("Even on random input, the result is far from float.")
