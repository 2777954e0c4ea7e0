"""Words for people, in the two languages of the report."""

from collections.abc import Iterable
from typing import NamedTuple


class Text(NamedTuple):
    english: str
    chinese: str

    @classmethod
    def same(cls, words: str) -> "Text":
        """For a name, a figure or a command."""
        return cls(words, words)


NOTHING = Text.same("")


def joined(texts: Iterable[Text], separator: Text) -> Text:
    parts = list(texts)
    english = separator.english.join(part.english for part in parts)
    chinese = separator.chinese.join(part.chinese for part in parts)
    return Text(english, chinese)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def set_off(chinese: str) -> str:
    """For the middle of a Chinese sentence, where Latin letters stand between spaces and Chinese does not."""
    before = " " if chinese[:1].isascii() else ""
    after = " " if chinese[-1:].isascii() else ""
    return before + chinese + after


def sentences(*texts: Text) -> Text:
    return joined(texts, Text(" ", ""))
