"""Results that were asked for as a model loads, kept by content and recipe."""

import contextlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock
import xxhash

from ... import __version__
from ...checkpoints.documents import read_json
from ...checkpoints.staging import Staging
from ...errors import QuantizationError
from ...graphs.files import GraphFiles, find_graph
from ...recipe import Recipe, for_the_record
from ..resources import computing
from ..results import REPORT_NAME
from . import commands, job, report
from .data import Data
from .source import Source

_log = logging.getLogger(__name__)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paddle-quant")
    return Path(os.environ.get("PADDLE_QUANT_CACHE") or usual).expanduser().absolute()


def is_whole(folder: Path) -> bool:
    with contextlib.suppress(QuantizationError, OSError):
        return bool(files := find_graph(folder)) and report.manifest_of(files).fingerprint == files.fingerprint()  # type: ignore[arg-type, union-attr]
    return False


def cached(
    facts: object, recipe: Recipe, data: Data, build: Callable[[Staging], object], whole: Callable[[Path], bool]
) -> Path:
    """Processes that want the same result wait for the first to build it."""
    record = for_the_record(recipe) | {"calib": None, "eval": None}
    identity = json.dumps([__version__, facts, record, data.digests()], sort_keys=True, default=repr)
    folder = cache_folder() / xxhash.xxh3_128(identity.encode()).hexdigest()
    if not whole(folder):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(f"{folder}.lock").acquire()
        except OSError as error:
            raise QuantizationError(f"Cannot write to {folder.parent}: {error}. Set PADDLE_QUANT_CACHE.") from None
        with held, computing():
            if not whole(folder):
                _log.warning("Quantizing to %s, once. The result and its report go to %s.", recipe.scheme, folder)
                shutil.rmtree(folder, ignore_errors=True)
                build(Staging(folder, overwrite=False))
                for note in read_json(folder / REPORT_NAME)["notes"]:
                    _log.warning(note)
    return folder


def cached_model(files: GraphFiles, recipe: Recipe, options: Mapping[str, Any]) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        source = Source(files, Path(scratch), options)
        data, log = job.data_for(source, recipe, True), f"quantize: {json.dumps(for_the_record(recipe))}\n"
        facts = [files.fingerprint(), options if data.calibration else None]
        return cached(
            facts,
            recipe,
            data,
            lambda staging: commands.write(source, recipe, data, staging, True, log.strip),
            is_whole,
        )
