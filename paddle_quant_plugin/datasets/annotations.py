"""Labels that point into a text: the spans of UIE's data, and a tag for each word."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pydantic

from ..errors import QuantizationError

# The numbers are the columns of a table without a header.
_WORD_COLUMNS = ("tokens", "words", "text", "text_a", "1")
_TAG_COLUMNS = ("ner_tags", "tags", "labels", "label", "2")
_SEPARATOR = "\x02"  # between the words, and between the tags, of PaddleNLP's tagging data


class CharacterSpan(NamedTuple):
    """From `start` up to `end`, in the first or the second `text` of a pair."""

    text: int
    start: int
    end: int


class MarkedText(NamedTuple):
    """A record's spans. If they are its words, each has one of the `tags`."""

    spans: tuple[CharacterSpan, ...]
    tags: tuple[object, ...] | None = None


class MarkedTokens(NamedTuple):
    """The same, as the first and the last token of each span. Those that were `cut_off` are only counted."""

    spans: tuple[tuple[int, int], ...]
    tags: tuple[object, ...] | None = None
    cut_off: int = 0


def extraction_marks(where: str, fields: Mapping[str, object]) -> MarkedText | None:
    """The `result_list` of UIE's data, for its prompt and its content as they are once cleaned."""
    prompt = fields.get("prompt")
    content = fields.get("content")
    results = fields.get("result_list")
    if not (isinstance(prompt, str) and isinstance(content, str) and isinstance(results, list)):
        return None
    return MarkedText(tuple(_span_of(where, result, prompt, content) for result in results))


class _Result(pydantic.BaseModel):
    start: int
    end: int


def _span_of(where: str, result: object, prompt: str, content: str) -> CharacterSpan:
    with contextlib.suppress(pydantic.ValidationError):
        span = _Result.model_validate(result)
        if 0 <= span.start < span.end <= len(content):
            return _cleaned_span(1, content, span.start, span.end)
        separator = len(prompt) + 1  # a class is marked in the prompt, counted back from there
        if -separator <= span.start < span.end < 0:
            return _cleaned_span(0, prompt, span.start + separator, span.end + separator)
    raise QuantizationError(f"{where}: {str(result)[:60]} of its result_list has no `start` and `end` in the content.")


def _cleaned_span(number: int, text: str, start: int, end: int) -> CharacterSpan:
    def moved(place: int) -> int:
        return len(text[:place].replace("\r\n", "\n").lstrip())

    return CharacterSpan(number, moved(start), moved(end))


def tagged_words(where: str, fields: Mapping[str, object]) -> tuple[str, MarkedText | None] | None:
    """The text of a row that is split into words, and their tags if it has any. None for any other row."""
    words = next(filter(None, (_split(fields.get(name)) for name in _WORD_COLUMNS)), None)
    if not words or not all(isinstance(word, str) for word in words):
        return None
    tags = next((fields[name] for name in _TAG_COLUMNS if fields.get(name) is not None), None)
    tags = _split(tags)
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
    return text, MarkedText(tuple(spans), tuple(kept_tags))


def _split(value: object) -> Sequence[object] | None:
    if isinstance(value, str):
        return value.split(_SEPARATOR) if _SEPARATOR in value else None
    return value if isinstance(value, list) else None


def on_tokens(marks: MarkedText, places: Iterable[CharacterSpan | None]) -> MarkedTokens:
    """`places` has the characters of each token, or None for a special one."""
    token_at: dict[tuple[int, int], int] = {}
    for token, place in enumerate(places):
        if place:
            for character in range(place.start, place.end):
                token_at.setdefault((place.text, character), token)

    def tokens_of(span: CharacterSpan) -> Iterator[int]:
        characters = ((span.text, character) for character in range(span.start, span.end))
        return (token_at[character] for character in characters if character in token_at)

    found = [(place, list(tokens_of(span))) for place, span in enumerate(marks.spans)]
    spans = tuple((tokens[0], tokens[-1]) for _, tokens in found if tokens)
    tags = marks.tags and tuple(marks.tags[place] for place, tokens in found if tokens)
    return MarkedTokens(spans, tags, cut_off=len(marks.spans) - len(spans))
