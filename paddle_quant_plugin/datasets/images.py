"""Lists the images and PDFs of a folder or of a PaddleClas or PaddleOCR list file, and reads their pages."""

import contextlib
import itertools
import logging
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import QuantizationError
from .files import TextFile, list_files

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


_TIFF_SUFFIXES = (".tif", ".tiff")
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels"


@dataclass(frozen=True)
class ListedImage:
    """An image or PDF, with the label that its list file gives it."""

    path: Path
    label: str | None = None


@dataclass(frozen=True)
class LabelledPixels:
    """An image in memory, in BGR."""

    pixels: np.ndarray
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
    rest = line[entry.start("label") :]  # only the line's start was matched, and a detector's boxes can be longer
    label = rest.partition("\t")[0].strip()
    # PaddleOCR writes an unquoted path and a tab, and there any quotes belong to the label. A spreadsheet adds its own.
    is_from_spreadsheet = line.startswith('"') or "\t" not in line
    if is_from_spreadsheet and label.startswith('"') and label.endswith('"'):
        label = label[1:-1].replace('""', '"')
    return label or None


def warn_skipped_image(where: str, cause: object) -> str:
    """Warns of an image or a page that cannot be read, and returns the note for the report."""
    note = f"Skipped {where}: {cause}."
    _log.warning(note)
    return note


class ImageError(Exception):
    """An image or a page cannot be read. The message gives the cause, as a clause."""


class ImageFile:
    """An image file, which has one page. The subclasses read TIFF and PDF, which may have several."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def page_count(self) -> int:
        return 1

    def check(self, page: int) -> None:
        """Raises an error if a page cannot be read. A page that is too large is refused before it is decoded."""
        with self._opening(page) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ImageError(_TOO_LARGE)
            image.load()  # OpenCV fills a truncated file up with grey
            self.read(page)

    def read(self, page: int) -> np.ndarray:
        """Returns a page in BGR, as PaddleX's own reader gives it to a pipeline."""
        from paddlex.inference.common.reader import ReadImage

        return ReadImage("BGR")([str(self.path)])[0]

    @contextlib.contextmanager
    def _opening(self, page: int = 0) -> Iterator[Any]:
        """Opens a page with Pillow, and turns any error within the block into an ImageError that names the cause."""
        import PIL.Image

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
                with PIL.Image.open(self.path) as image:
                    image.seek(page)
                    yield image
        except ImageError:
            raise
        except FileNotFoundError:
            raise ImageError("it does not exist") from None
        except PIL.Image.DecompressionBombError:
            raise ImageError(_TOO_LARGE) from None
        except Exception:  # each decoder has errors of its own
            raise ImageError("it is no readable image") from None


class _Tiff(ImageFile):
    """A TIFF file, each of whose frames is a page."""

    def page_count(self) -> int:
        with self._opening() as image:
            return getattr(image, "n_frames", 1)

    def read(self, page: int) -> np.ndarray:
        from paddlex.inference.utils.io.readers import TIFFReader

        with self._opening(page) as image:
            return next(TIFFReader().read(image.copy()))  # the reader reads all frames, so it gets a copy of one


class _Pdf(ImageFile):
    def page_count(self) -> int:
        with self._opening_document() as document:
            return len(document)

    def check(self, page: int) -> None:
        from paddlex.inference.utils.pdf_rendering import estimate_pdf_render_pixels
        from paddlex.utils.flags import PDF_RENDER_SCALE

        with self._opening_document() as document:
            *_, pixels = estimate_pdf_render_pixels(document[page].get_size(), PDF_RENDER_SCALE)
        if pixels > MAX_PIXELS:
            raise ImageError(f"it would have over {MAX_PIXELS:,} pixels")

    def read(self, page: int) -> np.ndarray:
        """Renders one page with PaddleX's rendering function. PaddleX's reader would render all earlier pages too."""
        from paddlex.inference.utils.pdf_rendering import render_pdf_page_to_numpy

        with self._opening_document() as document:
            return render_pdf_page_to_numpy(document[page], page_index=page + 1).copy()

    @contextlib.contextmanager
    def _opening_document(self) -> Iterator[Any]:
        """Opens the PDF under PaddleX's lock, and turns PDFium's errors into an ImageError that names the cause."""
        import pypdfium2
        from paddlex.inference.utils.io.readers import PDFReader
        from paddlex.inference.utils.pdfium_lock import pdfium_lock

        try:
            document = PDFReader().load(self.path)
            with pdfium_lock, contextlib.closing(document):
                yield document
        except FileNotFoundError:
            raise ImageError("it does not exist") from None
        except pypdfium2.PdfiumError as error:
            # For a file without pages, PDFium repeats the previous file's error, so the message alone does not tell.
            is_locked = ("password" in str(error) or "security" in str(error)) and b"/Encrypt" in self.path.read_bytes()
            raise ImageError("it is encrypted" if is_locked else "it is damaged, or no PDF") from None


def open_image_file(path: Path) -> ImageFile:
    """Returns the reader that suits a file's suffix."""
    suffix = path.suffix.lower()
    if suffix == PDF_SUFFIX:
        return _Pdf(path)
    return _Tiff(path) if suffix in _TIFF_SUFFIXES else ImageFile(path)
