"""Reads images, and the pages of PDFs and TIFFs, as samples."""

import functools
import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...architectures.ocr import Role
from ...datasets import built_in
from ...datasets.images import (
    PDF_SUFFIX,
    ImageError,
    LabelledPixels,
    ListedImage,
    list_images,
    open_image_file,
    warn_skipped_image,
)
from ...errors import QuantizationError
from ...graphs.files import DeclaredInputs
from ...recipe import Recipe
from ...runtime.checksums import checksum, digest_arrays, fingerprint
from ..data import Purpose
from .backend import quantizes_activations
from .samples import GraphReader, GraphSample, is_arrays

_MIN_IMAGES = 4
_NO_PAGES_FOR_LINES = "this model reads single lines, so pages suit only its whole pipeline"

Image = ListedImage | LabelledPixels


class _ImageSource:
    """An image in memory, or a file with its pages. A file that cannot be opened counts as one unreadable page."""

    def __init__(self, image: Image, index: int, takes_pages: bool) -> None:
        self._image = image
        self._index = index
        self._fault: ImageError | None = None
        self.page_count = 1
        if isinstance(image, LabelledPixels):
            return
        self._file = open_image_file(image.path)
        if image.path.suffix.lower() == PDF_SUFFIX and not takes_pages:
            self._fault = ImageError(_NO_PAGES_FOR_LINES)
        elif image.label is None:  # a label describes the first page, so a labelled file gives only that page
            try:
                self.page_count = max(1, self._file.page_count())
            except ImageError as fault:
                self._fault = fault

    def where(self, page: int) -> str:
        if isinstance(self._image, LabelledPixels):
            return f"image {self._index + 1}"
        return str(self._image.path) + (f", page {page + 1}" if self.page_count > 1 else "")

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint([self._file.path])

    def sample(self, page: int) -> GraphSample:
        """Returns a page as a sample, or raises ImageError."""
        if isinstance(self._image, LabelledPixels):
            pixels = self._image.pixels
            return GraphSample(pixels.copy, digest_arrays(pixels), self.where(page), self._image.label)
        if self._fault:
            raise self._fault
        self._file.check(page)
        key = self._fingerprint + (f" {page}" if page else "")
        return GraphSample(partial(self._file.read, page), key, self.where(page), self._image.label)


class ImageReader(GraphReader):
    """Reads images as samples. It skips an image or a page that cannot be read, and says so.

    `role` is the model's part in an OCR pipeline. If `uses_built_in_pages` is set, the pages that come with this
    package stand in for the data that the recipe lacks.
    """

    def __init__(
        self, recipe: Recipe, inputs: DeclaredInputs, role: Role = Role.OTHER, uses_built_in_pages: bool = False
    ) -> None:
        super().__init__(recipe, inputs)
        self._role = role
        self._uses_built_in_pages = uses_built_in_pages

    def calibrates(self) -> bool:
        return (self._uses_built_in_pages and quantizes_activations(self.recipe)) or super().calibrates()

    def is_built_in(self, purpose: Purpose) -> bool:
        return self._uses_built_in_pages and super().data(purpose) is None

    def data(self, purpose: Purpose) -> object:
        if not self.is_built_in(purpose):
            return super().data(purpose)
        if self._role.reads_lines:
            return built_in.read_lines(purpose.value)
        return built_in.list_pages(purpose.value)

    def name(self, purpose: Purpose) -> str:
        return built_in.PAGES_NAME if self.is_built_in(purpose) else super().name(purpose)

    def read(self, purpose: Purpose, count: int | None) -> Generator[GraphSample, None, None]:
        assert count
        if self.is_built_in(purpose):
            self.notes += [built_in.PAGES_NOTE] if purpose is Purpose.CALIBRATION else []
            yield from self._built_in_samples(self.data(purpose), count)
            return
        samples, wanted = self._samples(self._images(self.data(purpose)), count)
        if wanted == 1 and not samples:
            raise QuantizationError(f"Cannot use {self.private_notes[-1].removeprefix('Skipped ')} Give other data.")
        if len(samples) < max(1, min(_MIN_IMAGES, wanted), wanted / 2):
            raise QuantizationError(
                f"Only {len(samples)} of {wanted} images in {self.name(purpose)} can be read, which is too few. "
                f"Mend the paths or the files. {' '.join(self.private_notes[-1:])}"
            )
        yield from samples

    def identity(self, purpose: Purpose) -> list[object]:
        """Returns values that change with the chosen files, without decoding any page."""
        if self.is_built_in(purpose) or self.data(purpose) is None:
            return []
        images = self._images(self.data(purpose))
        indices = sorted({index for count in self.counts(purpose) for index in spread_indices(len(images), count)})
        return [len(images), *(_identify_content(images[index]) for index in indices)]

    def _built_in_samples(self, data: object, count: int) -> list[GraphSample]:
        unit = "line" if self._role.reads_lines else "page"
        samples, _ = self._samples(self._images(data), count)
        named = [replace(sample, where=f"built-in {unit} {number}") for number, sample in enumerate(samples, 1)]
        is_labelled = self._role in (Role.TEXT_DETECTION, Role.TEXT_RECOGNITION) or isinstance(self, PageReader)
        return turn_images(named if is_labelled else [replace(sample, label=None) for sample in named], self._role)

    def _images(self, data: object) -> Sequence[Image]:
        if isinstance(data, str | os.PathLike):
            return list_images(Path(data).expanduser().absolute(), self.recipe.encoding)
        if isinstance(data, Sequence) and all(
            isinstance(each, str | os.PathLike | np.ndarray | Image) for each in data
        ):
            return list(map(_to_image, data))
        raise QuantizationError(
            f"Expected a folder, a PDF, a list file, an .npz file or a list of images, not {data!r}."
        )

    def _samples(self, images: Sequence[Image], count: int) -> tuple[list[GraphSample], int]:
        """Chooses up to `count` pages, from at most as many files.

        Returns the readable pages, and how many pages were chosen.
        """
        takes_pages = not self._role.reads_lines
        sources = [_ImageSource(images[index], index, takes_pages) for index in spread_indices(len(images), count)]
        shares = _pages_per_file([source.page_count for source in sources], count)
        samples = []
        for source, share in zip(sources, shares, strict=True):
            for page in spread_indices(source.page_count, share):
                try:
                    samples.append(source.sample(page))
                except ImageError as fault:
                    self.private_notes.append(warn_skipped_image(source.where(page), fault))
        return samples, sum(shares)


def _to_image(given: str | os.PathLike | np.ndarray | Image) -> Image:
    if isinstance(given, np.ndarray):
        return LabelledPixels(given)
    return given if isinstance(given, Image) else ListedImage(Path(given).absolute())


def _identify_content(image: Image) -> object:
    if isinstance(image, LabelledPixels):
        return digest_arrays(image.pixels)
    return image.label, checksum(image.path) if os.path.isfile(image.path) and os.access(image.path, os.R_OK) else None


class PageReader(ImageReader):
    """Reads the pages for a pipeline.

    It takes fewer than `ImageReader`, since a page gives later models many samples.
    """

    default_counts: Mapping[Purpose, int] = {**ImageReader.default_counts, Purpose.CALIBRATION: 18}


def spread_indices(length: int, count: int) -> list[int]:
    """Returns up to `count` evenly spaced indices, since lists are often sorted by class."""
    return np.linspace(0, length - 1, min(count, length)).round().astype(int).tolist()


def _pages_per_file(page_counts: Sequence[int], count: int) -> list[int]:
    """Splits `count` pages among the files as evenly as their lengths allow, so that no long file dominates."""
    shares = [0] * len(page_counts)
    shortest_first = sorted(range(len(page_counts)), key=page_counts.__getitem__)
    for done, index in enumerate(shortest_first):
        shares[index] = min(page_counts[index], count // (len(page_counts) - done))
        count -= shares[index]
    return shares


def turn_images(samples: Sequence[GraphSample], role: Role) -> list[GraphSample]:
    """Rotates the samples for an orientation classifier, which must see more than upright pages and lines."""
    turns = role.quarter_turns
    if len(turns) == 1:
        return list(samples)
    copies = len(turns) if role is Role.PAGE_ORIENTATION else 1  # pages are few, and lines many
    chosen = [sample for sample in samples for _ in range(copies)]
    # The shift keeps samples that are held out at regular intervals from always getting the same turn.
    return [_rotate(sample, turns[(index + index // 4) % len(turns)]) for index, sample in enumerate(chosen)]


def _rotate(sample: GraphSample, quarters: int) -> GraphSample:
    if not quarters:
        return sample

    def load() -> np.ndarray:
        return np.ascontiguousarray(np.rot90(sample.load(), quarters))

    return replace(sample, load=load, key=f"{sample.key} {quarters}", where=f"{sample.where}, turned")


def wants_built_in_pages(recipe: Recipe) -> bool:
    """Returns whether a recipe needs images to calibrate on, and names none."""
    return recipe.calib is None and quantizes_activations(recipe) and not is_arrays(recipe.eval)


def names_no_data(recipe: Recipe) -> bool:
    return recipe.calib is None and recipe.eval is None
