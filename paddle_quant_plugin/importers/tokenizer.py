"""Loads a model's tokenizer, also where PaddleNLP's AutoTokenizer fails, and runs no code from the model's folder.

In this file's names, the *host* is PaddleNLP, and *fast* stands for the `tokenizers` library.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import paddlenlp.transformers as zoo
import pydantic
import tokenizers
from jinja2 import Template
from paddlenlp.transformers.tokenizer_utils import ChatTemplate
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils import env

from ..datasets.samples import CharacterSpan, Message
from ..errors import QuantizationError
from ..runtime.model_folders import read_json, write_json
from ..runtime.sandbox import check_template, render_template
from ..runtime.staging import scratch_folder
from ..runtime.unpickling import data_only_pickles
from .companions import VOCABULARIES, find_companions
from .folder_kinds import LOADER_OPTIONS
from .locate import ModelFiles

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
# The older encoders on Hugging Face name no special tokens, since their tokenizer classes default to these.
_ENCODER_SPECIAL_TOKENS = (
    {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"},
    {"pad_token": "<pad>", "unk_token": "<unk>", "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"},
)
_CHAT_TEMPLATE_FILE = "chat_template.jinja"


class Tokenizer:
    """A model's tokenizer as the workflows use it: text to ids, ids to text, and a chat to text.

    `tokenizer.json` is run as it stands, by the `tokenizers` library. Anything else goes through PaddleNLP.

    Args:
        files: The model whose tokenizer to load.
        host: A PaddleNLP tokenizer that is loaded already, to use in place of the `files`.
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
                text = files.companions[env.FULL_TOKENIZER_NAME].read_text(encoding="utf-8-sig")
                self._fast = tokenizers.Tokenizer.from_str(text)
                self._fast.no_padding()  # some files ask to pad every text to a fixed length
            else:
                self._host = _load_from_copy(files)
        except Exception as error:  # tokenizers raises bare Exceptions
            raise QuantizationError(
                f"Cannot load the tokenizer of {files.name} ({error!r}). Save it into the model's folder again."
            ) from None

    def encode(
        self, text: str, pair: str | None = None, special: bool = True, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """Returns token ids and token type ids, at most `limit` of each.

        If `special` is set, special tokens are added.
        """
        if self._fast is not None:
            encoded = self._encode_fast(text, pair, special, limit)
            return encoded.ids, encoded.type_ids
        fields = self._encode_by_host(text, pair, limit, add_special_tokens=special, return_token_type_ids=special)
        ids = fields["input_ids"]
        # PaddleNLP gives no type ids without `special`
        return ids, fields["token_type_ids"] if special else [0] * len(ids)

    def find_pad_id(self) -> int | None:
        """Returns the id that `tokenizer.json` has for the pad token, or None without that file or that token."""
        token = self._settings.special_tokens["pad_token"]
        return self._fast.token_to_id(token) if token and self._fast is not None else None

    def get_offsets(self, text: str, pair: str | None = None, limit: int | None = None) -> list[CharacterSpan | None]:
        """Returns the character offsets of each token that `encode` gives, or None for a special token."""
        if self._fast is not None:
            encoded = self._encode_fast(text, pair, True, limit)
            by_token = zip(encoded.sequence_ids, encoded.offsets, strict=True)
            return [None if text_index is None else CharacterSpan(text_index, *span) for text_index, span in by_token]

        spans: list[CharacterSpan | None] = []
        text_index = 0
        for start, end in self._encode_by_host(text, pair, limit, return_offsets_mapping=True)["offset_mapping"]:
            is_special = start == end == 0
            if is_special and any(spans):
                text_index = 1
            spans.append(None if is_special else CharacterSpan(text_index, start, end))
        return spans

    def _encode_fast(self, text: str, pair: str | None, special: bool, limit: int | None) -> tokenizers.Encoding:
        if limit:
            self._fast.enable_truncation(limit)
        else:
            self._fast.no_truncation()
        return self._fast.encode(text, pair, add_special_tokens=special)

    def _encode_by_host(self, text: str, pair: str | None, limit: int | None, **options: bool) -> dict[str, list]:
        encode = PretrainedTokenizerBase.__call__  # DistilBERT's own method takes none of these options
        return encode(self._host, text, pair, max_length=limit, truncation=bool(limit), **options)

    def decode(self, ids: list[int]) -> str:
        if self._fast is not None:
            return self._fast.decode(ids, skip_special_tokens=True)
        count = len(self._host)  # a model's vocabulary may be padded past this, and PaddleNLP raises on such an id
        return self._host.decode([each for each in ids if each < count], skip_special_tokens=True)

    @property
    def _chat_template(self) -> object:
        return self._settings.chat_template or getattr(self._host, "chat_template", None)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._chat_template)

    @property
    def takes_system_message(self) -> bool:
        return self.has_chat_template and isinstance(self._chat_template, str | Template)

    def render_chat(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        """Returns the conversation as one text.

        If `add_generation_prompt` is set, it ends with the opening of the reply.
        """
        template = self._chat_template
        try:
            if isinstance(template, dict):
                return _SandboxedChat(**template)(_pair_turns(messages), context_data={"is_training": False})
            if isinstance(template, ChatTemplate):
                return self._host.apply_chat_template(_pair_turns(messages), tokenize=False)
            special_tokens = self._settings.special_tokens if self._has_files else self._host.special_tokens_map
            names = special_tokens | {"messages": messages, "add_generation_prompt": add_generation_prompt}
            # A caller's own tokenizer has only a compiled template. It needs no sandbox: the caller runs it anyway.
            return template.render(names) if isinstance(template, Template) else render_template(str(template), names)
        except QuantizationError:
            raise
        except Exception as error:  # a template can raise anything
            raise QuantizationError(
                f"The model's chat template rejects these messages: {error}. Fix their roles, or give plain text."
            ) from None


class _SandboxedChat(ChatTemplate):
    """PaddleNLP's form of chat template, which has a template for each part of a conversation, run in our sandbox."""

    @staticmethod
    def _compile_jinja_template(source: str) -> SimpleNamespace:
        return SimpleNamespace(render=lambda *args, **names: render_template(source, dict(*args, **names), True))


def _pair_turns(messages: list[Message]) -> list[list[str]]:
    """Returns each question with its answer, and no system message, as PaddleNLP's form of template takes them."""
    turns = [message["content"] for message in messages if message["role"] != "system"]
    return [turns[start : start + 2] for start in range(0, len(turns), 2)]


class _TokenRecord(pydantic.BaseModel):
    """A special token that is stored with the rules for matching it, and not as plain text."""

    content: str


class _NamedTemplate(pydantic.BaseModel):
    """One of several chat templates that a model lists, such as a second one for calling tools."""

    name: str
    template: str


class _TokenizerSettings(pydantic.BaseModel):
    """The settings in a tokenizer's config files. A `chat_template` that is a dict is in PaddleNLP's own form."""

    bos_token: str | _TokenRecord | None = None
    eos_token: str | _TokenRecord | None = None
    unk_token: str | _TokenRecord | None = None
    pad_token: str | _TokenRecord | None = None
    sep_token: str | _TokenRecord | None = None
    cls_token: str | _TokenRecord | None = None
    mask_token: str | _TokenRecord | None = None
    chat_template: str | dict[str, Any] | list[_NamedTemplate] | None = None
    model_max_length: int | float | None = None  # "no limit" is often written as 1e30
    max_len: int | float | None = None  # its older name
    padding_side: str | None = None
    do_lower_case: bool | None = True

    @property
    def special_tokens(self) -> dict[str, str]:
        """Returns each special token's text by its key, such as "eos_token". A token that the model lacks is ""."""
        tokens = {role: getattr(self, role) or "" for role in _SPECIAL_TOKENS}
        return {role: token if isinstance(token, str) else token.content for role, token in tokens.items()}


def read_settings(files: Mapping[str, Path]) -> _TokenizerSettings:
    """Reads the settings from a model's files, all of which are optional.

    Of several chat templates, it keeps the one named "default".
    """
    settings = _TokenizerSettings()
    for path in filter(None, map(files.get, (env.SPECIAL_TOKENS_MAP_NAME, env.TOKENIZER_CONFIG_NAME))):
        try:
            stored = _TokenizerSettings.model_validate(read_json(path))
        except pydantic.ValidationError as error:
            name = error.errors()[0]["loc"][0]
            raise QuantizationError(
                f"{path} has a bad value for {name!r}. Restore the file or download it again."
            ) from None
        settings = settings.model_copy(update={name: getattr(stored, name) for name in stored.model_fields_set})
    template = settings.chat_template
    if isinstance(template, list):
        template = next((entry.template for entry in template if entry.name == "default"), None)
    if _CHAT_TEMPLATE_FILE in files:
        path = files[_CHAT_TEMPLATE_FILE]
        try:
            template = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise QuantizationError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from None
    elif template is None and env.CHAT_TEMPLATE_CONFIG_NAME in files:
        parts = read_json(files[env.CHAT_TEMPLATE_CONFIG_NAME])
        template = parts.get("chat_template", parts)  # transformers keeps its Jinja in a file of that name too
    return settings.model_copy(update={"chat_template": template})


def _check_templates_and_blank_paths(files: Mapping[str, Path]) -> dict[str, None]:
    """Makes a stranger's tokenizer files safe for PaddleNLP to load. Raises if a chat template fails in the sandbox.

    Returns config overrides that blank each setting which names an existing path, since PaddleNLP would open that path
    even outside the model's folder.
    """
    template = read_settings(files).chat_template
    for part in template.values() if isinstance(template, dict) else [template]:
        for source in part if isinstance(part, list) else [part]:
            if isinstance(source, str):
                check_template(source)
    config = read_json(files[env.TOKENIZER_CONFIG_NAME]) if env.TOKENIZER_CONFIG_NAME in files else {}
    names = [name for name in config if name.endswith(("_file", "_path", "word_dict", "chat_template"))]
    return {name: None for name in names if isinstance(config[name], str) and os.path.exists(config[name])}


@contextlib.contextmanager
def safe_tokenizer_copy(files: Mapping[str, Path], source: object) -> Iterator[Path]:
    """Yields a temporary folder with a checked copy of a tokenizer's `files`, for PaddleNLP to load.

    PaddleNLP needs a copy because it writes into the folder that it loads. In the `with` body a pickle may hold only
    data, and `source` is what the error message then calls the files.
    """
    overrides = _check_templates_and_blank_paths(files)
    with scratch_folder() as folder, data_only_pickles(source):
        for name, path in files.items():
            if "/" not in name:
                shutil.copyfile(path, folder / name)
        if env.TOKENIZER_CONFIG_NAME in files:
            write_json(folder / env.TOKENIZER_CONFIG_NAME, read_json(folder / env.TOKENIZER_CONFIG_NAME) | overrides)
        yield folder


def _load_from_copy(files: ModelFiles) -> PretrainedTokenizerBase:
    """Loads the tokenizer from a temporary copy of its files: with AutoTokenizer, or else from its vocabulary."""
    config = {name: value for name, value in files.config.items() if name != "quantization_config"}
    with safe_tokenizer_copy(files.companions, files.name) as folder:
        write_json(folder / env.CONFIG_NAME, config)
        try:
            return zoo.AutoTokenizer.from_pretrained(str(folder))
        except Exception:  # it fails in many ways on Hugging Face's folders
            return load_from_vocabulary(folder)


def load_in_place(folder: Path, load_by_host: Callable, options: Mapping[str, Any]) -> PretrainedTokenizerBase:
    """Loads a tokenizer straight from its folder: with PaddleNLP's `load_by_host`, or else from its vocabulary.

    `options` are the keywords that the user gave `from_pretrained`.
    """
    overrides = _check_templates_and_blank_paths(find_companions(folder) if folder.is_dir() else {})
    with data_only_pickles(folder), contextlib.suppress(Exception):  # it fails in many ways on Hugging Face's folders
        return load_by_host(**overrides | dict(options))
    for_tokenizer = {key: value for key, value in options.items() if key not in (*LOADER_OPTIONS, "use_fast")}
    return load_from_vocabulary(folder, **for_tokenizer)


def load_from_vocabulary(folder: Path, **options: object) -> PretrainedTokenizerBase:
    """Loads a PaddleNLP tokenizer whose class follows from the vocabulary file. `options` win over stored settings."""
    files = {path.name: path for path in folder.iterdir()}
    if files.keys().isdisjoint(VOCABULARIES):
        raise QuantizationError(f"{folder} has no tokenizer. Save the model's own into it, with its save_pretrained.")
    settings = read_settings(files)
    max_length = int(min(sys.maxsize, settings.model_max_length or settings.max_len or 0))
    stored = settings.special_tokens | {"model_max_length": max_length, "padding_side": settings.padding_side}
    options = {name: value for name, value in stored.items() if value} | options

    if env.FULL_TOKENIZER_NAME in files:
        options = _infer_fast_options(folder) | options
        tokenizer = zoo.PretrainedTokenizerFast(tokenizer_file=str(files[env.FULL_TOKENIZER_NAME]), **options)
    elif "vocab.txt" in files:
        options.setdefault("do_lower_case", bool(settings.do_lower_case))
        tokenizer = zoo.BertTokenizer(str(files["vocab.txt"]), **options)
    elif "vocab.json" in files and "merges.txt" in files:
        tokenizer = zoo.GPTTokenizer(str(files["vocab.json"]), str(files["merges.txt"]), **options)
    else:
        raise QuantizationError(
            "PaddleNLP cannot open this model's tokenizer. Add its tokenizer.json, which the tokenizer's "
            "save_pretrained in transformers writes."
        )

    if settings.chat_template and not os.path.exists(str(settings.chat_template)):
        tokenizer.init_chat_template(settings.chat_template)
    return tokenizer


def _infer_fast_options(folder: Path) -> dict[str, object]:
    """Returns the options that `tokenizer.json` does not hold, and that a family's own tokenizer class would know."""
    input_names = ["input_ids", "attention_mask"]
    if read_json(folder / env.CONFIG_NAME).get("type_vocab_size", 0) > 1:
        input_names.append("token_type_ids")
    options: dict[str, object] = {"model_input_names": input_names}
    added = {token["content"] for token in read_json(folder / env.FULL_TOKENIZER_NAME).get("added_tokens", [])}
    for special_tokens in _ENCODER_SPECIAL_TOKENS:
        if added.issuperset(special_tokens.values()):
            options |= special_tokens
    return options


def fetch_built_in_tokenizer(name: str, folder: Path) -> dict[str, Path]:
    """Saves the tokenizer of one of PaddleNLP's built-in names into `folder`, and returns its files."""
    try:
        zoo.AutoTokenizer.from_pretrained(name).save_pretrained(str(folder))
    except Exception as error:  # PaddleNLP passes on any error of its download
        raise QuantizationError(f"Cannot fetch the tokenizer of {name}: {error}. Check the connection.") from None
    return {path.name: path for path in folder.iterdir()}
