"""JSON Lines and JSON, read one record at a time. Either may hide behind either suffix."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import QuantizationError
from .records import CHAT_COLUMNS
from .text import MOST_CHARACTERS, pieces, too_long

MOST_NESTING = 32
_BETWEEN = re.compile(r"[\s,]*")


class _Values:
    def __init__(self, path: Path) -> None:
        self.path, self.line = path, 1
        self._pieces, self._text = pieces(path), ""

    def _read_more(self) -> bool:
        """Doubles the text at hand, so that a long record is parsed only a few times."""
        parts, size = [self._text], 0
        for _, piece in self._pieces:
            parts.append(piece)
            if (size := size + len(piece)) > len(self._text):
                break
        self._text = "".join(parts)
        return size > 0

    def skip(self, count: int) -> None:
        self.line += self._text.count("\n", 0, count)
        self._text = self._text[count:]

    def peek(self) -> str:
        while True:
            self.skip(_BETWEEN.match(self._text).end())  # type: ignore[union-attr]
            if self._text or not self._read_more():
                return self._text[:1]

    def take(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text)
            except RecursionError:
                raise self.too_deep() from None
            except ValueError as error:
                at = getattr(error, "pos", 0)
                if len(self._text) > MOST_CHARACTERS:
                    raise too_long(self.path, self.line) from None
                # An error with a later line after it is real, and no mere end of the text at hand.
                if "\n" in self._text[at:].rstrip() or not self._read_more():
                    line = self.line + self._text.rstrip().count("\n", 0, at)
                    raise QuantizationError(
                        f"{self.path}, line {line}: invalid JSON ({getattr(error, 'msg', error)}). Fix or remove it."
                    ) from None
            else:
                if _depth(value) > MOST_NESTING:
                    raise self.too_deep()
                self.skip(end)
                return value

    def too_deep(self) -> QuantizationError:
        return QuantizationError(
            f"{self.path}, line {self.line}: a record nests deeper than {MOST_NESTING} levels. Flatten it."
        )


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth, level = (
            depth + 1,
            [child for each in level for child in (each.values() if isinstance(each, dict) else each)],
        )
    return depth


def _starts_array_of_records(path: Path) -> bool:
    """False for JSON Lines whose lines are themselves lists."""
    filled = (piece.strip() for _, piece in pieces(path) if piece.strip())
    first, second = next(filled, ""), next(filled, "")
    return first.startswith("[") and not (first.endswith("]") and second.startswith("["))


def json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    values = _Values(path)
    if in_array := _starts_array_of_records(path):
        values.peek()
        values.skip(1)
    is_first = True
    while (following := values.peek()) and not (in_array and following == "]"):
        where, value = f"{path}, line {values.line}", values.take()
        if is_first and not in_array and not values.peek() and isinstance(value, dict):  # {"data": [...]}
            lists = [
                each
                for key, each in value.items()
                if isinstance(each, list) and key.lower() not in (*CHAT_COLUMNS, "src", "tgt", "input_ids")
            ]
            if len(lists) == 1 and ("text" not in value or value["text"] is lists[0]):
                yield from ((f"{path}, record {number}", row) for number, row in enumerate(lists[0], 1))
                return
        is_first = False
        yield where, value
    if in_array and not following:
        raise QuantizationError(
            f"{path}, line {values.line}: the JSON array is not closed. Check that the file is complete."
        )
