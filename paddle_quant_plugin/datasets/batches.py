"""Splits batches into rows: those of a Python iterable or a DataLoader, and those of token ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import QuantizationError
from .records import Row


@dataclass(frozen=True)
class TokenRecord:
    """A token record is a row that came tokenized. `may_be_padded` is set if it had no attention mask."""

    where: str
    ids: np.ndarray
    segments: np.ndarray | None
    label: object
    may_be_padded: bool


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
    """Returns whether a value is a column of a batch. A list of mappings is not: it is one row's chat."""
    return isinstance(value, list | tuple) and len(value) > 0 and not isinstance(value[0], Mapping)


def _to_list(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _transpose(where: str, columns: Sequence[object]) -> list[tuple[object, ...]]:
    try:
        return list(zip(*columns, strict=True))
    except (TypeError, ValueError):
        raise QuantizationError(f"{where}: each column of a batch needs one value for each row.") from None


def _name_tensors(parts: list[np.ndarray]) -> dict[str, np.ndarray]:
    """Names the parts of a tuple that starts with token ids. Segment ids start with zeros, and a mask does not."""
    ids = parts[0]
    batch = {"input_ids": ids}
    for part in parts[1:]:
        if part.shape == ids.shape and np.isin(part, (0, 1)).all():
            name = "attention_mask" if part[:, 0].any() else "token_type_ids"
            batch[name] = part
        elif part.size == len(ids):
            batch["labels"] = part
    return batch


def split_token_batch(where: str, batch: Mapping[str, object]) -> Iterator[TokenRecord]:
    """Yields a record for each row of `input_ids`, without the tokens that its `attention_mask` hides."""
    ids = _split_rows(batch["input_ids"])
    masks = _split_rows(batch.get("attention_mask"))
    segments = _split_rows(batch.get("token_type_ids"))
    shapes = [row.shape for row in ids]
    are_ids = all(row.ndim == 1 and np.issubdtype(row.dtype, np.integer) for row in ids)
    are_aligned = all([row.shape for row in rows] == shapes for rows in (masks, segments) if rows)
    if batch["input_ids"] is None or not (are_ids and are_aligned):
        raise QuantizationError(
            f"{where}: input_ids must be integers of shape [batch, tokens], and masks must have that shape too."
        )

    label_rows = _split_rows(batch.get("labels", batch.get("label")))
    labels = [label for row in label_rows for label in row.ravel().tolist()]
    if len(labels) != len(ids):  # a language model's labels, one for each token, are no classes
        labels = [None] * len(ids)
    for index, row in enumerate(ids):
        kept = masks[index] != 0 if masks else slice(None)
        row_segments = segments[index][kept] if segments else None
        yield TokenRecord(where, row[kept], row_segments, labels[index], may_be_padded=not masks)


def _split_rows(value: object) -> list[np.ndarray]:
    """Returns the rows of a batch, which may differ in length. A flat sequence is one row, and None has no rows."""
    if value is None:
        return []
    if isinstance(value, list | tuple) and value and np.ndim(value[0]) > 0:
        return [np.asarray(row) for row in value]
    return list(np.atleast_2d(np.asarray(value)))
