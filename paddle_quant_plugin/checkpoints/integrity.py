"""Verifies a quantized folder's files against the checksums in its manifest."""

import json
import logging
from collections.abc import Collection
from pathlib import Path

from ..errors import QuantizationError
from ..manifest import BaseManifest, Manifest
from ..result_files import MANIFEST_NAME
from ..runtime.checksums import checksum, manifest_checksum
from ..runtime.model_folders import read_json

_log = logging.getLogger(__name__)

_REMEDY = "Copy or download the result again, or quantize the model again."


def verify(folder: Path, manifest: BaseManifest, weights: Collection[Path], others: Collection[Path]) -> None:
    """Compares a quantized folder's files with the checksums in its manifest. A manifest without checksums passes.

    Args:
        folder: The folder that holds the manifest.
        manifest: The manifest, as it was read from there.
        weights: The files that hold the model. A change in any of them is an error.
        others: The tokenizer and config files. Users edit such files on purpose, so a change is a warning.
    """
    written = manifest.checksums
    if not written:
        return
    manifest_path = folder / MANIFEST_NAME
    if manifest_checksum(read_json(manifest_path)) != written.get(MANIFEST_NAME):
        raise QuantizationError(f"{manifest_path} is damaged or was edited: its checksum does not match. {_REMEDY}")

    for path in weights:
        if path.name not in written:
            raise QuantizationError(
                f"{path} is no part of the quantized model that {manifest_path} describes. "
                "Keep each model in a folder of its own."
            )
        if checksum(path) != written[path.name]:
            raise QuantizationError(f"{path} is damaged or was replaced: its checksum does not match. {_REMEDY}")

    for path in others:
        name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name
        if name in written and checksum(path) != written[name]:
            _log.warning("%s has changed since the model was quantized. Unless you changed it, it is damaged.", path)


def require_same_settings(path: Path, config: dict[str, object], manifest: Manifest) -> None:
    """Refuses the config from `path` if it differs in a setting that the model was quantized with."""
    for name, value in manifest.settings.items():
        if config.get(name) != value:
            raise QuantizationError(
                f"{path} is damaged or was edited: the model was quantized with {name} set to {json.dumps(value)}. "
                "Restore the file. To change a setting on purpose, give it to from_pretrained."
            )
