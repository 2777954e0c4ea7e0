"""Adds continuous batching to PaddleX's predictor of document models, which would decode a page's crops one by one.

A document model is a vision-language model such as PaddleOCR-VL. A copy of the predictor runs PaddleX's own code on
each crop until its prompt is embedded, and our generation loop then decodes the prompts together. This module is
imported with PaddleX, so whatever needs Paddle is imported on first use.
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

    from ....nn.fused.generation import Decoder, DecodeRequest
    from ...fused_generate import GenerateCall

Prediction = dict[str, Any]

# This option tells the predictor that the caller gave no `batch_size`. PaddleX would fill in 1, and so hide that.
AUTO_BATCH_OPTION = {"decode_batch_size": 8}


@dataclass
class _PendingText:
    """What a prediction holds in place of its text, until `call` has finished."""

    call: GenerateCall
    postprocess: Callable[[object], list[str]]


def _find_fused_decoder(model: Any) -> Decoder | None:
    """Returns the model's decoder on our kernels, or None if the model must generate through PaddleX's layers."""
    if "greedy_search" not in vars(model):  # only a fused model has this override; others need not pay for the import
        return None
    from ...fused_generate import find_fused_decoder

    return find_fused_decoder(model)


def _defer_decoding(predictor: Predictor) -> Predictor:
    """Returns a copy of the predictor whose predictions hold a `_PendingText`, and are not decoded yet."""
    from ...fused_generate import GenerateCall, generate_deferred

    def postprocess(generated: object, **options: object) -> list:
        if isinstance(generated, GenerateCall):
            return [_PendingText(generated, partial(predictor.processor.postprocess, **options))]
        return predictor.processor.postprocess(generated, **options)

    deferring = copy.copy(predictor)
    deferring.batch_sampler = copy.copy(predictor.batch_sampler)
    deferring.batch_sampler.batch_size = 1
    deferring.infer = SimpleNamespace(generate=partial(generate_deferred, predictor.infer))
    deferring.processor = SimpleNamespace(preprocess=predictor.processor.preprocess, postprocess=postprocess)
    return deferring


def _decode_predictions(predictions: Iterator[Prediction], decoder: Decoder, batch_size: int) -> Iterator[Prediction]:
    """Decodes the pending texts, and yields the predictions in their order.

    Like PaddleX, it yields all that come before a bad crop, and then raises.
    """
    from ....nn.fused.generation import run_continuous_batching

    started: deque[Prediction] = deque()
    failures = []

    def start_requests() -> Iterator[DecodeRequest]:
        try:
            for prediction in predictions:
                started.append(prediction)
                if isinstance(prediction["result"], _PendingText):
                    yield from prediction["result"].call.requests
        except Exception as error:  # whatever PaddleX makes of a crop
            failures.append(error)

    for _ in run_continuous_batching(decoder, start_requests(), batch_size):
        yield from _pop_finished(started)
    yield from _pop_finished(started)
    if failures:
        raise failures[0]


def _pop_finished(started: deque[Prediction]) -> Iterator[Prediction]:
    """Yields the predictions from the front of the queue, with their texts, up to the first unfinished one."""
    while started:
        text = started[0]["result"]
        if isinstance(text, _PendingText):
            if not text.call.requests[0].is_finished:
                return
            started[0]["result"] = text.postprocess(text.call.result())[0]
        yield started.popleft()


def wrap_apply(original: Callable) -> Callable:
    """Makes the predictor's `apply` decode up to `decode_batch_size` crops at once.

    That needs a quantized model whose decoder runs on our fused kernels. Any other model goes through PaddleX's code.
    """

    def apply(self: Predictor, input: object, **options: object) -> Iterator[Prediction]:
        decoder = _find_fused_decoder(self.infer)
        if decoder is None:
            return original(self, input, **options)
        return _decode_predictions(original(_defer_decoding(self), input, **options), decoder, self.decode_batch_size)

    return apply


def wrap_build(original: Callable) -> Callable:
    """Makes the predictor keep the caller's batch size as `decode_batch_size`, before PaddleX drops it."""

    def _build(self: Predictor, decode_batch_size: int | None = None, **options: Any) -> tuple:
        model, processor = original(self, **options)
        asked = options.get("batch_size", -1)  # -1 leaves the choice to the predictor
        self.decode_batch_size = decode_batch_size or (asked if asked > 0 else AUTO_BATCH_OPTION["decode_batch_size"])
        if _find_fused_decoder(model):
            self.batch_sampler.batch_size = 1  # PaddleX allows no other batch size for most of these models
        return model, processor

    return _build
