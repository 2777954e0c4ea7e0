"""The data that is used when the user gives none: page images in Chinese and English, and pairs of built-in texts."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from .images import LabelledPixels, ListedImage, list_images
from .samples import SamplePurpose

PAGES_NAME = "the built-in pages"
PAGES_NOTE = (
    "No calib was given, so it was calibrated on built-in pages, in Chinese and English. "
    "Your own pages do better: give a folder of images or a PDF as calib."
)
_PAGES_FOLDER = Path(__file__).with_name("pages")

_ENGLISH_PROMPTS = ("time", "location", "person", "organization")
_CHINESE_PROMPTS = ("时间", "地点", "人物", "组织机构")
_QUERY_CHARACTERS = 30
_PASSAGE_CHARACTERS = 400


def list_pages(purpose: str) -> list[ListedImage]:
    """Returns the labelled pages for "calibration" or for "evaluation". tools/render_pages.py makes them."""
    return list_images(_PAGES_FOLDER / f"{purpose}.txt", "utf-8")


def read_lines(purpose: str) -> list[LabelledPixels]:
    """Returns the level lines of those pages, with their texts."""
    import PIL.Image

    lines = []
    for listed in list_pages(purpose):
        with PIL.Image.open(listed.path) as page:
            for box in json.loads(listed.label or ""):
                (left, top), (right, top_right), (_, bottom), _ = box["points"]
                if top == top_right:
                    pixels = np.asarray(page.crop((left, top, right, bottom)))[..., ::-1]
                    lines.append(LabelledPixels(pixels, box["transcription"]))
    return lines


def read_pairs(path: Path, use: SamplePurpose, several: bool) -> Iterator[tuple[str, str]]:
    """Yields a pair for each line of a built-in text, or four if `several` is set, for models that take only pairs.

    For UIE (information extraction), a pair is a usual prompt and the line. For a reranker, it is the line's start as
    the query, and that line or one of the next three as the passage. A line's start also stands in for a question.
    """
    lines = [line[:_PASSAGE_CHARACTERS] for line in path.read_text("utf-8").splitlines() if line.strip()]
    for index, line in enumerate(lines):
        if several and use is SamplePurpose.RANKING and index % len(_ENGLISH_PROMPTS):
            continue  # its passages are the next lines
        is_chinese = any("\u4e00" <= character <= "\u9fff" for character in line)
        prompts = _CHINESE_PROMPTS if is_chinese else _ENGLISH_PROMPTS
        choices = range(len(prompts)) if several else [index % len(prompts)]
        choices = [0] if use is SamplePurpose.ANSWERING else choices
        for choice in choices:
            if use is SamplePurpose.EXTRACTION:
                yield prompts[choice], line
            else:
                yield line[:_QUERY_CHARACTERS], lines[(index + choice) % len(lines)]
