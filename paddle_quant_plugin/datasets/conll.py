"""Reads CoNLL files, which have a word and its tag on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from .records import Row
from .text_files import TextFile

_CHECKED_LINES = 200
_MAX_COLUMNS = 4
_TAG = re.compile(r"O|[BIMESLU]([-_]\S+)?|\S+-[BIMES]")


def looks_like_conll(file: TextFile) -> bool:
    rows = [line.split() for line in file.head[:_CHECKED_LINES] if line.strip()]
    return bool(rows) and all(len(row) <= _MAX_COLUMNS and _TAG.fullmatch(row[-1]) for row in rows)


def read_conll(file: TextFile) -> Iterator[Row]:
    """Yields a row with `tokens` and `tags` for each sentence."""
    for is_sentence, group in itertools.groupby(file.read_lines(), lambda line: bool(line.text.strip())):
        lines = list(group)
        rows = [line.text.split() for line in lines]
        rows = [row for row in rows if len(row) > 1 and row[0] != "-DOCSTART-"]  # a lone tag belongs to a space
        if is_sentence and rows:
            sentence = {"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]}
            yield Row(file.locate(lines[0].number), sentence)
