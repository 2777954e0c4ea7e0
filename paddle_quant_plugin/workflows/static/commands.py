"""The verbs, for static models."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...checkpoints.staging import Staging
from ...errors import QuantizationError
from ...graphs.files import GraphFiles, find_graph
from ...recipe import Recipe
from ..results import REPORT_FILES, write_report
from . import job, report
from .data import Data, choose, made_up
from .source import Source


def official_folder(name: str) -> Path:
    from paddlex.inference.utils.official_models import official_models

    try:
        return Path(official_models.get_model_path(name, model_formats=("paddle",)))
    except Exception as error:  # the host raises plain exceptions
        raise QuantizationError(f"PaddleX cannot download {name}: {error} Give the model's folder instead.") from None


def write(
    source: Source, recipe: Recipe, data: Data, staging: Staging, verify: bool, log: Callable[[], str]
) -> dict[str, Any]:
    with staging.opened():
        result = job.run(source, recipe, data, staging.output, verify)
        write_report(staging.output, result | {"work_dir": str(staging.target)}, log())
        staging.publish()
    return result


def quantize_to_folder(
    files: GraphFiles, recipe: Recipe, work_dir: Path, overwrite: bool, verify: bool, log: Callable[[], str]
) -> dict[str, Any]:
    staging = Staging(work_dir, overwrite)
    staging.refuse_source([files.program])
    staging.check([*REPORT_FILES, *(path.name for path in files.companions)])
    with tempfile.TemporaryDirectory() as scratch:
        source = Source(files, Path(scratch))
        result = write(source, recipe, job.data_for(source, recipe, verify), staging, verify, log)
    return result | {"work_dir": str(work_dir)}


def evaluate(files: GraphFiles, float_model: str | None, recipe: Recipe) -> dict[str, Any]:
    manifest = report.manifest_of(files)
    name = float_model or os.fspath(manifest.source.get("name") or "")
    origin = find_graph(Path(name)) if name else None
    if not origin or origin.fingerprint() != manifest.source.get("fingerprint"):
        raise QuantizationError(
            f"{name or 'The source'} is not the model that {files.folder} was made from. "
            "Name that one with --reference."
        )
    with tempfile.TemporaryDirectory() as scratch:
        source, result = Source(origin, Path(scratch)), report.facts(files, manifest, origin)
        task = source.task(recipe)
        data = made_up(source.inputs, recipe.seed) if recipe.eval is None else choose(recipe, source.inputs, True)
        result["notes"] += data.notes
        report.prove(files, source, task, data, result)
    return result


def inspect(files: GraphFiles) -> dict[str, Any]:
    manifest = report.manifest_of(files)
    return report.facts(files, manifest) | {"format_version": manifest.format_version}
