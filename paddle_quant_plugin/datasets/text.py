"""Opens a text file, whatever its encoding and compression, and reads it by the line."""

import contextlib
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

import chardet

from ..errors import QuantizationError

_log = logging.getLogger(__name__)

MOST_CHARACTERS = 16_000_000  # in a line or a record
_PIECE_SIZE = 1 << 18
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

# Given every code page to choose from, chardet misreads short files in the common ones.
_DETECTED_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949", "cp1251", "cp1252"),
)
_EVIDENCE_BYTES = 4096
_MOST_SEARCHED_BYTES = 16 << 20
# Its ends are kept, since chardet judges a letter by the words around it.
_LONG_ASCII_RUN = re.compile(rb"([\x01-\x7f]{16})[\x01-\x7f]{8,}([\x01-\x7f]{16})")
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a bad byte
_BYTE_ORDER_MARK = "\ufeff"


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class TextFile:
    """A file whose encoding is settled. Each reading starts from the top."""

    path: Path
    encoding: str

    def pieces(self) -> Iterator[Line]:
        """The lines, ending in "\\n" whatever the file uses. A long line comes in several pieces of one number."""
        number = 1
        with _open_bytes(self.path) as raw:
            try:
                # A strict decoder would fail a whole buffer, before the line at fault is known.
                file = io.TextIOWrapper(raw, self.encoding, errors="surrogateescape")
                while piece := file.readline(_PIECE_SIZE):
                    if _UNDECODABLE.search(piece):
                        raise self._undecodable(number)
                    yield Line(number, piece.lstrip(_BYTE_ORDER_MARK))  # files joined by `cat` have several
                    if piece.endswith("\n"):
                        number += 1
            except UnicodeError:
                raise self._undecodable(number) from None
            except LookupError:
                raise QuantizationError(
                    f"There is no text encoding {self.encoding!r}. Give --encoding a name such as utf-8, gbk or big5."
                ) from None

    def lines(self) -> Iterator[Line]:
        """The whole lines, each of at most `MOST_CHARACTERS`."""
        text = ""
        for piece in self.pieces():
            text += piece.text
            if len(text) > MOST_CHARACTERS:
                raise self.too_long(piece.number)
            if text.endswith("\n"):
                yield Line(piece.number, text)
                text = ""
        if text:
            yield Line(piece.number, text)

    def where(self, number: int) -> str:
        return f"{self.path}, line {number}"

    def too_long(self, number: int) -> QuantizationError:
        return QuantizationError(
            f"{self.where(number)}: a line or record has over {MOST_CHARACTERS:,} characters. Split it into several."
        )

    def _undecodable(self, number: int) -> QuantizationError:
        return QuantizationError(
            f"{self.where(number)}: this is not text in {self.encoding}. "
            "Name the file's encoding with --encoding, or save it as UTF-8."
        )


def open_text(path: Path, encoding: str | None = None) -> TextFile:
    """`encoding` is the name of a Python codec. Without one, it is detected."""
    if path.exists() and not path.is_file():  # a pipe cannot be read twice
        raise QuantizationError(f"Cannot read {path}: it is no regular file. Save the text to one.")
    return TextFile(path, encoding or _detect_encoding(path))


def read_text(path: Path, encoding: str | None = None) -> str:
    """All of a small file, with "\\n" for its line endings. `encoding` is as for `open_text`."""
    text = io.StringIO()
    for piece in open_text(path, encoding).pieces():
        text.write(piece.text)
        if text.tell() > MOST_CHARACTERS:
            raise QuantizationError(f"{path} has over {MOST_CHARACTERS:,} characters. Check that it is the right file.")
    return text.getvalue()


def format_of(path: Path) -> str:
    """The suffix in lower case, under that of any compression: ".csv" for "train.CSV.gz"."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = Path(path.stem)
    return path.suffix.lower()


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    try:
        with path.open("rb") as file:
            if compression:
                if not find_spec("pyarrow"):
                    raise QuantizationError(f"Reading {path} needs pyarrow. Unpack the file, or: pip install pyarrow")
                import pyarrow

                with pyarrow.CompressedInputStream(file, compression) as decompressed:
                    yield decompressed
            else:
                yield file
    except OSError as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Check the file.") from None


def _evidence(path: Path) -> bytes:
    """The start of a file, less its long runs of ASCII, which would drown out the bytes that tell encodings apart."""
    evidence = b""
    with _open_bytes(path) as file:
        for _ in range(_MOST_SEARCHED_BYTES // _PIECE_SIZE):
            evidence += _LONG_ASCII_RUN.sub(rb"\1\2", file.read(_PIECE_SIZE))
            if len(evidence) > _EVIDENCE_BYTES:
                break
    return evidence


def _detect_encoding(path: Path) -> str:
    encoding = chardet.detect(
        _evidence(path),
        max_bytes=_EVIDENCE_BYTES,
        include_encodings=_DETECTED_ENCODINGS,
        compat_names=False,
    )["encoding"]
    if encoding is None or encoding == "ascii":  # nothing speaks against UTF-8; the decoder names any line that does
        return "utf-8"
    if not encoding.startswith("utf"):  # almost any bytes decode in a code page, so a wrong guess raises no error
        _log.warning("Reading %s as %s. If that is wrong, name its encoding with --encoding.", path, encoding)
    return encoding
