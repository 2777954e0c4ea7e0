"""Writes the folder of a quantized dynamic model."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...checkpoints.encoding import Tensors
from ...checkpoints.manifest import Manifest
from ...checkpoints.shards import SHARD_BYTES, write_weights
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
    for name, path in companions.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    settings = adapter.write_config(folder)
    manifest.model_copy(update={"settings": settings}).write(folder)
