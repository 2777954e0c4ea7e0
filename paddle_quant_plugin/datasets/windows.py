"""Tokenizes a long text in bounded memory, with the same result as tokenizing it whole, and cuts it into windows."""

from collections.abc import Callable, Iterable, Iterator

Encode = Callable[[str], list[int]]

_CHUNK_CHARACTERS = 1 << 14  # a tokenizer needs over 100 bytes for each
_UNSETTLED_TOKENS = 64  # later text may change this many tokens at the end of a partly read text
_MIN_TAIL_CHARACTERS = 1 << 10


def split_windows(pieces: Iterable[str], encode: Encode, size: int) -> Iterator[list[int]]:
    """Yields the tokens of the joined `pieces`, `size` at a time. The last window may be short.

    Whitespace at the very end is dropped.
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
    """Yields runs of tokens that no later text can change. After each, only the text's tail is kept, as context."""
    text = ""
    yielded = 0  # counts the tokens of `text`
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
        due_length = len(text) + max(_CHUNK_CHARACTERS, len(text))  # doubles where no short tail exists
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
