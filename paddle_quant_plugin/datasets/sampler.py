"""Turns users' data into the token samples of one model: it chooses a reader, and tokenizes the rows that it reads."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import xxhash

from ..errors import QuantizationError
from . import json_files, sources, tables
from .files import TextFile, get_format
from .records import Columns, Record, Row, expand_row, parse_record
from .samples import LabelledPassage, SamplePurpose, TextEncoder, TokenRange, TokenSample, align_to_tokens

_MAX_CHARACTERS_PER_TOKEN = 64
_IDENTIFYING_CHARACTERS = 4096  # two texts count as the same if this many first characters are equal
_CHUNK_CHARACTERS = 1 << 14  # tokenized at a time; a tokenizer needs over 100 bytes of memory per character
_UNSETTLED_TOKENS = 64  # later text may change this many tokens at the end of a partly read text
_MIN_TAIL_CHARACTERS = 1 << 10

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Sampler:
    """A reader of data that tokenizes it for one model.

    Attributes:
        tokenizer: The model's tokenizer, which may be None if the data is token ids.
        causal: Whether the model is a causal language model. If so, plain text is cut into windows of tokens, and a
            pair of texts becomes a chat. If not, each line is a sample.
        vocab_size: The size of the model's vocabulary.
        max_length: The number of tokens to which a sample is truncated.
        pad_id: The token that is stripped from the ends of token ids that have no attention mask.
        columns: The columns that the user chose.
        has_token_types: Whether the model has token type ids. If not, they are all 0.
        encoding: The encoding of text files. If it is None, it is detected for each file.
        purpose: The model's task, if that changes how a row is read.
    """

    tokenizer: TextEncoder | None
    causal: bool
    vocab_size: int
    max_length: int
    pad_id: int | None = None
    columns: Columns = field(default_factory=Columns)
    has_token_types: bool = True
    encoding: str | None = None
    purpose: SamplePurpose | None = None

    def read(self, data: object, held_out: bool = False) -> Generator[TokenSample, None, None]:
        """Yields the samples of a path, a hub data set or an iterable, in order and lazily.

        If `held_out` is set, a hub data set's evaluation split is preferred.
        """
        if not isinstance(data, str | os.PathLike):
            samples = self._encode_rows(sources.read_iterable(data))
        elif sources.is_hub_dataset(os.fspath(data)):
            samples = self._encode_rows(sources.read_hub_dataset(os.fspath(data), held_out))
        else:
            samples = itertools.chain.from_iterable(map(self._read_file, sources.list_data_files(os.fspath(data))))
        min_tokens = 2 if self.causal else 1  # one token alone predicts nothing
        for sample in samples:
            self._check_vocabulary(sample)
            if len(sample.ids) >= min_tokens:
                yield sample

    def _read_file(self, path: Path) -> Iterator[TokenSample]:
        """Returns a file's samples. Its suffix chooses the reader, and for a plain text file its content does."""
        format = get_format(path)
        if format == ".parquet":
            return self._encode_rows(tables.read_parquet(path))
        file = TextFile(path, self.encoding)
        is_table = format in sources.TABLE_FORMATS
        if format in sources.JSON_FORMATS or (not is_table and json_files.looks_like_json(file)):
            return self._encode_rows(json_files.read_json_rows(file, self.columns))
        if self.purpose is SamplePurpose.TAGGING and tables.looks_like_conll(file):
            return self._encode_rows(tables.read_conll(file))
        if is_table or (not self.causal and tables.looks_like_tsv(file)):
            return self._encode_rows(tables.read_table(file, self.columns))
        if self.causal:
            return self._cut_windows(chunk.text for chunk in file.read_chunks())
        return self._encode_rows(Row(file.locate(line.number), line.text) for line in file.read_lines())

    def _encode_rows(self, rows: Iterable[Row]) -> Iterator[TokenSample]:
        """Yields the samples of rows, which hold either text to tokenize or ready token ids."""
        with_passages = self.purpose in (SamplePurpose.RANKING, SamplePurpose.EMBEDDING) and not self.columns.texts
        for nested_row in rows:
            for row in expand_row(nested_row, with_passages):
                if isinstance(row.value, Mapping) and "input_ids" in row.value and not self.columns.texts:
                    for sample in sources.split_token_batch(row.where, row.value, self.pad_id):
                        yield self._fit_to_model(sample, sample.ids.astype(np.int64).tobytes())
                elif record := parse_record(row, self.columns, self.purpose):
                    yield from map(self._encode_record, self._split_record(record))

    def _split_record(self, record: Record) -> list[Record]:
        """Returns a record for each text of a pair if the model embeds single texts, and else the record itself."""
        if self.purpose is SamplePurpose.EMBEDDING and len(record.texts) > 1:
            return [replace(record, texts=(text,)) for text in record.texts]
        return [record]

    def _encode_record(self, record: Record) -> TokenSample:
        """Tokenizes a record, and adds what the model's task needs: a decoder's target, a query or labelled spans."""
        is_pair = len(record.texts) > 1
        has_target = self.purpose is SamplePurpose.TEXT_TO_TEXT and is_pair
        ids, type_ids = self._encode("\n".join(record.texts[:-1])) if has_target else self._tokenize(record)
        sample = TokenSample(np.array(ids), np.array(type_ids or [0] * len(ids)), record.label, record.where)
        sample = self._fit_to_model(sample, repr((record.texts, record.messages)).encode())
        if has_target:
            target, _ = self._encode(record.texts[-1])
            return replace(sample, target=np.array(target, np.int64))
        if self.purpose is SamplePurpose.RANKING and is_pair:
            return replace(sample, query=record.texts[0])
        if self.purpose is SamplePurpose.EXTRACTION and not is_pair:
            return replace(sample, lacks_prompt=True)
        if not (record.annotation or record.answers):
            return sample
        offsets = self._require_tokenizer().get_offsets(*self._truncate(*record.texts), self.max_length)
        if record.annotation:
            return replace(sample, label=align_to_tokens(record.annotation, offsets))
        return replace(sample, label=LabelledPassage(record.texts[1], offsets, record.answers))

    def _fit_to_model(self, sample: TokenSample, content: bytes) -> TokenSample:
        """Truncates a sample, and zeroes its token type ids if the model has none.

        `content` is the untruncated record, whose hash identifies where the sample was cut from.
        """
        ids = sample.ids[: self.max_length].astype(np.int64)
        type_ids = (
            sample.token_type_ids[: self.max_length].astype(np.int64) if self.has_token_types else np.zeros_like(ids)
        )
        span = TokenRange(xxhash.xxh3_128_hexdigest(content), 0, len(sample.ids))
        return TokenSample(ids, type_ids, sample.label, sample.where, span)

    def _check_vocabulary(self, sample: TokenSample) -> None:
        ids = sample.ids if sample.target is None else np.concatenate([sample.ids, sample.target])
        if np.any((ids < 0) | (ids >= self.vocab_size)):
            raise QuantizationError(
                f"{sample.where}: a token id lies outside the model's vocabulary of {self.vocab_size}. "
                "Use the model's own tokenizer."
            )

    def _require_tokenizer(self) -> TextEncoder:
        if self.tokenizer is None:
            raise QuantizationError(
                "The data is text, and the model came without a tokenizer. "
                "Save one into its folder, pass tokenizer=, or give token ids."
            )
        return self.tokenizer

    def _tokenize(self, record: Record) -> tuple[list[int], list[int]]:
        """Returns the token ids and the token type ids of a text, a pair or a chat."""
        messages = list(record.messages)
        if self.causal and len(record.texts) > 1:
            turns = zip(itertools.cycle(("user", "assistant")), record.texts, strict=False)
            messages = [{"role": role, "content": text} for role, text in turns]
        if not messages:
            return self._encode(record.texts[0], pair=" ".join(record.texts[1:]))
        tokenizer = self._require_tokenizer()
        if tokenizer.has_chat_template:
            return self._encode(tokenizer.render_chat(messages), special=False)  # the template adds the special tokens
        return self._encode("\n".join(message["content"] for message in messages))

    def _encode(self, text: str, pair: str = "", special: bool = True) -> tuple[list[int], list[int]]:
        return self._require_tokenizer().encode(*self._truncate(text, pair), special, self.max_length)

    def _truncate(self, text: str, pair: str = "") -> tuple[str, str | None]:
        """Returns the texts without the characters that cannot fit into a sample, to save tokenizing them."""
        end = self.max_length * _MAX_CHARACTERS_PER_TOKEN
        return text[:end], pair[:end] or None

    def _cut_windows(self, pieces: Iterator[str]) -> Iterator[TokenSample]:
        """Cuts the joined pieces of a text into consecutive samples, each after the model's start token, if any."""
        tokenizer = self._require_tokenizer()

        def encode(text: str) -> list[int]:
            ids, _ = tokenizer.encode(text, special=False)
            return ids

        with_special_tokens, _ = tokenizer.encode("a")
        start_token = [] if with_special_tokens[:1] == encode("a")[:1] else with_special_tokens[:1]
        size = max(1, self.max_length - len(start_token))
        opening = ""
        for piece in pieces:
            opening += piece
            if len(opening) >= _IDENTIFYING_CHARACTERS:
                break
        source = xxhash.xxh3_128_hexdigest(opening[:_IDENTIFYING_CHARACTERS].encode(errors="surrogatepass"))
        for index, window in enumerate(split_windows(itertools.chain([opening], pieces), encode, size)):
            ids = np.array(start_token + window, np.int64)
            span = TokenRange(source, index * size, index * size + len(window))
            yield TokenSample(ids, np.zeros_like(ids), where="the text", span=span)


def split_windows(pieces: Iterable[str], encode: Encode, size: int) -> Iterator[list[int]]:
    """Yields the tokens of the joined `pieces`, `size` at a time. The last window may be short.

    It needs bounded memory, yet gives the same tokens as encoding the whole text at once. Whitespace at the very end is
    dropped.
    """
    pending: list[int] = []
    for ids in _encode_incrementally(pieces, lambda text: encode(text.rstrip())):
        pending += ids
        end = len(pending) - len(pending) % size
        for start in range(0, end, size):
            yield pending[start : start + size]
        del pending[:end]
    if pending:
        yield pending


def _split_chunks(pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_CHARACTERS):
            yield piece[start : start + _CHUNK_CHARACTERS]


def _encode_incrementally(pieces: Iterable[str], encode: Encode) -> Iterator[list[int]]:
    """Tokenizes a long text a part at a time, and yields lists of tokens that no later text can change.

    After each list, only the text's tail is kept, as context for the next part.
    """
    text = ""
    yielded = 0  # how many tokens of `text` have been yielded
    due_length = _CHUNK_CHARACTERS
    for chunk in _split_chunks(pieces):
        text += chunk
        if len(text) < due_length:
            continue
        ids = encode(text)
        settled = max(yielded, len(ids) - _UNSETTLED_TOKENS)
        yield ids[yielded:settled]

        text, tail_count = _find_tail(text, ids, encode)
        yielded = tail_count - (len(ids) - settled)
        due_length = len(text) + max(_CHUNK_CHARACTERS, len(text))  # doubles if no short tail was found
    yield encode(text)[yielded:]


def _find_tail(text: str, ids: list[int], encode: Encode) -> tuple[str, int]:
    """Returns a short tail of the text that ends in the same tokens as the whole, and its number of tokens."""
    overlap = 2 * _UNSETTLED_TOKENS
    length = _MIN_TAIL_CHARACTERS
    while length < len(text):
        tail_ids = encode(text[-length:])
        if len(tail_ids) > overlap and tail_ids[-overlap:] == ids[-overlap:]:
            return text[-length:], len(tail_ids)
        length *= 2
    return text, len(ids)
