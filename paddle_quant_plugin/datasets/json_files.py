"""Reads JSON Lines and JSON. The content decides which it is, because PaddleNLP names JSON Lines `train.json`."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import QuantizationError
from .files import MAX_CHARACTERS, TextFile
from .records import CHAT_COLUMNS, Columns, Row, is_known_column

_BLOCK_CHARACTERS = 1 << 20
_COMMA = re.compile(r"\s*,\s*")
_OBJECT_START = re.compile(r"""\{\s*["'][^"']+["']\s*:""")
_DOCUMENT_START = re.compile(r'(\[\s*\{|\{\n)\s*"[^"\n]+"\s*:|\[\s*"[^"\n]*"\s*,\s*"')
_DATA_KEYS = ("data", "records", "rows", "examples", "samples", "instances", "items")
_LIST_COLUMNS = (*CHAT_COLUMNS, "src", "tgt", "input_ids", "tokens")  # each holds a list within one record
_DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # Python writes a missing value as NaN


def looks_like_json(file: TextFile) -> bool:
    """Returns whether a plain text file holds JSON, as the `train.txt` of PaddleNLP's information extraction does."""
    # Comment lines are ignored here, so that JSON with comments is not taken for prose. The parser then refuses them.
    lines = [line.strip() for line in file.head if line.strip() and not line.startswith(("//", "#"))]
    objects = [line for line in lines if _OBJECT_START.match(line)]
    if objects and len(objects) >= len(lines) / 2:
        return True
    return bool(_DOCUMENT_START.match("\n".join(lines[:3])))


def read_json_rows(file: TextFile, columns: Columns) -> Iterable[Row]:
    """Returns the rows of JSON Lines, of an array, or of an object around an array."""
    start = next((line.strip() for line in file.head if line.strip()), "")
    if start.startswith("[") and not _is_json(start):
        return _number_rows(file, _stream_array(file))

    lines = (line for line in file.read_lines() if line.text.strip())
    first_lines = list(itertools.islice(lines, 2))
    if not first_lines or (len(first_lines) > 1 and _is_json(first_lines[0].text)):
        all_lines = itertools.chain(first_lines, lines)
        return (Row(file.locate(line.number), _parse(file, line.text, line.number)) for line in all_lines)

    where = file.locate(first_lines[0].number)
    text = "".join(file.read_start())
    if len(text) > MAX_CHARACTERS:
        raise QuantizationError(
            f"{where}: the object that starts here is invalid JSON, or has over {MAX_CHARACTERS:,} characters. "
            "Save the records as JSON Lines, or as a bare array."
        )
    document = _parse(file, text, 1)
    values = _unwrap_records(file, document, columns) if isinstance(document, dict) else document
    return _number_rows(file, values) if isinstance(values, list) else [Row(where, document)]


def _parse(file: TextFile, text: str, first_line: int) -> Any:
    """Returns the value of a JSON text that starts at `first_line` of the file."""
    try:
        return _DECODER.decode(text.rstrip())
    except (ValueError, RecursionError) as error:  # a number with thousands of digits raises a plain ValueError
        where = file.locate(first_line + getattr(error, "lineno", 1) - 1)
        cause = getattr(error, "msg", error)
        limit = f", or a record of over {MAX_CHARACTERS:,} characters" if len(text) > MAX_CHARACTERS else ""
        raise QuantizationError(f"{where}: invalid JSON ({cause}){limit}. Fix or remove it.") from None


def _is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _stream_array(file: TextFile) -> Iterator[object]:
    """Yields the elements of a JSON array, and holds only a part of the file in memory at a time.

    It uses no streaming JSON library, because those refuse NaN.
    """
    text = ""
    first_line = 1
    due_length = _BLOCK_CHARACTERS
    for chunk in file.read_chunks():
        text += chunk.text
        if len(text) < due_length:
            continue
        values, end = _decode_elements(text)
        if values:
            yield from values
            first_line += text.count("\n", 0, end)
            text = "[" + text[end:]
        due_length = len(text) + _BLOCK_CHARACTERS
        if len(text) > MAX_CHARACTERS:
            break
    yield from _parse(file, text, first_line)


def _decode_elements(text: str) -> tuple[list[object], int]:
    """Decodes the start of a JSON array. Returns the elements that a comma follows, and the offset of the rest."""
    values = []
    position = len(text) - len(text.lstrip().removeprefix("[").lstrip())
    with contextlib.suppress(ValueError, RecursionError):  # the element is cut short, or `_parse` will refuse it
        while True:
            value, end = _DECODER.raw_decode(text, position)
            comma = _COMMA.match(text, end)
            if not comma:
                break
            values.append(value)
            position = comma.end()
    return values, position


def _number_rows(file: TextFile, values: Iterable[object]) -> Iterator[Row]:
    for number, value in enumerate(values, 1):
        yield Row(f"{file.path}, record {number}", value)


def _unwrap_records(file: TextFile, document: dict[str, Any], columns: Columns) -> list[object] | None:
    """Returns the records in a pandas table or in `{"data": [...]}`, or None if the object is itself a record."""
    match document:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):  # orient="split"
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    arrays = {name: value for name, value in document.items() if isinstance(value, list)}
    if any(name.lower() in _LIST_COLUMNS for name in arrays):
        return None
    table = _transpose_columns(document)
    if table or len(arrays) != 1:
        return table or None

    name, values = arrays.popitem()
    text_names = [key for key, value in document.items() if isinstance(value, str)]
    if name.lower() in _DATA_KEYS and "text" not in text_names:
        return values
    if any(is_known_column(key, columns) for key in text_names):
        return None
    if text_names and not all(isinstance(value, dict) for value in values):
        raise QuantizationError(
            f"{file.path}: either {text_names[0]} or {name} could hold the text. Save the records as a bare array."
        )
    return values


def _transpose_columns(document: dict[str, object]) -> list[object]:
    """Returns the rows of a table that pandas wrote column by column, or an empty list for any other object."""
    values = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
    columns = [value for value in values if isinstance(value, dict)]
    if not columns or len(columns) < len(document) or any(column.keys() != columns[0].keys() for column in columns):
        return []
    if any(isinstance(cell, dict | list) for column in columns for cell in column.values()):
        return []
    return [{name: column[key] for name, column in zip(document, columns, strict=True)} for key in columns[0]]
