"""The verb `eval`: the end of the sequence again, for a result that exists."""

from dataclasses import replace
from pathlib import Path

from ..checkpoints.manifest import BaseManifest, read_manifest
from ..errors import QuantizationError
from ..evaluation.report import Report
from ..evaluation.verdict import ungraded
from ..recipe import Recipe, for_the_record
from ..runtime.devices import choose_device, solving_on
from ..runtime.disks import scratch_folder
from .advice import CommandLine, advise
from .backend import Backend, StoredModel
from .data import OVERLAP_NOTE, choose_data
from .hosts import Location, find_model, host_of
from .proof import prove

_CHECK_OPTIONS = ("eval", "eval_samples", "eval_seqlen", "text_column", "label_column", "encoding")


def evaluate(
    location: Location, float_model: str | None, recipe: Recipe, device: str = "auto", adapter: str | None = None
) -> Report:
    """`float_model` and `adapter` name the source, if it is no longer where the result says."""
    host = host_of(location)
    with solving_on(choose_device(device, host.default_device)), scratch_folder() as scratch:
        stored = host.find(location)
        folder = stored.manifest_path().parent
        source = _locate_source(stored, float_model, adapter)
        backend = _open_source(stored, source, recipe, scratch)
        data = choose_data(backend.reader(folder), verify=True, calibrate=False)
        result = backend.reload(folder)
        report = result.facts()
        # That one was about the first check's data.
        report.notes = [note for note in report.notes if not note.endswith(OVERLAP_NOTE)]
        report.notes += data.notes + data.private_notes
        report.verdict = ungraded(report.stages)
        prove(backend, result, data, report)

    checking = {name: value for name, value in for_the_record(recipe).items() if name in _CHECK_OPTIONS}
    advise(report, CommandLine(source, Path(location.model), checking))
    return report


def _locate_source(stored: StoredModel, float_model: str | None, adapter: str | None) -> Location:
    source = read_manifest(stored.manifest_path(), BaseManifest).source
    if float_model:
        location = Location(float_model)
    elif source.get("name"):
        name = str(source.get("weights") or source["name"])
        location = Location(name, source.get("subfolder") or "", source.get("hub") or "auto")
    else:
        raise QuantizationError(f"{stored.name} does not say where its float model is. Name it with --reference.")

    if adapter or source.get("adapter"):
        location = replace(location, adapter=adapter or source["adapter"])
    return location


def _open_source(stored: StoredModel, location: Location, recipe: Recipe, scratch: Path) -> Backend:
    flags = "--reference, and its adapter with --adapter" if location.adapter else "--reference"
    try:
        backend = find_model(location).open(recipe, scratch)
    except QuantizationError as error:
        raise QuantizationError(f"Cannot open the float model (name it with {flags}): {error}") from None
    if backend.fingerprint() != read_manifest(stored.manifest_path(), BaseManifest).source.get("fingerprint"):
        found = f"{location.model} with {location.adapter}" if location.adapter else location.model
        raise QuantizationError(
            f"{found} is not the model that {stored.name} was made from. Name that one with {flags}."
        )
    return backend
