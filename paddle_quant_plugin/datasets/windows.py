"""Cuts running text into windows of tokens, as it would tokenize whole, while holding only a little of it."""

from collections.abc import Callable, Iterable, Iterator

Encode = Callable[[str], list[int]]
_CHUNK = 1 << 14  # characters; a tokenizer needs over 100 bytes for each
_MARGIN = 64  # tokens at the end of a partly read text, which the text that follows may change


def windows(pieces: Iterable[str], encode: Encode, size: int) -> Iterator[list[int]]:
    """Whitespace at the very end counts for nothing. The last window may be short."""
    pending: list[int] = []
    for ids in _settled_ids(pieces, lambda text: encode(text.rstrip())):
        pending += ids
        whole = len(pending) - len(pending) % size
        yield from (pending[at : at + size] for at in range(0, whole, size))
        del pending[:whole]
    if pending:
        yield pending


def _settled_ids(pieces: Iterable[str], encode: Encode) -> Iterator[list[int]]:
    text, done, due = "", 0, _CHUNK
    for part in (piece[at : at + _CHUNK] for piece in pieces for at in range(0, len(piece), _CHUNK)):
        text += part
        if len(text) >= due:
            ids = encode(text)
            settled = max(done, len(ids) - _MARGIN)
            yield ids[done:settled]
            text, count = _tail(text, ids, encode)
            done, due = count - (len(ids) - settled), len(text) + max(_CHUNK, len(text))
    yield encode(text)[done:]


def _tail(text: str, ids: list[int], encode: Encode) -> tuple[str, int]:
    """A short end of the text that ends in the same tokens as all of it, and how many tokens it has."""
    length, overlap = 1 << 10, 2 * _MARGIN
    while length < len(text):
        own = encode(text[-length:])
        if len(own) > overlap and own[-overlap:] == ids[-overlap:]:
            return text[-length:], len(own)
        length *= 2
    return text, len(ids)
