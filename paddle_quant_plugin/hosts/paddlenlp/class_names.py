"""The names of a model's classes."""

import logging
from collections.abc import Mapping
from pathlib import Path

import pydantic
from paddle.nn import Layer

from ...errors import QuantizationError
from ...runtime.documents import read_json

_log = logging.getLogger(__name__)
TASKFLOWS_FILE = "id2label.json"
_Names = pydantic.TypeAdapter(dict[int, str], config=pydantic.ConfigDict(coerce_numbers_to_str=True))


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
