"""Chooses tokens for the generation loop as the host's `greedy_search` and `sample` do, and with the same callbacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddlenlp.generation import LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from ... import plugins
from ...kernels import sampling
from ...kernels.sampling import Sampling
from ...nn.fused.batching import Continuation
from ...nn.tensors import to_tensor
from .padded_batches import WithoutPadding


@dataclass
class Callbacks:
    """The caller's. Each is shown the whole batch, with the rows that have ended."""

    logits_processors: Any
    stopping_criteria: Any
    streamer: Any


class HostsChoice:
    """A `Chooser` for continuations that all start together. Without `settings`, it is greedy.

    Args:
        prompts: [batch, tokens], with any padding.
        pad_id: What follows a sequence that has ended.
    """

    def __init__(
        self,
        continuations: Sequence[Continuation],
        prompts: np.ndarray,
        pad_id: int | None,
        settings: Sampling | None,
        callbacks: Callbacks,
    ) -> None:
        self._rows = {continuation: row for row, continuation in enumerate(continuations)}
        self._ids = prompts.astype(np.int64)
        self._length = prompts.shape[1]
        self._pad_id = pad_id or 0
        self._settings = settings
        self._callbacks = callbacks
        if settings:  # a greedy search draws nothing from Paddle's generator, as in the host
            self._random = np.random.default_rng(paddle.randint(2**31 - 1, shape=[4]).tolist())

    @property
    def ids(self) -> np.ndarray:
        """The prompts and all that has followed them."""
        return self._ids[:, : self._length]

    def scores(self) -> np.ndarray:
        """[batch, 1]: the mean of each sequence's chosen logits or, when sampling, of its log-probabilities."""
        return np.array([[sum(each.scores) / len(each.scores)] for each in self._rows], np.float32)

    def __call__(self, continuations: Sequence[Continuation], logits: np.ndarray) -> None:
        rows = [self._rows[each] for each in continuations]
        logits = self._processed(continuations, rows, logits)
        tokens, scores = self._draw(rows, logits) if self._settings else _likeliest(logits)
        for continuation, token, score in zip(continuations, tokens, scores, strict=True):
            continuation.add(token, score)
        self._append(rows, tokens)

        callbacks = self._callbacks
        if callbacks.streamer is not None:
            callbacks.streamer.put(to_tensor(self.ids[:, -1:].copy()))
        if callbacks.stopping_criteria and callbacks.stopping_criteria(to_tensor(self.ids), to_tensor(self.scores())):
            for continuation in continuations:
                continuation.most_tokens = 0

    def _append(self, rows: list[int], tokens: list[int]) -> None:
        if self._length == self._ids.shape[1]:
            self._ids = np.hstack([self._ids, np.full_like(self._ids, self._pad_id)])
        self._ids[rows, self._length] = tokens
        self._length += 1

    def _processed(self, continuations: Sequence[Continuation], rows: list[int], logits: np.ndarray) -> np.ndarray:
        processors = self._callbacks.logits_processors
        listed = list(processors._processors.values()) if type(processors) is LogitsProcessorList else [processors]
        if processors is None or not listed:
            return logits
        first = listed[0].processor if isinstance(listed[0], WithoutPadding) else listed[0]
        if len(listed) == 1 and type(first) is RepetitionPenaltyLogitsProcessor:
            return _penalized(logits, continuations, np.float32(first.penalty))
        whole_batch = np.zeros((len(self._rows), logits.shape[1]), np.float32)
        whole_batch[rows] = logits
        return processors(to_tensor(self.ids.copy()), to_tensor(whole_batch)).astype("float32").numpy()[rows]

    def _draw(self, rows: list[int], logits: np.ndarray) -> tuple[list[int], list[float]]:
        assert self._settings
        draws = np.empty(len(rows), sampling.DRAW)
        draws["uniform"] = self._random.random(len(self._rows))[rows]  # so no row depends on when another ends
        sample = plugins.kernels()._sample or sampling.sample
        sample(self._settings, np.ascontiguousarray(logits), draws)
        tokens = draws["token"].tolist()
        if min(tokens) < 0:
            raise ValueError("the model's logits are not finite, so no token can be drawn")
        return tokens, draws["log_probability"].tolist()


def _likeliest(logits: np.ndarray) -> tuple[list[int], list[float]]:
    tokens = logits.argmax(1).tolist()
    return tokens, [logits.item(row, token) for row, token in enumerate(tokens)]


def _penalized(logits: np.ndarray, continuations: Sequence[Continuation], penalty: np.float32) -> np.ndarray:
    """The host's own processor copies all of the logits, twice."""
    for row, continuation in zip(logits, continuations, strict=True):
        ids = np.array([*continuation.prompt_ids, *continuation.tokens])
        row[ids] = np.where(row[ids] < 0, row[ids] * penalty, row[ids] / penalty)
    return logits
