"""The one sequence: open, plan, data, solve, budget, write, reload, prove."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import some_of
from ..evaluation.privacy import for_result_folder
from ..evaluation.report import Report
from ..evaluation.report_files import write_report, write_samples_page
from ..evaluation.verdict import ungraded
from ..marks import DATA_FIELDS, REPORT_FILES
from ..recipe import Recipe, for_the_record, with_chosen_options
from ..runtime.devices import choose_device, solving_on
from ..runtime.disks import scratch_folder
from ..runtime.ranks import Ranks
from ..runtime.staging import Staging
from .advice import CommandLine, advise
from .backend import Backend, Job, StoredModel, Workspace
from .budget import is_too_large, judge, spend_budget
from .data import Data, Sample, choose_data
from .hosts import Location, host_of
from .proof import prove

Opener = Callable[[StoredModel, Recipe, Path], Backend]


def _open_to_quantize(model: StoredModel, recipe: Recipe, scratch: Path) -> Backend:
    return model.open(recipe, scratch)


def quantize_to_folder(
    location: Location, recipe: Recipe, job: Job, open_model: Opener = _open_to_quantize
) -> Report | None:
    """Returns the report; on every rank but the first, nothing."""
    host = host_of(location)
    job = replace(
        job, device=choose_device(job.device, host.default_device), invocation=CommandLine(location, job.work_dir)
    )
    ranks = Ranks.join()
    writes = ranks.rank == 0
    staging = Staging(job.work_dir, job.overwrite)
    if writes and not os.path.exists(location.model):
        staging.check()  # before a long download

    with solving_on(job.device), scratch_folder() as scratch:
        stored = host.find(location)
        backend = open_model(stored, with_chosen_options(stored.own_recipe(), recipe, job.given), scratch)
        if writes:
            check_target(staging, backend)
        backend.plan()
        data = choose_data(backend.reader(), job.verify and writes)
        if not writes:
            backend.assist(data, job, ranks)
            return None
        report = publish(backend, data, job, staging, ranks)
    report.notes += report.private_notes
    samples_page = write_samples_page(staging.target, report, job.log())
    report.samples_page = str(samples_page) if samples_page else None
    return report


def check_target(staging: Staging, backend: Backend) -> None:
    staging.refuse_source(backend.source_files(), backend.owns_its_folder())
    backend.spare(staging.foreign())
    staging.check([*REPORT_FILES, *backend.output_names()])


def publish(backend: Backend[Sample], data: Data[Sample], job: Job, staging: Staging, ranks: Ranks) -> Report:
    """The result reaches the work-dir only once it has been judged."""
    with staging.publishing() as output:
        return fill_folder(backend, data, Workspace(job, staging.target, output, staging.resume, staging.root, ranks))


def fill_folder(backend: Backend[Sample], data: Data[Sample], workspace: Workspace) -> Report:
    job = workspace.job
    solution = backend.solve(data, workspace)
    promoted = spend_budget(solution, backend.recipe, data)
    solution.write(workspace.output)
    del solution  # its memory is needed for the proof

    result = backend.reload(workspace.output)
    report = result.facts()
    backend.annotate(report)
    _add_private_facts(report, backend, data)
    report.verdict = ungraded(report.stages)
    measured = None
    if backend.recipe.max_drop is not None or (job.verify and not is_too_large(report, backend.recipe)):
        measured = prove(backend, result, data, report, timed=job.verify, scratch=workspace.scratch)
    judge(report, backend.recipe, promoted, measured, data)
    report.work_dir = str(backend.path_to_load(workspace))
    stored = for_result_folder(report)
    if job.invocation:
        advise(report, job.invocation)
        advise(stored, job.invocation)
    write_report(workspace.output, stored, job.log())
    return report


def _add_private_facts(report: Report, backend: Backend, data: Data) -> None:
    """Adds what the user is told, and the result's files are not."""
    paths = for_the_record(backend.recipe)
    report.recipe = report.recipe | {
        name: paths[name] for name in DATA_FIELDS if report.recipe.get(name) and paths[name]
    }
    report.private_notes = data.private_notes + report.private_notes
    left_out = backend.files_left_out()
    if left_out:
        report.private_notes.append(f"No loader reads these, so the result does not have them: {some_of(left_out)}.")
