"""Opens weight files in safetensors, Paddle's or PyTorch's format, and writes them as safetensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..errors import QuantizationError
from ..result_files import WEIGHTS_FORMAT
from ..runtime.model_folders import write_json
from ..runtime.staging import flush_to_disk
from .encoding import Tensors
from .lazy_tensors import BFLOAT16, LazyTensor
from .pickles import ForbiddenGlobal, open_pdparams, open_torch

SUFFIXES = (".safetensors", ".pdparams", ".bin", ".pt", ".pth")
_PIECE_VALUES = 1 << 22

SHARD_BYTES = 500_000_000
WEIGHTS_NAME = "model.safetensors"
_INDEX_NAME = f"{WEIGHTS_NAME}.index.json"


@dataclass
class Weights:
    """The tensors of some files. `framework` is the library that the files say wrote them, such as "pt" for PyTorch."""

    tensors: dict[str, LazyTensor]
    framework: str | None = None


def _read_rows(path: Path, name: str, rows: slice | None) -> np.ndarray:
    # Opened each time: the pages of a mapping that stayed open would count as this process's memory.
    with safe_open(path, "np") as file:
        tensor = file.get_tensor(name) if rows is None else file.get_slice(name)[rows]
    return tensor.view(BFLOAT16) if tensor.dtype == np.uint16 else tensor  # as Paddle saves bfloat16


def _read_safetensor(path: Path, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Reads one tensor. A large tensor is read in pieces, or its mapped pages would double its memory."""
    if math.prod(shape) <= _PIECE_VALUES:
        return _read_rows(path, name, None)
    tensor = np.empty(shape, _read_rows(path, name, slice(1)).dtype)
    step = max(1, _PIECE_VALUES // math.prod(shape[1:]))
    for start in range(0, len(tensor), step):
        rows = slice(start, min(start + step, len(tensor)))
        tensor[rows] = _read_rows(path, name, rows)
    return tensor


def _open_file(path: Path) -> Weights:
    if path.suffix == ".pdparams":
        return Weights(open_pdparams(path), framework="pd")
    if path.suffix != ".safetensors":
        return Weights(open_torch(path), framework="pt")
    with safe_open(path, "np") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        metadata = file.metadata() or {}
    tensors = {name: LazyTensor(shape, partial(_read_safetensor, path, name, shape)) for name, shape in shapes.items()}
    return Weights(tensors, framework=metadata.get("format"))


def open_weights(paths: Iterable[Path]) -> Weights:
    """Returns the tensors of all these shards, of which only the shapes are read so far."""
    weights = Weights({})
    for path in paths:
        try:
            shard = _open_file(path)
        except ForbiddenGlobal as error:
            raise QuantizationError(
                f"{path} asks to run {error}, and a checkpoint may hold only tensors. "
                "If you trust it, save its state dict as safetensors."
            ) from None
        except Exception as error:  # a damaged pickle can raise nearly anything
            cause = str(error) or type(error).__name__
            raise QuantizationError(f"{path} is truncated or damaged ({cause}). Download or copy it again.") from None
        weights.tensors |= shard.tensors
        weights.framework = weights.framework or shard.framework
    return weights


def write_weights(
    folder: Path,
    groups: Iterable[Tensors],
    shard_bytes: int = SHARD_BYTES,
    framework: str = WEIGHTS_FORMAT,
    plain_first: bool = False,
) -> None:
    """Writes tensors as shards of safetensors, one shard in memory at a time. Each group stays in one file.

    If `plain_first` is set, the first of several shards is named model.safetensors, since PaddleX recognizes a model's
    folder by that file.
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

    weight_map: dict[str, str] = {}
    for index, (path, tensor_names) in enumerate(shards.items(), 1):
        is_plain = len(shards) == 1 or (plain_first and index == 1)
        file_name = WEIGHTS_NAME if is_plain else f"model-{index:05}-of-{len(shards):05}.safetensors"
        path.rename(folder / file_name)
        weight_map |= dict.fromkeys(tensor_names, file_name)
    if len(shards) > 1:
        write_json(folder / _INDEX_NAME, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def save_atomically(tensors: Tensors, path: Path, metadata: dict[str, str]) -> None:
    """Writes a safetensors file, so that after a crash it is whole or absent."""
    unfinished = path.with_suffix(".tmp")
    save_file(tensors, unfinished, metadata)
    flush_to_disk(unfinished)
    unfinished.replace(path)
