"""JSON Lines and JSON, read one record at a time. Either may hide behind either suffix."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation
from typing import TypeAlias

import ijson  # type: ignore[import-untyped]

from ..errors import QuantizationError
from .records import CHAT_COLUMNS, Columns, Row, is_text_column
from .text import MOST_CHARACTERS, Line, TextFile

MOST_NESTING = 32
_SNIFFED_LINES = 50
_DATA_KEYS = ("data", "records", "rows", "examples", "samples", "instances", "items")
_DOCUMENT_START = re.compile(r'\s*((\[\s*\{|\{[ \t]*\n)\s*"[^"\n]+"\s*:|\[\s*"[^"\n]*"\s*,\s*")')
_LIST_COLUMNS = (*CHAT_COLUMNS, "src", "tgt", "input_ids")

# Python writes a missing value as NaN, which is no JSON. Both parsers are made to read it as null.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None)
_NOT_FINITE_VALUE = re.compile(r'(?<=\w"):\s*(NaN|-?Infinity)')
_TRAILING_COMMA = re.compile(r",(?=\s*\][ \t]*\n)")  # no string reaches the end of a line
# An escape, so that an escaped backslash is passed over. The group is half of a surrogate pair, as in a cut emoji.
_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)
# Python refuses so long an integer, and ijson's parser then crashes the process.
_ENDLESS_INTEGER = re.compile(r"(^|[\[:,])\s*-?[0-9]{4301}")

_Event: TypeAlias = tuple[str, object]  # as ijson has them: ("start_array", None), ("number", 1)


def json_rows(file: TextFile, columns: Columns) -> Iterator[Row]:
    """The records of JSON Lines, of an array, or of an object around one array."""
    start = [piece.text for piece in itertools.islice(_filled(file.pieces()), 2)]
    if not start or (len(start) > 1 and _is_json(start[0])):
        return json_lines(file)
    if start[0].lstrip().startswith("["):
        return _numbered(file, _Document(file).values("item"))
    return _numbered(file, _unwrapped(_Document(file).values(""), columns))


def json_lines(file: TextFile) -> Iterator[Row]:
    for line in file.lines():
        where = file.where(line.number)
        try:
            values = _values_in(line.text)
        except RecursionError:
            raise _too_deep(where) from None
        except ValueError as error:
            raise _invalid(where, error) from None
        for value in values:
            if _depth(value) > MOST_NESTING:
                raise _too_deep(where)
            yield Row(where, value)


def holds_json_lines(file: TextFile) -> bool:
    """Whether most of a plain file's first lines are objects, as in the `train.txt` of PaddleNLP's UIE."""
    lines = [piece.text for piece in itertools.islice(_filled(file.pieces()), _SNIFFED_LINES)]
    if not any(line.lstrip().startswith("{") for line in lines):
        return False
    lines = [line.text for line in itertools.islice(_filled(file.lines()), _SNIFFED_LINES)]
    objects = [line for line in lines if line.lstrip().startswith("{") and _is_json(line.rstrip(",\n"))]
    return len(objects) >= len(lines) / 2 and not lines[0].lstrip().startswith("[")


def holds_json_document(file: TextFile) -> bool:
    """Whether a plain file begins as an array of records or an indented object does, perhaps under comments."""
    pieces = (piece.text for piece in itertools.islice(_filled(file.pieces()), _SNIFFED_LINES))
    start = itertools.dropwhile(lambda text: text.startswith(("//", "#")), pieces)
    return bool(_DOCUMENT_START.match("".join(itertools.islice(start, 3))))


def _filled(lines: Iterable[Line]) -> Iterator[Line]:
    return (line for line in lines if line.text.strip())


def _values_in(line: str) -> list[object]:
    """A line has two records where `cat` has joined files that lack a last newline."""
    values = []
    rest = line.strip()
    while rest:
        value, end = _DECODER.raw_decode(rest)
        values.append(value)
        rest = rest[end:].lstrip(", \t")
    return values


def _depth(value: object) -> int:
    """How deep lists and objects nest, counted a level at a time."""
    depth = 0
    level = [value]
    while True:
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)


def _is_json(line: str) -> bool:
    try:
        _values_in(line)
    except (ValueError, RecursionError):
        return False
    return True


class _Document:
    """Streams JSON that is not laid out by the line, and holds each record to the limits."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._line_number = 1
        self._record_size = 0

    def values(self, prefix: str) -> Iterator[object]:
        """`prefix` is ijson's: "item" for the elements of an array, and "" for the outermost values."""
        try:
            for value in ijson.items(ijson.parse(self._events()), prefix):
                self._record_size = 0
                yield value
        except QuantizationError:
            raise
        except (ijson.JSONError, ValueError, InvalidOperation) as error:  # the last two for an absurd number
            raise _invalid(self._file.where(self._line_number), error) from None

    def _events(self) -> Iterator[_Event]:
        depth = 0
        source = ijson.from_iter(self._chunks())
        for kind, value in ijson.basic_parse(source, multiple_values=True):
            if kind in ("start_map", "start_array"):
                depth += 1
            elif kind in ("end_map", "end_array"):
                depth -= 1
            if depth > MOST_NESTING:  # ijson's memory grows with the square of the depth
                raise _too_deep(self._file.where(self._line_number))
            # With its own `use_float`, ijson rejects integers past 64 bits.
            yield kind, float(value) if isinstance(value, Decimal) else value

    def _chunks(self) -> Iterator[bytes]:
        held_back = ""
        for piece in self._file.pieces():
            self._line_number = piece.number
            self._record_size += len(piece.text)
            if self._record_size > MOST_CHARACTERS:
                raise self._file.too_long(piece.number)
            text = held_back + piece.text
            end = _chunk_end(text)
            held_back = text[end:]
            if end:
                yield _standard_json(text[:end])
        yield _standard_json(held_back + "\n")


def _chunk_end(text: str) -> int:
    """The end of the line, or else its last comma, so that nothing that `_standard_json` mends is cut in two."""
    if text.endswith("\n") and not text.rstrip().endswith(","):
        return len(text)
    return max(text.rfind(","), 0)


def _standard_json(text: str) -> bytes:
    """Without what ijson rejects, and Python's `json` writes or an edit by hand leaves."""
    if _ENDLESS_INTEGER.search(text):
        raise ValueError("a number has over 4,300 digits")
    text = _TRAILING_COMMA.sub("", text)
    text = _NOT_FINITE_VALUE.sub(":null", text)
    text = _ESCAPE.sub(lambda escape: "?" if escape[1] else escape[0], text)
    return text.encode()


def _numbered(file: TextFile, values: Iterable[object]) -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        yield Row(f"{file.path}, record {number}", value)


def _unwrapped(values: Iterator[object], columns: Columns) -> Iterator[object]:
    """The values themselves, or the records inside a lone `{"data": [...]}`."""
    start = list(itertools.islice(values, 2))
    if len(start) == 1 and isinstance(start[0], dict):
        yield from _rows_of_columns(start[0]) or _records_in(start[0], columns)
    else:
        yield from start
        yield from values


def _rows_of_columns(whole: dict[str, object]) -> list[object]:
    """The rows of a table that pandas wrote by its columns, or with `orient="split"`. Empty for anything else."""
    match whole:
        case {"columns": [*names], "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    if any(name.lower() in _LIST_COLUMNS for name in whole):
        return []

    keyed = [dict(enumerate(cells)) if isinstance(cells, list) else cells for cells in whole.values()]
    columns = [cells for cells in keyed if isinstance(cells, dict)]
    if not columns or len(columns) < len(whole) or any(cells.keys() != columns[0].keys() for cells in columns):
        return []
    if any(isinstance(cell, dict | list) for cells in columns for cell in cells.values()):
        return []
    return [{name: cells[key] for name, cells in zip(whole, columns, strict=True)} for key in columns[0]]


def _records_in(whole: dict[str, object], columns: Columns) -> list[object]:
    """An object with one list is either a wrapper around records, or one record with a list such as its tags."""
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and key.lower() not in _LIST_COLUMNS}
    if len(lists) != 1:
        return [whole]
    key, elements = lists.popitem()
    texts = {name: value for name, value in whole.items() if isinstance(value, str)}
    if key.lower() in _DATA_KEYS and "text" not in texts:
        return elements
    if any(is_text_column(name, columns) for name in texts):
        return [whole]
    longest_text = max(map(len, texts.values()), default=0)
    if longest_text > len(json.dumps(elements, ensure_ascii=False)):
        return [whole]
    return elements


def _invalid(where: str, error: Exception) -> QuantizationError:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else str(error).partition("\n")[0].rstrip(".")
    if "premature EOF" in cause:
        return QuantizationError(f"{where}: invalid JSON (it is not closed). Check that the file is complete.")
    return QuantizationError(f"{where}: invalid JSON ({cause}). Fix or remove it.")


def _too_deep(where: str) -> QuantizationError:
    return QuantizationError(f"{where}: a record nests deeper than {MOST_NESTING} levels. Flatten it.")
