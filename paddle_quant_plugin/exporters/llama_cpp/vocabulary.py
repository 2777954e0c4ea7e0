"""Writes a model's tokenizer and chat template as GGUF metadata.

llama.cpp runs no tokenizer file. It has its own code for SentencePiece's BPE and for byte-level BPE, and knows the
latter's ways to split a text into words by name.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from google.protobuf.message import DecodeError

from ...errors import QuantizationError
from ...importers.locate import ModelFiles
from ...importers.tokenizer import Tokenizer, read_settings
from ...runtime.model_folders import read_json

_SENTENCEPIECE_FILES = ("tokenizer.model", "sentencepiece.bpe.model", "sentencepiece.model", "spiece.model")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_AS_GPT2 = "GPT-2's pattern"
_EACH_DIGIT = "each digit"
# llama.cpp's name for each sequence of splits.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (_AS_GPT2,): "gpt-2",
    (_EACH_DIGIT, _AS_GPT2): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_CASED_WORDS,): "tekken",
}
_PRE_TOKENIZERS_BY_CLASS = {"Qwen2": "qwen2", "GPT": "gpt-2"}  # by how the name of a tokenizer's class begins
_ANOTHER_FORMAT = "Export it as compressed-tensors, or run it from its folder."

Json = dict[str, Any]


@dataclass
class _Vocabulary:
    """A tokenizer's tokens by their ids. A byte-level one has a `pre_tokenizer` and `merges`, another `scores`."""

    tokens: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)
    pre_tokenizer: str | None = None
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    adds_space: bool = False


def _list_parts(component: Json | None) -> Iterator[Json]:
    """Yields the steps of a normalizer or a pre-tokenizer in tokenizer.json."""
    if component and component["type"] == "Sequence":
        for part in component.get("pretokenizers") or component.get("normalizers") or ():
            yield from _list_parts(part)
    elif component:
        yield component


def _describe_splits(steps: list[Json]) -> Iterator[str]:
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            yield from [_AS_GPT2] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step["individual_digits"]:
            yield _EACH_DIGIT
        else:
            yield step.get("pattern", {}).get("Regex", step["type"])


def _read_fast(description: Json) -> _Vocabulary:
    """Reads the content of tokenizer.json."""
    model = description["model"]
    steps = list(_list_parts(description.get("pre_tokenizer")))
    pre_tokenizer = _PRE_TOKENIZERS.get(tuple(_describe_splits(steps)))
    if "merges" not in model or not (pre_tokenizer or model.get("byte_fallback")):
        raise QuantizationError(f"llama.cpp does not split text as this model's tokenizer does. {_ANOTHER_FORMAT}")
    ids = model["vocab"]
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    vocabulary = _Vocabulary({id: token for token, id in ids.items()})
    if pre_tokenizer:
        vocabulary.pre_tokenizer = pre_tokenizer
        vocabulary.merges = list(map(" ".join, pairs))
        return vocabulary

    # SentencePiece merges the pair whose token scores highest, so the scores follow the order of the merges.
    vocabulary.scores = {ids[left + right]: -rank for rank, (left, right) in reversed(list(enumerate(pairs)))}
    vocabulary.types = {ids[token]: TokenType.BYTE for byte in range(256) if (token := f"<0x{byte:02X}>") in ids}
    steps += _list_parts(description.get("normalizer"))
    vocabulary.adds_space = any(
        step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always") for step in steps
    )
    return vocabulary


def _read_sentencepiece(path: Path) -> _Vocabulary | None:
    """Returns None if the file is something else, since tiktoken's has the same name."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        return None
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        return None
    return _Vocabulary(
        tokens={id: piece.piece for id, piece in enumerate(model.pieces)},
        types={id: TokenType(piece.type) for id, piece in enumerate(model.pieces)},  # GGUF took over these numbers
        scores={id: piece.score for id, piece in enumerate(model.pieces)},
        adds_space=model.normalizer_spec.add_dummy_prefix,
    )


def _read_vocabulary(files: Mapping[str, Path], documents: Mapping[str, Json]) -> _Vocabulary:
    for name in _SENTENCEPIECE_FILES:
        if name in files and (vocabulary := _read_sentencepiece(files[name])):
            return vocabulary
    if documents["tokenizer.json"]:
        return _read_fast(documents["tokenizer.json"])
    kind = documents["tokenizer_config.json"].get("tokenizer_class") or "GPT"
    pre_tokenizer = next((name for start, name in _PRE_TOKENIZERS_BY_CLASS.items() if kind.startswith(start)), None)
    if not (pre_tokenizer and documents["vocab.json"] and "merges.txt" in files):
        raise QuantizationError(
            "A GGUF file holds its tokenizer, and this model has none that llama.cpp runs. "
            "Put its tokenizer.json or its SentencePiece model into the quantized folder."
        )
    lines = files["merges.txt"].read_text("utf-8-sig").splitlines()
    merges = [line.strip() for line in lines if line.strip() and not line.startswith("#version")]
    tokens = {id: token for token, id in documents["vocab.json"].items()}
    return _Vocabulary(tokens, pre_tokenizer=pre_tokenizer, merges=merges)


def _list_added_tokens(documents: Mapping[str, Json]) -> Iterator[tuple[int, str, bool]]:
    """Yields each added token's id and text, and whether it is special. A later entry overrides an earlier."""
    for token, id in documents["added_tokens.json"].items():
        yield id, token, token in documents["tokenizer_config.json"].get("additional_special_tokens", ())
    for id, entry in documents["tokenizer_config.json"].get("added_tokens_decoder", {}).items():
        yield int(id), entry["content"], entry.get("special", False)
    for entry in documents["tokenizer.json"].get("added_tokens", ()):
        yield entry["id"], entry["content"], entry["special"]


def add_vocabulary(writer: GGUFWriter, files: Mapping[str, Path], config: Mapping[str, Any]) -> list[str]:
    """Adds the tokenizer in these `files`, for a model with this `config`. Returns any warnings."""
    names = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "vocab.json")
    documents = {name: read_json(files[name]) if name in files else {} for name in names}
    vocabulary = _read_vocabulary(files, documents)
    for id, token, is_special in _list_added_tokens(documents):
        vocabulary.tokens[id] = token
        vocabulary.types[id] = TokenType.CONTROL if is_special else TokenType.USER_DEFINED

    settings = read_settings(files)
    ids = {token: id for id, token in vocabulary.tokens.items() if id < config["vocab_size"]}
    special_ids = {role: ids[token] for role, token in settings.special_tokens.items() if token in ids}
    vocabulary.types |= dict.fromkeys(special_ids.values(), TokenType.CONTROL)
    _add_tokens(writer, vocabulary, config["vocab_size"])
    first_ids, _ = Tokenizer(ModelFiles("the model", dict(config), [], dict(files))).encode("")
    _add_special_ids(writer, special_ids, first_ids, config)

    if isinstance(settings.chat_template, dict):
        return ["Its chat template is in PaddleNLP's own form, which llama.cpp cannot read. Give it --chat-template."]
    if isinstance(settings.chat_template, str):
        writer.add_chat_template(settings.chat_template)
    return []


def _add_tokens(writer: GGUFWriter, vocabulary: _Vocabulary, size: int) -> None:
    """Adds a token for each row of the embedding, which may have more rows than the tokenizer has tokens."""
    tokens = vocabulary.tokens
    writer.add_token_list([tokens.get(id, f"[PAD{id}]") for id in range(size)])
    types = {**dict.fromkeys(tokens, TokenType.NORMAL), **vocabulary.types}
    writer.add_token_types([types.get(id, TokenType.UNUSED) for id in range(size)])
    if vocabulary.pre_tokenizer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
        writer.add_token_merges(vocabulary.merges or [" "])  # it must have a list, and no text has this empty pair
    else:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([float(vocabulary.scores.get(id, -size)) for id in range(size)])
        writer.add_add_space_prefix(vocabulary.adds_space)


def _add_special_ids(
    writer: GGUFWriter, special_ids: Mapping[str, int], first_ids: list[int], config: Mapping[str, Any]
) -> None:
    """Adds the ids that begin and end a text. `first_ids` are those that the tokenizer gives an empty text."""
    listed_ends = config.get("eos_token_id")
    listed_ends = listed_ends if isinstance(listed_ends, list) else [listed_ends]
    ends = [id for id in dict.fromkeys([special_ids.get("eos_token"), *listed_ends]) if id is not None]
    for add, id in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False):
        add(id)
    start = first_ids[0] if first_ids else special_ids.get("bos_token", config.get("bos_token_id"))
    others = {
        writer.add_bos_token_id: start,
        writer.add_unk_token_id: special_ids.get("unk_token"),
        writer.add_pad_token_id: special_ids.get("pad_token"),
    }
    for add, known_id in others.items():
        if known_id is not None:
            add(known_id)
    writer.add_add_bos_token(bool(first_ids))
