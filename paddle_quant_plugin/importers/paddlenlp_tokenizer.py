"""Builds a PaddleNLP tokenizer from a model's files, also where AutoTokenizer fails on them."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import paddlenlp.transformers as zoo
from paddlenlp.transformers.tokenizer_utils_base import PretrainedTokenizerBase
from paddlenlp.utils import env

from ..errors import QuantizationError
from ..runtime.disks import scratch_folder
from ..runtime.json_io import read_json, write_json
from ..runtime.unpickling import data_only_pickles
from .companions import VOCABULARIES
from .locate import ModelFiles
from .tokenizer_settings import paths_in, read_settings, try_templates

# The older encoders on Hugging Face name no special token, since their own classes know these.
_ENCODERS_SPECIAL_TOKENS = (
    {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"},
    {"pad_token": "<pad>", "unk_token": "<unk>", "cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"},
)


@contextlib.contextmanager
def copy_for_host(companions: Mapping[str, Path], source: object) -> Iterator[Path]:
    """Gives a folder to load the tokenizer from. The host writes into it, and opens any file that its config names."""
    try_templates(companions)
    with scratch_folder() as folder, data_only_pickles(source):
        for name, path in companions.items():
            if "/" not in name:
                shutil.copyfile(path, folder / name)
        if env.TOKENIZER_CONFIG_NAME in companions:
            settings = read_json(folder / env.TOKENIZER_CONFIG_NAME)
            write_json(folder / env.TOKENIZER_CONFIG_NAME, settings | dict.fromkeys(paths_in(settings)))
        yield folder


def load_host_tokenizer(files: ModelFiles) -> PretrainedTokenizerBase:
    config = dict(files.config)
    config.pop("quantization_config", None)
    with copy_for_host(files.companions, files.name) as folder:
        write_json(folder / env.CONFIG_NAME, config)
        try:
            return zoo.AutoTokenizer.from_pretrained(str(folder))
        except Exception:  # it fails in many ways on Hugging Face's folders
            return tokenizer_from_vocabulary(folder)


def tokenizer_from_vocabulary(folder: Path, **options: object) -> PretrainedTokenizerBase:
    """The class goes by the kind of vocabulary file alone. `options` are for it, and win over the folder's settings."""
    files = {path.name: path for path in folder.iterdir()}
    if files.keys().isdisjoint(VOCABULARIES):
        raise QuantizationError(f"{folder} has no tokenizer. Save the model's own into it, with its save_pretrained.")
    settings = read_settings(files)
    stored = settings.special_tokens | {
        "model_max_length": settings.model_max_length,
        "padding_side": settings.padding_side,
    }
    options = {name: value for name, value in stored.items() if value} | options

    if env.FULL_TOKENIZER_NAME in files:
        options = _fast_options(folder) | options
        tokenizer = zoo.PretrainedTokenizerFast(tokenizer_file=str(files[env.FULL_TOKENIZER_NAME]), **options)
    elif "vocab.txt" in files:
        options.setdefault("do_lower_case", settings.do_lower_case)
        tokenizer = zoo.BertTokenizer(str(files["vocab.txt"]), **options)
    else:
        tokenizer = zoo.GPTTokenizer(str(files["vocab.json"]), str(files["merges.txt"]), **options)

    if settings.chat_template and not os.path.exists(str(settings.chat_template)):
        tokenizer.init_chat_template(settings.chat_template)
    return tokenizer


def _fast_options(folder: Path) -> dict[str, object]:
    """What `tokenizer.json` does not say, and a family's own tokenizer class would know."""
    options: dict[str, object] = {}
    added = {token["content"] for token in read_json(folder / env.FULL_TOKENIZER_NAME).get("added_tokens", [])}
    for usual in _ENCODERS_SPECIAL_TOKENS:
        if added.issuperset(usual.values()):
            options |= usual

    input_names = ["input_ids", "attention_mask"]
    segment_count = read_json(folder / env.CONFIG_NAME).get("type_vocab_size", 0)
    if segment_count > 1:
        input_names.append("token_type_ids")
    options["model_input_names"] = input_names
    return options
