"""Reads the samples of a document model, such as PaddleOCR-VL, and runs them through it.

A sample is a crop: an image, usually a horizontal band of a page, with a text query.
"""

import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.stream import SampleBatch
from ...datasets import built_in
from ...errors import QuantizationError
from ...evaluation.metrics import GeneratedText
from ...evaluation.tasks import DOCUMENT_READING, ENOUGH_PAGES, Answer
from ...nn.fused.calls import Arguments
from ...nn.fused.multimodal import capture_decoder_inputs, stop_at_decoder
from ...nn.fused.transformer import TransformerInputs
from ...nn.surgery import replacing_forward, sublayer
from ...nn.tensors import flatten_ids, flatten_outputs, to_tensor
from ...recipe import Recipe, needs_calibration
from ...runtime.checksums import digest_arrays
from ..data import Purpose
from ..dynamic.adapter import get_adapter
from ..dynamic.runner import NO_TOKEN, BatchRunner, Runner, TokenNotifier, UserBatch, to_model_input
from ..static.images import ImageReader, spread_indices
from ..static.samples import GraphSample

_BAND_PIXELS = 200_000  # about 1,000 patches. The vision encoder's attention is quadratic in the patches.
_MAX_BAND_ASPECT = 8  # a band's width over its height
_PIXELS_PER_CROP = 300_000  # the average that is allowed, unless the recipe gives a count of crops
_PIXEL_LIMITS = {"min_pixels": 112_896, "max_pixels": 1_003_520}  # as PaddleOCR-VL's pipeline sets them
_MIN_INK_CONTRAST = 32
_MROPE_POSITION_AXES = 3  # M-RoPE's position ids are [3 (time, row, column), batch, tokens]


class Processor(Protocol):
    """A document model's own preprocessing, tokenizer and `generate`, as PaddleX has them.

    Attributes:
        query: The text prompt that goes with a sample page.
        reads_whole_images: Whether a sample page stays whole. Otherwise it is cut into bands.
    """

    query: str
    reads_whole_images: bool

    def load(self) -> object:
        """Loads PaddleX's processor now. Otherwise it is loaded at its first use."""

    def preprocess(self, crop: GraphSample) -> Arguments:
        """Returns the arguments of the model's `generate`."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def generate(self, model: Layer, inputs: Arguments, streamer: object, **settings: object) -> list[int]:
        """Generates greedily, with nothing but these `settings` of a generation config."""


def is_image_data(data: object) -> bool:
    """Returns whether a recipe's data is images, paths or nothing, as opposed to the model's own input batches."""
    if data is None or isinstance(data, str | os.PathLike):
        return True
    return isinstance(data, Sequence) and all(map(_is_image, data))


def _is_image(item: object) -> bool:
    if isinstance(item, np.ndarray):
        return item.dtype == np.uint8
    return isinstance(item, str | os.PathLike) or _is_request(item)


def _is_request(item: object) -> bool:
    """Returns whether an item is what users give the predictor: a mapping with an `image` and perhaps a `query`."""
    return isinstance(item, Mapping) and "image" in item


def _has_requests(data: object) -> TypeGuard[Sequence[Any]]:
    return isinstance(data, Sequence) and any(map(_is_request, data))


def count_pixels(crop: GraphSample) -> int:
    """Returns how many pixels of a crop reach the model, which shrinks a larger one."""
    height, width = crop.load()["image"].shape[:2]
    return min(height * width, _PIXEL_LIMITS["max_pixels"])


def take_within_pixel_limit(crops: Iterable[GraphSample], count: int) -> list[GraphSample]:
    """Returns the first `count` crops, or fewer once they reach `count` × `_PIXELS_PER_CROP` pixels in total."""
    taken = []
    budget = count * _PIXELS_PER_CROP
    for crop in itertools.islice(crops, count):
        taken.append(crop)
        budget -= count_pixels(crop)
        if budget <= 0:
            break
    return taken


class CropReader(ImageReader):
    """A reader that cuts pages into bands of a few lines. Without data, it reads the built-in pages."""

    default_counts: Mapping[Purpose, int] = {Purpose.CALIBRATION: 12, Purpose.EVALUATION: ENOUGH_PAGES}
    enough_samples = ENOUGH_PAGES

    def __init__(self, recipe: Recipe, processor: Processor) -> None:
        if not (is_image_data(recipe.calib) and is_image_data(recipe.eval)):
            raise QuantizationError("A document model reads pictures. Give a folder of images, a PDF or a list file.")
        super().__init__(recipe, {})
        self._processor = processor

    def calibrates(self) -> bool:
        return needs_calibration(self.recipe)

    def data(self, purpose: Purpose) -> object:
        """Returns what to read, or None if evaluation takes a held-out share of the calibration data."""
        evaluates = purpose is Purpose.EVALUATION
        if self.is_built_in(purpose):
            return built_in.list_pages(purpose.value)
        if evaluates and (self.recipe.eval is not None or self.calibrates()):
            return self.recipe.eval
        return self.recipe.calib

    def is_built_in(self, purpose: Purpose) -> bool:
        return self.recipe.calib is None and (purpose is not Purpose.EVALUATION or self.recipe.eval is None)

    def name(self, purpose: Purpose) -> str:
        is_held_out = self.data(purpose) is None
        return super().name(Purpose.CALIBRATION if is_held_out else purpose)

    def read(self, purpose: Purpose, count: int | None) -> Generator[GraphSample, None, None]:
        """Yields crops of the pages, from each page in turn. Predictor inputs (`image` and `query`) stay uncut."""
        assert count
        data = self.data(purpose)
        if _has_requests(data):
            yield from self._read_requests(data, count)
            return
        if purpose is Purpose.CALIBRATION and self.is_built_in(purpose):
            self.notes.append(built_in.PAGES_NOTE)
        pages = list(super().read(purpose, count))
        per_page = math.ceil(count / len(pages))
        by_page = [self._cut_page(page, index, per_page) for index, page in enumerate(pages)]
        if not any(by_page):
            raise QuantizationError(f"The pages of {self.name(purpose)} are blank. Give pages with text.")
        for one_of_each_page in itertools.zip_longest(*by_page):  # so that the first few come from all pages
            yield from filter(None, one_of_each_page)

    def take(self, samples: Iterator[GraphSample], purpose: Purpose, count: int | None) -> list[GraphSample]:
        asked = self.recipe.eval_samples if purpose is Purpose.EVALUATION else self.recipe.calib_samples
        return super().take(samples, purpose, count) if asked or not count else take_within_pixel_limit(samples, count)

    def identity(self, purpose: Purpose) -> list[object]:
        data = self.data(purpose)
        if _has_requests(data):
            return [crop.key for count in self.counts(purpose) for crop in self._read_requests(data, count)]
        return super().identity(purpose)

    def _read_requests(self, data: Sequence[Any], count: int) -> Iterator[GraphSample]:
        """Yields up to `count` of the predictor's own inputs. Each is one crop, uncut and with its own query."""
        for index in spread_indices(len(data), count):
            request = data[index] if _is_request(data[index]) else {"image": data[index]}
            pages, _ = self._samples(self._images([request["image"]]), 1)
            for page in pages:
                yield _make_crop(page, slice(None), request.get("query", self._processor.query), f"sample {index + 1}")

    def _cut_page(self, page: GraphSample, page_index: int, count: int) -> list[GraphSample]:
        """Returns up to `count` evenly spaced bands of a page, as crops."""
        query = self._processor.query
        bands = [slice(None)] if self._processor.reads_whole_images else _find_bands(page.load())
        if len(bands) == 1:
            return [_make_crop(page, bands[0], query, page.where)]
        offsets = range(0, len(bands), max(1, len(bands) // count))[:count]
        # Each page starts at another band, or all crops would be the tops of pages.
        chosen = [bands[(page_index + offset) % len(bands)] for offset in offsets]
        return [_make_crop(page, rows, query, f"{page.where}, rows {rows.start} to {rows.stop}") for rows in chosen]


def _make_crop(page: GraphSample, rows: slice, query: str, where: str) -> GraphSample:
    key = digest_arrays(np.frombuffer(repr((page.key, rows, query)).encode(), np.uint8))
    return GraphSample(lambda: {"image": page.load()[rows].copy(), "query": query}, key, where, options=_PIXEL_LIMITS)


def _find_bands(page: np.ndarray) -> list[slice]:
    """Returns the rows of a page's horizontal bands, without blank ones.

    Each cut goes through the emptiest row near its position, and so between two lines of text.
    """
    height, width = page.shape[:2]
    count = height // max(_BAND_PIXELS // width, width // _MAX_BAND_ASPECT, 1)
    rows = page.reshape(height, -1)
    ink = rows.max(1)[:, None] - rows
    ink_by_row = (ink > _MIN_INK_CONTRAST).sum(1)
    cuts = [0]
    for index in range(1, count):
        leeway = height // count // 4
        first = index * height // count - leeway
        cuts.append(first + int(ink_by_row[first : first + 2 * leeway + 1].argmin()))
    bands = [slice(top, bottom) for top, bottom in itertools.pairwise([*cuts, height])]
    return [band for band in bands if ink_by_row[band].any()]


class PromptRunner(BatchRunner):
    """A runner of a document model's own input batches.

    A batch straight from the predictor's processor lacks the image's M-RoPE positions, so the model adds them first.
    """

    def run(self, samples: Sequence[UserBatch]) -> list[np.ndarray]:
        (batch,) = samples
        if isinstance(batch.inputs, Mapping) and np.ndim(batch.inputs.get("position_ids", [])) < _MROPE_POSITION_AXES:
            inputs = {name: to_model_input(value) for name, value in batch.inputs.items()}
            batch = replace(batch, inputs=self.model.prepare_inputs_for_generation(**inputs))
        return super().run([batch])


class ReferenceCrop(NamedTuple):
    """A crop with the tokens that the float model generated for it, out of at most `max_tokens`."""

    crop: GraphSample
    float_tokens: list[int]
    max_tokens: int

    @property
    def where(self) -> str:
        return self.crop.where


class CropRunner(Runner):
    """A runner that takes crops through a document model, one at a time."""

    task = DOCUMENT_READING

    def __init__(self, model: Layer, processor: Processor) -> None:
        super().__init__(model)
        self.processor = processor
        self._decoder = sublayer(model, get_adapter(model).base_path)

    def reader(self, recipe: Recipe, tokenizer: Any = None) -> CropReader:
        return CropReader(recipe, self.processor)

    def run(self, samples: Sequence[GraphSample]) -> list[np.ndarray]:
        (crop,) = samples
        inputs = self.model.prepare_inputs_for_generation(**self.processor.preprocess(crop))
        return flatten_outputs(self.model(**inputs))[:1]

    def batches(self, samples: Sequence[GraphSample]) -> list[SampleBatch]:
        return [SampleBatch([index], partial(self.run, [crop])) for index, crop in enumerate(samples)]

    def capture_prompt(self, crop: GraphSample) -> TransformerInputs:
        """Runs the model up to its decoder, and returns the decoder's inputs for a crop.

        If an earlier layer raises `InputsCaptured`, it returns that layer's inputs instead.
        """
        inputs = self.processor.preprocess(crop)
        try:
            with replacing_forward({self._decoder: partial(stop_at_decoder, self._decoder)}):
                return capture_decoder_inputs(self.model, inputs)
        except ValueError as error:
            raise QuantizationError(f"The model cannot read {crop.where}: {error}.") from None

    def get_eos_ids(self) -> list[int]:
        given = self.model.generation_config.eos_token_id
        return flatten_ids(self.model.config.eos_token_id if given is None else given)

    def generate(self, crop: GraphSample, count: int, on_token: Callable[[], None] | None = None) -> list[int]:
        """Generates up to `count` tokens greedily, through PaddleX. Given `on_token`, it never stops early."""
        eos_ids = NO_TOKEN if on_token else self.get_eos_ids() or NO_TOKEN
        streamer = TokenNotifier(on_token) if on_token else None
        inputs = self.processor.preprocess(crop)
        return self.processor.generate(self.model, inputs, streamer, max_new_tokens=count, eos_token_id=eos_ids)

    def answer(self, sample: ReferenceCrop) -> Answer:
        """Returns what evaluation compares: the generated text, and the logits for the float model's tokens."""
        text = self.processor.decode(self.generate(sample.crop, sample.max_tokens))
        return Answer(self.task, GeneratedText(text, self._compute_forced_logits(sample)), brief=text)

    def _compute_forced_logits(self, sample: ReferenceCrop) -> np.ndarray:
        """Returns the logits that predict each of the float model's tokens from those before it (teacher forcing)."""
        prompt = self.capture_prompt(sample.crop)
        embedded = self._decoder.embed_tokens(to_tensor(np.array([sample.float_tokens], np.int64)))
        whole = prompt.followed_by(embedded.numpy())
        outputs = self._decoder(
            inputs_embeds=to_tensor(whole.hidden),
            position_ids=to_tensor(whole.positions),
            attention_mask=paddle.ones([1, whole.length], "int64"),
            use_cache=False,
        )
        return self.model.lm_head(outputs[0][0, prompt.length - 1 : -1]).numpy()
