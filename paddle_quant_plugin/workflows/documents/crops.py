"""The samples of a document model: crops, each a picture and a query, as its predictor takes them."""

import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...datasets import built_in_pages
from ...errors import QuantizationError
from ...recipe import Recipe, needs_calibration
from ..data import Purpose
from ..static.images import ImageReader, spread
from ..static.samples import GraphSample, digest

USUAL_COUNTS = {Purpose.CALIBRATION: 12, Purpose.EVALUATION: 4}
_BAND_PIXELS = 200_000  # about 1,000 patches. The vision encoder's attention grows with their square.
_WIDEST_BAND = 8  # times its height
_PIXELS_PER_CROP = 300_000  # on average, of those that are taken unless the recipe gives a count
_AS_IN_THE_PIPELINE = {"min_pixels": 112_896, "max_pixels": 1_003_520}
_BLANK_CONTRAST = 32
_JUDGING_PAGES = slice(3, None, 4)  # of the built-in ones


def is_pictures(data: object) -> bool:
    """As opposed to the model's own input batches."""
    if data is None or isinstance(data, str | os.PathLike):
        return True
    return isinstance(data, Sequence) and all(map(_is_picture, data))


def _is_picture(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype == np.uint8
    return isinstance(item, str | os.PathLike) or _is_request(item)


def _is_request(item: object) -> bool:
    return isinstance(item, Mapping) and "image" in item


def pixels_of(crop: GraphSample) -> int:
    height, width = crop.load()["image"].shape[:2]
    return min(height * width, _AS_IN_THE_PIPELINE["max_pixels"])


def usual_share(crops: Iterable[GraphSample], count: int) -> list[GraphSample]:
    """Up to `count` crops, and fewer if they are large."""
    taken = []
    room = count * _PIXELS_PER_CROP
    for crop in itertools.islice(crops, count):
        taken.append(crop)
        room -= pixels_of(crop)
        if room <= 0:
            break
    return taken


class CropReader(ImageReader):
    """It cuts pages into bands of a few lines. Without data, it reads the built-in pages."""

    usual_counts: Mapping[Purpose, int] = USUAL_COUNTS

    def __init__(self, recipe: Recipe, query: str, reads_whole_images: bool) -> None:
        if not (is_pictures(recipe.calib) and is_pictures(recipe.eval)):
            raise QuantizationError("A document model reads pictures. Give a folder of images, a PDF or a list file.")
        super().__init__(recipe, {})
        self._query = query
        self._reads_whole_images = reads_whole_images

    def calibrates(self) -> bool:
        return needs_calibration(self.recipe)

    def data(self, purpose: Purpose) -> object:
        recipe = self.recipe
        judges = purpose is Purpose.EVALUATION
        if judges and recipe.eval is not None:
            return recipe.eval
        if recipe.calib is not None:
            return None if judges and self.calibrates() else recipe.calib
        judging = built_in_pages.pages()[_JUDGING_PAGES]
        return judging if judges else [page for page in built_in_pages.pages() if page not in judging]

    def is_built_in(self, purpose: Purpose) -> bool:
        return self.recipe.calib is None and (purpose is not Purpose.EVALUATION or self.recipe.eval is None)

    def name(self, purpose: Purpose) -> str:
        if self.is_built_in(purpose):
            return built_in_pages.NAME
        is_held_out = self.data(purpose) is None
        return super().name(Purpose.CALIBRATION if is_held_out else purpose)

    def read(self, purpose: Purpose, count: int | None) -> Generator[GraphSample, None, None]:
        assert count
        data = self.data(purpose)
        if purpose is Purpose.CALIBRATION and self.is_built_in(purpose):
            self.notes.append(built_in_pages.NOTE)
        if isinstance(data, Sequence) and any(map(_is_request, data)):
            yield from self._requests(data, count)
            return
        pages = list(super().read(purpose, count))
        per_page = math.ceil(count / len(pages))
        is_built_in = self.is_built_in(purpose)
        by_page = [self._crops_of(page, number, per_page, is_built_in) for number, page in enumerate(pages)]
        if not any(by_page):
            raise QuantizationError(f"The pages of {self.name(purpose)} are blank. Give pages with text.")
        for one_of_each_page in itertools.zip_longest(*by_page):  # so that the first few come from all pages
            yield from filter(None, one_of_each_page)

    def take(self, samples: Iterator[GraphSample], purpose: Purpose, count: int | None) -> list[GraphSample]:
        asked = self.recipe.eval_samples if purpose is Purpose.EVALUATION else self.recipe.calib_samples
        return super().take(samples, purpose, count) if asked or not count else usual_share(samples, count)

    def identity(self, purpose: Purpose) -> list[object]:
        data = self.data(purpose)
        if isinstance(data, Sequence) and any(map(_is_request, data)):
            return [crop.key for count in self.counts(purpose) for crop in self._requests(data, count)]
        return super().identity(purpose)

    def _requests(self, data: Sequence[Any], count: int) -> Iterator[GraphSample]:
        """What users give the predictor is taken whole, with its own query."""
        for place in spread(len(data), count):
            request = data[place] if _is_request(data[place]) else {"image": data[place]}
            pages, _ = self._samples(self._images([request["image"]]), 1)
            for page in pages:
                query = request.get("query", self._query)
                yield _crop(page, slice(None), query, f"sample {place + 1}")

    def _crops_of(self, page: GraphSample, number: int, count: int, is_built_in: bool) -> list[GraphSample]:
        where = f"built-in page {number + 1}" if is_built_in else page.where
        bands = [slice(None)] if self._reads_whole_images else _bands(page.load())
        if len(bands) == 1:
            return [_crop(page, bands[0], self._query, where)]
        # Each page starts at another band, or all crops would be the heads of pages.
        chosen = [bands[(number + place) % len(bands)] for place in _strided(len(bands), count)]
        return [_crop(page, rows, self._query, f"{where}, rows {rows.start} to {rows.stop}") for rows in chosen]


def _strided(length: int, count: int) -> range:
    return range(0, length, max(1, length // count))[:count]


def _crop(page: GraphSample, rows: slice, query: str, where: str) -> GraphSample:
    key = digest(np.frombuffer(repr((page.key, rows, query)).encode(), np.uint8))
    return GraphSample(partial(_request, page, rows, query), key, where, options=_AS_IN_THE_PIPELINE)


def _request(page: GraphSample, rows: slice, query: str) -> dict[str, Any]:
    return {"image": page.load()[rows].copy(), "query": query}


def _bands(page: np.ndarray) -> list[slice]:
    """Those that are not blank. Each cut goes through the emptiest row near its place, and so between two lines."""
    height, width = page.shape[:2]
    count = height // max(_BAND_PIXELS // width, width // _WIDEST_BAND, 1)
    rows = page.reshape(height, -1)
    ink = rows.max(1)[:, None] - rows
    ink_by_row = (ink > _BLANK_CONTRAST).sum(1)
    cuts = [0]
    for number in range(1, count):
        leeway = height // count // 4
        first = number * height // count - leeway
        cuts.append(first + int(ink_by_row[first : first + 2 * leeway + 1].argmin()))
    bands = [slice(top, bottom) for top, bottom in itertools.pairwise([*cuts, height])]
    return [band for band in bands if ink_by_row[band].any()]
