"""Chooses the reader for a path, a hub data set or a Python iterable, and turns its rows into records."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..errors import QuantizationError
from .batches import TokenRecord, read_iterable, split_token_batch
from .conll import looks_like_conll, read_conll
from .folders import list_files, warn_skipped
from .hub import is_dataset_name, read_hub_dataset
from .json_files import looks_like_json, read_json
from .records import Columns, Record, Row, expand_row, parse_record, parse_tagged_record, parse_uie_record
from .samples import SamplePurpose
from .tables import looks_like_tsv, read_parquet, read_table
from .text_files import TextFile, get_format

_JSON_FORMATS = (".json", ".jsonl", ".ndjson")
_TABLE_FORMATS = (".csv", ".tsv")
_PLAIN_FORMATS = (".txt", ".text", ".md", ".raw", ".tokens")
_DATA_FORMATS = (*_JSON_FORMATS, *_TABLE_FORMATS, *_PLAIN_FORMATS, ".parquet")
_UNSUPPORTED_FORMATS = (".xlsx", ".xls", ".docx", ".pdf", ".zip", ".7z", ".rar", ".tar", ".tgz", ".xz", ".npz", ".npy")
_COMPANION_FILES = ("readme", "license", "label", "labels")
_RECORD_PARSERS: dict[SamplePurpose | None, Callable[[Row, Columns], Record | None]] = {
    SamplePurpose.EXTRACTION: parse_uie_record,
    SamplePurpose.TAGGING: parse_tagged_record,
}


@dataclass(frozen=True)
class RunningText:
    """Running text is the content of a plain text file, which a language model reads in windows."""

    chunks: Iterator[str]


Item: TypeAlias = Record | TokenRecord | RunningText


@dataclass(frozen=True)
class SourceReader:
    """Reads a data source. If `running_text` is set, a plain text file is one text, and not a record a line."""

    columns: Columns
    running_text: bool
    encoding: str | None = None
    use: SamplePurpose | None = None

    def read(self, data: object, held_out: bool) -> Iterator[Item]:
        """Yields the items of a path, a hub data set or an iterable. `held_out` prefers an evaluation split."""
        if not isinstance(data, str | os.PathLike):
            yield from self._parse_rows(read_iterable(data))
            return
        name = os.fspath(data)
        path = Path(name).expanduser()
        if os.path.isdir(path):  # unlike Path's methods, these return False for a name that is too long
            for file in _list_data_files(path):
                yield from self._read_file(file)
        elif os.path.exists(path):
            yield from self._read_file(path)
        elif is_dataset_name(name) and get_format(path) not in (*_DATA_FORMATS, *_UNSUPPORTED_FORMATS):
            yield from self._parse_rows(read_hub_dataset(name, held_out))
        else:
            raise QuantizationError(f"The data file {name} does not exist. Check the path.")

    def _read_file(self, path: Path) -> Iterable[Item]:
        format = get_format(path)
        if format in _UNSUPPORTED_FORMATS:
            raise QuantizationError(f"{path} is a {format} file. Save its text as CSV, JSON Lines or plain text.")
        if format == ".parquet":
            return self._parse_rows(read_parquet(path))

        file = TextFile(path, self.encoding)
        if format in _JSON_FORMATS or (format not in _TABLE_FORMATS and looks_like_json(file)):
            return self._parse_rows(read_json(file, self.columns))
        if self.use is SamplePurpose.TAGGING and looks_like_conll(file):
            return self._parse_rows(read_conll(file))
        if format in _TABLE_FORMATS or (not self.running_text and looks_like_tsv(file)):
            return self._parse_rows(read_table(file, self.columns))
        if self.running_text:
            return [RunningText(chunk.text for chunk in file.read_chunks())]
        return self._parse_rows(Row(file.locate(line.number), line.text) for line in file.read_lines())

    def _parse_rows(self, rows: Iterable[Row]) -> Iterator[Record | TokenRecord]:
        with_passages = self.use in (SamplePurpose.RANKING, SamplePurpose.EMBEDDING) and not self.columns.texts
        parse = _RECORD_PARSERS.get(self.use, parse_record)
        for nested_row in rows:
            for row in expand_row(nested_row, with_passages):
                if isinstance(row.value, Mapping) and "input_ids" in row.value and not self.columns.texts:
                    yield from split_token_batch(row.where, row.value)
                elif record := parse(row, self.columns):
                    yield record


def _list_data_files(folder: Path) -> list[Path]:
    """Returns a folder's data files. READMEs, licences and label lists count only if there is nothing else."""
    files = sorted(list_files(folder, lambda path: get_format(path) in _DATA_FORMATS))
    if not files:
        raise QuantizationError(
            f"The folder {folder} holds no text, JSON, CSV, TSV or Parquet file. Give one that does."
        )
    companions = [path for path in files if path.stem.lower() in _COMPANION_FILES]
    if not 0 < len(companions) < len(files):
        return files
    warn_skipped(folder, *(path.name for path in companions))
    return [path for path in files if path not in companions]
