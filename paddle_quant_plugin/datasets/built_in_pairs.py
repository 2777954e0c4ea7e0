"""Turns the built-in text into pairs, for UIE and rerankers, which take only pairs."""

from collections.abc import Iterator
from pathlib import Path

from .samples import SamplePurpose

_ENGLISH_PROMPTS = ("time", "location", "person", "organization")
_CHINESE_PROMPTS = ("时间", "地点", "人物", "组织机构")
_QUERY_CHARACTERS = 30
_PASSAGE_CHARACTERS = 400


def as_pairs(path: Path, use: SamplePurpose, several: bool) -> Iterator[tuple[str, str]]:
    """Yields a pair for each line of a built-in text, or four if `several` is set, for models that take only pairs.

    For UIE, a pair is a usual prompt and the line. For a reranker, it is the line's start as the query, and that line
    or one of the next three as the passage.
    """
    lines = [line[:_PASSAGE_CHARACTERS] for line in path.read_text("utf-8").splitlines() if line.strip()]
    for index, line in enumerate(lines):
        is_chinese = any("\u4e00" <= character <= "\u9fff" for character in line)
        prompts = _CHINESE_PROMPTS if is_chinese else _ENGLISH_PROMPTS
        choices = range(len(prompts)) if several else [index % len(prompts)]
        for choice in choices:
            if use is SamplePurpose.EXTRACTION:
                yield prompts[choice], line
            else:
                yield line[:_QUERY_CHARACTERS], lines[(index + choice) % len(lines)]
