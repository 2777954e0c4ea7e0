"""The data that is used when the user gives none: page images in Chinese and English, and pairs of built-in texts."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .samples import SamplePurpose

PAGES_NAME = "the built-in pages"
PAGES_NOTE = (
    "No calib was given, so it was calibrated and checked on built-in pages, in Chinese and English. "
    "Your own pages do better: give a folder of images or a PDF as calib."
)
_PAGES_FOLDER = Path(__file__).with_name("pages")

_ENGLISH_PROMPTS = ("time", "location", "person", "organization")
_CHINESE_PROMPTS = ("时间", "地点", "人物", "组织机构")
_QUERY_CHARACTERS = 30
_PASSAGE_CHARACTERS = 400


def list_pages() -> list[Path]:
    """Returns the files of the built-in pages. tools/render_pages.py makes them."""
    return sorted(_PAGES_FOLDER.glob("*.webp"))


def read_lines() -> list[np.ndarray]:
    """Returns the text lines of the built-in pages, as BGR crops."""
    import PIL.Image

    crops = []
    for name, boxes in json.loads((_PAGES_FOLDER / "lines.json").read_bytes()).items():
        with PIL.Image.open(_PAGES_FOLDER / name) as page:
            crops += [np.asarray(page.crop(box))[..., ::-1] for box in boxes]
    return crops


def read_pairs(path: Path, use: SamplePurpose, several: bool) -> Iterator[tuple[str, str]]:
    """Yields a pair for each line of a built-in text, or four if `several` is set, for models that take only pairs.

    For UIE (information extraction), a pair is a usual prompt and the line. For a reranker, it is the line's start as
    the query, and that line or one of the next three as the passage.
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
