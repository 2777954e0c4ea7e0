"""Makes a decoder's classifier judge the token that transformers does: the last that is no padding.

PaddleNLP counts tokens to find it, and GPT counts by its end token, so most kinds of padding mislead it.
"""

from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...context import set_context
from ...errors import QuantizationError
from ...importers.hugging_face.config import has_invented_pad_id
from ...nn.fused.calls import positional_by_name
from ...nn.surgery import has_override, overridden, override
from ...nn.tensors import to_array, to_tensor_like

_last_tokens: ContextVar[np.ndarray | None] = ContextVar("last_tokens", default=None)


def classify_by_last_token(model: Layer) -> None:
    override(model, "forward", _forward)
    override(model.score, "forward", _score)


def refuse_export(model: Layer) -> None:
    """A graph is traced from the host's own code."""
    score = model._sub_layers.get("score")
    if score is not None and has_override(score, "forward"):
        raise QuantizationError(
            f"A graph of this {type(model).__name__} would judge a padding token. Run it in Python."
        )


def _forward(model: Layer, *args: Any, **options: Any) -> Any:
    input_ids = args[0] if args else options.get("input_ids")
    arguments = positional_by_name(model, args) | options
    positions = _positions(model, input_ids, arguments.get("attention_mask"))
    with set_context(_last_tokens, positions):
        return overridden(model, "forward")(*args, **options)


def _positions(model: Layer, input_ids: paddle.Tensor | None, mask: paddle.Tensor | None) -> np.ndarray | None:
    if input_ids is None:
        return None
    ids = to_array(input_ids, "input_ids", integers=True)
    if model.config.pad_token_id is not None and not has_invented_pad_id(model.config):
        is_text = ids != model.config.pad_token_id
    elif mask is not None and mask.ndim == 2:
        is_text = to_array(mask, "attention_mask") != 0
    else:
        is_text = np.ones(ids.shape, bool)
    return (np.arange(ids.shape[-1]) * is_text).argmax(-1)


def _score(layer: Layer, hidden: paddle.Tensor) -> paddle.Tensor:
    """Every position gets the last token's scores, so it does not matter which one the host takes."""
    score = overridden(layer, "forward")
    positions = _last_tokens.get()
    if positions is None:
        return score(hidden)
    last = hidden[to_tensor_like(np.arange(len(positions)), hidden), to_tensor_like(positions, hidden)]
    return score(last.unsqueeze(1)).tile([1, hidden.shape[1], 1])
