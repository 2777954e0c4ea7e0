"""An encoder's blocks on arrays. The padding at the end of each sequence is skipped."""

import contextlib
import math
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import pairwise, starmap

import numpy as np

from ...context import set_context
from ...kernels.interface import PackedBatch, Stack
from .transformer import Transformer

_ROWS_PER_CALL = 1024  # keeps the activations in the cache, and lets Ctrl-C through
_skips_padding = ContextVar("skips_padding", default=True)


def computing_padding() -> contextlib.AbstractContextManager[None]:
    """Temporarily computes padding too, so that every position holds what the host or an exported graph gives it."""
    return set_context(_skips_padding, False)


class Packing:
    """The positions of a padded batch that are computed. They become rows, one sequence after the other.

    One position of padding is computed too, and the later ones repeat it. Zeros would not do: heads such as UIE's
    read every position, and have learnt what padding looks like.

    Args:
        visible: bool [batch, tokens], false for the tokens that no other attends to.
        only_first: Whether nothing but each sequence's first token will be read.
    """

    def __init__(self, visible: np.ndarray, only_first: bool = False) -> None:
        batch, tokens = visible.shape
        self.only_first = only_first
        if np.count_nonzero(visible) == visible.size:  # a shortcut, for the latency of a lone sentence
            self.lengths = np.array([tokens] * batch)
            self._is_computed = visible
        else:
            visible = visible | ~visible.any(1, keepdims=True)  # the hosts lower all of its scores alike
            # Where the padding that may be skipped begins in each sequence.
            ends = tokens - visible[:, ::-1].argmax(1) if _skips_padding.get() else np.full(batch, tokens, np.intp)
            self.lengths = ends if only_first else np.minimum(ends + 1, tokens)
            self._is_computed = np.arange(tokens) < self.lengths[:, None]
        self.starts = self.lengths.cumsum() - self.lengths
        self.visible = self.pack(visible)

    def pack(self, padded: np.ndarray) -> np.ndarray:
        """Returns the computed positions of [batch, tokens, ...] as a new array [rows, ...]."""
        return padded[self._is_computed]

    def unpack(self, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, ...] as [batch, tokens, ...]."""
        batch, tokens = self._is_computed.shape
        if len(rows) == batch * tokens:
            return rows.reshape(batch, tokens, *rows.shape[1:])
        positions = np.minimum(np.arange(tokens), self.lengths[:, None] - 1)
        return rows[self.starts[:, None] + positions]

    def split(self) -> Iterable[slice]:
        """Returns the runs of sequences that each take one call of the kernels, with about as many rows in each."""
        rows = len(self.visible)
        if rows <= _ROWS_PER_CALL:
            return [slice(0, len(self.starts))]
        call_of_sequence = self.starts * math.ceil(rows / _ROWS_PER_CALL) // rows
        firsts = np.flatnonzero(np.diff(call_of_sequence, prepend=-1))
        return starmap(slice, pairwise([*firsts, len(self.starts)]))


def encode(
    transformer: Transformer, stack: Stack, rows: np.ndarray, packing: Packing, penalties: np.ndarray | None = None
) -> np.ndarray:
    """Runs the packed `rows` through the blocks, overwrites them, and returns the last block's output.

    The result has all rows or, if the packing is `only_first`, one for each sequence.

    Args:
        penalties: What is added to attention's scores, float32 [batch, heads or 1, tokens, tokens].
    """
    outputs = []
    for sequences in packing.split():
        lengths = packing.lengths[sequences].tolist()
        longest = max(lengths)
        first_row = int(packing.starts[sequences.start])
        own_rows = slice(first_row, first_row + sum(lengths))

        bias = transformer.distance_bias(longest)
        if penalties is not None:
            own_penalties = penalties[sequences, :, :longest, :longest]
            bias = own_penalties if bias is None else np.ascontiguousarray(own_penalties + bias)
        if bias is not None:
            bias = np.broadcast_to(bias, (len(lengths), transformer.dimensions.heads, longest, longest))
        rotary = transformer.packed_rotary(longest)
        job = PackedBatch(rows[own_rows], lengths, packing.visible[own_rows], bias, packing.only_first, rotary)
        outputs.append(stack.encode(job))
    return np.concatenate(outputs) if packing.only_first else rows
