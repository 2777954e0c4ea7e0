"""How crops go through a document model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlex.inference.models.common.transformers.generation import GenerationConfig, GenerationMixin
from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor

from ....calibration.batches import Batch
from ....errors import QuantizationError
from ....evaluation.metrics import Reading
from ....evaluation.tasks import DOCUMENT_READING, Answer
from ....nn.fused.transformer import Entrance
from ....nn.surgery import standing_in, sublayer
from ....nn.tensors import flat_outputs, to_tensor
from ....recipe import Recipe
from ....workflows.dynamic.runner import Runner
from ....workflows.hosts import adapter_of
from ....workflows.static.samples import GraphSample
from ...calls import Arguments
from ...generate_calls import NO_TOKEN, TokenNotifier, flat_ids
from .crops import CropReader
from .models import PADDLEOCR_VL, Series
from .prompts import entrance_reached, stop_at_decoder


class Processor:
    """The predictor's own preprocessing and tokenizer, for the model of this name. They load on first use."""

    def __init__(self, name: str, series: Series, folder: Path) -> None:
        self.series = series
        self._name = name
        self._folder = folder

    @functools.cached_property
    def _of_host(self) -> Any:
        predictor = SimpleNamespace(model_name=self._name, model_dir=self._folder, dtype="float32")
        try:
            return DocVLMLocalPredictor.build_processor(predictor)
        except Exception as error:  # whatever a missing or damaged file makes the host raise
            raise QuantizationError(
                f"PaddleX cannot load the tokenizer and the preprocessing of {self._folder} ({error!r}). "
                "Download or copy the model again."
            ) from None

    def require_loadable(self) -> None:
        self._of_host  # noqa: B018

    def inputs(self, crop: GraphSample) -> Arguments:
        sizes = {name: crop.options.get(name) for name in ("min_pixels", "max_pixels")}
        preprocess = partial(self._of_host.preprocess, **(sizes if self.series is PADDLEOCR_VL else {}))
        try:
            return dict(preprocess([crop.load()]))
        except Exception as error:  # such as for a crop that is too narrow
            raise QuantizationError(f"PaddleX cannot preprocess {crop.where}: {error!r}. Leave it out.") from None

    def text(self, ids: Sequence[int]) -> str:
        return self._of_host.postprocess([to_tensor(np.array([ids], np.int64))])[0]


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
        return CropReader(recipe, self.processor.series)

    def run(self, samples: Sequence[GraphSample]) -> list[np.ndarray]:
        (crop,) = samples
        inputs = self.model.prepare_inputs_for_generation(**self.processor.inputs(crop))
        return flat_outputs(self.model(**inputs))[:1]

    def batches(self, samples: Sequence[GraphSample]) -> list[Batch]:
        return [Batch([place], partial(self.run, [crop])) for place, crop in enumerate(samples)]

    def prompt(self, crop: GraphSample) -> Entrance:
        """The decoder's, unless a layer before it raises `Reached` with its own."""
        inputs = self.processor.inputs(crop)
        try:
            with standing_in({self._decoder: partial(stop_at_decoder, self._decoder)}):
                return entrance_reached(self.model, inputs)
        except ValueError as error:
            raise QuantizationError(f"The model cannot read {crop.where}: {error}.") from None

    def end_ids(self) -> list[int]:
        given = self.model.generation_config.eos_token_id
        return flat_ids(self.model.config.eos_token_id if given is None else given)

    def generate(self, crop: GraphSample, count: int, on_token: Callable[[], None] | None = None) -> list[int]:
        """Greedily, through the host's `generate`. Given `on_token`, it does not stop before `count` tokens."""
        end_ids = [] if on_token else self.end_ids()
        settings = GenerationConfig(
            max_new_tokens=count, eos_token_id=end_ids or NO_TOKEN, pad_token_id=0, use_cache=True
        )
        streamer = TokenNotifier(on_token) if on_token else None
        inputs = self.processor.inputs(crop)
        ids, _ = GenerationMixin.generate(self.model, **inputs, generation_config=settings, streamer=streamer)
        return ids[0].tolist()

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
