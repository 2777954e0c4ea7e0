"""Defines a text model's unpadded samples, and the tokenizer that makes them."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

from .annotations import CharacterSpan
from .records import Message


class SamplePurpose(enum.Enum):
    """These tasks each read a row in their own way."""

    EXTRACTION = enum.auto()  # the label is UIE's spans
    TAGGING = enum.auto()  # the label is a tag for each word
    EMBEDDING = enum.auto()  # each text of a pair is a sample
    RANKING = enum.auto()  # the first text of a pair is the query
    WRITING = enum.auto()  # the second text of a pair is the decoder's target


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...

    def encode(
        self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """Returns token ids and token type ids, at most `limit` of each. `special` adds the special tokens."""

    def places(self, text: str, pair: str | None = None, limit: int | None = None) -> list[CharacterSpan | None]:
        """Returns the character offsets of each token that `encode` gives, or None for a special token."""

    def render_chat(self, messages: list[Message]) -> str: ...


class SampleKey(NamedTuple):
    """Calibration runs in the order of these keys, so the fields' order is part of its result."""

    length: int
    content: bytes


class TextSpan(NamedTuple):
    """A span covers the tokens from `start` to `stop` of the text or record whose hash is `source`."""

    source: str
    start: int
    stop: int

    def overlaps(self, other: "TextSpan") -> bool:
        return self.source == other.source and self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class TokenSample:
    """A sample is one unpadded input of a text model.

    Attributes:
        segments: These are the token type ids.
        label: The label is kept as the data gave it.
        where: This locates the sample in its data, for error messages.
        span: This says what the sample was cut from, so that overlap with samples of other lengths can be found.
        target: An encoder-decoder should generate these tokens.
        query: A reranker ranks the sample for this query.
        lacks_prompt: This is set for a bare text if the model always gets a prompt with its text.
    """

    ids: np.ndarray
    segments: np.ndarray
    label: object = None
    where: str = ""
    span: TextSpan | None = None
    target: np.ndarray | None = None
    query: str | None = None
    lacks_prompt: bool = False

    @property
    def key(self) -> SampleKey:
        """Returns a hashable and sortable key, which is equal for samples with the same tokens."""
        target = b"" if self.target is None else self.target.tobytes()
        return SampleKey(len(self.ids), self.ids.tobytes() + self.segments.tobytes() + target)


def take_samples(samples: Iterator[TokenSample], count: int | None, tokens: float, most: int) -> list[TokenSample]:
    """Returns the next `count` samples. Without a count, returns enough to hold `tokens` tokens, up to `most`."""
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


def summarize_samples(samples: Iterable[TokenSample]) -> dict[str, int | str]:
    """Returns the counts of `samples` and `tokens`, and a `fingerprint` that does not depend on their order."""
    keys = sorted(sample.key for sample in samples)
    digest = xxhash.xxh3_128()
    for key in keys:
        digest.update(key.length.to_bytes(8, "little"))
        digest.update(key.content)
    return {"samples": len(keys), "tokens": sum(key.length for key in keys), "fingerprint": digest.hexdigest()}
