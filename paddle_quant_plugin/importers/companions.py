"""Finds and reads a model's companion files: those of its tokenizer, of `generate` and of sentence-transformers.

A `companions` argument maps each file's name within a model folder to its path on this machine.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import pydantic
from paddle.nn import Layer
from paddlenlp.generation import GenerationConfig
from paddlenlp.utils import env

from ..errors import QuantizationError
from ..runtime.model_folders import licence_and_card, needed_files, read_json

_log = logging.getLogger(__name__)

MODULES_NAME = "modules.json"  # sentence-transformers' list of the modules that follow the encoder
_LABELS_NAME = "id2label.json"  # Taskflow reads class names from it
# Any one of these files makes a tokenizer.
VOCABULARIES = (
    env.FULL_TOKENIZER_NAME,
    env.TIKTOKEN_VOCAB_FILE,
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "qwen.tiktoken",
    "ice_text.model",
    "encoder.json",
    "cog-pretrain.model",
    "sentencepiece_gpt2.model",
    "spm_cased_simp_sampled.model",
    "spm_char.model",
    "prophetnet.tokenizer",
)
# A model that has one of these files cannot be used without that file.
ESSENTIAL_FILES = (
    *VOCABULARIES,
    env.TOKENIZER_CONFIG_NAME,
    env.CHAT_TEMPLATE_CONFIG_NAME,
    env.GENERATION_CONFIG_NAME,
    "chat_template.jinja",
    env.SPECIAL_TOKENS_MAP_NAME,
    env.ADDED_TOKENS_NAME,
    "merges.txt",
    "vocab.bpe",
    "dict.wordseg.pickle",
    "entity_vocab.json",
    "enwiki-words-frequency.txt",
)
# A hub is asked for files by name, since not every hub lists a model's files.
_OPTIONAL_FILES = (
    MODULES_NAME,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "preprocessor_config.json",
    _LABELS_NAME,
)
# Taskflow's knowledge mining tasks (WordTag and NPTag) read these.
_KNOWLEDGE_MINING_FILES = ("tags.txt", "termtree_type.csv", "termtree_data", "spo_config.pkl", "name_category_map.json")
_DENSE_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
DEFAULT_POOLING = "1_Pooling/config.json"

_ClassNames = pydantic.TypeAdapter(dict[int, str], config=pydantic.ConfigDict(coerce_numbers_to_str=True))


def download_companions(download: Callable[[str], Path | None]) -> dict[str, Path]:
    """Returns the companions of a model on a hub. `download` gives None for a file that the model lacks."""
    found = {name: path for name in (*ESSENTIAL_FILES, *_OPTIONAL_FILES) if (path := download(name))}
    return found | {name: path for name in _list_module_files(found) if (path := download(name))}


def find_companions(folder: Path) -> dict[str, Path]:
    """Returns the folder's files that a loader reads, with its licence and its model card."""
    found = needed_files(folder, (*ESSENTIAL_FILES, *_OPTIONAL_FILES, *_KNOWLEDGE_MINING_FILES, DEFAULT_POOLING))
    return found | needed_files(folder, _list_module_files(found)) | licence_and_card(folder)


def read_modules(companions: Mapping[str, Path]) -> dict[str, str]:
    """Returns the class name of each sentence-transformers module, by its folder."""
    if MODULES_NAME not in companions:
        return {}
    path = companions[MODULES_NAME]
    try:
        return {module["path"]: module["type"].rpartition(".")[2] for module in json.loads(path.read_bytes())}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise QuantizationError(f"{path} is damaged ({error!r}). Download or copy it again.") from None


def _list_module_files(companions: Mapping[str, Path]) -> list[str]:
    """Returns the names that the files of the sentence-transformers modules may have."""
    return [
        f"{folder}/{name}"
        for folder, kind in read_modules(companions).items()
        if re.fullmatch(r"\d+_\w+", folder)
        for name in (_DENSE_MODULE_FILES if kind == "Dense" else ["config.json"])
    ]


def read_class_names(model: Layer, companions: Mapping[str, Path]) -> dict[int, str]:
    """Returns the name of each class: from the config or, if that has only placeholders, from Taskflow's file."""
    names = {int(index): str(name) for index, name in (model.config.id2label or {}).items()}
    has_placeholders = all(name == f"LABEL_{index}" for index, name in names.items())
    path = companions.get(_LABELS_NAME)
    if path is None or not has_placeholders:
        return names
    try:
        in_file = _ClassNames.validate_python(read_json(path))
    except (QuantizationError, pydantic.ValidationError):
        in_file = {}  # the model itself needs no names
    if in_file.keys() != names.keys():
        _log.warning("%s goes unused: it is no JSON object with a name for each of the %d classes.", path, len(names))
        return names
    return in_file


class _GenerationSettings(pydantic.BaseModel, strict=True):
    """The types that the numeric settings of `generate` must have."""

    eos_token_id: int | list[int] | list[list[int]] | None = None
    pad_token_id: int | None = None
    max_new_tokens: float | None = None
    min_new_tokens: float | None = None
    max_length: float | None = None
    min_length: float | None = None
    num_beams: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None


def check_generation_settings(settings: Mapping[str, object], source: str) -> None:
    """Refuses a setting of the wrong type. PaddleNLP would fail on it only when it generates, and not name it.

    `source` is what the error message calls the file.
    """
    try:
        _GenerationSettings.model_validate(dict(settings))
    except pydantic.ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise QuantizationError(f"{source} has {settings[name]!r} as its {name}, where a number belongs.") from None


def load_generation_config(model: Layer, companions: Mapping[str, Path]) -> None:
    """Loads the generation config among the companions into the model, if there is one and the model can generate."""
    path = companions.get(env.GENERATION_CONFIG_NAME)
    if path and path.exists() and model.can_generate():
        settings = read_json(path)
        check_generation_settings(settings, str(path))
        model.generation_config = GenerationConfig.from_dict(settings)
