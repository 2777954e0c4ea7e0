"""Reads a model's inference.yml as data, and refuses a folder that PaddleX would take for more than that."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..errors import QuantizationError
from ..graphs.files import PADDLEX_CONFIG, find_graph
from ..runtime.json_io import MOST_BYTES, read_json
from ..runtime.model_folders import is_own_file, needed_files, own_file
from ..runtime.sandbox import try_template
from ..runtime.unpickling import data_only_pickles

_MOST_VALUES = 2_000_000  # with every alias expanded
_MOST_DEPTH = 64
# Numbers, with signs and the four operations. A power could take hours.
_ARITHMETIC = re.compile(r"(?!.*\*\s*\*)[0-9.eE+\-*/() ]{1,100}")
_READ_BY_PADDLEX = (
    "inference.*",
    "model*",
    "*.json",
    "*.jinja",
    "*.tiktoken",
    "tokenizer.model",
    "merges.txt",
    "scaler.pkl",
    "tokenizer/*",
    "assets/*",
)
_PATHS_OF_TOKENIZER = ("vocab_file", "merges_file", "chat_template")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Paddle's exporters write tuples with Python's tag."""


_Loader.add_constructor("tag:yaml.org,2002:python/tuple", yaml.SafeLoader.construct_sequence)


def _not_data(path: Path, cause: str) -> QuantizationError:
    return QuantizationError(f"{path} {cause}, and a model folder may hold only data. Mend it, or get another copy.")


def _require_bounded(content: bytes, path: Path) -> None:
    """Aliases can make a small file expand without end. The events are counted before anything is built."""
    sizes: dict[str | None, int] = {}
    open_nodes: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, _MOST_VALUES)  # one that is still open would hold itself
        elif isinstance(event, yaml.ScalarEvent):
            count += 1
            sizes[event.anchor] = 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = count - start
        if count > _MOST_VALUES or len(open_nodes) > _MOST_DEPTH:
            raise _not_data(path, f"expands to over {_MOST_VALUES:,} values or {_MOST_DEPTH} levels")


def _scales_in(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        yield value.get("scale")
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _scales_in(each)


def read_config(folder: str | Path) -> Any:
    """Returns None if there is no inference.yml."""
    path = Path(folder, PADDLEX_CONFIG)
    if not os.path.lexists(path):
        return None
    if own_file(path, path.parent).stat().st_size > MOST_BYTES:
        raise _not_data(path, f"is larger than {MOST_BYTES >> 20} MB")
    try:
        content = path.read_bytes()
        _require_bounded(content, path)
        config = yaml.load(content, _Loader)
    except yaml.constructor.ConstructorError as error:
        raise _not_data(path, f"asks for a Python object ({error.problem})") from None
    except yaml.YAMLError as error:
        # PaddleX has another parser, which must not be given what this one could not check.
        raise QuantizationError(f"{path} is damaged ({' '.join(str(error).split())}). Restore it.") from None
    for scale in _scales_in(config):
        # PaddleX gives this text to `eval`, so that it can be 1./255.
        if isinstance(scale, str) and not _ARITHMETIC.fullmatch(scale):
            raise _not_data(path, f"has the scale {scale[:60]!r}, which is no arithmetic")
    return config


def model_name(config: Any) -> str | None:
    with contextlib.suppress(TypeError, KeyError):
        return str(config["Global"]["model_name"])
    return None


def dictionary_of(config: Any) -> list[str] | None:
    """Returns a text recognizer's characters."""
    with contextlib.suppress(TypeError, KeyError):
        if config["PostProcess"]["name"] == "CTCLabelDecode":
            return list(map(str, config["PostProcess"]["character_dict"]))
    return None


def name_in(folder: str | Path) -> str | None:
    return model_name(read_config(folder))


def require_data_folder(folder: Path) -> None:
    """Checks all that can be checked before PaddleX is given the folder."""
    read_config(folder)
    files = needed_files(folder, _READ_BY_PADDLEX)
    graph = find_graph(folder)
    if graph:
        from ..graphs.integrity import require_self_contained

        require_self_contained(graph)
    for name, path in files.items():
        if path.name == "tokenizer_config.json":
            _require_own_vocabulary(path, folder)
        elif name == "chat_template.jinja":
            try_template(path.read_text("utf-8", "replace"))


@contextlib.contextmanager
def opening_as_data(folder: Path) -> Iterator[None]:
    """Surrounds a call that has PaddleX open the folder."""
    require_data_folder(folder)
    with data_only_pickles(folder):
        yield


def _require_own_vocabulary(path: Path, folder: Path) -> None:
    """PaddleX prefers a file that the tokenizer's config names to the one beside it."""
    settings = read_json(path)
    for name in _PATHS_OF_TOKENIZER:
        value = settings.get(name)
        if isinstance(value, str) and os.path.exists(value) and not is_own_file(Path(value), folder):
            raise _not_data(path, f"has a {name} outside the folder")
    if isinstance(settings.get("chat_template"), str):
        try_template(settings["chat_template"])
