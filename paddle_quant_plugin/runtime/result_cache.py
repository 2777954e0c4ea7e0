"""The folder of results that were asked for as a model loaded. It keeps within a size by dropping the least used."""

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
_USUAL_LIMIT = "5GB"
_RESULT_NAME = re.compile("[0-9a-f]{32}")  # whatever else users keep in the folder is theirs
_LOADING_SECONDS = 60  # another process may have found a result this long ago, and not yet read it


class Entry(NamedTuple):
    last_used: float
    bytes: int
    folder: Path


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "paddle-quant")
    return Path(os.environ.get("PADDLE_QUANT_CACHE") or usual).expanduser().absolute()


def size_limit() -> int:
    """In bytes. A bare number is megabytes, as in a recipe."""
    text = os.environ.get("PADDLE_QUANT_CACHE_SIZE", "").strip() or _USUAL_LIMIT
    try:
        return pydantic.TypeAdapter(pydantic.ByteSize).validate_python(f"{text}MB" if text[-1].isdigit() else text)
    except pydantic.ValidationError:
        raise QuantizationError(f"PADDLE_QUANT_CACHE_SIZE is {text!r}. Give a size, such as {_USUAL_LIMIT}.") from None


def entries() -> list[Entry]:
    """From the least recently used."""
    found = []
    for folder in cache_folder().glob("*/"):
        with contextlib.suppress(FileNotFoundError):  # another process is dropping it
            if _RESULT_NAME.fullmatch(folder.name) and folder.is_dir():
                size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                found.append(Entry(folder.stat().st_mtime, size, folder))
    return sorted(found)


def lock_of(folder: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(f"{folder}.lock")


def mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # a cache that is only read from is never trimmed either
        os.utime(folder)


def trim(limit: int) -> None:
    """Results that were only just used stay, even past the limit."""
    cached = entries()
    excess = sum(entry.bytes for entry in cached) - limit
    for entry in cached:
        if excess <= 0 or time.time() - entry.last_used < _LOADING_SECONDS:
            return
        lock = lock_of(entry.folder)
        with contextlib.suppress(OSError), lock.acquire(blocking=False):  # a timeout is an OSError
            shutil.rmtree(entry.folder)
            excess -= entry.bytes
            Path(lock.lock_file).unlink(missing_ok=True)
            _log.info("Dropped %s, to keep the cache within its size.", entry.folder)
