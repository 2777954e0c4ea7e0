"""The names of a model's classes."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import pydantic
from paddle.nn import Layer

from ...errors import QuantizationError
from ...runtime.documents import read_json

TASKFLOWS_FILE = "id2label.json"
_Names = pydantic.TypeAdapter(dict[int, str], config=pydantic.ConfigDict(coerce_numbers_to_str=True))


def names_in_config(model: Layer) -> dict[int, str]:
    return {int(number): str(name) for number, name in (model.config.id2label or {}).items()}


def class_names(model: Layer, companions: Mapping[str, Path]) -> dict[int, str]:
    """Where the config has only the host's placeholders, those of the file that Taskflow reads."""
    names = names_in_config(model)
    has_placeholders = all(name == f"LABEL_{number}" for number, name in names.items())
    if has_placeholders and TASKFLOWS_FILE in companions:
        # Other programs keep other things under this name. Without names, a label is refused unless it is a number.
        with contextlib.suppress(QuantizationError, pydantic.ValidationError):
            in_file = _Names.validate_python(read_json(companions[TASKFLOWS_FILE]))
            return in_file if in_file.keys() == names.keys() else names
    return names
