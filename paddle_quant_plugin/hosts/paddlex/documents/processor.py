"""The preprocessing, the tokenizer and the `generate` of PaddleX's document models."""

import functools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from paddle.nn import Layer
from paddlex.inference.models.common.transformers.generation import GenerationConfig, GenerationMixin
from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor

from ....errors import QuantizationError
from ....nn.fused.calls import Arguments
from ....nn.tensors import to_tensor
from ....workflows.static.samples import GraphSample
from .models import PADDLEOCR_VL, Series


class PaddleXProcessor:
    """The predictor's own preprocessing and tokenizer, for the model of this name. They load on first use."""

    def __init__(self, name: str, series: Series, folder: Path) -> None:
        self.query = series.query
        self.reads_whole_images = series.reads_whole_images
        self._takes_pixel_limits = series is PADDLEOCR_VL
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

    def load(self) -> object:
        return self._of_host

    def inputs(self, crop: GraphSample) -> Arguments:
        sizes = {name: crop.options.get(name) for name in ("min_pixels", "max_pixels")}
        preprocess = partial(self._of_host.preprocess, **(sizes if self._takes_pixel_limits else {}))
        try:
            return dict(preprocess([crop.load()]))
        except Exception as error:  # such as for a crop that is too narrow
            raise QuantizationError(f"PaddleX cannot preprocess {crop.where}: {error!r}. Leave it out.") from None

    def text(self, ids: Sequence[int]) -> str:
        return self._of_host.postprocess([to_tensor(np.array([ids], np.int64))])[0]

    def generate(self, model: Layer, inputs: Arguments, streamer: object, **settings: object) -> list[int]:
        config = GenerationConfig(pad_token_id=0, use_cache=True, **settings)
        ids, _ = GenerationMixin.generate(model, **inputs, generation_config=config, streamer=streamer)
        return ids[0].tolist()
