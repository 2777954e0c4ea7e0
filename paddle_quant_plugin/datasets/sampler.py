"""Turns users' data into the token samples of one model."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from ..errors import QuantizationError
from .annotations import on_tokens
from .records import Columns, Message, Record
from .samples import Span, Tokenizer, TokenSample, Use
from .sources import Item, Reader, RunningText
from .token_rows import TokenRecord
from .windows import windows

_MOST_CHARACTERS_PER_TOKEN = 64
_IDENTIFYING_CHARACTERS = 4096  # two texts that start with the same ones count as one text
_ALTERNATING_ROLES = ("user", "assistant")


@dataclass(frozen=True)
class Sampler:
    """Reads data as one model needs it.

    Attributes:
        tokenizer: None will do for data that is token ids already.
        causal: A decoder gets plain text in windows and pairs as chats. An encoder gets lines and pairs.
        vocabulary: The number of token ids that the model knows.
        length: The most tokens in a sample.
        pad_id: Stripped from the ends of token ids that come without a mask.
        columns: The user's choice of columns.
        takes_segments: Whether the model has token types. If not, all segment ids are 0.
        encoding: That of the text files. None detects each file's own.
        use: What the model does, if that decides how a record is read.
    """

    tokenizer: Tokenizer | None
    causal: bool
    vocabulary: int
    length: int
    pad_id: int | None = None
    columns: Columns = field(default_factory=Columns)
    takes_segments: bool = True
    encoding: str | None = None
    use: Use | None = None

    def read(self, data: object, held_out: bool = False) -> Generator[TokenSample, None, None]:
        """The samples of a path, a dataset's name or an iterable, in order, and only as far as they are asked for.

        `held_out` prefers a dataset's evaluation split.
        """
        reader = Reader(self.columns, running_text=self.causal, encoding=self.encoding, use=self.use)
        fewest_tokens = 2 if self.causal else 1  # one token alone predicts nothing
        for item in reader.read(data, held_out):
            for sample in self._samples_of(item):
                self._check_vocabulary(sample)
                if len(sample.ids) >= fewest_tokens:
                    yield sample

    def _samples_of(self, item: Item) -> Iterable[TokenSample]:
        if isinstance(item, RunningText):
            return self._windows(item)
        if isinstance(item, TokenRecord):
            return [self._without_padding(item)]
        if self.use is Use.EMBEDDING and len(item.texts) > 1:
            return [self._sample_of(replace(item, texts=(text,))) for text in item.texts]
        return [self._sample_of(item)]

    def _sample_of(self, record: Record) -> TokenSample:
        is_pair = len(record.texts) > 1
        if self.use is Use.WRITING and is_pair:
            target, _ = self._encode(record.texts[-1])
            ids, segments = self._encode("\n".join(record.texts[:-1]))
            return replace(self._sample(ids, segments, record), target=np.array(target, np.int64))
        ids, segments = self._tokenize(record)
        sample = self._sample(ids, segments, record)
        if self.use is Use.RANKING and is_pair:
            return replace(sample, query=record.texts[0])
        if self.use is Use.EXTRACTION and not is_pair:
            return replace(sample, lacks_prompt=True)
        if record.marks:
            places = self._required_tokenizer().places(*self._cut(*record.texts), self.length)
            return replace(sample, label=on_tokens(record.marks, places))
        return sample

    def _check_vocabulary(self, sample: TokenSample) -> None:
        ids = sample.ids if sample.target is None else np.concatenate([sample.ids, sample.target])
        if np.any((ids < 0) | (ids >= self.vocabulary)):
            raise QuantizationError(
                f"{sample.where}: a token id lies outside the model's vocabulary of {self.vocabulary}. "
                "Use the model's own tokenizer."
            )

    def _required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise QuantizationError(
                "The data is text, and the model came without a tokenizer. "
                "Save one into its folder, pass tokenizer=, or give token ids."
            )
        return self.tokenizer

    def _tokenize(self, record: Record) -> tuple[list[int], list[int]]:
        messages = list(record.messages)
        if self.causal and len(record.texts) > 1:
            messages = _as_dialogue(record.texts)
        if not messages:
            return self._encode(record.texts[0], pair=" ".join(record.texts[1:]))
        tokenizer = self._required_tokenizer()
        if tokenizer.has_chat_template:
            return self._encode(tokenizer.render_chat(messages), special=False)  # the template has them
        return self._encode("\n".join(message["content"] for message in messages))

    def _encode(self, text: str, pair: str = "", special: bool = True) -> tuple[list[int], list[int]]:
        return self._required_tokenizer().encode(*self._cut(text, pair), special, self.length)

    def _cut(self, text: str, pair: str = "") -> tuple[str, str | None]:
        """Spares the tokenizer what cannot fit anyway."""
        end = self.length * _MOST_CHARACTERS_PER_TOKEN
        return text[:end], pair[:end] or None

    def _without_padding(self, record: TokenRecord) -> TokenSample:
        span = slice(None)
        if record.may_be_padded and self.pad_id is not None:
            real = np.flatnonzero(record.ids != self.pad_id)
            span = slice(real[0], real[-1] + 1) if real.size else slice(0)
        segments = [] if record.segments is None else list(record.segments[span])
        return self._sample(list(record.ids[span]), segments, record)

    def _sample(self, ids: list[int], segments: list[int], record: Record | TokenRecord) -> TokenSample:
        if not segments or not self.takes_segments:
            segments = [0] * len(ids)
        return TokenSample(
            np.array(ids[: self.length], np.int64),
            np.array(segments[: self.length], np.int64),
            record.label,
            record.where,
            Span(_digest_of(record), 0, len(ids)),
        )

    def _windows(self, text: RunningText) -> Iterator[TokenSample]:
        """Consecutive windows of the text, each after the model's start token if it has one."""
        tokenizer = self._required_tokenizer()

        def encode(part: str) -> list[int]:
            ids, _ = tokenizer.encode(part, special=False)
            return ids

        with_special_tokens, _ = tokenizer.encode("a")
        start_token = with_special_tokens[:1]
        if start_token == encode("a")[:1]:
            start_token = []
        size = max(1, self.length - len(start_token))
        first_piece = next(text.pieces, "")
        source = _digest(first_piece[:_IDENTIFYING_CHARACTERS])
        for number, window in enumerate(windows(itertools.chain([first_piece], text.pieces), encode, size)):
            ids = np.array(start_token + window, np.int64)
            span = Span(source, number * size, number * size + len(window))
            yield TokenSample(ids, np.zeros_like(ids), where="the text", span=span)


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def _digest_of(record: Record | TokenRecord) -> str:
    if isinstance(record, TokenRecord):
        return xxhash.xxh3_128_hexdigest(record.ids.astype(np.int64).tobytes())
    return _digest(repr((record.texts, record.messages)))


def _as_dialogue(turns: Sequence[str]) -> list[Message]:
    return [{"role": _ALTERNATING_ROLES[index % 2], "content": text} for index, text in enumerate(turns)]
