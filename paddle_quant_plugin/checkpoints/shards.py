"""Writes tensors as safetensors files of bounded size."""

from collections.abc import Iterable
from pathlib import Path

from safetensors.numpy import save_file

from ..marks import WEIGHTS_FORMAT
from ..runtime.documents import write_json
from ..runtime.staging import flush_to_disk
from .encoding import Tensors

SHARD_BYTES = 500_000_000
WEIGHTS_NAME = "model.safetensors"
_INDEX_NAME = f"{WEIGHTS_NAME}.index.json"


def write_weights(
    folder: Path,
    groups: Iterable[Tensors],
    shard_bytes: int = SHARD_BYTES,
    framework: str = WEIGHTS_FORMAT,
    plain_first: bool = False,
) -> None:
    """The tensors of one group stay in one file. Only one shard is in memory at a time.

    With `plain_first`, the first of several shards has the name that a lone file has.
    """
    shards: dict[Path, list[str]] = {}
    pending: Tensors = {}
    pending_bytes = 0
    total_bytes = 0

    def flush() -> None:
        path = folder / f"{len(shards)}.part"
        save_file(pending, path, {"format": framework})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for its owner alone
        shards[path] = list(pending)
        pending.clear()

    for group in groups:
        group_bytes = sum(tensor.nbytes for tensor in group.values())
        if pending and pending_bytes + group_bytes > shard_bytes:
            flush()
            pending_bytes = 0
        pending |= group
        pending_bytes += group_bytes
        total_bytes += group_bytes
    flush()
    _name_shards(folder, shards, total_bytes, plain_first)


def _name_shards(folder: Path, shards: dict[Path, list[str]], total_bytes: int, plain_first: bool) -> None:
    if len(shards) == 1:
        next(iter(shards)).rename(folder / WEIGHTS_NAME)
        return
    weight_map: dict[str, str] = {}
    for number, (path, tensor_names) in enumerate(shards.items(), 1):
        numbered = f"model-{number:05}-of-{len(shards):05}.safetensors"
        file_name = WEIGHTS_NAME if plain_first and number == 1 else numbered
        path.rename(folder / file_name)
        weight_map |= dict.fromkeys(tensor_names, file_name)
    write_json(folder / _INDEX_NAME, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def save_atomically(tensors: Tensors, path: Path, metadata: dict[str, str]) -> None:
    """After a crash, the file is whole or absent."""
    unfinished = path.with_suffix(".tmp")
    save_file(tensors, unfinished, metadata)
    flush_to_disk(unfinished)
    unfinished.replace(path)
