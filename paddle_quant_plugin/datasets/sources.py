"""Turns a path, a `datasets` name or a Python iterable into records and running text."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import QuantizationError
from .json_rows import json_rows
from .records import Columns, Record, to_record
from .table_rows import table_rows
from .text import format_of, lines, pieces

_JSON, _TABLES, _TEXT = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt", ".text", ".md", ".raw", ".tokens")
_NOT_TEXT = (".xlsx", ".xls", ".docx", ".pdf", ".zip", ".npz", ".npy")
# The short names that lmdeploy users know.
_DATASETS = {
    "wikitext2": "Salesforce/wikitext:wikitext-2-raw-v1",
    "c4": "allenai/c4:en",
    "ptb": "ptb_text_only:penn_treebank",
    "pileval": "mit-han-lab/pile-val-backup",
}


@dataclass(frozen=True)
class RunningText:
    """A plain file, to be cut into windows."""

    pieces: Iterator[str]


def read(data: Any, columns: Columns, running: bool, held_out: bool) -> Iterator[Record | RunningText]:
    """`running` asks for plain files whole, not by the line. `held_out` prefers a dataset's evaluation split."""
    if not isinstance(data, str | os.PathLike):
        yield from _from_python(data, columns)
        return
    path = Path(data).expanduser()
    if os.path.isdir(path):
        for file in _files_in(path):
            yield from _from_file(file, columns, running)
    elif os.path.exists(path):
        yield from _from_file(path, columns, running)
    else:
        yield from _from_rows(_from_hub(os.fspath(data), held_out), columns)


def _files_in(folder: Path) -> list[Path]:
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith((".", "__MACOSX", "~$")) for part in path.relative_to(folder).parts)
    ]
    files = [path for path in visible if format_of(path) in (*_JSON, *_TABLES, *_TEXT, ".parquet")]
    if not files:
        raise QuantizationError(
            f"The folder {folder} holds no text, JSON, CSV, TSV or Parquet file. Give one that does."
        )
    return [path for path in files if path.stem.lower() not in ("readme", "license", "label", "labels")] or files


def _from_file(path: Path, columns: Columns, running: bool) -> Iterator[Record | RunningText]:
    kind = format_of(path)
    if kind in _NOT_TEXT:
        raise QuantizationError(f"{path} is a {kind} file. Save its text as CSV, JSON Lines or plain text.")
    if kind == ".parquet":
        yield from _from_rows(_parquet_rows(path), columns)
    elif kind in _JSON:
        yield from _from_rows(json_rows(path), columns)
    elif kind in _TABLES or (not running and _is_tabbed(path)):
        yield from _from_rows(table_rows(path, columns.names), columns)
    elif running:
        yield RunningText(piece for _, piece in pieces(path))
    else:
        yield from _from_rows(((f"{path}, line {number}", line) for number, line in lines(path)), columns)


def _is_tabbed(path: Path) -> bool:
    """PaddleNLP's classification data is text, a tab and a label, in a .txt file."""
    return all("\t" in line.strip() for _, line in itertools.islice(lines(path), 50) if line.strip())


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise QuantizationError(f"{path} is no readable Parquet file ({error}). Check that it is complete.") from None


def _from_hub(name: str, held_out: bool) -> Iterator[tuple[str, Any]]:
    dataset, subset, split = [*_DATASETS.get(name, name).split(":"), "", ""][:3]
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", dataset) or format_of(Path(dataset)) in (
        *_JSON,
        *_TABLES,
        *_TEXT,
        *_NOT_TEXT,
        ".parquet",
    ):
        raise QuantizationError(f"The data file {name} does not exist. Check the path.")
    import datasets

    try:
        splits = datasets.load_dataset(dataset, subset or None, streaming=True)
        liked = ("validation", "dev", "test") if held_out else ("train",)
        split = split or next((each for each in liked if each in splits), next(iter(splits)))
        yield from ((f"{name}, row {number}", row) for number, row in enumerate(splits[split], 1))
    except Exception as error:  # from the network, the hub or the dataset's own format
        cause = " ".join(str(error).split())[:200]
        raise QuantizationError(
            f"{name} is no file, and no dataset that loads ({cause}). Give a path, or NAME[:SUBSET[:SPLIT]]."
        ) from None


def _from_rows(rows: Iterable[tuple[str, Any]], columns: Columns) -> Iterator[Record]:
    for where, row in rows:
        if isinstance(row, Mapping) and "input_ids" in row and not columns.texts:
            yield from _tokenized(where, row)
        elif record := to_record(where, row, columns):
            yield record


def _is_numeric(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | np.number) or hasattr(value, "shape")


def _named(parts: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Names the parts of a tuple that starts with token ids. Segment ids start with zeros, and a mask does not."""
    batch = {"input_ids": parts[0]}
    for part in parts[1:]:
        if part.shape == parts[0].shape and np.isin(part, (0, 1)).all():
            batch["attention_mask" if part[:, 0].any() else "token_type_ids"] = part
        elif part.size == len(parts[0]):
            batch["labels"] = part
    return batch


def _python_rows(item: Any) -> list[Any]:
    """One item of an iterable is a row, or a batch of them as a DataLoader collates it."""
    if _is_numeric(item):
        if not (isinstance(item, list | tuple) and hasattr(item[0], "shape") and len(item[0].shape) == 2):
            return [{"input_ids": item}]
        return [_named(list(map(np.asarray, item)))]
    if isinstance(item, Mapping) and "input_ids" not in item:
        columns = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in item.items()}
        if all(
            isinstance(value, list | tuple) and value and not isinstance(value[0], Mapping)
            for value in columns.values()
        ):
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=False)]
    if isinstance(item, list) and item and all(isinstance(each, str) for each in item):
        return item
    if isinstance(item, list | tuple) and item and isinstance(item[0], list | tuple):
        return list(zip(*(part.tolist() if hasattr(part, "tolist") else part for part in item), strict=False))
    return [item]


def _from_python(data: Any, columns: Columns) -> Iterator[Record]:
    if isinstance(data, Mapping) or (hasattr(data, "shape") and hasattr(data, "dtype")):
        data = [data]
    try:
        items = iter(data)
    except TypeError:
        raise QuantizationError(
            f"Data must be a path, a dataset's name or an iterable, not a {type(data).__name__}."
        ) from None
    yield from _from_rows(
        ((f"item {number}", row) for number, item in enumerate(items, 1) for row in _python_rows(item)), columns
    )


def _tokenized(where: str, batch: Mapping[str, Any]) -> Iterator[Record]:
    def rows(value: Any) -> list[np.ndarray]:
        nested = isinstance(value, list | tuple) and value and np.ndim(value[0])
        return [np.asarray(row) for row in value] if nested else list(np.atleast_2d(np.asarray(value)))

    ids = rows(batch["input_ids"])
    masks, segments = (
        None if batch.get(name) is None else rows(batch[name]) for name in ("attention_mask", "token_type_ids")
    )
    labels = batch.get("labels", batch.get("label"))
    labels = (
        np.ravel(labels).tolist()
        if labels is not None and sum(row.size for row in rows(labels)) == len(ids)
        else [None] * len(ids)
    )
    for index, row in enumerate(ids):
        others = [part[index] for part in (masks, segments) if part and len(part) == len(ids)]
        if (
            row.ndim != 1
            or row.dtype.kind not in "iu"
            or [other.shape for other in others] != [row.shape] * (bool(masks) + bool(segments))
        ):
            raise QuantizationError(
                f"{where}: input_ids must be integers of shape [batch, tokens], and masks must have that shape too."
            )
        kept = masks[index] != 0 if masks else slice(None)
        yield Record(
            where,
            ids=row[kept],
            segments=segments[index][kept] if segments else None,
            label=labels[index],
            may_be_padded=not masks,
        )
