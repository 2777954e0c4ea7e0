"""Turns a path, a `datasets` name or a Python iterable into records and running text."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..errors import QuantizationError
from .conll import conll_rows, holds_conll
from .folders import files_in, name_unread
from .hub_rows import hub_rows, is_dataset_name
from .json_rows import holds_json_document, holds_json_lines, json_lines, json_rows
from .nested_rows import unnested
from .python_rows import python_rows
from .records import Columns, Record, Row, to_record, with_spans, with_tags
from .samples import Use
from .table_rows import holds_tabbed_rows, table_rows
from .text import format_of, open_text
from .token_rows import TokenRecord, token_records

_JSON_FORMATS = (".json", ".jsonl", ".ndjson")
_TABLE_FORMATS = (".csv", ".tsv")
_PLAIN_FORMATS = (".txt", ".text", ".md", ".raw", ".tokens")
_DATA_FORMATS = (*_JSON_FORMATS, *_TABLE_FORMATS, *_PLAIN_FORMATS, ".parquet")
_UNSUPPORTED_FORMATS = (".xlsx", ".xls", ".docx", ".pdf", ".zip", ".7z", ".rar", ".tar", ".tgz", ".xz", ".npz", ".npy")
_COMPANION_FILES = ("readme", "license", "label", "labels")
_PARQUET_BATCH_ROWS = 256
_RECORD_READERS: dict[Use | None, Callable[[Row, Columns], Record | None]] = {
    Use.EXTRACTION: with_spans,
    Use.TAGGING: with_tags,
}


@dataclass(frozen=True)
class RunningText:
    """A plain file, to be cut into windows."""

    pieces: Iterator[str]


Item: TypeAlias = Record | TokenRecord | RunningText


@dataclass(frozen=True)
class Reader:
    """`running_text` asks for plain files whole, not by the line. `encoding` is that of text files, if known."""

    columns: Columns
    running_text: bool
    encoding: str | None = None
    use: Use | None = None

    def read(self, data: object, held_out: bool) -> Iterator[Item]:
        """`held_out` prefers a dataset's evaluation split."""
        if not isinstance(data, str | os.PathLike):
            yield from self._from_rows(python_rows(data))
            return
        name = os.fspath(data)
        path = Path(name).expanduser()
        if os.path.isdir(path):  # unlike Path's, these are simply false for a name that is too long
            for file in _data_files(path):
                yield from self._from_file(file)
        elif os.path.exists(path):
            yield from self._from_file(path)
        elif is_dataset_name(name) and format_of(path) not in (*_DATA_FORMATS, *_UNSUPPORTED_FORMATS):
            yield from self._from_rows(hub_rows(name, held_out))
        else:
            raise QuantizationError(f"The data file {name} does not exist. Check the path.")

    def _from_file(self, path: Path) -> Iterable[Item]:
        format = format_of(path)
        if format in _UNSUPPORTED_FORMATS:
            raise QuantizationError(f"{path} is a {format} file. Save its text as CSV, JSON Lines or plain text.")
        if format == ".parquet":
            return self._from_rows(_parquet_rows(path))

        file = open_text(path, self.encoding)
        if format in _JSON_FORMATS:
            return self._from_rows(json_rows(file, self.columns))
        if self.use is Use.TAGGING and holds_conll(file):
            return self._from_rows(conll_rows(file))
        if format in _TABLE_FORMATS:
            return self._from_rows(table_rows(file, self.columns))
        if holds_json_lines(file):
            return self._from_rows(json_lines(file))
        if holds_json_document(file):
            return self._from_rows(json_rows(file, self.columns))
        if self.running_text:
            return [RunningText(piece.text for piece in file.pieces())]
        if holds_tabbed_rows(file):
            return self._from_rows(table_rows(file, self.columns))
        return self._from_rows(Row(file.where(line.number), line.text) for line in file.lines())

    def _from_rows(self, rows: Iterable[Row]) -> Iterator[Record | TokenRecord]:
        reads_passages = self.use in (Use.RANKING, Use.EMBEDDING) and not self.columns.texts
        record_of = _RECORD_READERS.get(self.use, to_record)
        for row in unnested(rows, passages=reads_passages):
            if isinstance(row.value, Mapping) and "input_ids" in row.value and not self.columns.texts:
                yield from token_records(row.where, row.value)
                continue
            record = record_of(row, self.columns)
            if record is not None:
                yield record


def _data_files(folder: Path) -> list[Path]:
    files = sorted(files_in(folder, lambda path: format_of(path) in _DATA_FORMATS))
    if not files:
        raise QuantizationError(
            f"The folder {folder} holds no text, JSON, CSV, TSV or Parquet file. Give one that does."
        )
    companions = [path for path in files if path.stem.lower() in _COMPANION_FILES]
    if not 0 < len(companions) < len(files):
        return files
    name_unread(folder, *(path.name for path in companions))
    return [path for path in files if path not in companions]


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_BATCH_ROWS):
            for value in batch.to_pylist():
                number += 1
                yield Row(f"{path}, row {number}", value)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise QuantizationError(f"{path} is no readable Parquet file ({error}). Check that it is complete.") from None
