"""Reads CSV, TSV, Parquet and CoNLL. The delimiter, the quoting and the header of a table are detected."""

import _csv
import csv
import itertools
import logging
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import QuantizationError
from .files import MAX_CHARACTERS, TextFile
from .records import Columns, Row, is_known_column, is_number, normalize_name

_log = logging.getLogger(__name__)

_Cells = list[str]

_DELIMITERS = "\t;|,"  # the rarest in prose first
_QUOTING_ROWS = 20_000
_MAX_COLUMNS = 10_000
_MAX_TITLE_ROWS = 20
_MAX_CLASS_NAME_LENGTH = 20
_TYPICAL_SHARE = 0.8  # more than this share of a table's rows look alike; titles and notes make up the rest
_PARQUET_BATCH_ROWS = 256
_CONLL_CHECKED_LINES = 200
_MAX_CONLL_COLUMNS = 4
_CONLL_TAG = re.compile(r"O|[BIMESLU]([-_]\S+)?|\S+-[BIMES]")
_IDENTIFIER = re.compile(r"[\w.-]{1,24}")
_SHORT_PHRASE = re.compile(r"[^\s，。！？]{0,24}( \S{1,24}){0,2}")
_MISSING_VALUE = re.compile(r"nan|-?inf(inity)?|n/?a|none|null|[-?]|#\S+", re.IGNORECASE)  # the last is Excel's #N/A
_LABEL_SEPARATOR = re.compile(",|##")  # between a sample's classes, and between the levels of one class


class _QuotingError(QuantizationError):
    """A table's quotes do not pair up."""


def read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS)
        values = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, value in enumerate(values, 1):
            yield Row(f"{path}, row {number}", value)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise QuantizationError(f"{path} is no readable Parquet file ({error}). Check that it is complete.") from None


def looks_like_tsv(file: TextFile) -> bool:
    """Returns whether most lines of a plain text file have a tab, as in PaddleNLP's classification data."""
    lines = [line.strip() for line in file.head if line.strip()]
    return sum("\t" in line for line in lines) > _TYPICAL_SHARE * len(lines)


def read_table(file: TextFile, columns: Columns) -> Iterator[Row]:
    """Yields each row of a CSV or TSV file as a mapping from column names to cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    delimiter = _choose_delimiter(file, columns)
    has_quoting = delimiter != "\t" or _has_valid_quoting(file)
    head = _parse_head(file, delimiter, has_quoting)
    if any(len(row) > _MAX_COLUMNS for row in head):
        raise QuantizationError(f"{file.path} has over {_MAX_COLUMNS:,} columns. Keep those that are needed.")
    header = _find_known_header(head, columns) or _find_unknown_header(head)
    rows = _parse(file, delimiter, has_quoting)
    if header:
        _check_header(file, header, head.index(header), columns)
        rows = itertools.islice(rows, head.index(header) + 1, None)
    names = header or _name_headerless_columns(head, columns)

    for where, cells in rows:
        if len(cells) > len(names):
            raise QuantizationError(
                f"{where}: {len(cells)} fields under {len(names)} columns. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        if not has_quoting and len(cells) < len(names) and cells[-1].count('"') % 2:
            raise QuantizationError(f"{where}: a quoted field spans lines, but other quotes do not pair up. Fix them.")
        if cells != header:  # joined files repeat their header
            yield Row(where, dict(itertools.zip_longest(names, cells, fillvalue="")))


def _create_reader(lines: Iterable[str], delimiter: str, has_quoting: bool, strict: bool) -> "_csv.Reader":
    quote = '"' if has_quoting else None
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)


def _parse(file: TextFile, delimiter: str, has_quoting: bool) -> Iterator[tuple[str, _Cells]]:
    """Yields the location and the cells of each row that is not blank. Without `has_quoting`, a quote is plain text."""
    reader = _create_reader((line.text for line in file.read_lines()), delimiter, has_quoting, strict=True)
    try:
        for row in reader:
            if delimiter == "\t" and _spans_rows(row):
                raise csv.Error("a quote that ends here has run over several rows")
            if cells := _trim(row):
                yield file.locate(reader.line_num), cells
    except csv.Error as error:
        raise _QuotingError(f"{file.locate(reader.line_num)}: {error}. Check its quotes.") from None


def _parse_head(file: TextFile, delimiter: str, has_quoting: bool) -> list[_Cells]:
    """Returns the first rows that are not blank. A wrong delimiter or a stray quote raises no error here."""
    rows = map(_trim, _create_reader(file.head, delimiter, has_quoting, strict=False))
    return [cells for cells in rows if cells]


def _trim(row: _Cells) -> _Cells:
    """Returns a row's stripped cells, without what spreadsheets add: empty cells at the end, and the line `sep=;`."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return [] if cells == ["sep="] else cells


def _has_valid_quoting(file: TextFile) -> bool:
    """Returns whether a TSV file quotes its fields as spreadsheets do. In GLUE's files, a quote is plain text."""
    try:
        for _ in itertools.islice(_parse(file, "\t", has_quoting=True), _QUOTING_ROWS):
            pass
    except _QuotingError:
        return False
    return True


def _spans_rows(row: _Cells) -> bool:
    """Returns whether stray quotes have merged several rows of a TSV file: each line has the tabs of a whole row."""
    lines = "\t".join(row).split("\n")
    tab_counts = [line.strip().count("\t") for line in lines if line.strip()]
    return len(row) > 1 and len(tab_counts) > 1 and set(tab_counts) == {len(row) - 1}


def _choose_delimiter(file: TextFile, columns: Columns) -> str:
    """Returns the delimiter that gives the widest known header, or else the first that splits the rows into a table.

    `csv.Sniffer` will not do, since it takes the commas of prose for delimiters. A table of one column gets a tab.
    """
    heads = {delimiter: _parse_head(file, delimiter, has_quoting=delimiter != "\t") for delimiter in _DELIMITERS}
    headers = {delimiter: _find_known_header(head, columns) for delimiter, head in heads.items()}
    widest = max(_DELIMITERS, key=lambda delimiter: len(headers[delimiter]))
    if headers[widest]:
        return widest
    return next((delimiter for delimiter, head in heads.items() if _is_table(head)), "\t")


def _is_table(rows: list[_Cells]) -> bool:
    """Returns whether most rows have equally many cells or end in a class number. Prose cut at commas does neither."""
    full = [row for row in _select_full_rows(rows) if len(row) > 1]
    labelled = [row for row in rows if len(row) > 1 and is_number(row[-1])]
    return len(full) > _TYPICAL_SHARE * len(rows) or len(labelled) > len(rows) / 2


def _select_full_rows(rows: list[_Cells]) -> list[_Cells]:
    """Returns the rows that have the most common number of cells."""
    width = statistics.mode(map(len, rows)) if rows else 0
    return [row for row in rows if len(row) == width]


def _find_known_header(rows: list[_Cells], columns: Columns) -> _Cells:
    """Returns the widest of the first rows that name a usual or user-chosen column, or an empty list if none does."""
    headers = [row for index, row in enumerate(rows[:_MAX_TITLE_ROWS]) if _is_known_header(rows, index, columns)]
    return max(headers, key=len, default=[])


def _is_known_header(rows: list[_Cells], index: int, columns: Columns) -> bool:
    """Returns whether a row names a usual or user-chosen column, and is not data that happens to hold such a name."""
    row = rows[index][:_MAX_COLUMNS]
    known = [cell for cell in row if is_known_column(cell, columns)]
    if not known or any("\t" in cell for cell in row):  # a line of a TSV file, cut at its commas
        return False
    name = normalize_name(known[0])
    if len(known) > 1 or name in map(normalize_name, columns.names) or (name == "text" and len(row) == 1):
        return True
    # One usual name may be data: a class may be called "query", and a whole text may be "content".
    follows_data = index >= 2 and len(rows[index - 2]) == len(rows[index - 1]) == len(row)
    if follows_data or _recurs_in_column(row, row.index(known[0]), rows):
        return False
    has_only_names = all(_SHORT_PHRASE.fullmatch(cell) for cell in row) and not is_number(row[-1])
    return has_only_names or (index == 0 and name in ("text", "label"))


def _find_unknown_header(rows: list[_Cells]) -> _Cells:
    """Returns a header without any usual column name, or an empty list if there seems to be none.

    The first row of full width is the header if it has words above numbers, or short names above sentences.
    """
    full = _select_full_rows(rows)
    if len(full) < 2 or any(is_number(cell) or _MISSING_VALUE.fullmatch(cell) for cell in full[0]):
        return []
    first = full[0]
    below = list(zip(*full[1:], strict=True))
    if any(all(map(is_number, values)) for values in below):
        return first
    has_only_names = all(map(_IDENTIFIER.fullmatch, first))
    has_class = any(_recurs_in_column(first, position, full) for position in range(len(first)))
    has_sentences = any(min(map(len, values)) > len(name) for name, values in zip(first, below, strict=True))
    return first if has_only_names and has_sentences and not has_class else []


def _recurs_in_column(row: _Cells, position: int, rows: list[_Cells]) -> bool:
    """Returns whether a cell's value comes again in its column, as a class label does and a column's name does not."""
    return any(other != row and other[position : position + 1] == [row[position]] for other in rows)


def _check_header(file: TextFile, header: _Cells, rows_above: int, columns: Columns) -> None:
    """Refuses a repeated column name. Warns if rows above the header are skipped, or if the header is a guess."""
    for name, count in Counter(normalize_name(name) for name in header if name).items():
        if count > 1:
            raise QuantizationError(f"{file.path} has two columns named {name!r}. Rename one.")
    if rows_above:
        _log.warning("%s: skipped %d row(s) above the header %s.", file.path, rows_above, header)
    elif not any(is_known_column(name, columns) for name in header):
        _log.warning("%s: took the first row, %s, for a header.", file.path, header)


def _name_headerless_columns(rows: list[_Cells], columns: Columns) -> list[str]:
    """Returns names for the columns of a table without a header: "1", "2" and so on.

    A last or first column of classes is named "label", and exactly two other columns are named as a pair of texts. A
    column that the user chose by its number keeps that number.
    """
    full = _select_full_rows(rows)
    width = len(full[0]) if full else 0
    numbers = [str(number) for number in range(1, width + 1)]
    if width > 1 and _are_labels([row[-1] for row in full]):
        names = ["text_a", "text_b", "label"] if width == 3 else [*numbers[:-1], "label"]
    elif width > 1 and _are_labels([row[0] for row in full]):
        names = ["label", "text_a", "text_b"] if width == 3 else ["label", *numbers[1:]]
    else:
        return numbers
    return [number if number in columns.names else name for number, name in zip(numbers, names, strict=True)]


def _are_labels(values: list[str]) -> bool:
    """Returns whether a column holds numbers or a few short class names. A cell may join several names."""
    present = [value for value in values if not _MISSING_VALUE.fullmatch(value)]
    if present and all(map(is_number, present)):
        return True
    parts = [name for value in values for name in _LABEL_SEPARATOR.split(value)]
    return _are_class_names(values) or _are_class_names(parts)


def _are_class_names(names: list[str]) -> bool:
    return len(set(names)) <= len(names) / 2 and max(map(len, names)) <= _MAX_CLASS_NAME_LENGTH


def looks_like_conll(file: TextFile) -> bool:
    """Returns whether a file has a word and its tag on each line, as in CoNLL."""
    rows = [line.split() for line in file.head[:_CONLL_CHECKED_LINES] if line.strip()]
    return bool(rows) and all(len(row) <= _MAX_CONLL_COLUMNS and _CONLL_TAG.fullmatch(row[-1]) for row in rows)


def read_conll(file: TextFile) -> Iterator[Row]:
    """Yields a row with `tokens` and `tags` for each sentence of a CoNLL file. A blank line ends a sentence."""
    for is_sentence, group in itertools.groupby(file.read_lines(), lambda line: bool(line.text.strip())):
        lines = list(group)
        rows = [line.text.split() for line in lines]
        rows = [row for row in rows if len(row) > 1 and row[0] != "-DOCSTART-"]  # a lone tag belongs to a space
        if is_sentence and rows:
            sentence = {"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]}
            yield Row(file.locate(lines[0].number), sentence)
