"""The built-in text as pairs, for the models that read nothing else."""

from collections.abc import Iterator
from pathlib import Path

from .samples import Use

_ENGLISH_PROMPTS = ("time", "location", "person", "organization")
_CHINESE_PROMPTS = ("时间", "地点", "人物", "组织机构")
_QUERY_CHARACTERS = 30
_PASSAGE_CHARACTERS = 400


def as_pairs(path: Path, use: Use, several: bool) -> Iterator[tuple[str, str]]:
    """Each line under one of UIE's usual prompts, or its start as the query for itself or for one of the next lines.

    With `several`, each line gives all four of its pairs.
    """
    lines = [line[:_PASSAGE_CHARACTERS] for line in path.read_text("utf-8").splitlines() if line.strip()]
    for number, line in enumerate(lines):
        is_chinese = any("\u4e00" <= character <= "\u9fff" for character in line)
        prompts = _CHINESE_PROMPTS if is_chinese else _ENGLISH_PROMPTS
        choices = range(len(prompts)) if several else [number % len(prompts)]
        for choice in choices:
            if use is Use.EXTRACTION:
                yield prompts[choice], line
            else:
                yield line[:_QUERY_CHARACTERS], lines[(number + choice) % len(lines)]
