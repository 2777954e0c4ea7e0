"""A model's tokenizer as the workflows use it: text to ids, ids to text, and a chat to text."""

from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import paddlenlp.transformers as zoo
import tokenizers
from jinja2 import Template
from paddlenlp.transformers.tokenizer_utils import ChatTemplate
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils import env

from ..datasets.annotations import CharacterSpan
from ..datasets.records import Message
from ..errors import QuantizationError
from ..runtime.sandbox import render_template
from .companions import VOCABULARIES
from .locate import ModelFiles
from .paddlenlp_tokenizer import load_host_tokenizer
from .tokenizer_settings import StoredTemplate, read_settings


class Encoded(NamedTuple):
    """`segment_ids` say which text of a pair each token belongs to."""

    ids: list[int]
    segment_ids: list[int]


def has_tokenizer(files: ModelFiles) -> bool:
    return any(name in files.companions for name in VOCABULARIES)


def fetch_built_in(name: str, folder: Path) -> dict[str, Path]:
    """A PaddleNLP name has no tokenizer files until its tokenizer is saved. Saves them in `folder`, and lists them."""
    try:
        tokenizer = zoo.AutoTokenizer.from_pretrained(name)
        tokenizer.save_pretrained(str(folder))
    except Exception as error:  # the host raises whatever its download met
        raise QuantizationError(f"Cannot fetch the tokenizer of {name}: {error}. Check the connection.") from None
    return {path.name: path for path in folder.iterdir()}


class Tokenizer:
    """`tokenizer.json` is run as it stands, by the `tokenizers` library. Anything else goes through PaddleNLP.

    Args:
        files: The model whose tokenizer to load.
        host: In their place, a PaddleNLP tokenizer that is loaded already.
    """

    def __init__(self, files: ModelFiles | None = None, host: PretrainedTokenizerBase | None = None) -> None:
        self._settings = read_settings(files.companions if files else {})
        self._fast: tokenizers.Tokenizer = None
        self._host: PretrainedTokenizerBase = host
        self._has_files = files is not None
        if files is None:
            return
        try:
            if env.FULL_TOKENIZER_NAME in files.companions:
                self._fast = _load_fast(files.companions[env.FULL_TOKENIZER_NAME])
            else:
                self._host = load_host_tokenizer(files)
        except Exception as error:  # tokenizers raises bare Exceptions
            raise QuantizationError(
                f"Cannot load the tokenizer of {files.name} ({error!r}). Save it into the model's folder again."
            ) from None

    def encode(self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None) -> Encoded:
        """At most `limit` tokens, of a text or of a pair. `special` adds the model's own special tokens."""
        if self._fast is not None:
            encoded = self._encode_fast(text, pair, special, limit)
            return Encoded(encoded.ids, encoded.type_ids)
        fields = self._encode_by_host(text, pair, limit, add_special_tokens=special, return_token_type_ids=special)
        ids = fields["input_ids"]
        return Encoded(ids, fields["token_type_ids"] if special else [0] * len(ids))  # the host refuses to say

    def pad_id(self) -> int | None:
        """That of a `tokenizer.json`, if the files name one."""
        token = self._settings.special_tokens["pad_token"]
        return self._fast.token_to_id(token) if token and self._fast is not None else None

    def places(self, text: str, pair: str | None = None, limit: int | None = None) -> list[CharacterSpan | None]:
        """The characters of each token that `encode` gives; None for a special one."""
        if self._fast is not None:
            encoded = self._encode_fast(text, pair, True, limit)
            by_token = zip(encoded.sequence_ids, encoded.offsets, strict=True)
            return [None if number is None else CharacterSpan(number, *span) for number, span in by_token]

        places: list[CharacterSpan | None] = []
        number = 0
        for start, end in self._encode_by_host(text, pair, limit, return_offsets_mapping=True)["offset_mapping"]:
            is_special = start == end == 0
            if is_special and any(places):
                number = 1
            places.append(None if is_special else CharacterSpan(number, start, end))
        return places

    def _encode_fast(self, text: str, pair: str | None, special: bool, limit: int | None) -> tokenizers.Encoding:
        if limit:
            self._fast.enable_truncation(limit)
        else:
            self._fast.no_truncation()
        return self._fast.encode(text, pair, add_special_tokens=special)

    def _encode_by_host(self, text: str, pair: str | None, limit: int | None, **options: bool) -> dict[str, list]:
        """Through the base class, because DistilBERT's own method takes none of these options."""
        encode = PretrainedTokenizerBase.__call__
        return encode(self._host, text, pair, max_length=limit, truncation=bool(limit), **options)

    def decode(self, ids: list[int]) -> str:
        if self._fast is not None:
            return self._fast.decode(ids, skip_special_tokens=True)
        count = len(self._host)  # a model's vocabulary may be padded past it, and the host raises on such a token
        return self._host.decode([each for each in ids if each < count], skip_special_tokens=True)

    @property
    def _chat_template(self) -> StoredTemplate | Template | ChatTemplate | None:
        return self._settings.chat_template or getattr(self._host, "chat_template", None)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template)

    @property
    def takes_system_message(self) -> bool:
        return self.has_chat_template and isinstance(self._chat_template, str | Template)

    def _special_tokens(self) -> dict[str, str]:
        """For a template. A tokenizer that came loaded has no files to name them, so it is asked itself."""
        return self._settings.special_tokens if self._has_files else self._host.special_tokens_map

    def render_chat(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """The conversation as one text. `add_generation_prompt` ends it with the opening of the model's reply."""
        template = self._chat_template
        try:
            if isinstance(template, dict):
                return _SandboxedChat(**template)(_exchanges(messages), context_data={"is_training": False})
            if isinstance(template, ChatTemplate):
                return self._host.apply_chat_template(_exchanges(messages), tokenize=False)
            names = self._special_tokens() | {"messages": messages, "add_generation_prompt": add_generation_prompt}
            # A tokenizer that came loaded has only the compiled template, which its caller runs anyway.
            return template.render(names) if isinstance(template, Template) else render_template(str(template), names)
        except QuantizationError:
            raise
        except Exception as error:  # a template can raise anything
            raise QuantizationError(
                f"The model's chat template rejects these messages: {error}. Fix their roles, or give plain text."
            ) from None


def _load_fast(path: Path) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    tokenizer.no_padding()  # some files ask to pad every text to a fixed length
    return tokenizer


class _SandboxedChat(ChatTemplate):
    """PaddleNLP's own form, in which each part of a conversation has a template."""

    @staticmethod
    def _compile_jinja_template(source: str) -> SimpleNamespace:
        return SimpleNamespace(render=lambda *args, **names: render_template(source, dict(*args, **names), True))


def _exchanges(messages: list[Message]) -> list[list[str]]:
    """PaddleNLP's own form of template takes each question with its answer, and no system message."""
    turns = [message["content"] for message in messages if message["role"] != "system"]
    return [turns[start : start + 2] for start in range(0, len(turns), 2)]
