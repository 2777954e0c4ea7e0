"""Lists the data files of a folder, and warns of the files that it skips."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import QuantizationError, some_of

_log = logging.getLogger(__name__)

_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")  # the last is Office's lock file


def list_files(folder: Path, is_data: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields the data files of a folder and its subfolders, linked ones too, in the order of their names."""
    others = []
    for path in _walk(folder, visited=set()):
        if is_data(path):
            yield path
        else:
            others.append(str(path.relative_to(folder)))
    if others:
        warn_skipped(folder, *others)


@functools.cache
def warn_skipped(folder: Path, *names: str) -> None:
    """Warns that these files are not read. It does so once, though a run may list a folder several times."""
    _log.warning("These files of %s are not read as data: %s.", folder, some_of(names))


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:  # a link leads back to it
        return
    visited.add(folder.resolve())
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith(_HIDDEN_PREFIXES))
    except OSError as error:
        raise QuantizationError(f"Cannot list the folder {folder}: {error.strerror}. Check its permissions.") from None
    subfolders = {name: folder / name for name in names if os.path.isdir(folder / name)}
    yield from (folder / name for name in names if name not in subfolders)
    for subfolder in subfolders.values():
        yield from _walk(subfolder, visited)
