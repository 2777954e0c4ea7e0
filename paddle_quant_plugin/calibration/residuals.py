"""Finds the linear layers of a block whose output is added to the residual stream, by watching it run."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ..nn.surgery import replacing_forward, walk_layers
from .stream import BLOCK_OUTPUT, SharedInput

_TOLERANCE = 1e-3  # of the layer's output


class ResidualLog:
    """The last token's values in whatever each layer of the block read and gave, in order."""

    def __init__(self, block: Layer, first_argument: object) -> None:
        self._layers = {layer: name for name, layer in walk_layers(block) if name}
        self._read: list[tuple[str, np.ndarray]] = []
        self._given: dict[str, tuple[int, np.ndarray | None]] = {}  # with the count of reads before
        self._calls: Counter[str] = Counter()
        self.note_read(BLOCK_OUTPUT, first_argument)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with replacing_forward(
            {layer: partial(self._call, name, layer.forward) for layer, name in self._layers.items()}
        ):
            yield

    def _call(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> object:
        self._calls[name] += 1
        self.note_read(name, next(iter((*args, *kwargs.values())), None))
        output = forward(*args, **kwargs)
        self._given[name] = len(self._read), _last_token(output)
        return output

    def note_read(self, name: str, value: object) -> None:
        token = _last_token(value)
        if token is not None:
            self._read.append((name, token))

    def with_sum(self, input: SharedInput) -> SharedInput:
        """The sum is something read later, that is the layer's output plus something read earlier."""
        reads_before, output = self._given.get(input.readers[0], (0, None))
        if len(input.readers) > 1 or output is None or not input.is_read_once:
            return input
        earlier = [token for _, token in self._read[:reads_before] if token.shape == output.shape]
        allowed = _TOLERANCE * np.linalg.norm(output)
        for name, token in self._read[reads_before:]:
            if token.shape != output.shape or self._calls[name] > 1:
                continue
            rest = token - output
            if np.linalg.norm(rest) > allowed and any(np.linalg.norm(rest - each) < allowed for each in earlier):
                return replace(input, sum_reader=name)
        return input


def first_tensor(output: Any) -> Any:
    while isinstance(output, tuple | list) and output:
        output = output[0]
    return output


def _last_token(output: object) -> np.ndarray | None:
    value = first_tensor(output)
    if not (isinstance(value, paddle.Tensor) and value.dtype == paddle.float32 and value.ndim and 0 not in value.shape):
        return None
    return value[(-1,) * (value.ndim - 1)].numpy()
