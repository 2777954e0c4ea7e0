"""Runs crops through a document model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.batches import SampleBatch
from ...errors import QuantizationError
from ...evaluation.metrics import Reading
from ...evaluation.tasks import DOCUMENT_READING, Answer
from ...nn.fused.calls import Arguments
from ...nn.fused.multimodal import capture_decoder_inputs, stop_at_decoder
from ...nn.fused.transformer import TransformerInputs
from ...nn.surgery import replacing_forward, sublayer
from ...nn.tensors import flat_ids, flat_outputs, to_tensor
from ...recipe import Recipe
from ..dynamic.adapter import adapter_of
from ..dynamic.runner import NO_TOKEN, BatchRunner, GivenBatch, Runner, TokenNotifier, as_tensor
from ..static.samples import GraphSample
from .crops import CropReader

_AXES_OF_POSITIONS = 3  # time, row or column; sequence; token


class PromptRunner(BatchRunner):
    """A batch may be what the predictor's processor gives, whose positions take no account of the image."""

    def run(self, samples: Sequence[GivenBatch]) -> list[np.ndarray]:
        (batch,) = samples
        if isinstance(batch.inputs, Mapping) and np.ndim(batch.inputs.get("position_ids", [])) < _AXES_OF_POSITIONS:
            inputs = {name: as_tensor(value) for name, value in batch.inputs.items()}
            batch = replace(batch, inputs=self.model.prepare_inputs_for_generation(**inputs))
        return super().run([batch])


class Processor(Protocol):
    """A document model's own preprocessing, tokenizer and `generate`, as its host has them.

    Attributes:
        query: What sample pages are asked.
        reads_whole_images: A sample page is not cut into bands.
    """

    query: str
    reads_whole_images: bool

    def load(self) -> object:
        """Loads the host's processor now, which otherwise waits for its first use."""

    def inputs(self, crop: GraphSample) -> Arguments:
        """Returns the arguments of the model's `generate`."""

    def text(self, ids: Sequence[int]) -> str: ...

    def generate(self, model: Layer, inputs: Arguments, streamer: object, **settings: object) -> list[int]:
        """Generates greedily, with nothing but these `settings` of a generation config."""


@dataclass(frozen=True)
class ReadCrop:
    """A crop, and the tokens that the float model wrote for it, of `most_tokens` that it was allowed."""

    crop: GraphSample
    float_tokens: list[int]
    most_tokens: int

    @property
    def where(self) -> str:
        return self.crop.where


class CropRunner(Runner):
    task = DOCUMENT_READING

    def __init__(self, model: Layer, processor: Processor) -> None:
        super().__init__(model)
        self.processor = processor
        self._decoder = sublayer(model, adapter_of(model).base_path)

    def reader(self, recipe: Recipe, tokenizer: Any = None) -> CropReader:
        return CropReader(recipe, self.processor.query, self.processor.reads_whole_images)

    def run(self, samples: Sequence[GraphSample]) -> list[np.ndarray]:
        (crop,) = samples
        inputs = self.model.prepare_inputs_for_generation(**self.processor.inputs(crop))
        return flat_outputs(self.model(**inputs))[:1]

    def batches(self, samples: Sequence[GraphSample]) -> list[SampleBatch]:
        return [SampleBatch([place], partial(self.run, [crop])) for place, crop in enumerate(samples)]

    def prompt(self, crop: GraphSample) -> TransformerInputs:
        """The decoder's, unless a layer before it raises `Reached` with its own."""
        inputs = self.processor.inputs(crop)
        try:
            with replacing_forward({self._decoder: partial(stop_at_decoder, self._decoder)}):
                return capture_decoder_inputs(self.model, inputs)
        except ValueError as error:
            raise QuantizationError(f"The model cannot read {crop.where}: {error}.") from None

    def end_ids(self) -> list[int]:
        given = self.model.generation_config.eos_token_id
        return flat_ids(self.model.config.eos_token_id if given is None else given)

    def generate(self, crop: GraphSample, count: int, on_token: Callable[[], None] | None = None) -> list[int]:
        """Greedily, through the host's `generate`. Given `on_token`, it does not stop before `count` tokens."""
        end_ids = [] if on_token else self.end_ids()
        streamer = TokenNotifier(on_token) if on_token else None
        inputs = self.processor.inputs(crop)
        return self.processor.generate(
            self.model, inputs, streamer, max_new_tokens=count, eos_token_id=end_ids or NO_TOKEN
        )

    def answer(self, sample: ReadCrop) -> Answer:
        text = self.processor.text(self.generate(sample.crop, sample.most_tokens))
        return Answer(self.task, Reading(text, self._logits_along(sample)), brief=text)

    def _logits_along(self, sample: ReadCrop) -> np.ndarray:
        """For each of the float model's tokens, given those before it."""
        prompt = self.prompt(sample.crop)
        embedded = self._decoder.embed_tokens(to_tensor(np.array([sample.float_tokens], np.int64)))
        whole = prompt.followed_by(embedded.numpy())
        outputs = self._decoder(
            inputs_embeds=to_tensor(whole.hidden),
            position_ids=to_tensor(whole.positions),
            attention_mask=paddle.ones([1, whole.length], "int64"),
            use_cache=False,
        )
        return self.model.lm_head(outputs[0][0, prompt.length - 1 : -1]).numpy()
