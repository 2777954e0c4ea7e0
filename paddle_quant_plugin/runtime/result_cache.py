"""The disk cache of the models that `quantize=` makes. It keeps within a size by evicting the least recently used."""

import contextlib
import logging
import os
import re
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import filelock
import pydantic

from ..errors import QuantizationError

_log = logging.getLogger(__name__)
_DEFAULT_LIMIT = "5GB"
# A quantized folder, or a hidden folder that a killed process left unfinished. Any other name belongs to the user.
_ENTRY_NAME = re.compile(r"\.?(?P<key>[0-9a-f]{32})(\.paddle-quant-partial)?")
_PIN = ".pinned"
_LOADING_SECONDS = 60  # another process may have found a model this long ago, and not yet loaded it


class Entry(NamedTuple):
    """One folder in the cache."""

    last_used: float
    bytes: int
    folder: Path
    key: str


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paddle-quant")
    return Path(os.environ.get("PADDLE_QUANT_CACHE") or default).expanduser().absolute()


def size_limit() -> int:
    """Returns the cache's limit in bytes. A bare number in the variable is megabytes, as in a recipe."""
    text = os.environ.get("PADDLE_QUANT_CACHE_SIZE", "").strip() or _DEFAULT_LIMIT
    try:
        return pydantic.TypeAdapter(pydantic.ByteSize).validate_python(f"{text}MB" if text[-1].isdigit() else text)
    except pydantic.ValidationError:
        raise QuantizationError(
            f"PADDLE_QUANT_CACHE_SIZE is {text!r}. Give a size, such as {_DEFAULT_LIMIT}."
        ) from None


def entries() -> list[Entry]:
    """Lists the cache's folders, the least recently used first."""
    found = []
    for folder in cache_folder().glob("*"):
        name = _ENTRY_NAME.fullmatch(folder.name)
        with contextlib.suppress(FileNotFoundError):  # another process is evicting it
            if name and folder.is_dir():
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                found.append(Entry(folder.stat().st_mtime, size, folder, name["key"]))
    return sorted(found)


def entry_lock(folder: Path) -> filelock.BaseFileLock:
    """Returns the lock that a process holds while it writes or evicts this cached folder."""
    return filelock.FileLock(f"{folder}.lock")


def mark_used(folder: Path) -> None:
    """Sets a cached folder's time of last use to now."""
    with contextlib.suppress(OSError):  # nothing is evicted from a read-only cache anyway
        os.utime(folder)


def pin(folder: Path) -> None:
    """Protects a cached model from eviction, if `folder` is that model or one of its subfolders.

    It is called when a model is opened by its path, since that path must then keep working.
    """
    cache = cache_folder().resolve()
    for result in (folder.resolve(), folder.resolve().parent):
        if result.parent == cache and _ENTRY_NAME.fullmatch(result.name) and not result.name.startswith("."):
            with contextlib.suppress(OSError):  # nothing is evicted from a read-only cache anyway
                (result / _PIN).touch()


def trim(limit: int) -> None:
    """Evicts models until the cache fits `limit` bytes. Models that are pinned, locked or only just used stay."""
    cached = entries()
    excess = sum(entry.bytes for entry in cached) - limit
    for entry in cached:
        if excess <= 0 or time.time() - entry.last_used < _LOADING_SECONDS:
            return
        if (entry.folder / _PIN).exists():
            continue
        lock = entry_lock(cache_folder() / entry.key)
        with contextlib.suppress(OSError), lock.acquire(blocking=False):  # a timeout is an OSError
            shutil.rmtree(entry.folder)
            excess -= entry.bytes
            Path(lock.lock_file).unlink(missing_ok=True)
            _log.info("Dropped %s, to keep the cache within its size.", entry.folder)
