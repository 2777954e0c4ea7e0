"""Opens a text file in whatever encoding it was saved, and reads it by the line."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import QuantizationError

MOST_CHARACTERS = 16_000_000  # in a line or a record
_PROBE_BYTES, _PROBES = 1 << 18, 64
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODABLE = re.compile("[\x00\udc80-\udcff]")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open_bytes(path: Path) -> IO[bytes]:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # type: ignore[return-value]


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeDecodeError:
        return False
    return True


def _encoding(file: IO[bytes]) -> str:
    probe = file.read(_PROBE_BYTES)
    if marked := next((name for mark, name in _MARKS if probe.startswith(mark)), None):
        return marked
    if b"\0" in probe and (probe.count(0) > len(probe) / 10 or not _decodes(probe, "utf-8")):
        return "utf-16-be" if probe[0::2].count(0) > probe[1::2].count(0) else "utf-16-le"
    for _ in range(_PROBES):
        if not probe.isascii():
            break
        probe = file.read(_PROBE_BYTES)
    # Chinese characters take two high bytes in a row; Western accents stand alone.
    runs = re.findall(rb"[\x80-\xff]+", probe)
    if _decodes(probe, "utf-8") or sum(_decodes(run + b" ", "utf-8") for run in runs) > len(runs) / 2:
        return "utf-8"
    return "gb18030" if _decodes(probe, "gb18030") and sum(len(run) > 1 for run in runs) > len(runs) / 3 else "cp1252"


def pieces(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, ending in "\\n" whatever the file uses. An overlong line comes in several pieces."""
    number = 1
    try:
        with _open_bytes(path) as raw:
            encoding = _encoding(raw)
            raw.seek(0)
            file = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while piece := file.readline(_PROBE_BYTES):
                if _UNDECODABLE.search(piece):
                    raise UnicodeError
                yield number, piece.lstrip("\ufeff")
                number += piece.endswith("\n")
    except UnicodeError:
        raise QuantizationError(
            f"{path}, line {number}: this is not text in {encoding}, which the file seemed to be in. Save it as UTF-8."
        ) from None
    except (OSError, EOFError) as error:
        raise QuantizationError(f"Cannot read {path}: {error}. Check the file.") from None


def lines(path: Path) -> Iterator[tuple[int, str]]:
    line = ""
    for number, piece in pieces(path):
        line += piece
        if len(line) > MOST_CHARACTERS:
            raise too_long(path, number)
        if piece.endswith("\n"):
            yield number, line
            line = ""
    if line:
        yield number, line


def too_long(path: Path, number: int) -> QuantizationError:
    return QuantizationError(
        f"{path}, line {number}: a line or record has over {MOST_CHARACTERS:,} characters. Split it into several."
    )
