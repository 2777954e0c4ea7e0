"""Token samples for one model, without padding."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from ..errors import QuantizationError
from . import sources
from .records import Columns, Record
from .windows import windows

_CHARACTERS_PER_TOKEN = 64  # at the very most


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...
    def encode(
        self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]: ...
    def render_chat(self, messages: list[dict[str, str]]) -> str: ...


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    segments: np.ndarray
    label: Any = None
    where: str = ""

    def key(self) -> tuple[int, bytes]:
        return len(self.ids), self.ids.tobytes() + self.segments.tobytes()


@dataclass(frozen=True)
class Sampler:
    """`pad_id` is stripped from the ends of token ids that come without a mask."""

    tokenizer: Tokenizer | None
    causal: bool
    vocabulary: int
    length: int
    pad_id: int | None = None
    columns: Columns = Columns()  # noqa: RUF009
    takes_segments: bool = True

    def read(self, data: Any, held_out: bool = False) -> Iterator[Sample]:
        for item in sources.read(data, self.columns, self.causal, held_out):
            samples = self._windows(item.pieces) if isinstance(item, sources.RunningText) else [self._of_record(item)]
            for sample in samples:
                if sample.ids.size and not 0 <= sample.ids.min() <= sample.ids.max() < self.vocabulary:
                    raise QuantizationError(
                        f"{sample.where}: a token id lies outside the model's vocabulary of {self.vocabulary}. "
                        "Use the model's own tokenizer."
                    )
                if len(sample.ids) > self.causal:  # one token alone predicts nothing
                    yield sample

    def _encode(
        self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        if self.tokenizer is None:
            raise QuantizationError(
                "The data is text, and the model came without a tokenizer. "
                "Save one into its folder, pass tokenizer=, or give token ids."
            )
        end = limit and limit * _CHARACTERS_PER_TOKEN
        return self.tokenizer.encode(text[:end], pair and pair[:end], special, limit)

    def _of_record(self, record: Record) -> Sample:
        texts, messages = record.texts, list(record.messages)
        if self.causal and len(texts) > 1:
            messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
        if messages and self.tokenizer and self.tokenizer.has_chat_template:
            ids, segments = self._encode(self.tokenizer.render_chat(messages), special=False, limit=self.length)
        elif messages:
            ids, segments = self._encode("\n".join(message["content"] for message in messages), limit=self.length)
        elif texts:
            ids, segments = self._encode(texts[0], " ".join(texts[1:]) or None, limit=self.length)
        else:
            real = np.flatnonzero(np.asarray(record.ids) != (self.pad_id if record.may_be_padded else None))
            span = slice(real[0], real[-1] + 1) if real.size else slice(0)
            ids, segments = list(record.ids[span]), [] if record.segments is None else list(record.segments[span])
        return _sample(
            ids[: self.length], segments[: self.length] if self.takes_segments else [], record.label, record.where
        )

    def _windows(self, pieces: Iterator[str]) -> Iterator[Sample]:
        """Consecutive windows of the text, each after the model's start token if it has one."""
        plain, marked = self._encode("a", special=False)[0], self._encode("a")[0]
        start_token = marked[:1] if marked[:1] != plain[:1] else []
        size = max(1, self.length - len(start_token))
        for ids in windows(pieces, lambda text: self._encode(text, special=False)[0], size):
            yield _sample(start_token + ids, [], None, "the text")


def _sample(ids: list[int], segments: list[int], label: Any, where: str) -> Sample:
    return Sample(np.array(ids, np.int64), np.array(segments or [0] * len(ids), np.int64), label, where)


def take(samples: Iterator[Sample], count: int | None, tokens: float, most: int) -> list[Sample]:
    """`count` samples; or else as many as hold `tokens` tokens, up to `most`."""
    taken: list[Sample] = []
    for sample in samples:
        taken.append(sample)
        tokens -= len(sample.ids)
        if len(taken) == (count or most) or (not count and tokens <= 0):
            break
    return taken


def describe(samples: Iterable[Sample]) -> dict[str, Any]:
    keys = sorted(sample.key() for sample in samples)
    digest = xxhash.xxh3_128(b"".join(length.to_bytes(8, "little") + data for length, data in keys)).hexdigest()
    return {"samples": len(keys), "tokens": sum(length for length, _ in keys), "fingerprint": digest}
