"""Finds the data that a user names: the files at a path, or the rows of a hub data set or of a Python iterable."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import QuantizationError
from .files import get_format, list_files, warn_skipped
from .records import Row
from .samples import TokenSample

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
TABLE_FORMATS = (".csv", ".tsv")
_DATA_FORMATS = (*JSON_FORMATS, *TABLE_FORMATS, ".parquet", ".txt", ".text", ".md", ".raw", ".tokens")
_UNSUPPORTED_FORMATS = (".xlsx", ".xls", ".docx", ".pdf", ".zip", ".7z", ".rar", ".tar", ".tgz", ".xz", ".npz", ".npy")
_NON_DATA_STEMS = ("readme", "license", "label", "labels")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:.*)?")
_EVALUATION_SPLITS = ("validation", "dev", "test")
_MAX_CAUSE_LENGTH = 200
# These are the arguments of `load_dataset` for the short names that lmdeploy users know.
_SHORT_NAMES = {
    "wikitext2": {"path": "Salesforce/wikitext", "name": "wikitext-2-raw-v1"},
    "c4": {"path": "allenai/c4", "name": "en"},
    # Its main branch holds a loading script, which `datasets` does not run. This revision is the hub's Parquet copy.
    "ptb": {"path": "ptb-text-only/ptb_text_only", "revision": "refs/convert/parquet"},
    "pileval": {"path": "mit-han-lab/pile-val-backup"},
}


def list_data_files(name: str) -> list[Path]:
    """Returns the file at a path, or a folder's data files.

    READMEs, licences and label lists are skipped, unless the folder has no other data files.
    """
    path = Path(name).expanduser()
    if not os.path.exists(path):  # unlike Path's method, this returns False for a name that is too long
        raise QuantizationError(f"The data file {name} does not exist. Check the path.")
    if not path.is_dir():
        format = get_format(path)
        if format in _UNSUPPORTED_FORMATS:
            raise QuantizationError(f"{path} is a {format} file. Save its text as CSV, JSON Lines or plain text.")
        return [path]

    files = sorted(list_files(path, lambda file: get_format(file) in _DATA_FORMATS))
    if not files:
        raise QuantizationError(f"The folder {path} holds no text, JSON, CSV, TSV or Parquet file. Give one that does.")
    non_data = [file for file in files if file.stem.lower() in _NON_DATA_STEMS]
    if not 0 < len(non_data) < len(files):
        return files
    warn_skipped(path, *(file.name for file in non_data))
    return [file for file in files if file not in non_data]


def is_hub_dataset(name: str) -> bool:
    """Returns whether a name has the form NAME[:SUBSET[:SPLIT]], and is neither a path nor named like a data file."""
    is_file = os.path.exists(name) or get_format(Path(name)) in (*_DATA_FORMATS, *_UNSUPPORTED_FORMATS)
    return not is_file and _HUB_NAME.fullmatch(name) is not None


def read_hub_dataset(name: str, held_out: bool) -> Iterator[Row]:
    """Streams a Hugging Face data set.

    If `name` gives no split, it prefers `train`, or an evaluation split if `held_out` is set.
    """
    # Importing PaddleNLP replaces `datasets.load_dataset` with a function that looks for PaddleNLP's own scripts.
    from datasets.load import load_dataset

    repository, _, rest = name.partition(":")
    subset, _, split = rest.partition(":")
    arguments = _SHORT_NAMES.get(repository, {"path": repository}) | ({"name": subset} if subset else {})
    preferred = _EVALUATION_SPLITS if held_out else ("train",)
    try:
        splits = load_dataset(**arguments, streaming=True)
        split = split or next(each for each in (*preferred, *splits) if each in splits)
        if split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        for number, value in enumerate(splits[split], 1):
            yield Row(f"{name}, row {number}", value)
    except Exception as error:  # from the network, the hub or the dataset's own format
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise QuantizationError(
            f"{name} is no file, and no dataset that loads ({cause}). Give a path, or NAME[:SUBSET[:SPLIT]]."
        ) from None


def read_iterable(data: object) -> Iterator[Row]:
    """Yields the rows of an iterable of rows or batches. A lone mapping or tensor counts as an iterable of one item."""
    is_tensor = hasattr(data, "shape") and hasattr(data, "dtype")
    if isinstance(data, Mapping) or is_tensor:
        data = [data]
    try:
        items = iter(data)  # type: ignore[call-overload]  # a Paddle dataset has only __getitem__
    except TypeError:
        raise QuantizationError(
            f"Data must be a path, a dataset's name or an iterable, not a {type(data).__name__}."
        ) from None
    for number, item in enumerate(items, 1):
        where = f"item {number}"
        for value in _unbatch(where, item):
            yield Row(where, value)


def _unbatch(where: str, item: object) -> Sequence[object]:
    """Returns the rows of an item. A batch of token ids stays whole, under the names that a tokenizer gives it."""
    if _is_numeric(item):
        if isinstance(item, list | tuple) and len(getattr(item[0], "shape", ())) == 2:
            return [_name_tensors([np.asarray(part) for part in item])]
        return [{"input_ids": item}]
    if isinstance(item, Mapping) and "input_ids" not in item:
        columns = [_to_list(value) for value in item.values()]
        if all(_is_column(column) for column in columns):
            return [dict(zip(item, row, strict=True)) for row in _transpose(where, columns)]
    if isinstance(item, list) and item and all(isinstance(each, str) for each in item):
        return item
    if isinstance(item, list | tuple) and item and isinstance(item[0], list | tuple):
        return _transpose(where, [_to_list(part) for part in item])
    return [item]


def _is_numeric(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | np.number) or hasattr(value, "shape")


def _is_column(value: object) -> bool:
    """Returns whether a value is a column of a batch. A list of mappings is not a column, but one row's chat."""
    return isinstance(value, list | tuple) and len(value) > 0 and not isinstance(value[0], Mapping)


def _to_list(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _transpose(where: str, columns: Sequence[object]) -> list[tuple[object, ...]]:
    try:
        return list(zip(*columns, strict=True))
    except (TypeError, ValueError):
        raise QuantizationError(f"{where}: each column of a batch needs one value for each row.") from None


def _name_tensors(parts: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Names the parts of a tuple that starts with token ids. Token type ids start with zeros, and a mask does not."""
    ids = parts[0]
    batch = {"input_ids": ids}
    for part in parts[1:]:
        if part.shape == ids.shape and np.isin(part, (0, 1)).all():
            name = "attention_mask" if part[:, 0].any() else "token_type_ids"
            batch[name] = part
        elif part.size == len(ids):
            batch["labels"] = part
    return batch


def split_token_batch(where: str, batch: Mapping[str, object], pad_id: int | None) -> Iterator[TokenSample]:
    """Yields each row of `input_ids` without its padding. The `attention_mask` marks padding, or else `pad_id` does."""
    ids = _split_rows(batch["input_ids"])
    masks = _split_rows(batch.get("attention_mask"))
    type_ids = _split_rows(batch.get("token_type_ids"))
    shapes = [row.shape for row in ids]
    are_ids = all(row.ndim == 1 and np.issubdtype(row.dtype, np.integer) for row in ids)
    are_aligned = all([row.shape for row in rows] == shapes for rows in (masks, type_ids) if rows)
    if batch["input_ids"] is None or not (are_ids and are_aligned):
        raise QuantizationError(
            f"{where}: input_ids must be integers of shape [batch, tokens], and masks must have that shape too."
        )

    label_rows = _split_rows(batch.get("labels", batch.get("label")))
    labels = [label for row in label_rows for label in row.ravel().tolist()]
    if len(labels) != len(ids):  # a language model's labels, one for each token, are no classes
        labels = [None] * len(ids)
    for index, row in enumerate(ids):
        kept = masks[index] != 0 if masks else _find_unpadded(row, pad_id)
        row_type_ids = type_ids[index] if type_ids else np.zeros_like(row)
        yield TokenSample(row[kept], row_type_ids[kept], labels[index], where)


def _find_unpadded(ids: np.ndarray, pad_id: int | None) -> slice:
    """Returns the part of a row that lies between any padding at its ends."""
    real = np.flatnonzero(ids != pad_id)
    return slice(real[0], real[-1] + 1) if real.size else slice(0)


def _split_rows(value: object) -> list[np.ndarray]:
    """Returns the rows of a batch, which may differ in length. A flat sequence is one row, and None has no rows."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and value and np.ndim(value[0]) > 0:
        return [np.asarray(row) for row in value]
    return list(np.atleast_2d(np.asarray(value)))
