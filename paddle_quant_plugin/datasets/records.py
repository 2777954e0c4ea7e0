"""Finds the text, the pair or the chat in a row, and its label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..errors import QuantizationError
from .annotations import MarkedText, extraction_marks, tagged_words

Message: TypeAlias = dict[str, str]  # a "role" and a "content"

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
# In order of preference.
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
_KNOWN_COLUMNS = set(CHAT_COLUMNS).union(_TEXT_COLUMNS, _LABEL_COLUMNS, *_PAIR_COLUMNS)
_IDENTIFIER_COLUMN = re.compile(r"(.*_)?(id|idx|index|uid|guid|qid|url|date)")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}
_LONGEST_LIST_ROW = 3  # two texts and a label


class Row(NamedTuple):
    """A value as its source gave it, and its place there, for error messages."""

    where: str
    value: object


@dataclass(frozen=True)
class Record:
    """Has either `texts` or `messages`. `texts` is one text or a pair, or the alternating turns of a dialogue."""

    where: str
    texts: tuple[str, ...] = ()
    messages: tuple[Message, ...] = ()
    label: object = None
    marks: MarkedText | None = None


@dataclass(frozen=True)
class Columns:
    """The user's own choice of columns: one or two that hold text, and one that holds the class."""

    texts: tuple[str, ...] = ()
    label: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.texts, self.label) if self.label else self.texts


def plain_name(name: object) -> str:
    """The spelling in which column names are compared: " Text-A" becomes "text_a"."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def is_known_column(name: str, columns: Columns) -> bool:
    """Whether a name is a usual one, or one that the user chose. A number chooses by position, and names nothing."""
    if plain_name(name) in _KNOWN_COLUMNS:
        return True
    return not name.isdecimal() and plain_name(name) in map(plain_name, columns.names)


def is_text_column(name: str, columns: Columns) -> bool:
    return plain_name(name) in map(plain_name, columns.texts or _TEXT_COLUMNS)


def is_number(text: str) -> bool:
    """With a decimal point or a decimal comma."""
    return _NUMBER.fullmatch(text) is not None


def to_record(row: Row, columns: Columns) -> Record | None:
    """None for a blank row."""
    where, value = row
    if value is None or isinstance(value, str):
        return _from_texts(where, [value], label=None)
    if isinstance(value, Mapping):
        return _from_fields(where, _with_plain_names(value), columns)
    if isinstance(value, list | tuple) and value:
        if isinstance(value[0], Mapping):
            return Record(where, messages=_messages(where, value))
        if isinstance(value[0], str) and len(value) <= _LONGEST_LIST_ROW:
            if isinstance(value[-1], str):
                return _from_texts(where, value, label=None)
            return _from_texts(where, value[:-1], label=value[-1])
    raise QuantizationError(
        f"{where}: expected text, an object with text, or chat messages, and found {str(value)[:40]!r}."
    )


def with_spans(row: Row, columns: Columns) -> Record | None:
    """For UIE."""
    record = to_record(row, columns)
    if record is None or not isinstance(row.value, Mapping):
        return record
    fields = _with_plain_names(row.value)
    marks = extraction_marks(row.where, fields)
    if marks is None:
        return record
    texts = tuple(_clean_text(row.where, fields[name]) for name in ("prompt", "content"))
    return Record(row.where, texts, marks=marks) if all(texts) else None


def with_tags(row: Row, columns: Columns) -> Record | None:
    """For a tagger."""
    if not isinstance(row.value, Mapping):
        return to_record(row, columns)
    fields = _with_plain_names(row.value)
    if columns.texts:
        fields["tokens"] = fields.get(plain_name(columns.texts[0]))
    if columns.label:
        fields["ner_tags"] = fields.get(plain_name(columns.label))
    tagged = tagged_words(row.where, fields)
    if tagged is None:
        return to_record(row, columns)
    text, marks = tagged
    return Record(row.where, (_clean_text(row.where, text),), marks=marks) if text else None


def _with_plain_names(fields: Mapping[object, object]) -> dict[str, object]:
    return {plain_name(name): value for name, value in fields.items()}


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _from_fields(where: str, fields: dict[str, object], columns: Columns) -> Record | None:
    if all(_is_blank(value) for value in fields.values()):
        return None
    for name in columns.names:
        if plain_name(name) not in fields:
            raise QuantizationError(f"{where}: there is no column {name!r}. The columns are: {', '.join(fields)}.")

    label_column = _label_column(fields, columns)
    label = fields[label_column] if label_column else None
    text_columns = [plain_name(name) for name in columns.texts] or _text_columns(where, fields, label_column)
    values = [fields[name] for name in text_columns]

    match values:
        case [list([Mapping(), *_]) as turns, *_]:
            return Record(where, messages=_messages(where, turns), label=label)
        case [list() as questions, list() as answers]:  # PaddleNLP's src and tgt, over several turns
            values = []
            for exchange in zip(questions, answers, strict=False):
                values.extend(exchange)
        case [instruction, *_] if text_columns[0] == "instruction" and fields.get("input"):  # Alpaca's layout
            values[0] = f"{instruction}\n{fields['input']}"
    return _from_texts(where, values, label)


def _label_column(fields: dict[str, object], columns: Columns) -> str | None:
    if columns.label:
        return plain_name(columns.label)
    return next((name for name in _LABEL_COLUMNS if name in fields), None)


def _text_columns(where: str, fields: dict[str, object], label_column: str | None) -> list[str]:
    """A chat, else a pair, else a column with a usual name, else the only one that holds text."""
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
    """The only plain text of a nested record may be a mere title."""
    for name, value in fields.items():
        if isinstance(value, Mapping | list) and _longest_text(value) > _longest_text(fields[column]):
            raise QuantizationError(
                f"{where}: the longest text lies nested in {name}, and nested text is not read. Save a flat record "
                f"for each text, or choose {column} with --text-column."
            )


def _longest_text(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return max(map(_longest_text, value), default=0)
    return len(value) if isinstance(value, str) else 0


def _may_be_text(name: str, value: object) -> bool:
    if not name or _IDENTIFIER_COLUMN.fullmatch(name):  # pandas leaves its index column unnamed
        return False
    return isinstance(value, str) and not is_number(value)


def _messages(where: str, turns: Sequence[object]) -> tuple[Message, ...]:
    """Takes OpenAI's `role` and `content`, and ShareGPT's `from` and `value`."""
    plain_turns = [_with_plain_names(turn) if isinstance(turn, Mapping) else {} for turn in turns]
    # A call of a tool may lack its content. If every turn does, the text is under a name that we do not know.
    has_content = any("content" in fields or "value" in fields for fields in plain_turns)
    messages = []
    for fields in plain_turns:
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
    if value is None:
        return ""
    if isinstance(value, Mapping | list | bytes):
        raise QuantizationError(
            f"{where}: expected text, and found a {type(value).__name__}. Choose another column with --text-column."
        )
    text = str(value).encode("utf-8", "replace").decode()  # JSON can spell half of a surrogate pair
    return text.replace("\r\n", "\n").strip()


def _from_texts(where: str, values: Sequence[object], label: object) -> Record | None:
    cleaned = [_clean_text(where, value) for value in values]
    texts = tuple(text for text in cleaned if text)
    return Record(where, texts, label=label) if texts else None
