"""What a set of kernels provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .cache import CacheFormat, CacheStore
from .operands import Block, Matrix, check_array


@dataclass(eq=False)
class Pass:
    """One run through some blocks, which updates `hidden` [batch, tokens, width] in place.

    `rotary` is [batch, tokens, head_dim], cosines then sines. `mask` is bool [batch, past + tokens].
    With `only_token`, the last block finishes that token alone, and only `run`'s result is meaningful.
    `taps` receive the inputs of the last block's qkv, output, up and down matrices.
    """

    hidden: np.ndarray
    cache: CacheStore
    past: int = 0
    rotary: np.ndarray | None = None
    mask: np.ndarray | None = None
    taps: Sequence[np.ndarray] = ()
    only_token: int | None = None


class Stack:
    """Blocks of one shape, ready to run."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = tuple(blocks)
        if len({(block.width, block.kv_heads, block.head_dim) for block in blocks}) != 1:
            raise ValueError("a stack's blocks must agree in width and in key heads")
        self.width, self.kv_heads, self.head_dim = blocks[0].width, blocks[0].kv_heads, blocks[0].head_dim

    def new_cache(self, formats: Sequence[CacheFormat], batch: int, tokens: int, transient: bool = False) -> CacheStore:
        return CacheStore(formats, batch, self.kv_heads, self.head_dim, tokens, transient)

    def tap_widths(self) -> tuple[int, ...]:
        return self.width, self.blocks[-1].output.inputs, self.width, self.blocks[-1].down.inputs

    def run(self, job: Pass) -> np.ndarray:
        if job.hidden.ndim != 3 or not job.hidden.size or not job.hidden.flags.writeable:
            raise ValueError(f"hidden states must be writable [batch, tokens, width], not {list(job.hidden.shape)}")
        batch, tokens, _ = job.hidden.shape
        check_array("hidden states", job.hidden, (batch, tokens, self.width))
        cache = job.cache
        if (len(cache.layers), cache.batch, cache.heads, cache.head_dim) != (
            len(self.blocks),
            batch,
            self.kv_heads,
            self.head_dim,
        ):
            raise ValueError("the cache was made for another model or batch size")
        if not 0 <= job.past <= cache.capacity - tokens:
            raise ValueError(f"{job.past} + {tokens} tokens do not fit a cache of {cache.capacity}")
        if job.rotary is not None:
            check_array("the rotary table", job.rotary, (batch, tokens, self.head_dim))
        if job.mask is not None:
            check_array("the attention mask", job.mask, (batch, job.past + tokens), np.bool_)
        if job.taps:
            if len(self.blocks) > 1:
                raise ValueError("taps need a stack of one block")
            for tap, width in zip(job.taps, self.tap_widths(), strict=True):
                check_array("a tap", tap, (batch * tokens, width))
        if job.only_token is not None and (job.taps or not 0 <= job.only_token < tokens):
            raise ValueError(f"cannot finish token {job.only_token} alone")
        self._run(job)
        return job.hidden if job.only_token is None else job.hidden.reshape(-1, 1, self.width)[:batch]

    def _run(self, job: Pass) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Kernels:
    """A matmul, `(matrix, float32 [rows, inputs]) -> float32 [rows, outputs]`. The highest priority is used."""

    name: str
    priority: int
    matmul: Callable[[Matrix, np.ndarray], np.ndarray]
    _stack: Callable[[Sequence[Block]], Stack] | None = field(default=None, repr=False)
