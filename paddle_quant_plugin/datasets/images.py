"""Lists the images and PDFs of a folder, or of a PaddleClas or PaddleOCR list file."""

import itertools
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import QuantizationError
from .text_files import TextFile, list_files

_log = logging.getLogger(__name__)

PDF_SUFFIX = ".pdf"
_IMAGE_SUFFIXES = (".bmp", ".dib", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
_SUFFIXES = (*_IMAGE_SUFFIXES, PDF_SUFFIX)
_MAX_IMAGES = 1_000_000
MAX_PIXELS = 100_000_000
_MAX_PATH_LENGTH = 4096
_MAX_TITLE_LINES = 5
_ANY_SUFFIX = "|".join(re.escape(suffix) for suffix in _SUFFIXES)
_ENTRY = re.compile(
    rf"""
    ["']? (?P<path> [^\t]+? (?:{_ANY_SUFFIX}) ) ["']?  # a path may hold spaces, so its suffix ends it
    (?:
        (?: [ \xa0]* [\t,;] | [ \xa0]+ )
        (?P<label> .* )
    )?
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class ListedImage:
    path: Path
    label: str | None = None


def list_images(source: Path, encoding: str | None = None) -> list[ListedImage]:
    """Returns the images of a folder or a list file, or one image or PDF. A list's `encoding` is detected if None."""
    if not source.exists():
        raise QuantizationError(f"{source} does not exist. Check the path of the data.")
    if source.is_file() and _is_image(source):
        return [ListedImage(source)]
    found = map(ListedImage, list_files(source, _is_image)) if source.is_dir() else _read_list(source, encoding)
    images = list(itertools.islice(found, _MAX_IMAGES + 1))
    if not 0 < len(images) <= _MAX_IMAGES:
        amount = "too many" if images else "no"
        raise QuantizationError(f"{source} holds {amount} images. Give 1 to {_MAX_IMAGES:,}: {', '.join(_SUFFIXES)}.")
    return images


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _read_list(listing: Path, encoding: str | None) -> Iterator[ListedImage]:
    """Yields the images of a list file, which has a path and perhaps a label on each line."""
    file = TextFile(listing, encoding)
    folders = [listing.parent, listing.parent / "images", listing.parent.parent, Path.cwd()]
    title_lines = 0
    has_started = False
    for line in file.read_lines():
        text = line.text.strip()
        if not text.strip(",;\t"):
            continue
        entry = _ENTRY.fullmatch(text[:_MAX_PATH_LENGTH])
        if entry:
            has_started = True
            yield ListedImage(_find_image(entry["path"], folders), _parse_label(text, entry))
        elif not has_started and title_lines < _MAX_TITLE_LINES:
            title_lines += 1
            _log.warning("%s names no image, and is taken for a heading.", file.locate(line.number))
        else:
            raise QuantizationError(
                f"{file.locate(line.number)}: this names no image. Write a path, then a tab or a space and any label."
            )


def _find_image(name: str, folders: list[Path]) -> Path:
    """Returns the image's path in the first folder that has it. A missing image is reported when it is opened."""
    name = name.replace("\\", "/")
    for folder in folders:
        if os.path.isfile(folder / name):
            return folder / name
    return folders[0] / name


def _parse_label(line: str, entry: re.Match[str]) -> str | None:
    """Returns the label that follows the path on a line of a list file, if there is one."""
    if not entry["label"]:
        return None
    rest = line[entry.start("label") :]  # a detector's boxes run on past the part that was matched
    label = rest.partition("\t")[0].strip()
    # Between tabs and after a bare path, as PaddleOCR writes it, quotes belong to the label.
    is_from_spreadsheet = line.startswith('"') or "\t" not in line
    if is_from_spreadsheet and label.startswith('"') and label.endswith('"'):
        label = label[1:-1].replace('""', '"')
    return label or None


def warn_skipped_image(where: str, cause: object) -> str:
    """Warns of an image or a page that cannot be read, and returns the note for the report."""
    note = f"Skipped {where}: {cause}."
    _log.warning(note)
    return note
