"""Turns users' data into the token samples of one model."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from ..errors import QuantizationError
from .annotations import align_to_tokens
from .batches import TokenRecord
from .records import Columns, Message, Record
from .samples import SamplePurpose, TextSpan, Tokenizer, TokenSample
from .sources import Item, RunningText, SourceReader
from .windows import split_windows

_MAX_CHARACTERS_PER_TOKEN = 64
_IDENTIFYING_CHARACTERS = 4096  # two texts that start with the same ones count as one text
_ALTERNATING_ROLES = ("user", "assistant")


@dataclass(frozen=True)
class Sampler:
    """A sampler reads data and tokenizes it for one model.

    Attributes:
        tokenizer: It may be None if the data is token ids.
        causal: If set, plain text is cut into windows and a pair becomes a chat. If not, each line is a sample.
        vocabulary: This is the size of the model's vocabulary.
        length: A sample is truncated to this many tokens.
        pad_id: This token is stripped from the ends of token ids that have no attention mask.
        columns: These are the columns that the user chose.
        takes_segments: If the model has no token type ids, this is False and they are all 0.
        encoding: Text files are decoded with it. If it is None, each file's encoding is detected.
        use: This is the model's task, if the task changes how a row is read.
    """

    tokenizer: Tokenizer | None
    causal: bool
    vocabulary: int
    length: int
    pad_id: int | None = None
    columns: Columns = field(default_factory=Columns)
    takes_segments: bool = True
    encoding: str | None = None
    use: SamplePurpose | None = None

    def read(self, data: object, held_out: bool = False) -> Generator[TokenSample, None, None]:
        """Yields the samples of a path, a hub data set or an iterable, in order and lazily.

        `held_out` prefers a data set's evaluation split.
        """
        reader = SourceReader(self.columns, running_text=self.causal, encoding=self.encoding, use=self.use)
        min_tokens = 2 if self.causal else 1  # one token alone predicts nothing
        for item in reader.read(data, held_out):
            for sample in self._build_samples(item):
                self._check_vocabulary(sample)
                if len(sample.ids) >= min_tokens:
                    yield sample

    def _build_samples(self, item: Item) -> Iterable[TokenSample]:
        if isinstance(item, RunningText):
            return self._cut_windows(item)
        if isinstance(item, TokenRecord):
            return [self._strip_padding(item)]
        if self.use is SamplePurpose.EMBEDDING and len(item.texts) > 1:
            return [self._encode_record(replace(item, texts=(text,))) for text in item.texts]
        return [self._encode_record(item)]

    def _encode_record(self, record: Record) -> TokenSample:
        is_pair = len(record.texts) > 1
        if self.use is SamplePurpose.WRITING and is_pair:
            target, _ = self._encode(record.texts[-1])
            ids, segments = self._encode("\n".join(record.texts[:-1]))
            return replace(self._build_sample(ids, segments, record), target=np.array(target, np.int64))
        ids, segments = self._tokenize(record)
        sample = self._build_sample(ids, segments, record)
        if self.use is SamplePurpose.RANKING and is_pair:
            return replace(sample, query=record.texts[0])
        if self.use is SamplePurpose.EXTRACTION and not is_pair:
            return replace(sample, lacks_prompt=True)
        if record.annotation:
            offsets = self._require_tokenizer().places(*self._truncate(*record.texts), self.length)
            return replace(sample, label=align_to_tokens(record.annotation, offsets))
        return sample

    def _check_vocabulary(self, sample: TokenSample) -> None:
        ids = sample.ids if sample.target is None else np.concatenate([sample.ids, sample.target])
        if np.any((ids < 0) | (ids >= self.vocabulary)):
            raise QuantizationError(
                f"{sample.where}: a token id lies outside the model's vocabulary of {self.vocabulary}. "
                "Use the model's own tokenizer."
            )

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise QuantizationError(
                "The data is text, and the model came without a tokenizer. "
                "Save one into its folder, pass tokenizer=, or give token ids."
            )
        return self.tokenizer

    def _tokenize(self, record: Record) -> tuple[list[int], list[int]]:
        messages = list(record.messages)
        if self.causal and len(record.texts) > 1:
            messages = _to_messages(record.texts)
        if not messages:
            return self._encode(record.texts[0], pair=" ".join(record.texts[1:]))
        tokenizer = self._require_tokenizer()
        if tokenizer.has_chat_template:
            return self._encode(tokenizer.render_chat(messages), special=False)  # the template has them
        return self._encode("\n".join(message["content"] for message in messages))

    def _encode(self, text: str, pair: str = "", special: bool = True) -> tuple[list[int], list[int]]:
        return self._require_tokenizer().encode(*self._truncate(text, pair), special, self.length)

    def _truncate(self, text: str, pair: str = "") -> tuple[str, str | None]:
        """Returns the texts without the characters that cannot fit into a sample, to save tokenizing them."""
        end = self.length * _MAX_CHARACTERS_PER_TOKEN
        return text[:end], pair[:end] or None

    def _strip_padding(self, record: TokenRecord) -> TokenSample:
        span = slice(None)
        if record.may_be_padded and self.pad_id is not None:
            real = np.flatnonzero(record.ids != self.pad_id)
            span = slice(real[0], real[-1] + 1) if real.size else slice(0)
        segments = [] if record.segments is None else list(record.segments[span])
        return self._build_sample(list(record.ids[span]), segments, record)

    def _build_sample(self, ids: list[int], segments: list[int], record: Record | TokenRecord) -> TokenSample:
        if not segments or not self.takes_segments:
            segments = [0] * len(ids)
        return TokenSample(
            np.array(ids[: self.length], np.int64),
            np.array(segments[: self.length], np.int64),
            record.label,
            record.where,
            TextSpan(_hash_record(record), 0, len(ids)),
        )

    def _cut_windows(self, text: RunningText) -> Iterator[TokenSample]:
        """Yields consecutive windows of the text, each after the model's start token if it has one."""
        tokenizer = self._require_tokenizer()

        def encode(part: str) -> list[int]:
            ids, _ = tokenizer.encode(part, special=False)
            return ids

        with_special_tokens, _ = tokenizer.encode("a")
        start_token = with_special_tokens[:1]
        if start_token == encode("a")[:1]:
            start_token = []
        size = max(1, self.length - len(start_token))
        first_chunk = next(text.chunks, "")
        source = _hash_text(first_chunk[:_IDENTIFYING_CHARACTERS])
        chunks = itertools.chain([first_chunk], text.chunks)
        for number, window in enumerate(split_windows(chunks, encode, size)):
            ids = np.array(start_token + window, np.int64)
            span = TextSpan(source, number * size, number * size + len(window))
            yield TokenSample(ids, np.zeros_like(ids), where="the text", span=span)


def _hash_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


def _hash_record(record: Record | TokenRecord) -> str:
    if isinstance(record, TokenRecord):
        return xxhash.xxh3_128_hexdigest(record.ids.astype(np.int64).tobytes())
    return _hash_text(repr((record.texts, record.messages)))


def _to_messages(turns: Sequence[str]) -> list[Message]:
    return [{"role": _ALTERNATING_ROLES[index % 2], "content": text} for index, text in enumerate(turns)]
