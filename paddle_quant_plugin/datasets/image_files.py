"""The pages of an image, a TIFF or a PDF, one at a time, as PaddleX's own readers give them to a pipeline."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .images import MAX_PIXELS, PDF_SUFFIX

_TIFF_SUFFIXES = (".tif", ".tiff")
_TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels"


class Unreadable(Exception):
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
                raise Unreadable(_TOO_LARGE)
            image.load()  # OpenCV fills a truncated file up with grey
            self.read(page)

    def read(self, page: int) -> np.ndarray:
        """Returns a page in BGR, as PaddleX's own reader gives it to a pipeline."""
        from paddlex.inference.common.reader import ReadImage

        return ReadImage("BGR")([str(self.path)])[0]

    @contextlib.contextmanager
    def _opening(self, page: int = 0) -> Iterator[Any]:
        """Opens a page with Pillow, and turns any error within the block into one that names the cause."""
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
        with self._opening() as image:
            return getattr(image, "n_frames", 1)

    def read(self, page: int) -> np.ndarray:
        from paddlex.inference.utils.io.readers import TIFFReader

        with self._opening(page) as image:
            return next(TIFFReader().read(image.copy()))  # it reads every frame, and the copy has only this one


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
            raise Unreadable(f"it would have over {MAX_PIXELS:,} pixels")

    def read(self, page: int) -> np.ndarray:
        """Renders one page, with the function behind PaddleX's reader, which would render all earlier pages too."""
        from paddlex.inference.utils.pdf_rendering import render_pdf_page_to_numpy

        with self._opening_document() as document:
            return render_pdf_page_to_numpy(document[page], page_index=page + 1).copy()

    @contextlib.contextmanager
    def _opening_document(self) -> Iterator[Any]:
        """Opens the PDF under PaddleX's lock, and turns PDFium's errors into ones that name the cause."""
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
    """Returns the reader that suits a file's suffix."""
    suffix = path.suffix.lower()
    if suffix == PDF_SUFFIX:
        return _Pdf(path)
    return _Tiff(path) if suffix in _TIFF_SUFFIXES else ImageFile(path)
