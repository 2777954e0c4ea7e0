"""The float model's outputs, computed with one block in memory."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..checkpoints.source import Source
from ..kernels.cache import CacheFormat
from ..nn import decoder
from ..nn.family import family_of
from ..nn.install import override, stack_owner
from ..nn.tensors import to_tensor
from .any_model import call
from .progress import track
from .stream import Stream, block_arrays, build_block


def first_output(model: paddle.nn.Layer, output: Any) -> np.ndarray:
    """The logits or the features; a span head's start and end logits are stacked."""
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        if type(model).__name__.endswith("QuestionAnswering"):
            return np.concatenate([each.numpy() for each in output[:2]])
        output = output[0]
    return output.numpy()


class Reference:
    """Runs the blocks once.

    Each iteration then gives (index, output) for every sample, from the final hidden states.
    """

    def __init__(self, source: Source, samples: Sequence[Any], budget: int, scratch: Path | None) -> None:
        self.source, self.samples, self._stream = source, samples, None
        if family := family_of(source.model):
            self._stream = Stream(source, family, samples, budget, scratch)
            for index, name in track(list(enumerate(family.block_names)), "Running the float model"):
                self._stream.advance(build_block(family, index, block_arrays(source, name)), CacheFormat())

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        source, model, stream = self.source, self.source.model, self._stream
        if stream is None:
            with source.loaded(source.tensors):
                yield from (
                    (index, first_output(model, call(model, sample))) for index, sample in enumerate(self.samples)
                )
            return
        blocks = tuple(f"{name}." for name in stream.family.block_names)
        with source.loaded(name for name in source.tensors if not name.startswith(blocks)):
            for number, batch in enumerate(stream.batches):
                for index, hidden in zip(batch, stream.states[number], strict=True):
                    yield index, self._finish(stream, self.samples[index], hidden[None])

    def _finish(self, stream: Stream, sample: Any, hidden: np.ndarray) -> np.ndarray:
        """The host's own head, on hidden states that take the place of its blocks."""
        family, model = stream.family, self.source.model
        hidden = decoder.final_norm(family, hidden)
        if "lm_head" in model._sub_layers and family.architecture.causal:
            return decoder.logits(model.lm_head, hidden[0])[None]
        owner, result = stack_owner(family), to_tensor(hidden)
        in_tuple = family.architecture.causal and not family.architecture.bare_output
        override(owner, "forward", lambda *args, **kwargs: (result,) if in_tuple else result)
        try:
            return first_output(model, call(model, sample))
        finally:
            del owner.__dict__["forward"]

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def reference(
    source: Source, samples: Sequence[Any], budget: int, scratch: Path | None
) -> contextlib.closing[Reference]:
    return contextlib.closing(Reference(source, samples, budget, scratch))
