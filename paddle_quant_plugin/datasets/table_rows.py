"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from clevercsv.detect_pattern import pattern_score
from clevercsv.dialect import SimpleDialect

from ..errors import QuantizationError
from . import headers
from .headers import Cells
from .records import Columns, Row, is_known_column, is_number, plain_name
from .text import MOST_CHARACTERS, TextFile, format_of

if TYPE_CHECKING:
    from _csv import Reader as CsvReader

_log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEAD_LINES = 500
_HEAD_CHARACTERS = 8_000_000
_TABBED_LINES = 50
_TYPICAL_SHARE = 0.8  # the share of rows that sets a table's shape; titles and notes make up the rest
_EXCEL_HINT = re.compile(r"sep=.\s*")


class _Dialect(NamedTuple):
    delimiter: str
    has_quoting: bool = True

    def reader(self, lines: Iterable[str], strict: bool) -> "CsvReader":
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )


class _Fit(NamedTuple):
    """How well a delimiter suits a file. The strongest evidence comes first, so the greatest is the best.

    CleverCSV's `consistency` of the rows cannot decide alone, since prose has commas in most of its lines.
    """

    splits_header: bool
    splits_rows: bool
    matches_suffix: bool
    consistency: float


def table_rows(file: TextFile, columns: Columns) -> Iterator[Row]:
    """Rows by column name. The delimiter and the header are found in the file's head."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    head = _take_head(line.text for line in file.lines())
    dialect = _choose_dialect(file, head, columns)
    head_rows = [headers.trimmed(row) for row in _parse(head, dialect)]
    if any(len(row) > headers.MOST_COLUMNS for row in head_rows):
        raise QuantizationError(f"{file.path} has over {headers.MOST_COLUMNS:,} columns. Keep those that are needed.")
    header = headers.named_header(head_rows, columns)
    if header is None:
        header = headers.guessed_header(head_rows)
    if header is None:
        header_cells = None
        names = headers.positional_names(head_rows, columns)
    else:
        header_cells = head_rows[header]
        names = _distinct_names(file, header_cells, columns)
        _report_header(file, head_rows, header, columns)

    first_row = 0 if header is None else header + 1
    for number, row in itertools.islice(_numbered_rows(file, dialect), first_row, None):
        where = file.where(number)
        cells = headers.trimmed(row)
        if len(cells) > len(names):
            raise QuantizationError(
                f"{where}: {len(cells)} fields under {len(names)} columns. "
                f"Put quotes around text that holds {dialect.delimiter!r}."
            )
        if cells and cells != header_cells:  # joined files repeat their header
            yield Row(where, dict(itertools.zip_longest(names, cells, fillvalue="")))


def _numbered_rows(file: TextFile, dialect: _Dialect) -> Iterator[tuple[int, Cells]]:
    """Gives each row with its last line's number. A TSV file's quotes may prove to be plain characters at any line."""
    reader = dialect.reader(_without_hint(line.text for line in file.lines()), strict=True)
    rows_read = lines_read = 0
    try:
        for row in reader:
            if dialect.delimiter == "\t" and _swallows_rows(row):
                raise csv.Error("a quote that ends here has run over several rows")
            yield reader.line_num, row
            rows_read += 1
            lines_read = reader.line_num
    except csv.Error as error:
        has_quoted_line_break = lines_read > rows_read
        if dialect != _Dialect("\t") or has_quoted_line_break:
            raise QuantizationError(f"{file.where(reader.line_num)}: {error}. Check its quotes.") from None
        yield from itertools.islice(_numbered_rows(file, _Dialect("\t", has_quoting=False)), rows_read, None)


def _without_hint(lines: Iterator[str]) -> Iterator[str]:
    """Excel's first line `sep=;` is blanked and not removed, so that the lines keep their numbers."""
    for first in itertools.islice(lines, 1):
        yield "\n" if _EXCEL_HINT.fullmatch(first) else first
    yield from lines


def holds_tabbed_rows(file: TextFile) -> bool:
    """PaddleNLP's classification data is text, a tab and a label, in a .txt file."""
    lines = [line.text.strip() for line in itertools.islice(file.lines(), _TABBED_LINES)]
    filled = [line for line in lines if line]
    tabbed = [line for line in filled if "\t" in line]
    return len(tabbed) > _TYPICAL_SHARE * len(filled)


def _take_head(lines: Iterator[str]) -> list[str]:
    head = []
    size = 0
    for line in itertools.islice(_without_hint(lines), _HEAD_LINES):
        head.append(line)
        size += len(line)
        if size > _HEAD_CHARACTERS:
            break
    return head


def _parse(head: list[str], dialect: _Dialect) -> list[Cells]:
    """As many rows as parse. The reading proper reports what is wrong, with its line."""
    rows = []
    try:
        for row in dialect.reader(head, strict=False):
            rows.append(row)
    except csv.Error:
        pass
    return rows


def _choose_dialect(file: TextFile, head: list[str], columns: Columns) -> _Dialect:
    text = "".join(head)
    is_tsv = format_of(file.path) != ".csv"  # which spreadsheets use for any delimiter
    dialects = [_dialect_of(delimiter, head) for delimiter in _DELIMITERS]
    fits = {}
    has_lone_name = False
    for dialect in dialects:
        rows = _parse(head, dialect)
        header = headers.named_header([headers.trimmed(row) for row in rows], columns)
        header_width = 0 if header is None else len(rows[header])
        has_lone_name |= header_width == 1
        fits[dialect] = _Fit(
            splits_header=header_width > 1,
            splits_rows=_are_split(rows),
            matches_suffix=is_tsv and dialect.delimiter == "\t",
            consistency=pattern_score(text, SimpleDialect(dialect.delimiter, '"', "")),
        )
    best = max(dialects, key=lambda dialect: fits[dialect])
    if fits[best].splits_header or (fits[best].splits_rows and not has_lone_name):
        return best
    # One column, whose commas and semicolons belong to the text.
    return min(dialects, key=lambda dialect: (text.count(dialect.delimiter), dialect.delimiter != "\t"))


def _dialect_of(delimiter: str, head: list[str]) -> _Dialect:
    """GLUE and its kin write TSV with quotes as plain characters, which then fail to pair up within a row."""
    quoted = _Dialect(delimiter)
    if delimiter != "\t":
        return quoted
    try:
        has_quoting = not any(_swallows_rows(row) for row in quoted.reader(head, strict=True))
    except csv.Error as error:
        is_cut = len(head) == _HEAD_LINES or sum(map(len, head)) > _HEAD_CHARACTERS
        has_quoting = is_cut and "end of data" in str(error)  # the head may end inside a field
    return _Dialect(delimiter, has_quoting)


def _swallows_rows(row: Cells) -> bool:
    """Whether a row of a TSV file spans several lines, each of which has the tabs of a whole row."""
    lines = "\t".join(row).split("\n")
    tab_counts = [line.strip().count("\t") for line in lines if line.strip()]
    return len(row) > 1 and len(tab_counts) > 1 and set(tab_counts) == {len(row) - 1}


def _are_split(rows: list[Cells]) -> bool:
    """Whether rows are split alike, or end in a class number. Prose that is cut at its commas does neither."""
    filled = [row for row in rows if headers.trimmed(row)]
    width = headers.usual_width(filled)
    alike = [row for row in filled if len(row) == width]
    labelled = [row for row in filled if len(row) > 1 and is_number(row[-1].strip())]
    return (width > 1 and len(alike) > _TYPICAL_SHARE * len(filled)) or len(labelled) > len(filled) / 2


def _distinct_names(file: TextFile, header: Cells, columns: Columns) -> list[str]:
    names = []
    seen = set()
    for number, name in enumerate(header, 1):
        is_repeated = bool(name) and plain_name(name) in seen
        if is_repeated and is_known_column(name, columns):
            raise QuantizationError(f"{file.path} has two columns named {name.lower()!r}. Rename one.")
        seen.add(plain_name(name))
        names.append(f"{number}_{name}" if is_repeated else name)
    return names


def _report_header(file: TextFile, rows: list[Cells], header: int, columns: Columns) -> None:
    """Says what is left out that could have been data."""
    skipped = sum(1 for row in rows[:header] if row)
    if skipped:
        _log.warning("%s: skipped %d row(s) above the header %s.", file.path, skipped, rows[header])
    elif not any(is_known_column(name, columns) for name in rows[header]):
        _log.warning("%s: took the first row, %s, for a header.", file.path, rows[header])
