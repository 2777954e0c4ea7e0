"""Finds a table's header among its first rows, or names the columns of a table that has none."""

import re
from collections import Counter
from typing import TypeAlias

from .records import Columns, is_known_column, is_number, plain_name

Cells: TypeAlias = list[str]

MOST_COLUMNS = 10_000
_MOST_TITLE_ROWS = 20
_LONGEST_CLASS_NAME = 20
_IDENTIFIER = re.compile(r"[\w.-]{1,24}")
_MISSING_VALUE = re.compile(r"nan|-?inf(inity)?|n/?a|none|null|[-?]|#\S+", re.IGNORECASE)  # the last is Excel's #N/A
_LABEL_SEPARATOR = re.compile(",|##")  # between a sample's classes, and between the levels of one
_SHORT_PHRASE = re.compile(r"[^\s，。！？]{0,24}( \S{1,24}){0,2}")


def trimmed(row: Cells) -> Cells:
    """Without the spaces around its cells, and the empty cells with which a spreadsheet pads it."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def usual_width(rows: list[Cells]) -> int:
    widths = Counter(len(row) for row in rows if row)
    return max(widths, key=lambda width: widths[width], default=0)


def named_header(rows: list[Cells], columns: Columns) -> int | None:
    """The index of the row that names a column that we know, or that the user chose. A title is narrower."""
    filled = [index for index, row in enumerate(rows) if row]
    candidates = [index for index in filled[:_MOST_TITLE_ROWS] if _names_columns(rows, index, columns)]
    return max(candidates, key=lambda index: len(rows[index]), default=None)


def guessed_header(rows: list[Cells]) -> int | None:
    """The first full row, if it has words above numbers, or short names above sentences."""
    width = usual_width(rows)
    full = [row for row in rows if row and len(row) == width]
    if len(full) < 2:
        return None
    first = full[0]
    if any(is_number(cell) or _MISSING_VALUE.fullmatch(cell) for cell in first):
        return None
    below = [_column(full[1:], position) for position in range(width)]
    if any(_are_numbers(values) for values in below):
        return rows.index(first)
    if any(_is_class(first, position, full) for position in range(width)):
        return None
    are_names = all(_IDENTIFIER.fullmatch(cell) for cell in first)
    has_sentences = any(min(map(len, values)) > len(name) for name, values in zip(first, below, strict=True))
    return rows.index(first) if are_names and has_sentences else None


def positional_names(rows: list[Cells], columns: Columns) -> list[str]:
    """1, 2, ..., except that a last or first column of classes is the label, and two others beside it a pair."""
    width = usual_width(rows)
    full = [row for row in rows if len(row) == width]
    numbers = [str(number) for number in range(1, width + 1)]
    if width < 2:
        return numbers
    if _are_labels(_column(full, width - 1)):
        names = ["text_a", "text_b", "label"] if width == 3 else [*numbers[:-1], "label"]
    elif _are_labels(_column(full, 0)):
        names = ["label", "text_a", "text_b"] if width == 3 else ["label", *numbers[1:]]
    else:
        return numbers
    return [number if number in columns.names else name for number, name in zip(numbers, names, strict=True)]


def _names_columns(rows: list[Cells], index: int, columns: Columns) -> bool:
    """One word does not make a header: a class may be called "query", and a whole text may be "content"."""
    row = rows[index]
    if len(row) > MOST_COLUMNS:
        return False
    if any("\t" in cell for cell in row):  # a line of a TSV file, cut at its commas
        return False
    known = [position for position, cell in enumerate(row) if is_known_column(cell, columns)]
    if len(known) != 1:
        return bool(known)
    position = known[0]
    if _are_numbers(_column(rows[index + 1 :], position)):
        return True
    is_clear = plain_name(row[position]) in ("text", "label") or row[position] in columns.names
    if len(row) == 1:  # titles are as wide as such a table
        return is_clear or not _continues_table(rows, index)
    if _is_class(row, position, rows) or _continues_table(rows, index):
        return False
    if all(_SHORT_PHRASE.fullmatch(cell) for cell in row) and not is_number(row[-1]):
        return True
    # Beside long cells, such as the questions of a survey, it takes a clear name in a row of the table's shape.
    return is_clear and (index == 0 or len(row) == usual_width(rows))


def _continues_table(rows: list[Cells], index: int) -> bool:
    """Whether a row follows straight on two of its own width."""
    return index >= 2 and len(rows[index - 2]) == len(rows[index - 1]) == len(rows[index])


def _is_class(row: Cells, position: int, rows: list[Cells]) -> bool:
    """Whether a cell's value comes again in its column, among short or repetitive values."""
    others = _column([other for other in rows if other != row], position)
    are_short = all(len(value) <= _LONGEST_CLASS_NAME for value in others)
    return row[position] in others and (are_short or _are_repetitive(others))


def _column(rows: list[Cells], position: int) -> list[str]:
    return [row[position] for row in rows if position < len(row)]


def _are_numbers(values: list[str]) -> bool:
    return bool(values) and all(is_number(value) for value in values)


def _are_repetitive(values: list[str]) -> bool:
    return len(set(values)) <= len(values) / 2


def _are_labels(values: list[str]) -> bool:
    if _are_numbers([value for value in values if not _MISSING_VALUE.fullmatch(value)]):
        return True
    several = [name for value in values for name in _LABEL_SEPARATOR.split(value)]
    return any(_are_repetitive(names) and max(map(len, names)) <= _LONGEST_CLASS_NAME for names in (values, several))
