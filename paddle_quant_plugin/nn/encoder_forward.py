"""Stands in for the forward method of an encoder's blocks."""

from typing import Any

import numpy as np
import paddle
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from ..kernels.interface import Pass
from .calls import by_name, unsupported
from .fusion import Fusion
from .tensors import to_array, to_tensor

_ENCODER_ARGUMENTS = {"src", "src_mask", "return_dict"}
_MASKED = -1e4  # what the host adds to the scores of padding


def encoder_forward(encoder: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    fusion: Fusion = encoder._fusion
    call = by_name(encoder, args, kwargs)
    stack = (
        unsupported(call | {"use_cache": getattr(encoder, "_use_cache", None)}, _ENCODER_ARGUMENTS, call["src"])
        or fusion.stack()
    )
    if not isinstance(stack, str):
        hidden = to_array(call["src"], "the encoder's input", False)
        mask = _padding_mask(call["src_mask"], hidden.shape[:2])
        if mask is not None:
            cache = stack.new_cache(fusion.cache_formats, len(hidden), hidden.shape[1], transient=True)
            output = to_tensor(stack.run(Pass(hidden, cache, mask=mask)))
            return (
                BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output)
                if call.get("return_dict")
                else output
            )
        stack = "the attention mask does more than hide padding"
    fusion.note_slow_path(stack)
    return type(encoder).forward(encoder, *args, **kwargs)


def _padding_mask(mask: paddle.Tensor | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Which tokens are visible, or None for a mask that says anything else."""
    if mask is None:
        return np.ones(shape, bool)
    values = to_array(mask, "attention_mask")
    if values.shape != (shape[0], 1, 1, shape[1]):
        return None
    values = values.reshape(shape)
    if values.dtype.kind != "f":
        return values != 0
    return values == 0 if ((values == 0) | (values <= _MASKED)).all() else None
