"""Reads a text file lazily, in any encoding and compression."""

import contextlib
import functools
import io
import itertools
import logging
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

import chardet

from ..errors import QuantizationError

_log = logging.getLogger(__name__)

MAX_CHARACTERS = 16_000_000  # in a line or a record
_CHUNK_SIZE = 1 << 18
_HEAD_LINES = 500
_HEAD_CHARACTERS = 4_000_000
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}

# Given every code page to choose from, chardet misreads short files in the common ones.
_DETECTED_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949", "cp1251", "cp1252"),
)
_SEARCHED_BYTES = 16 << 20
_SHOWN_BYTES = 4096
# The ends of a run are kept, since chardet judges a letter by the words around it.
_LONG_ASCII_RUN = re.compile(rb"([\x01-\x7f]{16})[\x01-\x7f]{8,}([\x01-\x7f]{16})")
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a bad byte


class Line(NamedTuple):
    number: int
    text: str


class TextFile:
    """Reads a text file lazily. Each reading begins at the start of the file.

    `encoding` is the name of a Python codec. If it is None, chardet detects the encoding.
    """

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        if path.exists() and not path.is_file():  # a pipe cannot be read twice
            raise QuantizationError(f"Cannot read {path}: it is no regular file. Save the text to one.")
        self.path = path
        self.encoding = encoding or _detect_encoding(path)

    def read_chunks(self, size: int = _CHUNK_SIZE) -> Iterator[Line]:
        """Yields the lines, with "\\n" as their ending. A line longer than `size` comes in several chunks."""
        number = 1
        with _open_bytes(self.path) as raw:
            try:
                # A strict decoder would fail a whole buffer, before the line at fault is known.
                file = io.TextIOWrapper(raw, self.encoding, errors="surrogateescape")
                while chunk := file.readline(size):
                    if _UNDECODABLE.search(chunk):
                        raise UnicodeError
                    yield Line(number, chunk.lstrip("\ufeff"))  # files joined by `cat` have a BOM each
                    number += chunk.count("\n")
            except UnicodeError:
                raise QuantizationError(
                    f"{self.locate(number)}: this is not text in {self.encoding}. "
                    "Name the file's encoding with --encoding, or save it as UTF-8."
                ) from None
            except LookupError:
                raise QuantizationError(
                    f"There is no text encoding {self.encoding!r}. Give --encoding a name such as utf-8, gbk or big5."
                ) from None

    def read_lines(self) -> Iterator[Line]:
        """Yields whole lines, and refuses one that is longer than `MAX_CHARACTERS`."""
        for line in self.read_chunks(MAX_CHARACTERS + 1):
            if len(line.text) > MAX_CHARACTERS:
                raise QuantizationError(
                    f"{self.locate(line.number)}: this has over {MAX_CHARACTERS:,} characters. Split it into several."
                )
            yield line

    @functools.cached_property
    def head(self) -> list[str]:
        """Returns the first lines, from which the file's format and layout are told. The last one may be cut short."""
        lines = []
        size = 0
        for chunk in itertools.islice(self.read_chunks(_HEAD_CHARACTERS), _HEAD_LINES):
            lines.append(chunk.text)
            size += len(chunk.text)
            if size >= _HEAD_CHARACTERS:
                break
        return lines

    def is_large(self) -> bool:
        """Returns whether the file has over `MAX_CHARACTERS`, and reads no more than that."""
        totals = itertools.accumulate(len(chunk.text) for chunk in self.read_chunks())
        return any(total > MAX_CHARACTERS for total in totals)

    def read(self) -> str:
        """Returns the whole text, and refuses a file of over `MAX_CHARACTERS`."""
        if self.is_large():
            raise QuantizationError(f"{self.path} has over {MAX_CHARACTERS:,} characters. Give a smaller file.")
        return "".join(chunk.text for chunk in self.read_chunks())

    def locate(self, number: int) -> str:
        """Returns the file's name and a line number, as an error message gives them."""
        return f"{self.path}, line {number}"


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns the whole text of a small file. If `encoding` is None, it is detected."""
    return TextFile(path, encoding).read()


def get_format(path: Path) -> str:
    """Returns the file's suffix in lower case, ignoring compression: ".csv" for "train.CSV.gz"."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = Path(path.stem)
    return path.suffix.lower()


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    if compression and not find_spec("pyarrow"):
        raise QuantizationError(f"Reading {path} needs pyarrow. Unpack the file, or: pip install pyarrow")
    try:
        with path.open("rb") as file:
            if compression:
                import pyarrow

                yield pyarrow.CompressedInputStream(file, compression)
            else:
                yield file
    except OSError as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Check the file.") from None


def _detect_encoding(path: Path) -> str:
    """Returns chardet's choice. It is not shown long runs of ASCII, which make it take any code page for cp1252."""
    data = b""
    with _open_bytes(path) as file:
        for _ in range(_SEARCHED_BYTES // _CHUNK_SIZE):
            data += _LONG_ASCII_RUN.sub(rb"\1\2", file.read(_CHUNK_SIZE))
            if len(data) > _SHOWN_BYTES:
                break
    detected = chardet.detect(data, max_bytes=_SHOWN_BYTES, include_encodings=_DETECTED_ENCODINGS, compat_names=False)
    encoding = detected["encoding"]
    if encoding is None or encoding == "ascii":  # the decoder will name any line that is not UTF-8
        return "utf-8"
    if not encoding.startswith("utf"):  # almost any bytes decode in a code page, so a wrong guess raises no error
        _log.warning("Reading %s as %s. If that is wrong, name its encoding with --encoding.", path, encoding)
    return encoding
