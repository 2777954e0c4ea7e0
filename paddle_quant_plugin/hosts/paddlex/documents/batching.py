"""Has PaddleX's predictor decode several crops at once. It is imported with PaddleX, so it must stay light.

The predictor takes PaddleOCR-VL's crops one by one. Here a twin of it takes each as far as its prompt, through the
host's own code, and leaves the decoding to us.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paddlex.inference.models.doc_vlm.predictor import DocVLMLocalPredictor as Predictor

    from ....nn.fused.batching import Decoder, DecodeRequest
    from ...generate import GenerateCall

Prediction = dict[str, Any]

# PaddleX fills in a `batch_size` of 1 for a caller who gives none. This option then tells that we may choose.
UNCHOSEN_BATCH_SIZE = {"decode_batch_size": 8}


@dataclass
class _Unwritten:
    """Stands in a result for its text."""

    search: GenerateCall
    postprocess: Callable[[object], list[str]]

    def text(self) -> str:
        return self.postprocess(self.search.result())[0]


def _decoder_of(model: Any) -> Decoder | None:
    if "greedy_search" not in vars(model):  # a float model's process need not import the rest
        return None
    from ...generate import fused_decoder

    return fused_decoder(model)


def _twin_of(predictor: Predictor) -> Predictor:
    from ...generate import GenerateCall, generate_deferred

    processor = predictor.processor

    def postprocess(generated: object, **options: object) -> list:
        if isinstance(generated, GenerateCall):
            return [_Unwritten(generated, partial(processor.postprocess, **options))]
        return processor.postprocess(generated, **options)

    twin = copy.copy(predictor)
    twin.batch_sampler = copy.copy(predictor.batch_sampler)
    twin.batch_sampler.batch_size = 1
    twin.infer = SimpleNamespace(generate=partial(generate_deferred, predictor.infer))
    twin.processor = SimpleNamespace(preprocess=processor.preprocess, postprocess=postprocess)
    return twin


class _Results:
    """The twin's results, in their order. Like the host, it gives all that come before a bad crop, and then raises."""

    def __init__(self, unwritten: Iterator[Prediction]) -> None:
        self._unwritten = unwritten
        self._started: deque[Prediction] = deque()
        self._failure: Exception | None = None

    def decoded_by(self, decoder: Decoder, crops: int) -> Iterator[Prediction]:
        from ....nn.fused.batching import run_continuous_batching

        for _ in run_continuous_batching(decoder, self._continuations(), crops):
            yield from self._finished()
        yield from self._finished()
        if self._failure:
            raise self._failure

    def _continuations(self) -> Iterator[DecodeRequest]:
        try:
            for result in self._unwritten:
                self._started.append(result)
                if isinstance(result["result"], _Unwritten):
                    yield from result["result"].search.continuations
        except Exception as error:  # whatever the host makes of a crop
            self._failure = error

    def _finished(self) -> Iterator[Prediction]:
        while self._started:
            text = self._started[0]["result"]
            if isinstance(text, _Unwritten):
                if not text.search.continuations[0].is_finished:
                    return
                self._started[0]["result"] = text.text()
            yield self._started.popleft()


def batched_apply(original: Callable) -> Callable:
    def apply(self: Predictor, input: object, **options: object) -> Iterator[Prediction]:
        decoder = _decoder_of(self.infer)
        if decoder is None:
            return original(self, input, **options)
        return _Results(original(_twin_of(self), input, **options)).decoded_by(decoder, self.decode_batch_size)

    return apply


def keeping_batch_size(original: Callable) -> Callable:
    def _build(self: Predictor, decode_batch_size: int | None = None, **options: Any) -> tuple:
        model, processor = original(self, **options)
        asked = options.get("batch_size", -1)  # -1 leaves the choice to the predictor
        self.decode_batch_size = decode_batch_size or (asked if asked > 0 else UNCHOSEN_BATCH_SIZE["decode_batch_size"])
        if _decoder_of(model):
            self.batch_sampler.batch_size = 1  # the host allows no other for most of these models
        return model, processor

    return _build
