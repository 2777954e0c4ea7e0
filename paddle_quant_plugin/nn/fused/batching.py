"""The generation loop, with continuous batching. A step reads each weight once, however many requests it serves.

The kernels give a token the same bits alone, in a batch and in a longer pass. So neither draft tokens nor the prefix
cache change any result.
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
from .prefix_cache import Prefill, PrefixCache
from .prompt_lookup import PromptLookup
from .transformer import Transformer, TransformerInputs

_INITIAL_ROOM = 32  # new tokens. A cache that is full doubles.
_CHAT_ROOM = 2048  # in the prefix cache, which spares the next turns a copy. Untouched room takes no memory.
_reuses_text = ContextVar("reuses_text", default=True)


def plain_decoding() -> contextlib.AbstractContextManager[None]:
    """Temporarily turns off prompt lookup and the prefix cache, so that a timing does not depend on the text."""
    return set_context(_reuses_text, False)


@dataclass(frozen=True)
class Decoder:
    """A decoder's blocks, with what lies before and after them.

    Attributes:
        embed: Returns the embeddings of token ids.
        head: Returns the logits of final hidden states [rows, width].
        prefix_cache: Where each finished request leaves its cache, for the next that begins alike.
    """

    transformer: Transformer
    stack: Stack
    cache_formats: Sequence[CacheFormat]
    embed: Callable[[np.ndarray], np.ndarray]
    head: Callable[[np.ndarray], np.ndarray]
    kept: PrefixCache | None = None

    @property
    def reuses_text(self) -> bool:
        """Returns whether prompt lookup and the prefix cache are in use."""
        return _reuses_text.get() and not self.transformer.rotary_follows_length

    def read(self, prompt: TransformerInputs, room: int = 0, last_only: bool = False) -> Prefill:
        """Returns one prompt's final hidden states, [tokens, width], and its cache, with `room` for more tokens."""
        capacity = min(prompt.length + room, self.transformer.dimensions.context_limit)
        store = self.stack.new_cache(self.cache_formats, 1, capacity)
        return self.prefill_rest(
            prompt, KVCache(store, 0, self.transformer.table.cache_token_axis, generating=last_only)
        )

    def prefill_rest(self, prompt: TransformerInputs, cache: KVCache) -> Prefill:
        """Runs the rest of a prompt whose start is in the cache. Returns its hidden states and the longer cache."""
        rest = slice(cache.length, None)
        tokens = Tokens(prompt.hidden[:, rest].copy(), cache.length, prompt.positions[..., rest])
        hidden, cache = decoder.run(self.transformer, self.stack, tokens, cache)
        return hidden[0], cache

    def with_its_tokens(self, request: "DecodeRequest") -> TransformerInputs:
        """Returns a request's prompt, followed by the tokens that were generated for it."""
        return request.prompt.followed_by(self.embed(np.array([request.tokens])))


# Adds a token to each request, given a row of logits for each. It may write into those.
Chooser = Callable[[Sequence["DecodeRequest"], np.ndarray], None]


def choose_greedily(requests: Sequence["DecodeRequest"], logits: np.ndarray) -> None:
    for request, token in zip(requests, logits.argmax(1).tolist(), strict=True):
        request.tokens.append(token)


@dataclass(eq=False)
class DecodeRequest:
    """One prompt, and the tokens that have been chosen for it so far.

    Attributes:
        prompt_ids: The prompt's own tokens, which drafts may be taken from.
        choose: Adds the next token. The requests of one batch share it, and `row` is their index in that batch.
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


class _RunningRequest:
    """A request in the running batch. Its latest token is not yet in its cache."""

    def __init__(self, request: DecodeRequest, cache: KVCache) -> None:
        self.request = request
        self.cache = cache
        self._highest_position = int(request.prompt.positions.max())
        self._lookup: PromptLookup | None = None

    @property
    def position(self) -> int:
        """Returns the position of its latest token."""
        return self._highest_position + len(self.request.tokens)

    def draft(self, context_limit: int) -> list[int]:
        """Returns draft tokens from prompt lookup, no more than the request and the context have room for."""
        request = self.request
        self._lookup = self._lookup or PromptLookup(request.prompt_ids)
        wanted = request.most_tokens - len(request.tokens)
        room = context_limit - max(self.cache.length, self.position)
        return self._lookup.draft(request.tokens)[: max(0, min(wanted, room) - 1)]


def run_continuous_batching(model: Decoder, requests: Iterable[DecodeRequest], size: int) -> Iterator[DecodeRequest]:
    """Yields each request as it finishes, with the tokens that it would get alone.

    Up to `size` requests run at a time, and the next takes the place of one that ends.
    """
    waiting = iter(requests)
    running: list[_RunningRequest] = []
    while True:
        newcomers = list(itertools.islice(waiting, size - len(running)))
        if newcomers:
            running += _start(model, newcomers)
        elif running:
            _advance(model, running)
        else:
            return
        finished = [each for each in running if each.request.is_finished]
        for each in finished:
            running.remove(each)
            if model.kept and model.reuses_text:
                model.kept.store(model.stack, model.with_its_tokens(each.request), each.cache)
            yield each.request


def _choose(requests: Sequence[DecodeRequest], logits: np.ndarray) -> None:
    """Adds a token to each request, from its row of logits. Neighbours with the same chooser are served together."""
    start = 0
    for choose, group in itertools.groupby(requests, lambda each: each.choose):
        batch = list(group)
        choose(batch, logits[start : start + len(batch)])
        start += len(batch)


def _start(model: Decoder, requests: Sequence[DecodeRequest]) -> list[_RunningRequest]:
    """Runs each request's prompt, and chooses its first token."""
    last_states, caches = zip(*(_prefill(model, request) for request in requests), strict=True)
    _choose(requests, model.head(np.concatenate(last_states)))
    return list(map(_RunningRequest, requests, caches))


def _prefill(model: Decoder, request: DecodeRequest) -> Prefill:
    """Runs a request's prompt, or only what the prefix cache lacks of it."""
    prompt = request.prompt
    if model.kept is None or not model.reuses_text:
        return model.read(prompt, min(_INITIAL_ROOM, request.most_tokens), last_only=True)
    return model.kept.prefill(model.stack, prompt, model.prefill_rest) or model.read(prompt, _CHAT_ROOM, last_only=True)


def _advance(model: Decoder, running: Sequence[_RunningRequest]) -> None:
    """Adds one or more tokens to each request. Only a lone one gets drafts: a batch already shares the weight reads."""
    is_lone = len(running) == 1 and model.reuses_text
    draft = running[0].draft(model.transformer.dimensions.context_limit) if is_lone else []
    if draft:
        _verify_draft(model, running[0], draft)
    else:
        _choose([each.request for each in running], _step(model, running))


def _broadcast_positions(transformer: Transformer, positions: np.ndarray) -> np.ndarray:
    """Repeats positions on each axis of a multimodal RoPE, if the model has one."""
    axes = transformer.dimensions.position_axes
    return np.broadcast_to(positions, (*axes, *positions.shape)) if axes else positions


def _step(model: Decoder, running: Sequence[_RunningRequest]) -> np.ndarray:
    """Runs each request's latest token, and returns the logits that follow it."""
    transformer = model.transformer
    pasts = [each.cache.length for each in running]
    length = max(pasts) + 1
    decoder.require_room(transformer.dimensions.context_limit, max(length, *(each.position + 1 for each in running)))
    for each in running:
        each.cache = each.cache.reserve(1, transformer.dimensions.context_limit)

    ids = np.array([each.request.tokens[-1:] for each in running])
    positions = _broadcast_positions(transformer, np.array([[each.position] for each in running]))
    hidden = transformer.embed_tokens(model.embed(ids), positions)
    stores = [each.cache.store for each in running]
    step = DecodeStep(hidden, stores, np.array(pasts, np.int64), transformer.rotary(positions, length))
    return model.head(transformer.final_norm(model.stack.step(step))[:, 0])


def _verify_draft(model: Decoder, lone: _RunningRequest, draft: list[int]) -> None:
    """Runs the latest token and the draft in one pass, and accepts tokens while the chosen ones follow the draft."""
    request = lone.request
    past = lone.cache.length
    ids = np.array([[request.tokens[-1], *draft]])
    positions = _broadcast_positions(model.transformer, lone.position + np.arange(ids.size)[None])
    cache = lone.cache.truncate(past, generating=False)
    tokens = Tokens(model.embed(ids), past, positions)
    hidden, cache = decoder.run(model.transformer, model.stack, tokens, cache)

    for row, logits in enumerate(model.head(hidden[0])):
        lone.cache = cache.truncate(past + row + 1)
        request.choose([request], logits[None])
        follows_draft = row < len(draft) and request.tokens[-1] == draft[row]
        if request.is_finished or not follows_draft:
            return
