"""Chooses tokens as the hosts' `greedy_search` and `sample` do, with the caller's processors, criteria and streamer."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ... import plugins
from ...kernels import sampling
from ...kernels.sampling import Sampling
from ..tensors import to_tensor
from .batching import DecodeRequest
from .calls import Arguments


class TokenSampler:
    """The `Chooser` of one call of `generate`. Its callbacks see the whole batch, with the rows that have ended.

    Args:
        prompts: The token ids [batch, tokens], with any padding.
        call: The arguments of the host's method.
        settings: How tokens are drawn, or None for a greedy search.
    """

    def __init__(self, prompts: np.ndarray, call: Arguments, settings: Sampling | None) -> None:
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
        logits = self._process(requests, rows, logits)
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
                request.most_tokens = 0

    def _process(self, requests: Sequence[DecodeRequest], rows: list[int], logits: np.ndarray) -> np.ndarray:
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
        draws = np.empty(len(rows), sampling.DRAW)
        draws["uniform"] = self._random.random(len(self._ids))[rows]  # so no row depends on when another ends
        sample = plugins.kernels()._sample or sampling.sample
        sample(self._settings, np.ascontiguousarray(logits), draws)
        tokens = draws["token"].tolist()
        if min(tokens) < 0:
            raise ValueError("the model's logits are not finite, so no token can be drawn")
        return tokens, draws["log_probability"].tolist()


def _is_host_class(value: object, name: str) -> bool:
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
