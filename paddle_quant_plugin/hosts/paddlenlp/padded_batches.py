"""Keeps a batch's padding from the host's logits processors, which would count it as text."""

from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.generation import LogitsProcessor, LogitsProcessorList, RepetitionPenaltyLogitsProcessor
from paddlenlp.generation.logits_process import NoRepeatNGramLogitsProcessor

from ...nn.surgery import overridden
from ...nn.tensors import beside

# Which tokens of the prompts are text, as bool [batch, tokens], while a batch with padding is generated.
prompt_mask: ContextVar[np.ndarray | None] = ContextVar("prompt_mask", default=None)


class WithoutPadding(LogitsProcessor):
    """Gives a processor each row alone, with only its text."""

    def __init__(self, processor: LogitsProcessor, mask: np.ndarray) -> None:
        self.processor = processor
        self._mask = mask

    def __call__(self, input_ids: paddle.Tensor, logits: paddle.Tensor) -> paddle.Tensor:
        ids = input_ids.numpy()
        is_text = np.ones(ids.shape, bool)
        # Beams and several sequences for one prompt lie in neighbouring rows.
        is_text[:, : self._mask.shape[1]] = self._mask.repeat(len(ids) // len(self._mask), axis=0)
        rows = [
            self.processor(beside(ids[row, is_text[row]][None], input_ids), logits[row : row + 1].clone())
            for row in range(len(ids))
        ]
        return paddle.concat(rows)


def get_logits_processor(model: Layer, *args: Any, **kwargs: Any) -> LogitsProcessorList:
    processors = overridden(model, "get_logits_processor")(*args, **kwargs)
    mask = prompt_mask.get()
    for key, processor in list(processors._processors.items()):
        if mask is not None and isinstance(processor, RepetitionPenaltyLogitsProcessor | NoRepeatNGramLogitsProcessor):
            processors._processors[key] = WithoutPadding(processor, mask)
    return processors
