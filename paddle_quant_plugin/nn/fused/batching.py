"""The one generation loop. A step reads each weight once, however many sequences it serves.

The kernels give a token the same bits whether it is read alone, in a batch or in a longer pass. So neither a draft nor
a kept cache changes any result.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from ...context import set_context
from ...kernels.cache import CacheFormat
from ...kernels.interface import DecodeStep, Stack
from . import decoder
from .decoder import Tokens
from .kv_cache import KVCache
from .prefix_cache import PrefixCache
from .prompt_lookup import PromptLookup
from .transformer import Transformer, TransformerInputs

_FIRST_ROOM = 32  # new tokens. A cache that is full doubles.
_CHAT_ROOM = 2048  # in a cache that is kept, which spares the next turns a copy. Untouched room takes no memory.
_takes_shortcuts = ContextVar("takes_shortcuts", default=True)


def plain_decoding() -> contextlib.AbstractContextManager[None]:
    """Meanwhile nothing is drafted or kept, so that a timing does not depend on the text."""
    return set_context(_takes_shortcuts, False)


@dataclass(frozen=True)
class Decoder:
    """A decoder's blocks, with what lies before and after them.

    Attributes:
        embed: From token ids to their embeddings.
        head: From final hidden states [rows, width] to logits.
        kept: Where each finished sequence leaves its cache, for the next that begins alike.
    """

    transformer: Transformer
    stack: Stack
    cache_formats: Sequence[CacheFormat]
    embed: Callable[[np.ndarray], np.ndarray]
    head: Callable[[np.ndarray], np.ndarray]
    kept: PrefixCache | None = None

    @property
    def takes_shortcuts(self) -> bool:
        return _takes_shortcuts.get() and not self.transformer.rotary_follows_length

    def read(self, prompt: TransformerInputs, room: int = 0, last_only: bool = False) -> tuple[np.ndarray, KVCache]:
        """The final hidden states of one prompt, [tokens, width], and its cache, with `room` for more tokens."""
        capacity = min(prompt.length + room, self.transformer.dimensions.context_limit)
        store = self.stack.new_cache(self.cache_formats, 1, capacity)
        return self.read_on(prompt, KVCache(store, 0, self.transformer.table.cache_token_axis, generating=last_only))

    def read_on(self, prompt: TransformerInputs, cache: KVCache) -> tuple[np.ndarray, KVCache]:
        """The same for the rest of a prompt whose start is in the cache."""
        rest = slice(cache.length, None)
        tokens = Tokens(prompt.hidden[:, rest].copy(), cache.length, prompt.positions[..., rest])
        hidden, cache = decoder.run(self.transformer, self.stack, tokens, cache)
        return hidden[0], cache

    def with_its_tokens(self, continuation: "DecodeRequest") -> TransformerInputs:
        return continuation.prompt.followed_by(self.embed(np.array([continuation.tokens])))


# Adds a token to each continuation, given a row of logits for each. It may write into those.
Chooser = Callable[[Sequence["DecodeRequest"], np.ndarray], None]


def choose_greedily(continuations: Sequence["DecodeRequest"], logits: np.ndarray) -> None:
    for continuation, token in zip(continuations, logits.argmax(1).tolist(), strict=True):
        continuation.tokens.append(token)


@dataclass(eq=False)
class DecodeRequest:
    """One prompt, and the tokens that have been chosen for it so far.

    Attributes:
        prompt_ids: The prompt's own tokens, which drafts may be taken from.
        choose: Adds the next token. The continuations of one batch share it, and `row` is their place in that batch.
    """

    prompt: TransformerInputs
    most_tokens: int
    end_ids: Collection[int]
    prompt_ids: Sequence[int] = ()
    choose: Chooser = choose_greedily
    row: int = 0
    tokens: list[int] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return bool(self.tokens) and (len(self.tokens) >= self.most_tokens or self.tokens[-1] in self.end_ids)


class _Running:
    """Its latest token is not yet in the cache."""

    def __init__(self, continuation: DecodeRequest, cache: KVCache) -> None:
        self.continuation = continuation
        self.cache = cache
        self._highest_position = int(continuation.prompt.positions.max())
        self._drafter: PromptLookup | None = None

    @property
    def position(self) -> int:
        """Of its latest token."""
        return self._highest_position + len(self.continuation.tokens)

    def draft(self, context_limit: int) -> list[int]:
        continuation = self.continuation
        self._drafter = self._drafter or PromptLookup(continuation.prompt_ids)
        wanted = continuation.most_tokens - len(continuation.tokens)
        room = context_limit - max(self.cache.length, self.position)
        return self._drafter.draft(continuation.tokens)[: max(0, min(wanted, room) - 1)]


def run_continuous_batching(
    model: Decoder, continuations: Iterable[DecodeRequest], most: int
) -> Iterator[DecodeRequest]:
    """Gives each continuation as it finishes, with the logits that it would get alone.

    Up to `most` run at a time, and the next takes the place of one that ends.
    """
    waiting = iter(continuations)
    running: list[_Running] = []
    while True:
        newcomers = list(itertools.islice(waiting, most - len(running)))
        if newcomers:
            running += _start(model, newcomers)
        elif running:
            _advance(model, running)
        else:
            return
        finished = [each for each in running if each.continuation.is_finished]
        for each in finished:
            running.remove(each)
            if model.kept and model.takes_shortcuts:
                model.kept.keep(model.stack, model.with_its_tokens(each.continuation), each.cache)
            yield each.continuation


def _choose(continuations: Sequence[DecodeRequest], logits: np.ndarray) -> None:
    start = 0
    for choose, group in itertools.groupby(continuations, lambda each: each.choose):
        batch = list(group)
        choose(batch, logits[start : start + len(batch)])
        start += len(batch)


def _start(model: Decoder, continuations: Sequence[DecodeRequest]) -> list[_Running]:
    last_states = []
    started = []
    for continuation in continuations:
        hidden, cache = _read_prompt(model, continuation)
        last_states.append(hidden)
        started.append(_Running(continuation, cache))
    _choose(continuations, model.head(np.concatenate(last_states)))
    return started


def _read_prompt(model: Decoder, continuation: DecodeRequest) -> tuple[np.ndarray, KVCache]:
    prompt = continuation.prompt
    if model.kept is None or not model.takes_shortcuts:
        return model.read(prompt, min(_FIRST_ROOM, continuation.most_tokens), last_only=True)
    return model.kept.read(model.stack, prompt, model.read_on) or model.read(prompt, _CHAT_ROOM, last_only=True)


def _advance(model: Decoder, running: Sequence[_Running]) -> None:
    """A batch has no time to spare for drafts: its rows already share the reading of the weights."""
    is_lone = len(running) == 1 and model.takes_shortcuts
    draft = running[0].draft(model.transformer.dimensions.context_limit) if is_lone else []
    if draft:
        _try_draft(model, running[0], draft)
    else:
        _choose([each.continuation for each in running], _step(model, running))


def _positions(transformer: Transformer, positions: np.ndarray) -> np.ndarray:
    axes = transformer.dimensions.position_axes
    return np.broadcast_to(positions, (*axes, *positions.shape)) if axes else positions


def _step(model: Decoder, running: Sequence[_Running]) -> np.ndarray:
    """The logits after each one's latest token."""
    transformer = model.transformer
    pasts = [each.cache.length for each in running]
    length = max(pasts) + 1
    decoder.require_room(transformer.dimensions.context_limit, max(length, *(each.position + 1 for each in running)))
    for each in running:
        each.cache = each.cache.extended(1, transformer.dimensions.context_limit)

    ids = np.array([each.continuation.tokens[-1:] for each in running])
    positions = _positions(transformer, np.array([[each.position] for each in running]))
    hidden = transformer.embed_tokens(model.embed(ids), positions)
    stores = [each.cache.store for each in running]
    step = DecodeStep(hidden, stores, np.array(pasts, np.int64), transformer.rotary(positions, length))
    return model.head(transformer.final_norm(model.stack.step(step))[:, 0])


def _try_draft(model: Decoder, lone: _Running, draft: list[int]) -> None:
    """Reads the latest token and the draft in one pass. Each row of logits holds while the draft is what is chosen."""
    continuation = lone.continuation
    past = lone.cache.length
    ids = np.array([[continuation.tokens[-1], *draft]])
    positions = _positions(model.transformer, lone.position + np.arange(ids.size)[None])
    cache = lone.cache.start(past, generating=False)
    tokens = Tokens(model.embed(ids), past, positions)
    hidden, cache = decoder.run(model.transformer, model.stack, tokens, cache)

    for row, logits in enumerate(model.head(hidden[0])):
        lone.cache = cache.start(past + row + 1)
        continuation.choose([continuation], logits[None])
        follows_draft = row < len(draft) and continuation.tokens[-1] == draft[row]
        if continuation.is_finished or not follows_draft:
            return
