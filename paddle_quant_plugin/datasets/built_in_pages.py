"""Provides pages in Chinese and English for OCR models that come without data. tools/render_pages.py makes them."""

import json
from pathlib import Path

import numpy as np

NAME = "the built-in pages"
NOTE = (
    "No calib was given, so it was calibrated and checked on built-in pages, in Chinese and English. "
    "Your own pages do better: give a folder of images or a PDF as calib."
)
_PAGES_FOLDER = Path(__file__).with_name("pages")


def pages() -> list[Path]:
    """Returns the files of the built-in pages. tools/render_pages.py makes them."""
    return sorted(_PAGES_FOLDER.glob("*.webp"))


def lines() -> list[np.ndarray]:
    """Returns the text lines of the built-in pages, as BGR crops."""
    import PIL.Image

    crops = []
    for name, boxes in json.loads((_PAGES_FOLDER / "lines.json").read_bytes()).items():
        with PIL.Image.open(_PAGES_FOLDER / name) as page:
            crops += [np.asarray(page.crop(box))[..., ::-1] for box in boxes]
    return crops
