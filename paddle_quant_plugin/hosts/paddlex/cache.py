"""Results that were asked for as a model loads, kept by content and recipe."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from ... import __version__
from ...checkpoints.manifest import BaseManifest, Manifest, PipelineManifest, read_manifest
from ...errors import QuantizationError
from ...evaluation.verdict_text import opening_lines
from ...graphs.files import PADDLEX_CONFIG, GraphFiles, find_graph
from ...graphs.forking import collect_garbage_before_forks
from ...graphs.integrity import manifest_of
from ...marks import DATA_FIELDS, MANIFEST_NAME, without_data_paths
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
from ...workflows.data import Data, Purpose, choose_data
from ...workflows.quantize import publish
from ...workflows.static.samples import GraphReader, GraphSample
from ..quantize_keyword import KEY
from .pipeline import PipelineBackend
from .pipeline_config import CONFIG_NAME, Config, folder_name, names_data, plain, ready_config, stage_name, walk
from .static_model import PaddleXBackend

if TYPE_CHECKING:
    from .documents.checkpoint import DocumentCheckpoint

_log = logging.getLogger(__name__)
# These change nothing that reaches any model. A model counts by its content, wherever it lies.
_RUNNING_KEYS = ("batch_size", "score_thresh", "return_word_box", "model_dir", "engine", "engine_config", "Serving")


def cached_model(name: str, files: GraphFiles, recipe: Recipe, options: Mapping[str, Any]) -> Path:
    """The result's folder. `options` are those of the model's predictor."""
    with scratch_folder() as scratch:
        backend = PaddleXBackend(files, recipe, scratch, options)
        backend.require_name(name)
        backend.plan()
        source = [_identity(backend.files), options if backend.reader().calibrates() else None]
        return _cached(backend, source, _is_whole_model)


def cached_document(checkpoint: "DocumentCheckpoint", recipe: Recipe) -> Path:
    with scratch_folder() as scratch:
        backend = checkpoint.open(recipe, scratch)
        backend.plan()
        return _cached(backend, checkpoint.identity(), _is_whole_model)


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
        backend.plan()
        if stages.static:
            check_device()
        source = [
            _without_running_keys(config),
            {stage_name(path): _identity(files) for path, files in backend.models().items()},
            [checkpoint.identity() for checkpoint in backend.documents.values()],
            [[part.fingerprint(), _request(part)] for part in backend.parts_with_own_data.values()],
        ]
        folder = _cached(backend, source, _is_whole_pipeline)
        # It is made anew, so that it has this call's paths and settings, and not those that built the result.
        quantized = read_manifest(folder / MANIFEST_NAME, PipelineManifest).stages
        stages.keys |= {path: False for path in backend.planned_stages() if folder_name(path) not in quantized}
        ready = backend.config_with_keys()
    return ready_config(ready, folder, {name: (folder / name / "inference.onnx").is_file() for name in quantized})


def _without_running_keys(config: Config) -> Config:
    config = plain(config)
    for path, part in walk(config):
        for key in (*_RUNNING_KEYS, *[KEY] * (not path or names_data(part))):
            part.pop(key, None)
    return config


def _identity(files: GraphFiles) -> str:
    """Of every file that the model reads, or that its result has a copy of."""
    further = {name: path for name, path in files.companions.items() if name != PADDLEX_CONFIG}
    if files.is_onnx:
        require_extra("onnx")
        from ...graphs.conversion import external_files

        further |= {path.name: path for path in external_files(files.program) if path not in files.weights}
    return files.fingerprint() + "".join(f" {name} {checksum(path)}" for name, path in further.items())


def _request(backend: Backend[GraphSample]) -> list[object]:
    """Returns the recipe, with the content of its data in place of the paths."""
    reader = backend.reader()
    assert isinstance(reader, GraphReader)
    data = [reader.identity(purpose) for purpose in (Purpose.CALIBRATION, Purpose.EVALUATION)]
    return [for_the_record(backend.recipe) | dict.fromkeys(DATA_FIELDS), data]


def _cached(backend: Backend[GraphSample], source: object, is_whole: Callable[[Path], bool]) -> Path:
    """Processes that want the same result wait for the first to build it."""
    limit = result_cache.size_limit()
    identity = json.dumps([__version__, source, _request(backend)], sort_keys=True, default=repr)
    folder = result_cache.cache_folder() / xxhash.xxh3_128(identity.encode()).hexdigest()
    result_cache.mark_used(folder)
    if is_whole(folder):
        return folder
    data = choose_data(backend.reader(), verify=True)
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
    collect_garbage_before_forks()
    shutil.rmtree(folder, ignore_errors=True)
    request = f"{KEY}: {json.dumps(without_data_paths(for_the_record(backend.recipe)), ensure_ascii=False)}"
    job = Job(folder, log=lambda: request, announce=_log.warning, invocation=Keyword())
    report = publish(backend, data, job, Staging(folder, overwrite=False), Ranks())
    for line in (*opening_lines(report), *report.notes):
        _log.warning(line)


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
