"""Temporary folders, and errors that name the disk that is really full."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from ..errors import QuantizationError

_FULL_BYTES = 1 << 20  # a disk with less room than this counts as full


def _error_number(error: BaseException) -> int | None:
    if isinstance(error, OSError):
        return error.errno
    found = re.search(r"os error (\d+)", str(error))
    return int(found[1]) if found else None


def _free_bytes(path: Path) -> int:
    existing = next(each for each in (path, *path.parents) if each.exists())
    return shutil.disk_usage(existing).free


def _no_temporary_space() -> QuantizationError:
    return QuantizationError(
        f"No space is left in the temporary folder {tempfile.gettempdir()}. Free some, or set TMPDIR to another."
    )


@contextlib.contextmanager
def explaining_temporary_space() -> Iterator[None]:
    """Reports any error as a lack of space if the temporary folder's disk is full.

    A converter or an engine that cannot write fails in words of its own, so the error's type does not tell.
    """
    try:
        yield
    except Exception as error:
        is_disk_error = isinstance(error, OSError | SafetensorError) and _error_number(error) == errno.ENOSPC
        if is_disk_error or _free_bytes(Path(tempfile.gettempdir())) < _FULL_BYTES:
            raise _no_temporary_space() from error
        raise


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder, and explains errors that come from its disk being full."""
    with explaining_temporary_space(), tempfile.TemporaryDirectory() as name, explaining_temporary_space():
        yield Path(name)  # the inner check sees the disk before the folder's removal frees it


def _names_file_in(error: BaseException, target: Path) -> bool:
    """Returns whether the error names a path in the target, on the way to it, or in the hidden folder beside it."""
    names = [getattr(error, "filename", None), getattr(error, "filename2", None)]
    paths = [Path(name) for name in names if isinstance(name, str | Path)]
    prefixes = (str(target), str(target.parent / f".{target.name}."))
    return any(str(path).startswith(prefixes) or target.is_relative_to(path) for path in paths)


@contextlib.contextmanager
def explaining_disk_errors(target: Path) -> Iterator[None]:
    """Explains the file errors of a run that writes `target`, and names the disk that is full."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        number = _error_number(error)
        temporary_is_fuller = _free_bytes(Path(tempfile.gettempdir())) + _FULL_BYTES < _free_bytes(target)
        if number == errno.ENOSPC and temporary_is_fuller and not _names_file_in(error, target):
            raise _no_temporary_space() from None
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise QuantizationError(
                f"No space is left on the disk of {target} ({os.strerror(number)}). "
                "Free some, or choose another work-dir."
            ) from None
        if getattr(error, "filename", None) and not _names_file_in(error, target):
            raise QuantizationError(f"Cannot use a file: {error}.") from None
        raise QuantizationError(f"Cannot write {target}: {error}. Choose a work-dir that you can write to.") from None
