"""Caches the quantized folders that the keyword `quantize=` makes, keyed by float model, data and recipe."""

import json
import logging
import shutil
from pathlib import Path

from ..errors import QuantizationError
from ..evaluation.report import Report
from ..evaluation.wording import opening_lines
from ..graphs.sessions import collect_garbage_before_forks
from ..manifest import BaseManifest, read_manifest
from ..recipe import recipe_record, run_key
from ..result_files import MANIFEST_NAME, REPORT_NAME, redact_data_paths
from ..runtime import result_cache
from ..runtime.checksums import folder_checksums, manifest_checksum
from ..runtime.model_folders import read_json
from ..runtime.threads import compute_context
from .advice import Keyword
from .backend import Backend, Job
from .budget import refuse_serious_loss
from .data import Purpose
from .keyword import KEY
from .sequence import quantize_into_work_dir

_log = logging.getLogger(__name__)


def cache_key(backend: Backend) -> str:
    reader = backend.reader()
    data = [reader.identity(purpose) for purpose in (Purpose.CALIBRATION, Purpose.EVALUATION)]
    return run_key(backend.recipe, [backend.source_identity(), data])


def cached_result(backend: Backend) -> Path:
    """Returns the cached folder of the backend's quantized model, and builds it if it is missing or damaged.

    Processes that want the same folder wait on a lock while the first builds it. A folder with a serious loss stays in
    the cache, so that it is refused quickly the next time.
    """
    limit = result_cache.size_limit()
    backend.plan()
    folder = result_cache.cache_folder() / cache_key(backend)
    result_cache.mark_used(folder)
    if _is_intact(folder):
        return _serve(folder, backend, is_new=False)

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        held = result_cache.entry_lock(folder).acquire()
    except OSError as error:
        raise QuantizationError(f"Cannot write to {folder.parent}: {error}. Set PADDLE_QUANT_CACHE.") from None
    with held, compute_context():
        is_new = not _is_intact(folder)
        if is_new:
            _quantize_into_cache(backend, folder)
        result_cache.mark_used(folder)
    result_cache.trim(limit)
    return _serve(folder, backend, is_new)


def _serve(folder: Path, backend: Backend, is_new: bool) -> Path:
    """Returns a cached folder, unless its loss is serious. It repeats any verdict but "negligible"."""
    report = Report.model_validate(read_json(folder / REPORT_NAME))
    refuse_serious_loss(report, backend.recipe)
    if not is_new and report.verdict and report.verdict.loss != "negligible":
        _log.warning("\n".join([*opening_lines(report), f"The report is in {folder}."]))
    return folder


def _quantize_into_cache(backend: Backend, folder: Path) -> None:
    _log.warning("Quantizing to %s, once. The result and its report go to %s.", backend.recipe.scheme, folder)
    collect_garbage_before_forks()
    shutil.rmtree(folder, ignore_errors=True)
    request = f"{KEY}: {json.dumps(redact_data_paths(recipe_record(backend.recipe)), ensure_ascii=False)}"
    job = Job(folder, log=lambda: request, announce=_log.warning, invocation=Keyword())
    report = quantize_into_work_dir(backend, job)
    assert report
    for line in (*opening_lines(report), *report.notes):
        _log.warning(line)


def _is_intact(folder: Path) -> bool:
    """Returns whether a cached folder matches its checksums. Nobody edits the cache, so any change is damage."""
    try:
        document = read_json(folder / MANIFEST_NAME)
        stored = read_manifest(folder / MANIFEST_NAME, BaseManifest).checksums
        found = folder_checksums(folder) | {MANIFEST_NAME: manifest_checksum(document)}
    except (QuantizationError, OSError):
        return False
    stages = [folder / str(name) for name in document.get("stages", ())]
    return bool(stored) and stored.items() <= found.items() and all(map(_is_intact, stages))
