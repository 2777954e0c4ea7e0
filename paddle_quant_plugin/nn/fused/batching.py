"""Greedy decoding of many prompts at once. A step reads each weight once, however many sequences it serves."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...kernels.cache import CacheFormat
from ...kernels.interface import Stack, Step
from . import decoder
from .decoder import Tokens
from .kv_cache import KVCache
from .transformer import Entrance, Transformer

_FIRST_ROOM = 256  # new tokens. A cache that is full doubles.


@dataclass(frozen=True)
class Decoder:
    """A decoder's blocks, with what lies before and after them.

    Attributes:
        embed: From token ids to their embeddings.
        head: From final hidden states [rows, width] to logits.
    """

    transformer: Transformer
    stack: Stack
    cache_formats: Sequence[CacheFormat]
    embed: Callable[[np.ndarray], np.ndarray]
    head: Callable[[np.ndarray], np.ndarray]

    def read(self, prompt: Entrance, room: int = 0, last_only: bool = False) -> tuple[np.ndarray, KVCache]:
        """The final hidden states of one prompt, [tokens, width], and its cache, with `room` for more tokens."""
        store = self.stack.new_cache(self.cache_formats, 1, prompt.length + room)
        empty = KVCache(store, 0, self.transformer.table.cache_token_axis, generating=last_only)
        tokens = Tokens(prompt.hidden.copy(), positions=prompt.positions)
        hidden, cache = decoder.run(self.transformer, self.stack, tokens, empty)
        return hidden[0], cache

    def with_its_tokens(self, continuation: "Continuation") -> Entrance:
        return continuation.prompt.followed_by(self.embed(np.array([continuation.tokens])))


@dataclass(eq=False)
class Continuation:
    """One prompt, and the tokens that have been chosen for it so far.

    Attributes:
        adjust: Given those tokens and the next one's logits, it returns the scores to choose by.
        on_token: It is told each token as it is chosen.
        scores: Those of the chosen tokens.
    """

    prompt: Entrance
    most_tokens: int
    end_ids: Collection[int]
    adjust: Callable[[Sequence[int], np.ndarray], np.ndarray] | None = None
    on_token: Callable[[int], None] | None = None
    tokens: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return bool(self.tokens) and (len(self.tokens) >= self.most_tokens or self.tokens[-1] in self.end_ids)

    def choose(self, logits: np.ndarray) -> None:
        scores = self.adjust(self.tokens, logits) if self.adjust else logits
        token = int(scores.argmax())
        self.tokens.append(token)
        self.scores.append(float(scores[token]))
        if self.on_token:
            self.on_token(token)


@dataclass
class _Running:
    """Its latest token is not yet in the cache."""

    continuation: Continuation
    cache: KVCache

    def latest_position(self) -> np.ndarray:
        return self.continuation.prompt.positions_after(len(self.continuation.tokens))[..., -1:]


def finish_together(model: Decoder, continuations: Iterable[Continuation], most: int) -> Iterator[Continuation]:
    """Gives each continuation as it finishes, with the tokens that it would get alone.

    Up to `most` run at a time, and the next takes the place of one that ends.
    """
    waiting = iter(continuations)
    running: list[_Running] = []
    while True:
        newcomers = [_start(model, each) for each in itertools.islice(waiting, most - len(running))]
        running += newcomers
        if not running:
            return
        if not newcomers:
            _step(model, running)
        yield from (each.continuation for each in running if each.continuation.is_finished)
        running = [each for each in running if not each.continuation.is_finished]


def _start(model: Decoder, continuation: Continuation) -> _Running:
    hidden, cache = model.read(continuation.prompt, _FIRST_ROOM, last_only=True)
    continuation.choose(model.head(hidden)[0])
    return _Running(continuation, cache)


def _step(model: Decoder, running: Sequence[_Running]) -> None:
    transformer = model.transformer
    pasts = np.array([each.cache.length for each in running], np.int64)
    length = int(pasts.max()) + 1
    decoder.require_room(transformer.dimensions, length)
    for each in running:
        each.cache = each.cache.extended(1, transformer.dimensions.context_limit)

    ids = np.array([each.continuation.tokens[-1:] for each in running])
    positions = np.concatenate([each.latest_position() for each in running], axis=-2)
    hidden = transformer.embed_tokens(model.embed(ids), positions)
    step = Step(hidden, [each.cache.store for each in running], pasts, transformer.rotary(positions, length))
    logits = model.head(transformer.final_norm(model.stack.step(step))[:, 0])
    for each, row in zip(running, logits, strict=True):
        each.continuation.choose(row)
