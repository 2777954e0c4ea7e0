"""Token samples for one model, without padding."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from .annotations import CharacterSpan
from .records import Message


class Use(enum.Enum):
    """The kinds of model that read a record in a way of their own."""

    EXTRACTION = enum.auto()  # UIE's spans are its label
    TAGGING = enum.auto()  # the tags of its words are
    EMBEDDING = enum.auto()  # each text of a pair is a sample
    RANKING = enum.auto()  # the first text of a pair is its query
    WRITING = enum.auto()  # the second text of a pair is its target


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...

    def encode(
        self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """Token ids and segment ids, at most `limit` of each. `special` adds the model's own special tokens."""

    def places(self, text: str, pair: str | None = None, limit: int | None = None) -> list[CharacterSpan | None]:
        """The characters of each token that `encode` gives; None for a special one."""

    def render_chat(self, messages: list[Message]) -> str: ...


class SampleKey(NamedTuple):
    """Calibration runs in the order of these keys, so the fields' order is part of its result."""

    length: int
    content: bytes


class Span(NamedTuple):
    """The tokens from `start` to `stop` of the text or record with the digest `source`."""

    source: str
    start: int
    stop: int

    def overlaps(self, other: "Span") -> bool:
        return self.source == other.source and self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class TokenSample:
    """One input of a text model.

    Attributes:
        segments: The token type ids.
        label: As the data gave it.
        where: Its place in the data, in words.
        span: What it was cut from, which shows the same text in samples of other lengths.
        target: What an encoder-decoder should write for it.
        query: The text that a reranker ranks it for.
        lacks_prompt: It is a bare text, for a model that always gets a prompt with one.
    """

    ids: np.ndarray
    segments: np.ndarray
    label: object = None
    where: str = ""
    span: Span | None = None
    target: np.ndarray | None = None
    query: str | None = None
    lacks_prompt: bool = False

    @property
    def key(self) -> SampleKey:
        """Hashable and sortable, and equal for samples with the same tokens."""
        target = b"" if self.target is None else self.target.tobytes()
        return SampleKey(len(self.ids), self.ids.tobytes() + self.segments.tobytes() + target)


def take(samples: Iterator[TokenSample], count: int | None, tokens: float, most: int) -> list[TokenSample]:
    """The next `count` samples. Without a count, as many as it takes to hold `tokens` tokens, up to `most`."""
    taken = []
    taken_tokens = 0
    for sample in samples:
        taken.append(sample)
        taken_tokens += len(sample.ids)
        if len(taken) == (count or most):
            break
        if not count and taken_tokens >= tokens:
            break
    return taken


def describe(samples: Iterable[TokenSample]) -> dict[str, int | str]:
    """The counts of `samples` and `tokens`, and a `fingerprint` that does not depend on the samples' order."""
    keys = sorted(sample.key for sample in samples)
    digest = xxhash.xxh3_128()
    for key in keys:
        digest.update(key.length.to_bytes(8, "little"))
        digest.update(key.content)
    return {"samples": len(keys), "tokens": sum(key.length for key in keys), "fingerprint": digest.hexdigest()}
