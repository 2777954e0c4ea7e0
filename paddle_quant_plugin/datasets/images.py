"""Lists of images: a folder, or a PaddleClas or PaddleOCR list file."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import QuantizationError
from .text import lines

SUFFIXES = (".bmp", ".dib", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
MOST_IMAGES, MOST_PIXELS = 1_000_000, 100_000_000
_ROW = re.compile(
    rf"""["']?([^\t]+?(?:{"|".join(map(re.escape, SUFFIXES))}))["']?(?:(?:[ \xa0]*[\t,;]|[ \xa0]+)(.*))?""",
    re.IGNORECASE,
)
_LONGEST_PATH, _TITLE_ROWS = 4096, 5


@dataclass(frozen=True)
class Listed:
    path: Path
    label: str | None = None


def _in_folder(folder: Path) -> Iterator[Listed]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.lower().endswith(SUFFIXES) and not name.startswith("."):
                yield Listed(Path(parent, name))


def _in_list(listing: Path) -> Iterator[Listed]:
    bases, others, started = (listing.parent, listing.parent / "images", listing.parent.parent, Path.cwd()), 0, False
    for number, line in lines(listing):
        if not (line := line.strip()).strip(",;\t"):
            continue
        if row := _ROW.fullmatch(line[:_LONGEST_PATH]):
            name, label = row[1].replace("\\", "/"), line[row.start(2) :].partition("\t")[0].strip() if row[2] else ""
            if label[:1] == label[-1:] == '"' and (line[0] == '"' or "\t" not in line):  # as a spreadsheet quotes
                label = label[1:-1].replace('""', '"')
            path = next((base / name for base in bases if os.path.isfile(base / name)), bases[0] / name)
            started = True
            yield Listed(path, label or None)
        elif started or (others := others + 1) > _TITLE_ROWS:
            raise QuantizationError(
                f"{listing}, line {number}: this names no image. Write a path, then a tab or a space and any label."
            )


def list_images(source: Path) -> list[Listed]:
    if not source.exists():
        raise QuantizationError(f"{source} does not exist. Give a folder of images, a list file or an .npz file.")
    if source.is_file() and source.suffix.lower() in SUFFIXES:
        return [Listed(source)]
    listed = list(itertools.islice(_in_folder(source) if source.is_dir() else _in_list(source), MOST_IMAGES + 1))
    if not 0 < len(listed) <= MOST_IMAGES:
        raise QuantizationError(
            f"{source} holds {'too many' if listed else 'no'} images. Give 1 to {MOST_IMAGES:,}: {', '.join(SUFFIXES)}."
        )
    return listed
