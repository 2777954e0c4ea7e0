"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from .records import is_known_column, is_number
from .text import MOST_CHARACTERS, format_of, lines

_HEAD_LINES, _MOST_TITLE_ROWS = 500, 20


def _parse(head: list[str], dialect: dict[str, Any], complete: bool) -> list[list[str]] | None:
    rows: list[list[str]] = []
    try:
        rows.extend(csv.reader(head, strict=True, **dialect))
    except csv.Error as error:
        if complete or "end of data" not in str(error):
            return None
    return rows


def _trimmed(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _header_index(rows: list[list[str]], wanted: Sequence[str]) -> int | None:
    filled = [(index, row) for index, row in enumerate(map(_trimmed, rows)) if row][:_MOST_TITLE_ROWS]
    named = [(index, row) for index, row in filled if any(is_known_column(cell, wanted) for cell in row)]
    return max(named, key=lambda each: len(each[1]))[0] if named else None


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    widths = Counter(len(row) for row in map(_trimmed, rows) if row)
    width, count = widths.most_common(1)[0] if widths else (0, 0)
    return width, count / max(1, widths.total())


def _sniff(path: Path, head: list[str], wanted: Sequence[str]) -> tuple[dict[str, Any], list[list[str]]]:
    """Prefers the delimiter that shows a header, then the one that splits every row alike."""
    delimiters = ",;\t|" if format_of(path) == ".csv" else "\t,;|"
    best: tuple[tuple, dict[str, Any], list[list[str]]] = ((), {}, [])
    for delimiter in delimiters:
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True}
        rows = _parse(head, dialect, len(head) < _HEAD_LINES)
        if rows is None and delimiter == "\t":  # GLUE and its kin write quotes as plain characters
            dialect["quoting"] = csv.QUOTE_NONE
            rows = _parse(head, dialect, True)
        header = _header_index(rows or [], wanted)
        width, regularity = _usual_width(rows or [])
        if header is not None:
            score: tuple = (2, len(_trimmed((rows or [])[header])) > 1, regularity)
        else:
            score = (rows is not None, width > 1 and regularity > 0.8, regularity)
        if score > best[0]:
            best = score, dialect, rows or []
    return best[1], best[2]


def _guess_header(rows: list[list[str]]) -> int | None:
    """A row of unknown names is a header if it has short words above numbers or above sentences."""
    width = _usual_width(rows)[0]
    full = [(index, row) for index, row in enumerate(map(_trimmed, rows)) if len(row) == width]
    if len(full) < 2 or any(map(is_number, full[0][1])):
        return None
    columns = list(zip(*(row for _, row in full[1:]), strict=True))
    has_numbers = any(all(map(is_number, column)) for column in columns)
    has_sentences = any(min(map(len, column)) > len(name) for name, column in zip(full[0][1], columns, strict=True))
    are_names = all(re.fullmatch(r"[\w.-]{1,24}", name) for name in full[0][1])
    return full[0][0] if has_numbers or (has_sentences and are_names) else None


def table_rows(path: Path, wanted: Sequence[str] = ()) -> Iterator[tuple[str, dict[str, str]]]:
    """Rows by column name. Without a header the names are 1, 2, ..., and a last column of short values is the label."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    source = (line for _, line in lines(path))
    head = list(itertools.islice(source, _HEAD_LINES))
    if head and re.fullmatch(r"sep=.\s*", head[0]):  # Excel's hint
        head[0] = "\n"
    dialect, rows = _sniff(path, head, wanted)
    header = _header_index(rows, wanted)
    header = _guess_header(rows) if header is None else header
    names = _positional_names(rows) if header is None else _trimmed(rows[header])
    if repeated := [
        name
        for name, count in Counter(name.lower() for name in names if name).items()
        if count > 1 and is_known_column(name, wanted)
    ]:
        raise QuantizationError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    reader = csv.reader(itertools.chain(head, source), strict=True, **dialect)
    try:
        for row in map(_trimmed, itertools.islice(reader, 0 if header is None else header + 1, None)):
            where = f"{path}, line {reader.line_num}"
            if len(row) > len(names):
                raise QuantizationError(
                    f"{where}: {len(row)} fields under {len(names)} columns. "
                    f"Put quotes around text that holds {dialect['delimiter']!r}."
                )
            if row and (header is None or row != names):
                yield where, dict(itertools.zip_longest(names, row, fillvalue=""))
    except csv.Error as error:
        raise QuantizationError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _positional_names(rows: list[list[str]]) -> list[str]:
    width = _usual_width(rows)[0]
    full = [row for row in map(_trimmed, rows) if len(row) == width]
    names = [str(number) for number in range(1, width + 1)]
    for column in (-1, 0) if width > 1 else ():
        values = {row[column] for row in full}
        if all(map(is_number, values)) or (max(map(len, values)) <= 20 and len(values) <= len(full) / 2):
            names[column] = "label"
            break
    texts = [index for index, name in enumerate(names) if name != "label"]
    if len(texts) == 2 and width == 3:
        names[texts[0]], names[texts[1]] = "text_a", "text_b"
    return names
