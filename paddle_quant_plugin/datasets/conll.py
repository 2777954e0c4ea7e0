"""CoNLL's layout of a tagger's data: a word and its tag on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from .records import Row
from .text import TextFile

_SNIFFED_LINES = 200
_MOST_COLUMNS = 4
_TAG = re.compile(r"O|[BIMESLU]([-_]\S+)?|\S+-[BIMES]")


def holds_conll(file: TextFile) -> bool:
    rows = [line.text.split() for line in itertools.islice(file.lines(), _SNIFFED_LINES)]
    filled = [row for row in rows if row]
    return bool(filled) and all(len(row) <= _MOST_COLUMNS and _TAG.fullmatch(row[-1]) for row in filled)


def conll_rows(file: TextFile) -> Iterator[Row]:
    for is_sentence, group in itertools.groupby(file.lines(), lambda line: bool(line.text.strip())):
        lines = list(group)
        rows = [line.text.split() for line in lines]
        rows = [row for row in rows if len(row) > 1 and row[0] != "-DOCSTART-"]  # a lone tag is that of a space
        if is_sentence and rows:
            sentence = {"tokens": [row[0] for row in rows], "tags": [row[-1] for row in rows]}
            yield Row(file.where(lines[0].number), sentence)
