"""Finds the text, the pair, the chat or the token ids in a row, and its label."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import QuantizationError

CHAT_COLUMNS = ("messages", "conversations", "conversation", "chat")
_PAIRS = (
    *(("src", "tgt"), ("sentence1", "sentence2"), ("text_a", "text_b"), ("text1", "text2"), ("text", "text_pair")),
    *(("premise", "hypothesis"), ("question", "context"), ("question", "sentence"), ("question1", "question2")),
    *(
        ("query", "title"),
        ("query", "passage"),
        ("prompt", "completion"),
        ("prompt", "response"),
        ("question", "answer"),
    ),
    *(("instruction", "output"), ("instruction", "response"), ("input", "output")),
)
_TEXTS = (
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
_LABELS = ("label", "labels", "target", "class", "sentiment", "标签", "类别")
_KNOWN = {*CHAT_COLUMNS, *_TEXTS, *_LABELS, *(name for pair in _PAIRS for name in pair)}
_IDENTIFIER = re.compile(r"|(.*_)?(id|idx|index|uid|guid|qid|url|date)")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant"}


@dataclass(frozen=True)
class Record:
    """`texts` is one text or a pair, or the alternating turns of a dialogue."""

    where: str
    texts: tuple[str, ...] = ()
    messages: tuple[dict[str, str], ...] = ()
    ids: Any = ()
    segments: Any = None
    label: Any = None
    may_be_padded: bool = False


@dataclass(frozen=True)
class Columns:
    """The user's own choice of columns."""

    texts: tuple[str, ...] = ()
    label: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.texts, self.label) if self.label else self.texts


def _plain(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def is_known_column(name: str, wanted: Sequence[str]) -> bool:
    return _plain(name) in _KNOWN or (not name.isdecimal() and _plain(name) in map(_plain, wanted))


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?", text))


def _text_columns(where: str, row: dict[str, Any], label: str | None) -> tuple[str, ...]:
    if chat := [name for name in CHAT_COLUMNS if isinstance(row.get(name), list)]:
        return (chat[0],)
    pair = next((pair for pair in _PAIRS if row.keys() >= set(pair)), None)
    if pair and ("text" not in row or "text" in pair):
        return pair
    candidates = ["text"] if "text" in row else [name for name in _TEXTS if name in row]
    candidates = candidates or [
        name
        for name, value in row.items()
        if isinstance(value, str) and not is_number(value) and name != label and not _IDENTIFIER.fullmatch(name)
    ]
    if len(candidates) != 1:
        problem = "several columns could hold the text" if candidates else "no column holds text"
        raise QuantizationError(f"{where}: {problem}: {', '.join(candidates or row)}. Choose one with --text-column.")
    return (candidates[0],)


def _messages(where: str, turns: Sequence[Any]) -> tuple[dict[str, str], ...]:
    messages = []
    for turn in turns:
        fields = {_plain(key): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
        role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value")) or ""
        if isinstance(content, list):
            content = "".join(str(part.get("text", "")) for part in content if isinstance(part, Mapping))
        if not (isinstance(role, str) and isinstance(content, str)):
            raise QuantizationError(f"{where}: a chat message needs a `role` and a text `content`.")
        messages.append({"role": _ROLES.get(role.lower(), role.lower()), "content": _text(where, content)})
    return tuple(messages)


def _text(where: str, value: Any) -> str:
    if isinstance(value, Mapping | list | bytes):
        raise QuantizationError(
            f"{where}: expected text, and found a {type(value).__name__}. Choose another column with --text-column."
        )
    text = "" if value is None else str(value)
    return text.encode("utf-8", "replace").decode().replace("\r\n", "\n").strip()  # JSON can spell half a character


def to_record(where: str, row: Any, columns: Columns) -> Record | None:
    """None for a blank row."""
    if isinstance(row, list | tuple) and row and isinstance(row[0], Mapping):
        return Record(where, messages=_messages(where, row))
    if isinstance(row, list | tuple) and 0 < len(row) <= 3 and isinstance(row[0], str):
        label = None if isinstance(row[-1], str) else row[-1]
        return _of_texts(where, row if label is None else row[:-1], label)
    if row is None or isinstance(row, str):
        return _of_texts(where, [row], None)
    if not isinstance(row, Mapping):
        raise QuantizationError(
            f"{where}: expected text, an object with text, or chat messages, and found {str(row)[:40]!r}."
        )
    fields = {_plain(key): value for key, value in row.items()}
    if all(value is None or (isinstance(value, str) and not value.strip()) for value in fields.values()):
        return None
    if missing := [name for name in columns.names if _plain(name) not in fields]:
        raise QuantizationError(f"{where}: there is no column {missing[0]!r}. The columns are: {', '.join(fields)}.")
    label_name = _plain(columns.label) if columns.label else next((name for name in _LABELS if name in fields), None)
    label = fields.get(label_name or "")
    names = tuple(map(_plain, columns.texts)) or _text_columns(where, fields, label_name)
    values = [fields[name] for name in names]
    if isinstance(values[0], list) and values[0] and isinstance(values[0][0], Mapping):
        return Record(where, messages=_messages(where, values[0]), label=label)
    if len(values) == 2 and all(
        isinstance(value, list) for value in values
    ):  # PaddleNLP's src and tgt, over several turns
        values = [turn for exchange in zip(*values, strict=False) for turn in exchange]
    elif names[0] == "instruction" and fields.get("input"):
        values[0] = f"{values[0]}\n{fields['input']}"
    return _of_texts(where, values, label)


def _of_texts(where: str, values: Sequence[Any], label: Any) -> Record | None:
    texts = tuple(filter(None, (_text(where, value) for value in values)))
    return Record(where, texts, label=label) if texts else None
