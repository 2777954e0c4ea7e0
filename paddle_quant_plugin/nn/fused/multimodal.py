"""Captures the prompt that a vision-language model gives its decoder: the embeddings of its text and images.

The model's own forward pass, which is the host's (PaddleX's) code, builds the prompt, and is aborted at the decoder.
"""

from abc import abstractmethod
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from paddle.nn import Layer

from ...context import set_context
from .calls import Arguments, bind_arguments
from .decoder import decoder_forward
from .transformer import Transformer, TransformerInputs

# A model may serve several threads, so the flag that stops a call at the decoder cannot be stored on the model.
_wants_prompt: ContextVar[bool] = ContextVar("wants_prompt", default=False)


class InputsCaptured(BaseException):
    """Raised to abort the host's forward pass just before some transformer blocks. It carries their inputs."""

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

    The decoder's `forward` must be `document_decoder_forward`, or the caller must make a layer raise `InputsCaptured`.
    """
    try:
        with set_context(_wants_prompt, True):
            model(**model.prepare_inputs_for_generation(**arguments))
    except InputsCaptured as captured:
        return captured.inputs
    raise RuntimeError(f"the forward pass of this {type(model).__name__} does not reach its decoder")


class VisionEncoder(Transformer):
    """The transformer blocks that turn an image's patches into a part of the prompt."""

    @abstractmethod
    def read_call(self, args: tuple, kwargs: Arguments) -> TransformerInputs:
        """Returns the first block's inputs, given the arguments of a call to the layer that runs the blocks."""

    @abstractmethod
    def wrap_output(self, hidden: np.ndarray) -> object:
        """Returns the last block's output in the form in which the layer that runs the blocks would return it."""
