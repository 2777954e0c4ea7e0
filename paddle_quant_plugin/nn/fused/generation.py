"""The generation loop for fused decoders: continuous batching, a prefix cache, prompt lookup and sampling.

Prompt lookup is speculative decoding whose draft tokens are copied from earlier in the sequence. Sampling follows the
hosts, PaddleNLP and PaddleX.

A decode step reads each weight once, however many requests it serves. The kernels give a token the same bits alone, in
a batch and in a longer pass. So neither draft tokens nor the prefix cache change any output.
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ... import plugins
from ...context import set_context
from ...kernels import portable
from ...kernels.cache import CacheFormat
from ...kernels.interface import DecodeStep, Stack
from ...kernels.operands import DRAW, SamplingSettings
from ..tensors import to_tensor
from . import decoder
from .calls import Arguments
from .decoder import DecoderTokens, KVCache
from .transformer import Transformer, TransformerInputs

_MIN_SHARED_TOKENS = 16  # a shorter prefix is not worth checking

Prefill = tuple[np.ndarray, KVCache]  # a prompt's final hidden states, and its cache

_KEY_TOKENS = 3  # the length of the n-grams that prompt lookup searches for
# Pairs of (least tokens matched, draft tokens to propose). The kernels take four rows at a time, so a longer draft
# and the latest token together fill whole groups of four. A rejected draft token wastes its row.
_DRAFT_LENGTHS = ((16, 11), (8, 7), (5, 3), (_KEY_TOKENS, 1))
_MAX_MATCH = _DRAFT_LENGTHS[0][0]

_INITIAL_SPARE_TOKENS = 32  # a new KV cache's capacity beyond the prompt. A cache that is full doubles.
_CHAT_SPARE_TOKENS = 2048  # the same with a prefix cache, so that later turns need no copy. Unused pages are free.
_reuses_text = ContextVar("reuses_text", default=True)


# Adds a token to each request, given a row of logits for each. It may overwrite the logits.
Chooser = Callable[[Sequence["DecodeRequest"], np.ndarray], None]


class PrefixCache:
    """The KV cache of the latest finished request, kept for a next prompt that begins alike, as in a chat.

    `prefill` removes the entry, so no two threads ever share it. Copies and pickles of a `PrefixCache` start empty.
    """

    def __init__(self) -> None:
        self._entry: dict[None, tuple[Stack, TransformerInputs, KVCache]] = {}  # a dict, since `pop` is atomic

    def __reduce__(self) -> tuple[type, tuple]:
        return PrefixCache, ()

    def store(self, stack: Stack, text: TransformerInputs, cache: KVCache) -> None:
        """Keeps the KV cache that `stack` computed for the start of the sequence `text`, replacing any entry."""
        self._entry[None] = (stack, text, cache)

    def prefill(
        self, stack: Stack, prompt: TransformerInputs, prefill_rest: Callable[[TransformerInputs, KVCache], Prefill]
    ) -> Prefill | None:
        """Prefills a prompt by reusing the cached prefix, and calling `prefill_rest` for the remaining tokens.

        Returns None if too short a prefix is cached, or if the cache is stale. Weights can be overwritten in place,
        which nothing reports. So the last shared token is run again, and must leave the same keys and values in the
        last layer.
        """
        entry = self._entry.pop(None, None)
        if entry is None or entry[0] is not stack:
            return None
        _, text, cache = entry
        length = min(text.length, prompt.length, cache.length)
        has_same_token = (text.hidden[0, :length] == prompt.hidden[0, :length]).all(-1)
        has_same_position = (text.positions[..., :length] == prompt.positions[..., :length]).reshape(-1, length).all(0)
        is_shared = has_same_token & has_same_position
        shared = length if is_shared.all() else int(is_shared.argmin())
        if shared < _MIN_SHARED_TOKENS:
            return None
        before = cache.store.layers[-1].bytes_at(shared - 1)
        hidden, cache = prefill_rest(prompt, cache.truncate(shared - 1))
        return (hidden, cache) if cache.store.layers[-1].bytes_at(shared - 1) == before else None


class PromptLookup:
    """Proposes draft tokens for one growing sequence.

    If its latest tokens repeat an earlier passage, the tokens that followed that passage are the draft.
    """

    def __init__(self, prompt_ids: Sequence[int]) -> None:
        self._prompt_length = len(prompt_ids)
        self._text: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # the latest index that followed these tokens
        self._source: int | None = None  # the index of the token that is expected next
        for token in prompt_ids:
            self._add(token)

    def draft(self, generated: Sequence[int]) -> list[int]:
        """Returns the draft tokens that may follow the prompt and all tokens `generated` so far."""
        for token in generated[len(self._text) - self._prompt_length :]:
            self._add(token)
        if self._source is None:
            return []
        matched = self._match_length(self._source)
        length = next((length for min_matched, length in _DRAFT_LENGTHS if matched >= min_matched), 0)
        return self._text[self._source : self._source + length]

    def _add(self, token: int) -> None:
        """Appends a token, and follows the current match or else looks for a new match."""
        self._text.append(token)
        key = tuple(self._text[-_KEY_TOKENS:])
        if self._source is not None and self._text[self._source] == token:
            self._source += 1
        else:
            self._source = self._after.get(key)
        self._after[key] = len(self._text)

    def _match_length(self, source: int) -> int:
        """Returns how many of the latest tokens equal the tokens just before the index `source`."""
        limit = min(source, _MAX_MATCH)
        differing = (back for back in range(limit) if self._text[source - 1 - back] != self._text[-1 - back])
        return next(differing, limit)


def plain_decoding() -> contextlib.AbstractContextManager[None]:
    """Temporarily turns off prompt lookup and the prefix cache, so that a timing does not depend on the text."""
    return set_context(_reuses_text, False)


@dataclass(frozen=True)
class Decoder:
    """All that generation needs of a language model: its embedding, its fused transformer blocks and its LM head.

    Attributes:
        transformer: Describes the model, and computes the steps around the blocks: RoPE tables and the final norm.
        stack: The kernels' form of the blocks, which runs them all in one native call.
        cache_formats: The format of each block's KV cache.
        embed: Returns the embeddings of token ids.
        head: Returns the logits of final hidden states [rows, width].
        prefix_cache: Where each finished request leaves its KV cache, for a next request with the same prefix.
    """

    transformer: Transformer
    stack: Stack
    cache_formats: Sequence[CacheFormat]
    embed: Callable[[np.ndarray], np.ndarray]
    head: Callable[[np.ndarray], np.ndarray]
    prefix_cache: PrefixCache | None = None

    @property
    def reuses_text(self) -> bool:
        """Returns whether prompt lookup and the prefix cache are in use."""
        return _reuses_text.get() and not self.transformer.rotary_follows_length

    def prefill(self, prompt: TransformerInputs, room: int = 0, last_only: bool = False) -> Prefill:
        """Runs one whole prompt, and returns its final hidden states, [tokens, width], and a new KV cache.

        The cache has capacity for `room` more tokens. If `last_only` is set, only the last token's hidden states are
        returned.
        """
        capacity = min(prompt.length + room, self.transformer.dimensions.context_limit)
        store = self.stack.new_cache(self.cache_formats, 1, capacity)
        return self.prefill_rest(
            prompt, KVCache(store, 0, self.transformer.table.cache_token_axis, generating=last_only)
        )

    def prefill_rest(self, prompt: TransformerInputs, cache: KVCache) -> Prefill:
        """Runs the prompt's tokens that are not in the cache. Returns their hidden states and the longer cache."""
        rest = slice(cache.length, None)
        tokens = DecoderTokens(prompt.hidden[:, rest].copy(), cache.length, prompt.positions[..., rest])
        hidden, cache = decoder.run_fused(self.transformer, self.stack, tokens, cache)
        return hidden[0], cache

    def full_sequence(self, request: "DecodeRequest") -> TransformerInputs:
        """Returns a request's prompt, followed by the tokens that were generated for it."""
        return request.prompt.followed_by(self.embed(np.array([request.tokens])))


def choose_greedily(requests: Sequence["DecodeRequest"], logits: np.ndarray) -> None:
    for request, token in zip(requests, logits.argmax(1).tolist(), strict=True):
        request.tokens.append(token)


@dataclass(eq=False)
class DecodeRequest:
    """A request to generate from one prompt, with the tokens that have been generated so far.

    Attributes:
        prompt: The prompt's embeddings and positions.
        max_tokens: The most tokens to generate.
        end_ids: The tokens that end the generation.
        prompt_ids: The prompt's token ids, for prompt lookup and the repetition penalty.
        choose: Picks the next token from the logits, and appends it. The requests of one `generate` call share it.
        row: The request's index in the batch of that `generate` call.
        tokens: The generated tokens.
    """

    prompt: TransformerInputs
    max_tokens: int
    end_ids: Collection[int]
    prompt_ids: Sequence[int] = ()
    choose: Chooser = choose_greedily
    row: int = 0
    tokens: list[int] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return bool(self.tokens) and (len(self.tokens) >= self.max_tokens or self.tokens[-1] in self.end_ids)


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
        """Returns draft tokens from prompt lookup, within the request's `max_tokens` and the context limit."""
        request = self.request
        self._lookup = self._lookup or PromptLookup(request.prompt_ids)
        wanted = request.max_tokens - len(request.tokens)
        room = context_limit - max(self.cache.length, self.position)
        return self._lookup.draft(request.tokens)[: max(0, min(wanted, room) - 1)]


def run_continuous_batching(model: Decoder, requests: Iterable[DecodeRequest], size: int) -> Iterator[DecodeRequest]:
    """Yields each request as it finishes, with the tokens that it would get alone.

    Up to `size` requests run at a time, and a waiting request takes the place of each that ends.
    """
    waiting = iter(requests)
    running: list[_RunningRequest] = []
    while True:
        newcomers = list(itertools.islice(waiting, size - len(running)))
        if newcomers:
            running += _start_requests(model, newcomers)
        elif running:
            _advance(model, running)
        else:
            return
        finished = [each for each in running if each.request.is_finished]
        for each in finished:
            running.remove(each)
            if model.prefix_cache and model.reuses_text:
                model.prefix_cache.store(model.stack, model.full_sequence(each.request), each.cache)
            yield each.request


def _choose_tokens(requests: Sequence[DecodeRequest], logits: np.ndarray) -> None:
    """Adds a token to each request, from its row of logits. Neighbours with the same chooser are served together."""
    start = 0
    for choose, group in itertools.groupby(requests, lambda each: each.choose):
        batch = list(group)
        choose(batch, logits[start : start + len(batch)])
        start += len(batch)


def _start_requests(model: Decoder, requests: Sequence[DecodeRequest]) -> list[_RunningRequest]:
    """Runs each request's prompt, and chooses its first token."""
    last_states, caches = zip(*(_prefill(model, request) for request in requests), strict=True)
    _choose_tokens(requests, model.head(np.concatenate(last_states)))
    return list(map(_RunningRequest, requests, caches))


def _prefill(model: Decoder, request: DecodeRequest) -> Prefill:
    """Runs a request's prompt, or only the part of it that is not in the prefix cache."""
    prompt = request.prompt
    if model.prefix_cache is None or not model.reuses_text:
        return model.prefill(prompt, min(_INITIAL_SPARE_TOKENS, request.max_tokens), last_only=True)
    return model.prefix_cache.prefill(model.stack, prompt, model.prefill_rest) or model.prefill(
        prompt, _CHAT_SPARE_TOKENS, last_only=True
    )


def _advance(model: Decoder, running: Sequence[_RunningRequest]) -> None:
    """Adds one or more tokens to each request.

    Only a request that runs alone gets draft tokens, since a batch already shares the reads of the weights.
    """
    is_lone = len(running) == 1 and model.reuses_text
    draft = running[0].draft(model.transformer.dimensions.context_limit) if is_lone else []
    if draft:
        _verify_draft(model, running[0], draft)
    else:
        _choose_tokens([each.request for each in running], _step(model, running))


def _broadcast_positions(transformer: Transformer, positions: np.ndarray) -> np.ndarray:
    """Repeats positions on each axis of a multimodal RoPE, if the model has one."""
    axes = transformer.dimensions.position_axes
    return np.broadcast_to(positions, (*axes, *positions.shape)) if axes else positions


def _step(model: Decoder, running: Sequence[_RunningRequest]) -> np.ndarray:
    """Runs each request's latest token, and returns the logits that follow it."""
    transformer = model.transformer
    pasts = [each.cache.length for each in running]
    length = max(pasts) + 1
    decoder.check_context_length(
        transformer.dimensions.context_limit, max(length, *(each.position + 1 for each in running))
    )
    for each in running:
        each.cache = each.cache.reserve(1, transformer.dimensions.context_limit)

    ids = np.array([each.request.tokens[-1:] for each in running])
    positions = _broadcast_positions(transformer, np.array([[each.position] for each in running]))
    hidden = transformer.embed_tokens(model.embed(ids), positions)
    stores = [each.cache.store for each in running]
    step = DecodeStep(hidden, stores, np.array(pasts, np.int64), transformer.rotary(positions, length))
    return model.head(transformer.final_norm(model.stack.step(step))[:, 0])


def _verify_draft(model: Decoder, lone: _RunningRequest, draft: list[int]) -> None:
    """Runs the latest token and the draft in one pass, and accepts tokens while the choices match the draft."""
    request = lone.request
    past = lone.cache.length
    ids = np.array([[request.tokens[-1], *draft]])
    positions = _broadcast_positions(model.transformer, lone.position + np.arange(ids.size)[None])
    cache = lone.cache.truncate(past, generating=False)
    tokens = DecoderTokens(model.embed(ids), past, positions)
    hidden, cache = decoder.run_fused(model.transformer, model.stack, tokens, cache)

    for row, logits in enumerate(model.head(hidden[0])):
        lone.cache = cache.truncate(past + row + 1)
        request.choose([request], logits[None])
        follows_draft = row < len(draft) and request.tokens[-1] == draft[row]
        if request.is_finished or not follows_draft:
            return


class TokenSampler:
    """Chooses the tokens of one `generate` call, with its logits processors, stopping criteria and streamer.

    It is a `Chooser`. Those callbacks see the whole batch, including the rows that have ended.

    Args:
        prompts: The token ids [batch, tokens], with any padding.
        call: The arguments of the host's generation method, by name.
        settings: How tokens are drawn, or None for a greedy search.
    """

    def __init__(self, prompts: np.ndarray, call: Arguments, settings: SamplingSettings | None) -> None:
        self.streamer = call["streamer"]
        self._processors = call["logits_processors"]
        self._penalty = _lone_repetition_penalty(self._processors)
        self._criteria = copy.deepcopy(call["stopping_criteria"])  # as the hosts do
        self._pad_id = call["pad_token_id"] or 0
        self._ids = prompts.astype(np.int64)
        self._length = prompts.shape[1]
        self._scores: list[list[float]] = [[] for _ in prompts]
        self._settings = settings
        if settings:  # a greedy search draws nothing from Paddle's generator, as in the host
            self._random = np.random.default_rng(paddle.randint(2**31 - 1, shape=[4]).tolist())

    @property
    def ids(self) -> np.ndarray:
        """Returns the prompts and all tokens that have followed them."""
        return self._ids[:, : self._length]

    def mean_scores(self) -> np.ndarray:
        """Returns [batch, 1]: the mean of each sequence's chosen logits or, when sampling, of its log-probabilities."""
        return np.array([[sum(scores) / len(scores)] for scores in self._scores], np.float32)

    def __call__(self, requests: Sequence[DecodeRequest], logits: np.ndarray) -> None:
        rows = [each.row for each in requests]
        logits = self._apply_logits_processors(requests, rows, logits)
        tokens, scores = self._draw(rows, logits) if self._settings else _take_likeliest(logits)
        for request, token, score in zip(requests, tokens, scores, strict=True):
            request.tokens.append(token)
            self._scores[request.row].append(score)

        if self._length == self._ids.shape[1]:
            self._ids = np.hstack([self._ids, np.full_like(self._ids, self._pad_id)])
        self._ids[rows, self._length] = tokens
        self._length += 1

        if self.streamer is not None:
            self.streamer.put(to_tensor(self.ids[:, -1:].copy()))
        if self._criteria and self._criteria(to_tensor(self.ids), to_tensor(self.mean_scores())):
            for request in requests:
                request.max_tokens = 0

    def _apply_logits_processors(
        self, requests: Sequence[DecodeRequest], rows: list[int], logits: np.ndarray
    ) -> np.ndarray:
        """Returns the logits after the caller's logits processors."""
        if self._penalty is not None:
            # In place, where the hosts' own processor copies all of the logits twice.
            for row, request in zip(logits, requests, strict=True):
                ids = np.array([*request.prompt_ids, *request.tokens])
                row[ids] = np.where(row[ids] < 0, row[ids] * self._penalty, row[ids] / self._penalty)
            return logits
        if not _list_processors(self._processors):
            return logits
        whole_batch = np.zeros((len(self._ids), logits.shape[1]), np.float32)
        whole_batch[rows] = logits
        return self._processors(to_tensor(self.ids.copy()), to_tensor(whole_batch)).astype("float32").numpy()[rows]

    def _draw(self, rows: list[int], logits: np.ndarray) -> tuple[list[int], list[float]]:
        """Returns a sampled token for each row, and its log-probability."""
        assert self._settings
        draws = np.empty(len(rows), DRAW)
        draws["uniform"] = self._random.random(len(self._ids))[rows]  # so no row depends on when another ends
        sample = plugins.kernels()._sample or portable.sample
        sample(self._settings, np.ascontiguousarray(logits), draws)
        tokens = draws["token"].tolist()
        if min(tokens) < 0:
            raise ValueError("the model's logits are not finite, so no token can be drawn")
        return tokens, draws["log_probability"].tolist()


def _is_host_class(value: object, name: str) -> bool:
    """Returns whether the value's class is PaddleNLP's or PaddleX's class of this name, without importing either."""
    return type(value).__name__ == name and type(value).__module__.startswith(("paddlenlp.", "paddlex."))


def _list_processors(processors: Any) -> list[Any]:
    if _is_host_class(processors, "LogitsProcessorList"):
        return list(processors._processors.values())
    return [] if processors is None else [processors]


def _lone_repetition_penalty(processors: Any) -> np.float32 | None:
    """Returns the penalty, if applying it is all that the processors do."""
    listed = _list_processors(processors)
    if len(listed) != 1:
        return None
    processor = getattr(listed[0], "unpadded_processor", listed[0])
    return np.float32(processor.penalty) if _is_host_class(processor, "RepetitionPenaltyLogitsProcessor") else None


def _take_likeliest(logits: np.ndarray) -> tuple[list[int], list[float]]:
    """Returns the likeliest token of each row, and its logit."""
    tokens = logits.argmax(1).tolist()
    return tokens, [logits.item(row, token) for row, token in enumerate(tokens)]
