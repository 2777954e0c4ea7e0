"""Parses labels that point into a text, which are UIE's spans and a tagger's tags, and aligns them to tokens."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pydantic

from ..errors import QuantizationError

# The numbers are the columns of a table without a header.
_WORD_COLUMNS = ("tokens", "words", "text", "text_a", "1")
_TAG_COLUMNS = ("ner_tags", "tags", "labels", "label", "2")
_SEPARATOR = "\x02"  # between the words, and between the tags, of PaddleNLP's tagging data


class CharacterSpan(NamedTuple):
    """A span covers the characters from `start` up to `end`. `text` is 0 for a pair's first text, 1 for its second."""

    text: int
    start: int
    end: int


class Annotation(NamedTuple):
    """An annotation holds a record's labelled spans. If the spans are words, each has one of the `tags`."""

    spans: tuple[CharacterSpan, ...]
    tags: tuple[object, ...] | None = None


class TokenAnnotation(NamedTuple):
    """This is an annotation as the first and last token of each span. `cut_off` counts spans lost to truncation."""

    spans: tuple[tuple[int, int], ...]
    tags: tuple[object, ...] | None = None
    cut_off: int = 0


def parse_uie_spans(where: str, fields: Mapping[str, object]) -> Annotation | None:
    """Returns the spans of a UIE row's `result_list`, or None if the row has another layout."""
    prompt = fields.get("prompt")
    content = fields.get("content")
    results = fields.get("result_list")
    if not (isinstance(prompt, str) and isinstance(content, str) and isinstance(results, list)):
        return None
    return Annotation(tuple(_parse_span(where, result, prompt, content) for result in results))


class _UieResult(pydantic.BaseModel):
    start: int
    end: int


def _parse_span(where: str, result: object, prompt: str, content: str) -> CharacterSpan:
    with contextlib.suppress(pydantic.ValidationError):
        span = _UieResult.model_validate(result)
        if 0 <= span.start < span.end <= len(content):
            return _shift_span(1, content, span.start, span.end)
        separator = len(prompt) + 1  # a class is marked in the prompt, counted back from there
        if -separator <= span.start < span.end < 0:
            return _shift_span(0, prompt, span.start + separator, span.end + separator)
    raise QuantizationError(f"{where}: {str(result)[:60]} of its result_list has no `start` and `end` in the content.")


def _shift_span(number: int, text: str, start: int, end: int) -> CharacterSpan:
    """Returns where a span lies once its text has lost its leading whitespace and its carriage returns."""
    offsets = [len(text[:offset].replace("\r\n", "\n").lstrip()) for offset in (start, end)]
    return CharacterSpan(number, *offsets)


def parse_tagged_words(where: str, fields: Mapping[str, object]) -> tuple[str, Annotation | None] | None:
    """Returns the joined words of a row and their tags, if it has any. Returns None if it is not split into words."""
    words = next(filter(None, (_split_items(fields.get(name)) for name in _WORD_COLUMNS)), None)
    if not words or not all(isinstance(word, str) for word in words):
        return None
    tag_values = (fields[name] for name in _TAG_COLUMNS if fields.get(name) is not None)
    tags = _split_items(next(tag_values, None))
    if tags is not None and len(tags) != len(words):
        raise QuantizationError(f"{where}: {len(words)} words have {len(tags)} tags. Give one tag for each word.")

    stripped = [str(word).strip() for word in words]
    text = " ".join(filter(None, stripped))
    if tags is None:
        return text, None
    spans = []
    kept_tags = []
    start = 0
    for word, tag in zip(stripped, tags, strict=True):
        if word:
            spans.append(CharacterSpan(0, start, start + len(word)))
            kept_tags.append(tag)
            start += len(word) + 1
    return text, Annotation(tuple(spans), tuple(kept_tags))


def _split_items(value: object) -> Sequence[object] | None:
    if isinstance(value, str):
        return value.split(_SEPARATOR) if _SEPARATOR in value else None
    return value if isinstance(value, list) else None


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
