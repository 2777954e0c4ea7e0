"""Compares the text that two OCR models read, line by line and page by page."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .estimates import Terms
from .metrics import edit_similarity
from .totals import Totals


class Line(NamedTuple):
    """A recognized line, without spaces. Its `score` is the mean of its characters' probabilities."""

    text: str
    score: float

    @property
    def doubt(self) -> float:
        """Returns how many of its characters the model is unsure of. One at even odds counts as a whole one."""
        return 2 * len(self.text) * (1 - self.score)


def remove_spaces(text: str) -> str:
    return "".join(text.split())


def add_line(totals: Totals, reference: Line, quantized: Line, truth: str | None) -> None:
    """Adds one line. It is lost as far as its changed characters outnumber those that float was unsure of."""
    same, characters = edit_similarity(quantized.text, reference.text)
    is_read = characters > 0
    totals.agreement.add(is_read and same == characters, is_read)
    totals.harms["answers"].add(np.clip(characters - same - reference.doubt, 0, 1), is_read)
    if truth is not None:
        totals.float_accuracy.add(reference.text == truth, 1)
        totals.accuracy.add(quantized.text == truth, 1)


def _edits_to_find(line: str, text: np.ndarray) -> int:
    """Returns the least Levenshtein distance between a line and any stretch of a text's characters."""
    places = np.arange(len(text) + 1)
    row = np.zeros_like(places)
    for count, character in enumerate(line, 1):
        from_above = np.minimum(row[1:] + 1, row[:-1] + (text != character))
        row = np.minimum.accumulate(np.append(count, from_above) - places) + places
    return int(row.min())


def _count_misread(found: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Returns how many characters of each wanted line are misread, however the found lines are split or joined."""
    equal = Counter(found) & Counter(wanted)
    unpaired = "".join(line for line, is_equal in zip(found, _take(found, equal), strict=True) if not is_equal)
    rest = np.array(list(unpaired), "U1")
    pairs = zip(wanted, _take(wanted, equal), strict=True)
    return [0 if is_equal else _edits_to_find(line, rest) for line, is_equal in pairs]


def _take(lines: Sequence[str], counts: Counter[str]) -> list[bool]:
    """Marks as many lines of each text as `counts` has."""
    seen: Counter[str] = Counter()
    marks = []
    for line in lines:
        seen[line] += 1
        marks.append(seen[line] <= counts[line])
    return marks


def _fold(text: str) -> str:
    """Returns a text in one case and one width, since labels are seldom exact about those."""
    return remove_spaces(unicodedata.normalize("NFKC", text)).casefold()


def _character_accuracy(lines: Sequence[Line], truth: Sequence[str]) -> Terms:
    """Scores the labelled lines alone, since few pages have a label for all of their text."""
    wanted = list(map(_fold, truth))
    characters = sum(map(len, wanted))
    return characters - sum(_count_misread([_fold(line.text) for line in lines], wanted)), characters


def add_page(totals: Totals, reference: Sequence[Line], quantized: Sequence[Line], truth: Sequence[str] | None) -> None:
    """Adds one page. A line's changed characters count as far as they outnumber those that float was unsure of."""
    wanted = [line.text for line in reference]
    found = [line.text for line in quantized]
    characters = sum(map(len, wanted))
    changes = _count_misread(found, wanted)
    totals.agreement.add(2 * (Counter(found) & Counter(wanted)).total(), len(found) + len(wanted))
    totals.edit_distance.add(sum(changes), characters)
    sure_changes = sum(max(0, count - line.doubt) for count, line in zip(changes, reference, strict=True))
    totals.harms["answers"].add(sure_changes, characters)
    extra = max(0, sum(map(len, found)) - characters)
    totals.harms["extra text"].add(extra, characters + extra)
    if truth is not None:
        totals.float_accuracy.add(*_character_accuracy(reference, truth))
        totals.accuracy.add(*_character_accuracy(quantized, truth))
