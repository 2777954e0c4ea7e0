"""Provides pages in Chinese and English for OCR models that come without data. tools/render_pages.py makes them."""

import json
from pathlib import Path

import numpy as np

NAME = "the built-in pages"
NOTE = (
    "No calib was given, so it was calibrated and checked on built-in pages, in Chinese and English. "
    "Your own pages do better: give a folder of images or a PDF as calib."
)
_FOLDER = Path(__file__).with_name("pages")


def pages() -> list[Path]:
    return sorted(_FOLDER.glob("*.webp"))


def lines() -> list[np.ndarray]:
    """Returns the text lines of the built-in pages, as BGR crops."""
    import PIL.Image

    crops = []
    for name, boxes in json.loads((_FOLDER / "lines.json").read_bytes()).items():
        with PIL.Image.open(_FOLDER / name) as page:
            crops += [np.asarray(page.crop(box))[..., ::-1] for box in boxes]
    return crops
