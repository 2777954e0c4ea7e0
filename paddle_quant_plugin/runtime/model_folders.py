"""Reads and copies the files of a model folder. The folder may be a stranger's, so nothing outside it is read."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import QuantizationError

_LICENCE_AND_CARD = re.compile(
    r"(README([._-](en|cn|ch|zh)([_-]cn)?)?|MODEL_CARD|USE_POLICY|NOTICE|COPYING"
    r"|(MODEL_)?LICEN[CS]E(-MIT|-APACHE|-MODEL)?)(\.md|\.txt)?",
    re.IGNORECASE,
)

MAX_JSON_BYTES = 64 << 20


def _allowed_folders(folder: Path) -> list[Path]:
    """Returns the folders that may hold a model's files.

    They are the model's folder and, for a snapshot in a hub's cache, that cache's `blobs`.
    """
    folder = folder.resolve()
    repositories = [each.parent for each in folder.parents if each.name == "snapshots" and "--" in each.parent.name]
    return [folder, *(root / "blobs" for repository in repositories for root in (repository, repository.parent))]


def is_own_file(path: Path, folder: Path) -> bool:
    """Returns whether the path leads to a regular file in the folder. Opening a pipe or a device could hang."""
    return os.path.isfile(path) and any(map(path.resolve().is_relative_to, _allowed_folders(folder)))


def require_own_file(path: Path, folder: Path) -> Path:
    """Returns the path, and raises an error unless it leads to a regular file in the folder."""
    if is_own_file(path, folder):
        return path
    if os.path.isfile(path):
        raise QuantizationError(
            f"{path} leads out of the model's folder, to {path.resolve()}. If you trust it, copy that file in."
        )
    raise QuantizationError(f"{path} is missing, or no regular file. Copy or download the model again.")


def needed_files(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    """Returns the files that match the globs, by their names in the folder. A link out of the folder is an error."""
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern) if not os.path.isdir(path))
    return {path.relative_to(folder).as_posix(): require_own_file(path, folder) for path in paths}


def licence_and_card(folder: Path) -> dict[str, Path]:
    """Returns the licence and the model card. The model works without them, so an unreadable file is left out."""
    paths = sorted(path for path in folder.iterdir() if _LICENCE_AND_CARD.fullmatch(path.name))
    return {path.name: path for path in paths if is_own_file(path, folder) and os.access(path, os.R_OK)}


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    """Copies each file into the folder, under the name that is its key. A name may include a subfolder."""
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def names_left_out(folder: Path, used: Collection[Path]) -> list[str]:
    """Returns the folder's entries that neither are nor hold one of the `used` files."""
    used_names = {path.relative_to(folder).parts[0] for path in used if path.is_relative_to(folder)}
    return sorted(name for name in os.listdir(folder) if name not in used_names and not name.startswith("."))


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in an untrusted file. Any other content, or too large a file, is a QuantizationError."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is no regular file")
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MB")
        document = json.loads(path.read_bytes())  # from bytes, json accepts a BOM and UTF-16
        if not isinstance(document, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Restore the file or download it again.") from None
    return document


def write_json(path: Path, document: object) -> None:
    text = json.dumps(document, indent=2, ensure_ascii=False)
    # A file name that is not UTF-8 holds surrogates, which this writes as JSON's own escapes.
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
