"""Chinese for the sentences that a result stores in English: its notes, its reasons and the names of its data."""

import functools
import re
from pathlib import Path

import yaml

from .text import Text

CATALOGUE = Path(__file__).with_name("chinese.yaml")
SLOT = re.compile(r"\{(\w+)\}")
_NESTED_SLOT = "phrase"  # it holds another of our sentences; every other slot is the user's, and stays as it is
_LONGEST = 2000  # characters, which bounds the time that matching takes


@functools.cache
def _patterns() -> dict[re.Pattern[str], str]:
    patterns = {}
    for english, chinese in yaml.safe_load(CATALOGUE.read_bytes()).items():
        parts = SLOT.split(english)  # words and slots' names, in turn
        pattern = "".join(f"(?P<{part}>.+?)" if index % 2 else re.escape(part) for index, part in enumerate(parts))
        patterns[re.compile(pattern)] = chinese
    return patterns


def translate(english: str) -> Text:
    """A sentence that the catalogue lacks, such as a plugin's or a host's, stays in English."""
    if len(english) > _LONGEST:
        return Text.same(english)
    for pattern, chinese in _patterns().items():
        match = pattern.fullmatch(english)
        if match is None:
            continue
        slots = match.groupdict()
        if _NESTED_SLOT in slots:
            slots[_NESTED_SLOT] = translate(slots[_NESTED_SLOT]).chinese
        return Text(english, chinese.format(**slots))
    return Text.same(english)
