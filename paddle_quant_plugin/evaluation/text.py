"""Text for the report, in English and Chinese.

The report's own sentences are written in both languages in the source. Sentences that a quantized folder stores only in
English, such as its notes and the names of its data, are translated by matching them against chinese.yaml.
"""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

CATALOGUE = Path(__file__).with_name("chinese.yaml")
SLOT = re.compile(r"\{(\w+)\}")
# The slot {phrase} holds another of our sentences, and is translated too. All other slots keep their text.
_NESTED_SLOT = "phrase"
_MAX_TRANSLATED_LENGTH = 2000  # bounds the time that matching takes


class Text(NamedTuple):
    """The same words in both languages."""

    english: str
    chinese: str

    @classmethod
    def same(cls, words: str) -> "Text":
        """Returns a text that needs no translation, such as a name or a figure."""
        return cls(words, words)


EMPTY = Text.same("")


def join_texts(texts: Sequence[Text], separator: Text) -> Text:
    english = separator.english.join(text.english for text in texts)
    return Text(english, separator.chinese.join(text.chinese for text in texts))


def size_text(count: float) -> str:
    """Formats a number of bytes."""
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.1f} kB"


def pluralize(count: int, noun: str) -> str:
    """Returns a phrase such as "1 layer" or "2,000 layers"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def pad_latin(chinese: str) -> str:
    """Pads a phrase for use inside a Chinese sentence, where Latin letters stand between spaces."""
    before = " " if chinese[:1].isascii() else ""
    after = " " if chinese[-1:].isascii() else ""
    return before + chinese + after


def join_sentences(*texts: Text) -> Text:
    return join_texts(texts, Text(" ", ""))


@functools.cache
def _load_catalogue() -> dict[re.Pattern[str], str]:
    """Returns each Chinese template, by a regular expression that matches its English sentence."""
    patterns = {}
    for english, chinese in yaml.safe_load(CATALOGUE.read_bytes()).items():
        parts = SLOT.split(english)  # literal text alternates with the names of slots
        pattern = "".join(f"(?P<{part}>.+?)" if index % 2 else re.escape(part) for index, part in enumerate(parts))
        patterns[re.compile(pattern)] = chinese
    return patterns


def translate(english: str) -> Text:
    """Looks a sentence up in the catalogue. An unknown sentence, such as a third party's, stays in English."""
    if len(english) > _MAX_TRANSLATED_LENGTH:
        return Text.same(english)
    for pattern, chinese in _load_catalogue().items():
        match = pattern.fullmatch(english)
        if match is None:
            continue
        slots = match.groupdict()
        if _NESTED_SLOT in slots:
            slots[_NESTED_SLOT] = translate(slots[_NESTED_SLOT]).chinese
        return Text(english, chinese.format(**slots))
    return Text.same(english)
