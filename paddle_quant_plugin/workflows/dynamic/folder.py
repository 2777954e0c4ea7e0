"""Writes the folder of a quantized dynamic model."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from ...checkpoints.encoding import Tensors
from ...checkpoints.shards import SHARD_BYTES, write_weights
from ...manifest import Manifest
from ...runtime.model_folders import copy_files
from .adapter import Adapter


def write_folder(
    folder: Path,
    adapter: Adapter,
    manifest: Manifest,
    tensors: Iterable[Tensors],
    companions: Mapping[str, Path],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    write_weights(folder, tensors, shard_bytes, plain_first=adapter.needs_plain_weights_name)
    copy_files(companions, folder)
    settings = adapter.write_config(folder)
    manifest.model_copy(update={"settings": settings}).write(folder)
