"""Lets the host's own forward pass make a decoder's prompt: the text's embeddings with the image's among them."""

from abc import abstractmethod
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from paddle.nn import Layer

from ...context import set_context
from .calls import Arguments, by_name
from .decoder_forward import decoder_forward
from .transformer import Transformer, TransformerInputs

# A model may serve several threads, so nothing on it can say that a call is to stop at the decoder.
_wants_prompt: ContextVar[bool] = ContextVar("wants_prompt", default=False)


class InputsCaptured(BaseException):
    """Leaves the host's forward pass where some blocks begin."""

    def __init__(self, entrance: TransformerInputs) -> None:
        self.entrance = entrance


def stop_at_decoder(decoder: Layer, *args: Any, **kwargs: Any) -> NoReturn:
    call = by_name(decoder, args, kwargs)
    raise InputsCaptured(TransformerInputs(call["inputs_embeds"].numpy(), call["position_ids"].numpy()))


def document_decoder_forward(decoder: Layer, *args: Any, **kwargs: Any) -> object:
    forward = stop_at_decoder if _wants_prompt.get() else decoder_forward
    return forward(decoder, *args, **kwargs)


def capture_decoder_inputs(model: Layer, inputs: Arguments) -> TransformerInputs:
    """Starts the first step of generation. The model's decoder is fused, or some layer raises `InputsCaptured`."""
    try:
        with set_context(_wants_prompt, True):
            model(**model.prepare_inputs_for_generation(**inputs))
    except InputsCaptured as reached:
        return reached.entrance
    raise RuntimeError(f"the forward pass of this {type(model).__name__} does not reach its decoder")


class VisionEncoder(Transformer):
    """The blocks that turn an image's patches into a part of the prompt."""

    @abstractmethod
    def read_call(self, args: tuple, kwargs: Arguments) -> TransformerInputs:
        """Returns what the whole model gives the `stack_owner` in these arguments."""

    @abstractmethod
    def wrap_output(self, hidden: np.ndarray) -> object:
        """Returns the last block's output in the form that the `stack_owner` gives it."""
