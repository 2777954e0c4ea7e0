"""Finds the text, the pair of texts or the chat in a row of data, and the row's label.

A label is a class, a tag for each word, or the spans of UIE, which is PaddleNLP's information extraction model.
"""

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pydantic

from ..errors import QuantizationError
from .samples import Annotation, CharacterSpan, Message, SamplePurpose

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
# These pairs come in order of preference.
_PAIR_COLUMNS = (
    ("src", "tgt"),
    ("sentence1", "sentence2"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("query", "title"),
    ("query", "passage"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("input", "output"),
    ("prompt", "content"),  # PaddleNLP's UIE
)
_TEXT_COLUMNS = (
    "text",
    "sentence",
    "content",
    "document",
    "review",
    "body",
    "prompt",
    "query",
    "text_a",
    "src",
    "文本",
    "内容",
    "句子",
)
_LABEL_COLUMNS = ("label", "labels", "target", "class", "sentiment", "标签", "类别")
_PASSAGE_COLUMNS = ("pos", "neg", "positive", "negative", "pos_passage", "neg_passage", "passages")
# The columns of sequence tagging data. "1" and "2" are the names that columns get in a table without a header.
_WORD_COLUMNS = ("tokens", "words", "text", "text_a", "1")
_TAG_COLUMNS = ("ner_tags", "tags", "labels", "label", "2")
_KNOWN_COLUMNS = set(CHAT_COLUMNS).union(_TEXT_COLUMNS, _LABEL_COLUMNS, *_PAIR_COLUMNS)
_IDENTIFIER_COLUMN = re.compile(r"(.*_)?(id|idx|index|uid|guid|qid|url|date)")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_WORD_SEPARATOR = "\x02"  # between the words, and between the tags, of PaddleNLP's tagging data
_MAX_LIST_ROW_LENGTH = 3  # two texts and a label


class Row(NamedTuple):
    """One value of the data, as its source gave it. `where` locates it for error messages."""

    where: str
    value: object


@dataclass(frozen=True)
class Record:
    """The content of a row: either `messages`, or `texts`, which are one text, a pair or a dialogue's turns.

    `where` locates the row for error messages. `annotation` holds labels that mark spans of the texts, and
    `answers` the right answers to a question.
    """

    where: str
    texts: tuple[str, ...] = ()
    messages: tuple[Message, ...] = ()
    label: object = None
    annotation: Annotation | None = None
    answers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Columns:
    """The columns that the user chose: one or two columns of text, and a column of labels."""

    texts: tuple[str, ...] = ()
    label: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.texts, self.label) if self.label else self.texts


def normalize_name(name: object) -> str:
    """Returns the spelling in which column names are compared: " Text-A" becomes "text_a"."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def is_known_column(name: str, columns: Columns) -> bool:
    """Returns whether a column name is a usual name, such as "text", or was chosen by the user.

    A column that the user chose by its number does not count.
    """
    if normalize_name(name) in _KNOWN_COLUMNS:
        return True
    return not name.isdecimal() and normalize_name(name) in map(normalize_name, columns.names)


def is_number(text: str) -> bool:
    """Returns whether a text is a number. It may have a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(text) is not None


def expand_row(row: Row, with_passages: bool) -> Iterator[Row]:
    """Yields a row for each question in SQuAD's layout, which DuReader and CMRC share, and any other row unchanged.

    If `with_passages` is set, a query with several passages also yields a row for each passage.
    """
    match row.value:
        case {"paragraphs": [{"context": _}, *_] as paragraphs}:
            for paragraph in paragraphs:
                yield from expand_row(Row(row.where, paragraph), with_passages=False)
        case {"context": context, "qas": [*questions]} if all(isinstance(each, dict) for each in questions):
            for question in questions:
                yield Row(row.where, question | {"context": context})
        case {"query": query, **others} if with_passages and others.keys() & _PASSAGE_COLUMNS:
            for name in _PASSAGE_COLUMNS:
                value = others.get(name) or []
                for passage in value if isinstance(value, list) else [value]:
                    yield Row(row.where, {"query": query, "passage": passage})
        case _:
            yield row


def parse_record(row: Row, columns: Columns, purpose: SamplePurpose | None) -> Record | None:
    """Returns the texts or the chat of a row with its label, or None if the row is blank."""
    where, value = row
    if value is None or isinstance(value, str):
        return _build_record(where, [value], label=None)
    if isinstance(value, Mapping):
        if purpose is SamplePurpose.TAGGING:
            return _parse_tagged_fields(where, _normalize_names(value), columns)
        if purpose is SamplePurpose.ANSWERING:
            return _parse_question_fields(where, _normalize_names(value), columns)
        parse_fields = _parse_uie_fields if purpose is SamplePurpose.EXTRACTION else _parse_text_fields
        return parse_fields(where, _normalize_names(value), columns)
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], Mapping):
            return Record(where, messages=_parse_messages(where, value))
        if isinstance(value[0], str) and len(value) <= _MAX_LIST_ROW_LENGTH:
            if isinstance(value[-1], str):
                return _build_record(where, value, label=None)
            return _build_record(where, value[:-1], label=value[-1])
    raise QuantizationError(
        f"{where}: expected text, an object with text, or chat messages, and found {str(value)[:40]!r}."
    )


def _normalize_names(fields: Mapping[object, object]) -> dict[str, object]:
    return {normalize_name(name): value for name, value in fields.items()}


def _parse_text_fields(where: str, fields: dict[str, object], columns: Columns) -> Record | None:
    """Returns the record in a row's chosen or usual columns, or None if the row is blank."""
    if all(value is None or (isinstance(value, str) and not value.strip()) for value in fields.values()):
        return None
    for name in columns.names:
        if normalize_name(name) not in fields:
            raise QuantizationError(f"{where}: there is no column {name!r}. The columns are: {', '.join(fields)}.")

    label_columns = [normalize_name(columns.label)] if columns.label else _LABEL_COLUMNS
    label_column = next((name for name in label_columns if name in fields), None)
    label = fields[label_column] if label_column else None
    text_columns = [normalize_name(name) for name in columns.texts] or _choose_text_columns(where, fields, label_column)
    values = [fields[name] for name in text_columns]

    match values:
        case [list([Mapping(), *_]) as turns, *_]:
            return Record(where, messages=_parse_messages(where, turns), label=label)
        case [list() as questions, list() as answers]:  # PaddleNLP's src and tgt, over several turns
            values = list(itertools.chain.from_iterable(zip(questions, answers, strict=False)))
        case [instruction, *_] if text_columns[0] == "instruction" and fields.get("input"):  # Alpaca's layout
            values[0] = f"{instruction}\n{fields['input']}"
    return _build_record(where, values, label)


def _choose_text_columns(where: str, fields: dict[str, object], label_column: str | None) -> list[str]:
    """Returns the names of the columns that hold a row's text.

    It prefers a chat column, then a usual pair of columns, then a column with a usual name, and last the only column
    that holds text.
    """
    for name in CHAT_COLUMNS:
        if isinstance(fields.get(name), list):
            return [name]
    pair = next((pair for pair in _PAIR_COLUMNS if fields.keys() >= set(pair)), None)
    if pair and ("text" in pair or "text" not in fields):
        return list(pair)
    if "text" in fields:
        return ["text"]

    candidates = [name for name in _TEXT_COLUMNS if name in fields]
    if not candidates:
        candidates = [name for name, value in fields.items() if name != label_column and _may_be_text(name, value)]
    if not candidates:
        raise QuantizationError(f"{where}: no column holds text: {', '.join(fields)}. Choose one with --text-column.")
    if len(candidates) > 1:
        raise QuantizationError(
            f"{where}: several columns could hold the text: {', '.join(candidates)}. Choose one with --text-column."
        )
    if candidates[0] not in _TEXT_COLUMNS:
        _require_no_longer_text(where, fields, candidates[0])
    return candidates


def _require_no_longer_text(where: str, fields: dict[str, object], column: str) -> None:
    """Refuses a record whose longest text is nested, since its only text column may be a mere title."""
    for name, value in fields.items():
        if isinstance(value, Mapping | list) and _measure_longest_text(value) > _measure_longest_text(fields[column]):
            raise QuantizationError(
                f"{where}: the longest text lies nested in {name}, and nested text is not read. Save a flat record "
                f"for each text, or choose {column} with --text-column."
            )


def _measure_longest_text(value: object) -> int:
    longest = 0
    pending = [value]  # JSON can nest too deeply for recursion
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping | list):
            pending.extend(value.values() if isinstance(value, Mapping) else value)
        elif isinstance(value, str):
            longest = max(longest, len(value))
    return longest


def _may_be_text(name: str, value: object) -> bool:
    """Returns whether a column with an unknown name could hold the text. Ids and numbers are ruled out."""
    if not name or _IDENTIFIER_COLUMN.fullmatch(name):  # pandas leaves its index column unnamed
        return False
    return isinstance(value, str) and not is_number(value)


def _parse_messages(where: str, turns: Sequence[object]) -> tuple[Message, ...]:
    """Returns a chat's messages, from OpenAI's `role` and `content` or from ShareGPT's `from` and `value`."""
    turn_fields = [_normalize_names(turn) if isinstance(turn, Mapping) else {} for turn in turns]
    # A tool call may lack `content`. If every turn does, the text is under an unknown name.
    has_content = any("content" in fields or "value" in fields for fields in turn_fields)
    messages = []
    for fields in turn_fields:
        role = fields.get("role", fields.get("from"))
        content = fields.get("content", fields.get("value")) or ""
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content if isinstance(part, Mapping))
        if not (has_content and isinstance(role, str) and isinstance(content, str)):
            raise QuantizationError(f"{where}: a chat message needs a `role` and a text `content`.")
        role = role.strip().lower()
        messages.append({"role": _ROLES.get(role, role), "content": _clean_text(where, content)})
    return tuple(messages)


def _clean_text(where: str, value: object) -> str:
    """Returns a cell as stripped, valid Unicode with "\\n" as its line ending, and refuses a nested value."""
    if value is None:
        return ""
    if isinstance(value, Mapping | list | bytes):
        raise QuantizationError(
            f"{where}: expected text, and found a {type(value).__name__}. Choose another column with --text-column."
        )
    text = str(value).encode("utf-8", "replace").decode()  # JSON can spell half of a surrogate pair
    return text.replace("\r\n", "\n").strip()


def _build_record(where: str, values: Sequence[object], label: object) -> Record | None:
    """Returns a record of the values that are not blank, or None if all are blank."""
    cleaned = [_clean_text(where, value) for value in values]
    texts = tuple(text for text in cleaned if text)
    return Record(where, texts, label=label) if texts else None


def _parse_question_fields(where: str, fields: dict[str, object], columns: Columns) -> Record | None:
    """Returns the record of a question and its passage, with any answers. A question that has none gets ""."""
    record = _parse_text_fields(where, fields, columns)
    if record is None or len(record.texts) != 2:
        return record
    given = record.label if columns.label else fields.get("answers", fields.get("answer"))
    answers = ("",) if fields.get("is_impossible") is True else tuple(filter(None, _list_answers(where, given)))
    return Record(where, record.texts, answers=answers)


def _list_answers(where: str, given: object) -> list[str]:
    """Returns the texts of SQuAD's `answers`, in its own layout or in Hugging Face's, or of plain strings."""
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            given = ast.literal_eval(given.strip())  # as pandas writes them into a CSV file
    given = given.get("text", given) if isinstance(given, Mapping) else given
    entries = given if isinstance(given, list) else [given]
    texts = [each.get("text", each) if isinstance(each, Mapping) else each for each in entries]
    if any(isinstance(text, Mapping | list) for text in texts):
        raise QuantizationError(f"{where}: {str(given)[:60]} holds no answer's `text`. Give answers as SQuAD does.")
    return [_clean_text(where, text) for text in texts]


def _parse_uie_fields(where: str, fields: dict[str, object], columns: Columns) -> Record | None:
    """Returns a row's record, with the spans of its `result_list` if it has the layout of PaddleNLP's UIE."""
    record = _parse_text_fields(where, fields, columns)
    match fields:
        case {"prompt": str(prompt), "content": str(content), "result_list": list(results)} if record:
            spans = tuple(_parse_uie_span(where, result, prompt, content) for result in results)
            texts = (_clean_text(where, prompt), _clean_text(where, content))
            return Record(where, texts, annotation=Annotation(spans)) if all(texts) else None
    return record


class _UieResult(pydantic.BaseModel):
    """One entry of a UIE row's `result_list`: the character offsets of a labelled span."""

    start: int
    end: int


def _parse_uie_span(where: str, result: object, prompt: str, content: str) -> CharacterSpan:
    """Returns the span that an entry of `result_list` marks: in the content or, if it is negative, in the prompt."""
    with contextlib.suppress(pydantic.ValidationError):
        span = _UieResult.model_validate(result)
        if 0 <= span.start < span.end <= len(content):
            return _shift_span(1, content, span.start, span.end)
        separator = len(prompt) + 1  # UIE marks a class in the prompt, with offsets counted back from the content
        if -separator <= span.start < span.end < 0:
            return _shift_span(0, prompt, span.start + separator, span.end + separator)
    raise QuantizationError(f"{where}: {str(result)[:60]} of its result_list has no `start` and `end` in the content.")


def _shift_span(text_index: int, text: str, start: int, end: int) -> CharacterSpan:
    """Returns a span's offsets in the cleaned text, which has lost its leading whitespace and its carriage returns."""
    offsets = [len(text[:offset].replace("\r\n", "\n").lstrip()) for offset in (start, end)]
    return CharacterSpan(text_index, *offsets)


def _parse_tagged_fields(where: str, fields: dict[str, object], columns: Columns) -> Record | None:
    """Returns the record of a row of tagging data. Its words are joined into one text, and any tags annotate them.

    A row that is not split into words is read as ordinary text.
    """
    tagged = dict(fields)
    if columns.texts:
        tagged["tokens"] = fields.get(normalize_name(columns.texts[0]))
    if columns.label:
        tagged["ner_tags"] = fields.get(normalize_name(columns.label))
    words = next(filter(None, (_split_items(tagged.get(name)) for name in _WORD_COLUMNS)), None)
    if not words or not all(isinstance(word, str) for word in words):
        return _parse_text_fields(where, fields, columns)
    tags = _split_items(next((tagged[name] for name in _TAG_COLUMNS if tagged.get(name) is not None), None))
    if tags is not None and len(tags) != len(words):
        raise QuantizationError(f"{where}: {len(words)} words have {len(tags)} tags. Give one tag for each word.")

    stripped = [str(word).strip() for word in words]
    text = _clean_text(where, " ".join(filter(None, stripped)))
    return Record(where, (text,), annotation=_annotate_words(stripped, tags) if tags else None) if text else None


def _split_items(value: object) -> Sequence[object] | None:
    """Returns the words or the tags in a cell, or None if it holds no list of them."""
    if isinstance(value, str):
        return value.split(_WORD_SEPARATOR) if _WORD_SEPARATOR in value else None
    return value if isinstance(value, list) else None


def _annotate_words(words: Sequence[str], tags: Sequence[object]) -> Annotation:
    """Returns the span and the tag of each word that is not empty, in the text that joins the words with spaces."""
    spans = []
    start = 0
    for word in filter(None, words):
        spans.append(CharacterSpan(0, start, start + len(word)))
        start += len(word) + 1
    return Annotation(tuple(spans), tuple(itertools.compress(tags, words)))
