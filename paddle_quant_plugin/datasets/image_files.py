"""The pages of an image, a TIFF or a PDF, one at a time, as PaddleX's own readers give them to a pipeline."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .images import MOST_PIXELS, PDF_SUFFIX

_TIFF_SUFFIXES = (".tif", ".tiff")
_TOO_LARGE = f"it has over {MOST_PIXELS:,} pixels"


class Unreadable(Exception):
    """Its message is the cause, as a clause."""


class ImageFile:
    """A file with one page."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def page_count(self) -> int:
        return 1

    def check(self, page: int) -> None:
        """Raises Unreadable. A page that is too large is not decoded."""
        with self._opened(page) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Unreadable(_TOO_LARGE)
            image.load()  # OpenCV fills a truncated file up with grey
            self.read(page)

    def read(self, page: int) -> np.ndarray:
        from paddlex.inference.common.reader import ReadImage

        return ReadImage("BGR")([str(self.path)])[0]

    @contextlib.contextmanager
    def _opened(self, page: int = 0) -> Iterator[Any]:
        import PIL.Image

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
                with PIL.Image.open(self.path) as image:
                    image.seek(page)
                    yield image
        except Unreadable:
            raise
        except FileNotFoundError:
            raise Unreadable("it does not exist") from None
        except PIL.Image.DecompressionBombError:
            raise Unreadable(_TOO_LARGE) from None
        except Exception:  # each decoder has errors of its own
            raise Unreadable("it is no readable image") from None


class _Tiff(ImageFile):
    def page_count(self) -> int:
        with self._opened() as image:
            return getattr(image, "n_frames", 1)

    def read(self, page: int) -> np.ndarray:
        from paddlex.inference.utils.io.readers import TIFFReader

        with self._opened(page) as image:
            return next(TIFFReader().read(image.copy()))  # it reads every frame, and the copy has only this one


class _Pdf(ImageFile):
    def page_count(self) -> int:
        with self._document() as document:
            return len(document)

    def check(self, page: int) -> None:
        from paddlex.inference.utils.pdf_rendering import estimate_pdf_render_pixels
        from paddlex.utils.flags import PDF_RENDER_SCALE

        with self._document() as document:
            *_, pixels = estimate_pdf_render_pixels(document[page].get_size(), PDF_RENDER_SCALE)
        if pixels > MOST_PIXELS:
            raise Unreadable(f"it would have over {MOST_PIXELS:,} pixels")

    def read(self, page: int) -> np.ndarray:
        """PaddleX's reader would render every page before this one too, so this calls what that calls."""
        from paddlex.inference.utils.pdf_rendering import render_pdf_page_to_numpy

        with self._document() as document:
            return render_pdf_page_to_numpy(document[page], page_index=page + 1).copy()

    @contextlib.contextmanager
    def _document(self) -> Iterator[Any]:
        import pypdfium2
        from paddlex.inference.utils.io.readers import PDFReader
        from paddlex.inference.utils.pdfium_lock import pdfium_lock

        try:
            document = PDFReader().load(self.path)
            with pdfium_lock, contextlib.closing(document):
                yield document
        except FileNotFoundError:
            raise Unreadable("it does not exist") from None
        except pypdfium2.PdfiumError as error:
            # For a file without pages, PDFium repeats the error of the file before it.
            is_locked = ("password" in str(error) or "security" in str(error)) and b"/Encrypt" in self.path.read_bytes()
            raise Unreadable("it is encrypted" if is_locked else "it is damaged, or no PDF") from None


def image_file(path: Path) -> ImageFile:
    suffix = path.suffix.lower()
    if suffix == PDF_SUFFIX:
        return _Pdf(path)
    return _Tiff(path) if suffix in _TIFF_SUFFIXES else ImageFile(path)
