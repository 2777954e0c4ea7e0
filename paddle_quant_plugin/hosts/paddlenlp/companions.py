"""The files that go with a model's weights, by the names that they take in a folder."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from paddlenlp.utils import env

from ...marks import MANIFEST_NAME, REPORT_FILES
from .class_names import TASKFLOWS_FILE
from .sentence_transformers import MODULES_NAME, module_folders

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
_OUR_OWN = (env.CONFIG_NAME, env.LEGACY_CONFIG_NAME, MANIFEST_NAME, "export.json", *REPORT_FILES)
# Float weights in any format, a graph of them, and the state of their training.
_NO_COMPANION = re.compile(
    r"\..*|.*\.(safetensors|pd\w+|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|tflite)(\.index\.json|\.info|\.data)?"
    r"|(inference|model)\.json|(trainer_state|lora_config|adapter_config)\.json"
)
_LARGEST_BYTES = 100_000_000  # of a file that is not known to be needed


def on_a_hub(find: Callable[[str], Path | None]) -> dict[str, Path]:
    found = {name: path for name in (*ESSENTIAL, *_ASKED_OF_HUBS) if (path := find(name))}
    modules = module_folders(found[MODULES_NAME]) if MODULES_NAME in found else {}
    for folder, kind in modules.items():
        if _MODULE_FOLDER.fullmatch(folder):
            names = [f"{folder}/{name}" for name in (_IN_A_MODULE if kind == "Dense" else _IN_A_MODULE[:1])]
            found |= {name: path for name in names if (path := find(name))}
    return found


def in_folder(folder: Path) -> dict[str, Path]:
    """Its files, and those of sentence-transformers' modules. Other subfolders hold other models, or none."""
    found = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (path.name in ESSENTIAL or _is_companion(path)):
            found[path.name] = path
        elif path.is_dir() and _MODULE_FOLDER.fullmatch(path.name):
            found |= {f"{path.name}/{file.name}": file for file in sorted(path.iterdir()) if file.is_file()}
    return found


def _is_companion(path: Path) -> bool:
    is_the_model = path.name in _OUR_OWN or _NO_COMPANION.fullmatch(path.name)
    return not is_the_model and path.stat().st_size <= _LARGEST_BYTES and os.access(path, os.R_OK)
