"""Reads a text file lazily, in any encoding and compression, and lists the data files of a folder."""

import contextlib
import functools
import io
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

import chardet

from ..errors import QuantizationError, list_names

_log = logging.getLogger(__name__)

MAX_CHARACTERS = 16_000_000  # in a line or a record
_CHUNK_SIZE = 1 << 18
_HEAD_LINES = 500
_HEAD_CHARACTERS = 4_000_000
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")  # the last is Office's lock file

# If chardet may choose from every code page, it misreads short files that are in a common code page.
_DETECTED_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("gb18030", "big5", "cp932", "euc-jp", "cp949", "cp1251", "cp1252"),
)
_SEARCHED_BYTES = 16 << 20  # how far a file is searched for bytes that are not ASCII
_SHOWN_BYTES = 4096  # how many bytes chardet is given
# A long stretch of ASCII is cut down to its two ends. chardet needs those, to judge a letter by the words around it.
_LONG_ASCII_RUN = re.compile(rb"([\x01-\x7f]{16})[\x01-\x7f]{8,}([\x01-\x7f]{16})")
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")  # NUL, or what `surrogateescape` makes of a bad byte


class Line(NamedTuple):
    """A line of a file, or a chunk of a long line, with its line number from 1."""

    number: int
    text: str


class TextFile:
    """A text file that is read lazily. Each reading begins at its start.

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
                    f"{self.locate(line.number)}: the line has over {MAX_CHARACTERS:,} characters. Split it."
                )
            yield line

    def read_start(self, size: int = MAX_CHARACTERS + 1) -> Iterator[str]:
        """Yields the first lines, until they hold `size` characters or more. The last line may be cut short."""
        total = 0
        for chunk in self.read_chunks(size):
            yield chunk.text
            total += len(chunk.text)
            if total >= size:
                return

    @functools.cached_property
    def head(self) -> list[str]:
        """Returns the first lines, from which the file's format and layout are detected."""
        return list(itertools.islice(self.read_start(_HEAD_CHARACTERS), _HEAD_LINES))

    def locate(self, number: int) -> str:
        """Returns the file's name and a line number, as an error message gives them."""
        return f"{self.path}, line {number}"


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns the whole text of a small file. If `encoding` is None, it is detected."""
    text = "".join(TextFile(path, encoding).read_start())
    if len(text) > MAX_CHARACTERS:
        raise QuantizationError(f"{path} has over {MAX_CHARACTERS:,} characters. Give a smaller file.")
    return text


def get_format(path: Path) -> str:
    """Returns the file's suffix in lower case, ignoring compression: ".csv" for "train.CSV.gz"."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = Path(path.stem)
    return path.suffix.lower()


@contextlib.contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for reading bytes, and decompresses it if its suffix is that of a compression."""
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
    """Returns the encoding that chardet detects.

    Long stretches of ASCII are cut out first, because they make chardet take any code page for cp1252.
    """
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


def list_files(folder: Path, is_data: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields the data files of a folder and its subfolders, in order of name, and warns of all other files.

    It follows links to folders, and silently skips hidden files.
    """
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
    _log.warning("These files of %s are not read as data: %s.", folder, list_names(names))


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
