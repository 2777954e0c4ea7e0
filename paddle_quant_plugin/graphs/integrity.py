"""Checks a static-graph model's files: that a quantized folder is undamaged, and that no graph reads outside files."""

import logging
from pathlib import Path

from ..checkpoints.integrity import verify
from ..errors import QuantizationError
from ..manifest import GraphManifest, read_manifest
from ..result_files import MANIFEST_NAME
from ..runtime.checksums import checksum
from ..runtime.extras import first_missing_module, require_extra
from .files import PADDLEX_CONFIG, GraphFiles
from .storage import parse_program

_log = logging.getLogger(__name__)


def manifest_path(files: GraphFiles) -> Path:
    """Returns the path of a quantized model's manifest, and refuses a folder that we did not quantize."""
    if not files.is_quantized:
        raise QuantizationError(f"{files.folder} has no {MANIFEST_NAME} of ours. Give the work-dir of `quantize`.")
    return files.folder / MANIFEST_NAME


def read_graph_manifest(files: GraphFiles) -> GraphManifest:
    return read_manifest(manifest_path(files), GraphManifest)


def _external_files(files: GraphFiles) -> list[Path]:
    require_extra("onnx")
    from .conversion import find_external_files

    return find_external_files(files.program)


def require_self_contained(files: GraphFiles) -> None:
    """Refuses a graph that would read or write files outside the model's folder when it is loaded or run."""
    if files.format != "onnx":
        parse_program(files)
    elif not first_missing_module("onnx"):  # without the extra `onnx`, nothing can load the graph
        _external_files(files)


def verify_graph(files: GraphFiles) -> None:
    """Checks a quantized model's files against its manifest."""
    manifest = read_graph_manifest(files)
    if files.format != "onnx" and not files.parameters:
        raise QuantizationError(f"{files.program} has lost its parameters file. Copy or download the result again.")
    verify(files.folder, manifest, {files.program, *files.weights}, files.companions.values())
    if not manifest.checksums and manifest.fingerprint != files.fingerprint():
        # The fingerprint also covers inference.yml, which users edit, so it cannot tell damage from a change.
        _log.warning("%s has changed since it was quantized. Unless you changed it, it is damaged.", files.folder)


def digest_graph_files(files: GraphFiles) -> str:
    """Digests every file that the model reads, or that is copied into its quantized folder."""
    further = {name: path for name, path in files.companions.items() if name != PADDLEX_CONFIG}
    if files.format == "onnx":
        further |= {path.name: path for path in _external_files(files) if path not in files.weights}
    return files.fingerprint() + "".join(f" {name} {checksum(path)}" for name, path in further.items())
