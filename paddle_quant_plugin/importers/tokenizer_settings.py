"""What the files beside a vocabulary say about its tokenizer."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic
from paddlenlp.utils import env

from ..errors import QuantizationError
from ..runtime.json_io import read_json
from ..runtime.sandbox import try_template

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_SETTINGS_FILES = (env.SPECIAL_TOKENS_MAP_NAME, env.TOKENIZER_CONFIG_NAME)  # the later one wins
_CHAT_TEMPLATE_FILE = "chat_template.jinja"

StoredTemplate = str | dict[str, Any]  # Jinja, or the parts of a template in PaddleNLP's own form


@dataclass(frozen=True)
class TokenizerSettings:
    """`special_tokens` has every role, such as "eos_token", with an empty text where the model has no such token."""

    special_tokens: dict[str, str]
    chat_template: StoredTemplate | None
    model_max_length: int | None
    padding_side: str | None
    do_lower_case: bool


class _TokenRecord(pydantic.BaseModel):
    """A token is stored as its text, or as this record, which also says how it is matched."""

    content: str


class _NamedTemplate(pydantic.BaseModel):
    """A model may list several templates by name, such as a second one for calling tools."""

    name: str
    template: str


class _Stored(pydantic.BaseModel):
    bos_token: str | _TokenRecord | None = None
    eos_token: str | _TokenRecord | None = None
    unk_token: str | _TokenRecord | None = None
    pad_token: str | _TokenRecord | None = None
    sep_token: str | _TokenRecord | None = None
    cls_token: str | _TokenRecord | None = None
    mask_token: str | _TokenRecord | None = None
    chat_template: StoredTemplate | list[_NamedTemplate] | None = None
    model_max_length: int | float | None = None  # "no limit" is often written as 1e30
    max_len: int | float | None = None  # its older name
    padding_side: str | None = None
    do_lower_case: bool | None = True


def read_settings(files: Mapping[str, Path]) -> TokenizerSettings:
    """`files` are a model's, by name. None of them is required."""
    stored = _Stored()
    for name in _SETTINGS_FILES:
        if name in files:
            stored = stored.model_copy(update=_settings_in(files[name]))
    template = _default_template(stored.chat_template)
    if _CHAT_TEMPLATE_FILE in files:
        template = _read_template(files[_CHAT_TEMPLATE_FILE])
    elif template is None and env.CHAT_TEMPLATE_CONFIG_NAME in files:
        parts = read_json(files[env.CHAT_TEMPLATE_CONFIG_NAME])
        template = parts.get("chat_template", parts)  # transformers keeps its Jinja in a file of that name too
    return TokenizerSettings(
        special_tokens={role: _text_of(getattr(stored, role)) for role in _SPECIAL_TOKENS},
        chat_template=template,
        model_max_length=int(min(sys.maxsize, stored.model_max_length or stored.max_len or 0)) or None,
        padding_side=stored.padding_side,
        do_lower_case=bool(stored.do_lower_case),
    )


def paths_in(settings: Mapping[str, Any]) -> list[str]:
    """Returns the settings that name a file. The host would open it, wherever it lies, and not the folder's own."""
    names = [name for name in settings if name.endswith(("_file", "_path", "word_dict", "chat_template"))]
    return [name for name in names if isinstance(settings[name], str) and os.path.exists(settings[name])]


def try_templates(files: Mapping[str, Path]) -> None:
    """Comes before the host loads a tokenizer that it may render chats with."""
    template = read_settings(files).chat_template
    for part in template.values() if isinstance(template, dict) else [template]:
        for source in part if isinstance(part, list) else [part]:
            if isinstance(source, str):
                try_template(source)


def _settings_in(path: Path) -> dict[str, Any]:
    """Only those that the file gives."""
    try:
        stored = _Stored.model_validate(read_json(path))
    except pydantic.ValidationError as error:
        setting = error.errors()[0]["loc"][0]
        raise QuantizationError(
            f"{path} has a bad value for {setting!r}. Restore the file or download it again."
        ) from None
    return {setting: getattr(stored, setting) for setting in stored.model_fields_set}


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise QuantizationError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from None


def _text_of(token: str | _TokenRecord | None) -> str:
    text = token.content if isinstance(token, _TokenRecord) else token
    return text or ""


def _default_template(stored: StoredTemplate | list[_NamedTemplate] | None) -> StoredTemplate | None:
    if not isinstance(stored, list):
        return stored
    return next((entry.template for entry in stored if entry.name == "default"), None)
