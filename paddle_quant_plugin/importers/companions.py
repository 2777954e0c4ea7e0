"""The files that go with a model's weights, by the names that they take in a folder."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import pydantic
from paddle.nn import Layer
from paddlenlp.utils import env

from ..errors import QuantizationError
from ..runtime.json_io import read_json
from ..runtime.model_folders import licence_and_card, needed_files
from .sentence_transformers import MODULES_NAME, module_folders

TASKFLOWS_FILE = "id2label.json"
# Any one of these makes a tokenizer.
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
# A model cannot be used without those of these that it has.
ESSENTIAL = (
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
# A hub is asked for files by name, since not every one lists them.
_ASKED_OF_HUBS = (
    MODULES_NAME,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "preprocessor_config.json",
    TASKFLOWS_FILE,
)
_IN_A_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")
_MODULE_FOLDER = re.compile(r"\d+_\w+")
_USUAL_POOLING = "1_Pooling/config.json"
_OF_KNOWLEDGE_MINING = ("tags.txt", "termtree_type.csv", "termtree_data", "spo_config.pkl", "name_category_map.json")

_log = logging.getLogger(__name__)
_Names = pydantic.TypeAdapter(dict[int, str], config=pydantic.ConfigDict(coerce_numbers_to_str=True))


def on_a_hub(find: Callable[[str], Path | None]) -> dict[str, Path]:
    found = {name: path for name in (*ESSENTIAL, *_ASKED_OF_HUBS) if (path := find(name))}
    return found | {name: path for name in _module_files(found) if (path := find(name))}


def in_folder(folder: Path) -> dict[str, Path]:
    """Returns those of its files that a loader reads, with its licence and its model card."""
    found = needed_files(folder, (*ESSENTIAL, *_ASKED_OF_HUBS, *_OF_KNOWLEDGE_MINING, _USUAL_POOLING))
    return found | needed_files(folder, _module_files(found)) | licence_and_card(folder)


def _module_files(found: Mapping[str, Path]) -> list[str]:
    """Returns the names that the files of sentence-transformers' modules may have."""
    modules = module_folders(found[MODULES_NAME]) if MODULES_NAME in found else {}
    return [
        f"{folder}/{name}"
        for folder, kind in modules.items()
        if _MODULE_FOLDER.fullmatch(folder)
        for name in (_IN_A_MODULE if kind == "Dense" else _IN_A_MODULE[:1])
    ]


def names_in_config(model: Layer) -> dict[int, str]:
    return {int(number): str(name) for number, name in (model.config.id2label or {}).items()}


def class_names(model: Layer, companions: Mapping[str, Path]) -> dict[int, str]:
    """Where the config has only the host's placeholders, those of the file that Taskflow reads."""
    names = names_in_config(model)
    has_placeholders = all(name == f"LABEL_{number}" for number, name in names.items())
    path = companions.get(TASKFLOWS_FILE)
    if path is None or not has_placeholders:
        return names
    try:
        in_file = _Names.validate_python(read_json(path))
    except (QuantizationError, pydantic.ValidationError):
        in_file = {}  # the model itself needs no names
    if in_file.keys() != names.keys():
        _log.warning("%s goes unused: it is no JSON object with a name for each of the %d classes.", path, len(names))
        return names
    return in_file
