"""Results that were asked for as a model loads, kept by content and recipe."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
import yaml

from ... import __version__
from ...checkpoints.manifest import BaseManifest, Manifest, PipelineManifest, read_manifest
from ...errors import QuantizationError
from ...evaluation.verdict_text import opening_lines
from ...graphs.files import PADDLEX_CONFIG, GraphFiles, find_graph
from ...graphs.integrity import manifest_of
from ...marks import MANIFEST_NAME
from ...recipe import Recipe, for_the_record
from ...runtime import result_cache
from ...runtime.checksums import checksum, checksums_of, manifest_checksum
from ...runtime.disks import scratch_folder
from ...runtime.documents import read_json
from ...runtime.extras import require_extra
from ...runtime.ranks import Ranks
from ...runtime.staging import Staging
from ...runtime.threads import computing
from ...workflows.advice import Keyword
from ...workflows.backend import Backend, Job
from ...workflows.data import Data, choose_data
from ...workflows.quantize import publish
from ...workflows.static.samples import GraphSample
from .images import SKIPPED
from .pipeline import PipelineBackend
from .pipeline_config import CONFIG_NAME, KEY, Config, plain, walk
from .static_model import PaddleXBackend

if TYPE_CHECKING:
    from .documents.checkpoint import DocumentCheckpoint

_log = logging.getLogger(__name__)
_RUNNING_KEYS = ("batch_size", "score_thresh", "return_word_box")  # they do not change what reaches any model


def cached_model(name: str, files: GraphFiles, recipe: Recipe, options: Mapping[str, Any]) -> Path:
    """The result's folder. `options` are those of the model's predictor."""
    with scratch_folder() as scratch:
        backend = PaddleXBackend(files, recipe, scratch, options)
        backend.require_name(name)
        data = _planned_data(backend)
        source = [_identity(files), options if data.calibration else None]
        return _cached(backend, data, source, _is_whole_model)


def cached_document(checkpoint: "DocumentCheckpoint", recipe: Recipe) -> Path:
    with scratch_folder() as scratch:
        backend = checkpoint.open(recipe, scratch)
        return _cached(backend, _planned_data(backend), checkpoint.identity(), _is_whole_model)


def cached_pipeline(config: Config, recipe: Recipe, check_device: Callable[[], None]) -> Config:
    """The ready config. `check_device` is called if any static model is to be quantized."""
    with scratch_folder() as scratch:
        backend = PipelineBackend(config, recipe, scratch)
        stages = backend.stages
        needs_pages = stages.documents and (recipe.calib is not None or recipe.eval is not None)
        if stages.has_dynamic_stage and not (stages.static or needs_pages):
            # A document model then has the result that `create_model` would give it.
            stages.keys |= dict.fromkeys(stages.documents, recipe.model_dump(mode="json"))
            for note in stages.notes:
                _log.warning(note)
            return backend.config_with_keys()
        data = _planned_data(backend)
        if stages.static:
            check_device()
        fingerprints = [_identity(files) for files in stages.static.values()]
        fingerprints += [checkpoint.identity() for checkpoint in backend.documents.values()]
        folders = [result_cache.cache_folder(), *backend.folders_of_other_stages()]  # the ready config has whole paths
        source = [_without_running_keys(config) | {KEY: None}, fingerprints, *map(str, folders)]
        folder = _cached(backend, data, source, _is_whole_pipeline)
    return _with_running_keys(yaml.safe_load((folder / CONFIG_NAME).read_text("utf-8")), config)


def _without_running_keys(config: Config) -> Config:
    """A pipeline's engine only decides which files are its source, and those count by their content."""
    config = plain(config)
    config.pop("engine", None)
    for _, part in walk(config):
        for key in _RUNNING_KEYS:
            part.pop(key, None)
    return config


def _with_running_keys(ready: Config, config: Config) -> Config:
    """Those of `config`, in place of those that the result was first made with."""
    given = dict(walk(config))
    for path, part in walk(ready):
        is_whole_pipeline = not path
        keys = (*_RUNNING_KEYS, "engine") if is_whole_pipeline else _RUNNING_KEYS
        for key in keys:
            part.pop(key, None)
            if key in given[path]:
                part[key] = given[path][key]
    return ready


def _identity(files: GraphFiles) -> str:
    """Of every file that the model reads, or that its result has a copy of."""
    further = [path for path in files.companions if path.name != PADDLEX_CONFIG]
    if files.is_onnx:
        require_extra("onnx")
        from ...graphs.conversion import external_files

        further += [path for path in external_files(files.program) if path not in files.weights]
    return files.fingerprint() + "".join(f" {path.name} {checksum(path)}" for path in further)


def _planned_data(backend: Backend[GraphSample]) -> Data[GraphSample]:
    backend.plan()
    return choose_data(backend.reader(), verify=True)


def _key(source: object, recipe: Recipe, data: Data[GraphSample]) -> str:
    record = for_the_record(recipe) | {"calib": None, "eval": None}
    samples = [[(sample.key, sample.label) for sample in part] for part in (data.calibration, data.evaluation)]
    identity = json.dumps([__version__, source, record, samples], sort_keys=True, default=repr)
    return xxhash.xxh3_128(identity.encode()).hexdigest()


def _cached(
    backend: Backend[GraphSample], data: Data[GraphSample], source: object, is_whole: Callable[[Path], bool]
) -> Path:
    """Processes that want the same result wait for the first to build it."""
    limit = result_cache.size_limit()
    folder = result_cache.cache_folder() / _key(source, backend.recipe, data)
    result_cache.mark_used(folder)
    if is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        held = result_cache.lock_of(folder).acquire()
    except OSError as error:
        raise QuantizationError(f"Cannot write to {folder.parent}: {error}. Set PADDLE_QUANT_CACHE.") from None
    with held, computing():
        if not is_whole(folder):
            _build(backend, data, folder)
        result_cache.mark_used(folder)
    result_cache.trim(limit)
    return folder


def _build(backend: Backend[GraphSample], data: Data[GraphSample], folder: Path) -> None:
    _log.warning("Quantizing to %s, once. The result and its report go to %s.", backend.recipe.scheme, folder)
    shutil.rmtree(folder, ignore_errors=True)
    request = f"{KEY}: {json.dumps(for_the_record(backend.recipe), ensure_ascii=False)}"
    job = Job(folder, log=lambda: request, announce=_log.warning, invocation=Keyword())
    report = publish(backend, data, job, Staging(folder, overwrite=False), Ranks())
    for line in opening_lines(report):
        _log.warning(line)
    for note in report.notes:
        if not note.startswith(SKIPPED):  # the reader has logged those
            _log.warning(note)


def _is_whole_model(folder: Path) -> bool:
    try:
        files = find_graph(folder)
        if files is None:
            manifest = read_manifest(folder / MANIFEST_NAME, Manifest)
            return bool(manifest.checksums) and _has_checksums(folder, manifest)
        graph = manifest_of(files)
        return _has_checksums(folder, graph) if graph.checksums else graph.fingerprint == files.fingerprint()
    except (QuantizationError, OSError):
        return False


def _has_checksums(folder: Path, manifest: BaseManifest) -> bool:
    """Nobody edits the cache, so any change is damage."""
    found = checksums_of(folder) | {MANIFEST_NAME: manifest_checksum(read_json(folder / MANIFEST_NAME))}
    return manifest.checksums.items() <= found.items()


def _is_whole_pipeline(folder: Path) -> bool:
    try:
        manifest = read_manifest(folder / MANIFEST_NAME, PipelineManifest)
    except QuantizationError:
        return False
    has_config = (folder / CONFIG_NAME).is_file() and _has_checksums(folder, manifest)
    return has_config and all(_is_whole_model(folder / name) for name in manifest.stages)
