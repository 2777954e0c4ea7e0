"""Lets the host's own forward pass make a decoder's prompt: the text's embeddings with the image's among them."""

from abc import abstractmethod
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from paddle.nn import Layer

from ...context import set_context
from .calls import Arguments, bind_arguments
from .decoder import decoder_forward
from .transformer import Transformer, TransformerInputs

# A model may serve several threads, so nothing on it can say that a call is to stop at the decoder.
_wants_prompt: ContextVar[bool] = ContextVar("wants_prompt", default=False)


class InputsCaptured(BaseException):
    """The signal that leaves the host's forward pass where some blocks begin, with their inputs."""

    def __init__(self, inputs: TransformerInputs) -> None:
        self.inputs = inputs


def stop_at_decoder(decoder: Layer, *args: Any, **kwargs: Any) -> NoReturn:
    """Replaces a decoder's `forward`, and raises `InputsCaptured` with what it was given."""
    call = bind_arguments(decoder, args, kwargs)
    raise InputsCaptured(TransformerInputs(call["inputs_embeds"].numpy(), call["position_ids"].numpy()))


def document_decoder_forward(decoder: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces the `forward` of a document model's decoder, which stops early while a prompt is being captured."""
    forward = stop_at_decoder if _wants_prompt.get() else decoder_forward
    return forward(decoder, *args, **kwargs)


def capture_decoder_inputs(model: Layer, arguments: Arguments) -> TransformerInputs:
    """Runs the first step of generation as far as the decoder, and returns the decoder's inputs.

    Either the model's decoder is fused, or the caller has some layer raise `InputsCaptured`.
    """
    try:
        with set_context(_wants_prompt, True):
            model(**model.prepare_inputs_for_generation(**arguments))
    except InputsCaptured as captured:
        return captured.inputs
    raise RuntimeError(f"the forward pass of this {type(model).__name__} does not reach its decoder")


class VisionEncoder(Transformer):
    """The blocks that turn an image's patches into a part of the prompt."""

    @abstractmethod
    def read_call(self, args: tuple, kwargs: Arguments) -> TransformerInputs:
        """Returns what the whole model gives the `stack_owner` in these arguments."""

    @abstractmethod
    def wrap_output(self, hidden: np.ndarray) -> object:
        """Returns the last block's output in the form that the `stack_owner` gives it."""
