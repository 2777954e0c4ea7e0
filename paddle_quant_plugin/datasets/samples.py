"""Defines a text model's unpadded samples, the tokenizer that makes them, and labels that point into their text."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import xxhash

Message = dict[str, str]  # a "role" and a "content"


class SamplePurpose(enum.Enum):
    """A model's task, if that task changes how a row of data is read."""

    EXTRACTION = enum.auto()  # the label is the spans that UIE, PaddleNLP's information extraction model, should find
    TAGGING = enum.auto()  # the label is a tag for each word
    ANSWERING = enum.auto()  # the label is the right answers to a question about a passage
    EMBEDDING = enum.auto()  # each text of a pair is a sample
    RANKING = enum.auto()  # the first text of a pair is the query
    TEXT_TO_TEXT = enum.auto()  # the second text of a pair is the decoder's target


class CharacterSpan(NamedTuple):
    """The characters from `start` up to `end` of a text. `text` is 0 for a pair's first text, 1 for its second."""

    text: int
    start: int
    end: int


class Annotation(NamedTuple):
    """The labelled spans of a row of data. If the spans are words, `tags` has a tag for each."""

    spans: tuple[CharacterSpan, ...]
    tags: tuple[object, ...] | None = None


class TokenAnnotation(NamedTuple):
    """An annotation as the first and last token of each span. `cut_off` counts spans lost to truncation."""

    spans: tuple[tuple[int, int], ...]
    tags: tuple[object, ...] | None = None
    cut_off: int = 0


class LabelledPassage(NamedTuple):
    """The `text` that a question is about, and its right `answers`. `offsets` has each token's characters."""

    text: str
    offsets: list[CharacterSpan | None]
    answers: tuple[str, ...]

    @property
    def has_token(self) -> np.ndarray:
        """Returns which tokens belong to the passage."""
        return np.array([offset is not None and offset.text == 1 for offset in self.offsets])

    @property
    def holds_an_answer(self) -> bool:
        """Returns False if every answer was lost as the passage was truncated."""
        end = max((offset.end for offset in self.offsets if offset and offset.text == 1), default=0)
        return any(answer in self.text[:end] or answer not in self.text for answer in self.answers)

    def quote(self, first: int, last: int) -> str:
        """Returns the text of these tokens of the passage, or "" for a special token."""
        start = self.offsets[first]
        end = self.offsets[last]
        return self.text[start.start : end.end] if start and end else ""


class TextEncoder(Protocol):
    """The part of a model's tokenizer that reading data needs."""

    @property
    def has_chat_template(self) -> bool: ...

    def encode(
        self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """Returns token ids and token type ids, at most `limit` of each. `special` adds the special tokens."""

    def get_offsets(self, text: str, pair: str | None = None, limit: int | None = None) -> list[CharacterSpan | None]:
        """Returns the character offsets of each token that `encode` gives, or None for a special token."""

    def render_chat(self, messages: list[Message]) -> str: ...


class SampleKey(NamedTuple):
    """A sample's identity. Calibration sorts its samples by this key, so reordering the fields changes the weights."""

    length: int
    content: bytes


class TokenRange(NamedTuple):
    """The tokens from `start` to `stop` of one text or row of data. `source` is the hash of that text or row."""

    source: str
    start: int
    stop: int

    def overlaps(self, other: "TokenRange") -> bool:
        return self.source == other.source and self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class TokenSample:
    """One unpadded input of a text model.

    Attributes:
        token_type_ids: Which text of a pair each token belongs to.
        label: The label, as the data gave it.
        where: The sample's location in its data, for error messages.
        span: What the sample was cut from, so that samples that share text are found even if their lengths differ.
        target: The tokens that an encoder-decoder should generate.
        query: The query for which a reranker ranks the sample.
        lacks_prompt: Whether this is a bare text for a model that always gets a prompt with its text.
    """

    ids: np.ndarray
    token_type_ids: np.ndarray
    label: object = None
    where: str = ""
    span: TokenRange | None = None
    target: np.ndarray | None = None
    query: str | None = None
    lacks_prompt: bool = False

    @property
    def key(self) -> SampleKey:
        """Returns a hashable and sortable key, which is equal for samples with the same tokens."""
        target = b"" if self.target is None else self.target.tobytes()
        return SampleKey(len(self.ids), self.ids.tobytes() + self.token_type_ids.tobytes() + target)


def take_samples(samples: Iterator[TokenSample], count: int | None, tokens: float, limit: int) -> list[TokenSample]:
    """Returns the next `count` samples.

    Without a count, it returns enough samples to hold `tokens` tokens, but at most `limit` samples.
    """
    taken = []
    taken_tokens = 0
    for sample in itertools.islice(samples, count or limit):
        taken.append(sample)
        taken_tokens += len(sample.ids)
        if not count and taken_tokens >= tokens:
            break
    return taken


def draw_samples(samples: Sequence[TokenSample], tokens: int, limit: int, seed: int) -> list[TokenSample]:
    """Returns enough random samples to hold `tokens` tokens, but at most `limit` samples."""
    shuffled = (samples[index] for index in np.random.default_rng(seed).permutation(len(samples)))
    return take_samples(shuffled, None, tokens, limit)


def summarize_samples(samples: Iterable[TokenSample]) -> dict[str, int | str]:
    """Returns the counts of `samples` and `tokens`, and a `fingerprint` that does not depend on their order."""
    keys = sorted(sample.key for sample in samples)
    digest = xxhash.xxh3_128()
    for key in keys:
        digest.update(key.length.to_bytes(8, "little"))
        digest.update(key.content)
    return {"samples": len(keys), "tokens": sum(key.length for key in keys), "fingerprint": digest.hexdigest()}


def align_to_tokens(annotation: Annotation, offsets: Iterable[CharacterSpan | None]) -> TokenAnnotation:
    """Returns an annotation in token positions. `offsets` has each token's characters, or None for a special token."""
    token_at: dict[tuple[int, int], int] = {}
    for token, offset in enumerate(offsets):
        if offset:
            for character in range(offset.start, offset.end):
                token_at.setdefault((offset.text, character), token)

    kept = {}
    for index, span in enumerate(annotation.spans):
        characters = ((span.text, character) for character in range(span.start, span.end))
        tokens = [token_at[character] for character in characters if character in token_at]
        if tokens:
            kept[index] = (tokens[0], tokens[-1])
    tags = annotation.tags and tuple(annotation.tags[index] for index in kept)
    return TokenAnnotation(tuple(kept.values()), tags, cut_off=len(annotation.spans) - len(kept))
