"""Chains the streams of a model whose first blocks make the input of its later ones."""

from collections.abc import Callable, Iterable

from .fused_stream import EnteringBatch, FusedStream
from .stream import Stream


def ChainedStream(
    first: FusedStream, second: FusedStream, make_batches: Callable[[], Iterable[EnteringBatch]]
) -> Stream:
    """Returns `first`, set up so that after its last block the batches of `make_batches` enter `second`.

    The float model's activations in `second` therefore start from what the quantized `first` made.
    """
    first.successor = second
    first.start_successor = lambda: second.enter(make_batches())
    return first
