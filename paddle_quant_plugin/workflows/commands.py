"""What the commands `quantize`, `eval`, `inspect` and `generate` do with a model that the user names.

A result is the folder of a quantized model, and its source is the float model that it was made from.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ..errors import QuantizationError
from ..evaluation.report import ExportReport, Report
from ..evaluation.report_files import write_samples_page
from ..evaluation.verdict import grade_by_stages
from ..manifest import BaseManifest, read_manifest
from ..plugin_api import Location
from ..recipe import Recipe, override_recipe, recipe_record
from ..runtime.devices import choose_device, default_device, solving_on
from ..runtime.ranks import Ranks
from ..runtime.staging import Staging, scratch_folder
from .advice import CommandLine, advise
from .backend import Backend, Job, StoredModel
from .data import OVERLAP_NOTE, choose_data
from .dynamic.chat import ChatRequest, Generated, chat
from .export import default_export_folder, export_to_folder
from .lookup import find_checkpoint, find_model
from .sequence import evaluate_result, quantize_into_work_dir

Opener = Callable[[StoredModel, Recipe, Path], Backend]

_FLOAT_PIPELINE = "YOUR_PIPELINE.yaml"  # a result does not know the config that it was made from
_EVALUATION_OPTIONS = ("eval", "eval_samples", "eval_seqlen", "text_column", "label_column", "encoding")


def quantize_to_folder(location: Location, recipe: Recipe, job: Job, open_model: Opener | None = None) -> Report | None:
    """Quantizes a model into the job's work-dir. Returns the report, or None on every rank but the first.

    Args:
        open_model: Makes the backend, in place of the model's own `open`.
    """
    invocation = CommandLine(location, job.work_dir)
    job = replace(job, device=choose_device(job.device), invocation=invocation, ranks=Ranks.join())
    staging = Staging(job.work_dir, job.overwrite)
    if job.ranks.rank == 0 and not os.path.exists(location.model):
        staging.check()  # before a long download
    if job.ranks.rank == 0 and recipe.export_to:
        Staging(default_export_folder(job.work_dir, recipe.export_to), job.overwrite).check()
    with solving_on(job.device), scratch_folder() as scratch:
        stored = find_model(location)
        recipe = override_recipe(stored.own_recipe(), recipe, job.given)
        backend = open_model(stored, recipe, scratch) if open_model else stored.open(recipe, scratch)
        report = quantize_into_work_dir(backend, job)
    if report:
        report.notes += report.private_notes
        report.samples_page = write_samples_page(staging.target, report, job.log())
    if report and recipe.export_to:
        report.export = _export_result(job, recipe, recipe.export_to)
    return report


def _export_result(job: Job, recipe: Recipe, format: str) -> ExportReport:
    """Exports the result that has just been written, and checks that on the same evaluation data."""
    data = Recipe(**{name: getattr(recipe, name) for name in ("eval", "text_column", "encoding")})
    target = default_export_folder(job.work_dir, format)
    try:
        return export_to_folder(Location(str(job.work_dir)), target, job.overwrite, format, recipe=data)
    except QuantizationError as error:
        raise QuantizationError(f"{job.work_dir} was written, but not its export. {error}") from None


def evaluate(
    location: Location, float_model: str | None, recipe: Recipe, device: str = "auto", adapter: str | None = None
) -> Report:
    """Compares a stored result with its float model.

    `float_model` and `adapter` name that model and its LoRA adapter, in case they have moved since the quantization.
    """
    with solving_on(choose_device(device)), scratch_folder() as scratch:
        stored = find_model(location)
        folder = stored.manifest_path().parent
        source, backend = _open_source(stored, float_model, adapter, recipe, scratch)
        data = choose_data(backend.reader(folder), verify=True, calibrate=False)
        result = backend.reopen(folder, data)
        report = result.facts()
        # The stored note on overlap was about the data of the evaluation at quantization time.
        report.notes = [note for note in report.notes if not note.endswith(OVERLAP_NOTE)]
        report.notes += data.notes + data.private_notes
        report.verdict = grade_by_stages(report.stages)
        evaluate_result(backend, result, data, report)

    eval_options = {name: value for name, value in recipe_record(recipe).items() if name in _EVALUATION_OPTIONS}
    advise(report, CommandLine(source, Path(location.model), eval_options))
    return report


def _open_source(
    stored: StoredModel, float_model: str | None, adapter: str | None, recipe: Recipe, scratch: Path
) -> tuple[Location, Backend]:
    """Finds and opens the float model of a result, and refuses a model that the result was not made from."""
    source = read_manifest(stored.manifest_path(), BaseManifest).source
    try:
        if backend := stored.open_source(float_model, recipe, scratch):
            return Location(float_model or _FLOAT_PIPELINE), backend
    except QuantizationError as error:
        raise _missing_source_error("--reference", error) from None
    adapter = adapter or source.get("adapter") or None
    if float_model:
        location = Location(float_model, adapter=adapter)
    elif source.get("name"):
        name = str(source.get("weights") or source["name"])
        location = Location(name, source.get("subfolder") or "", source.get("hub") or "auto", adapter)
    else:
        raise QuantizationError(f"{stored.name} does not say where its float model is. Name it with --reference.")

    flags = "--reference, and its adapter with --adapter" if adapter else "--reference"
    try:
        backend = find_model(location).open(recipe, scratch)
    except QuantizationError as error:
        raise _missing_source_error(flags, error) from None
    if backend.fingerprint() != source.get("fingerprint"):
        found = f"{location.model} with {adapter}" if adapter else location.model
        raise QuantizationError(
            f"{found} is not the model that {stored.name} was made from. Name that one with {flags}."
        )
    return location, backend


def _missing_source_error(flags: str, error: QuantizationError) -> QuantizationError:
    return QuantizationError(
        f"Cannot open the float model (name it with {flags}): {error} To time the result alone, give --speed-only."
    )


def inspect_result(location: Location, timed_on: Recipe | None = None) -> Report:
    """Describes a stored result. Given a recipe with the data to time it on, it adds the result's own speed."""
    with default_device("cpu"):
        stored = find_model(location)
        report = stored.inspect()
        if timed_on:
            report.speed = stored.time_alone(timed_on)
        return report


def generate_text(
    location: Location, request: ChatRequest, device: str, write: Callable[[str], object]
) -> Iterator[Generated]:
    """Yields the model's reply to each prompt of the request. `write` gets the text as it is generated."""
    with default_device(choose_device(device)):
        yield from chat(find_checkpoint(location, ", which generates no text."), request, write)
