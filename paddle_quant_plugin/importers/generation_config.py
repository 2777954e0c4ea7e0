"""Checks the settings that PaddleNLP reads only when it generates, and then fails on without naming them."""

from collections.abc import Mapping
from pathlib import Path

import pydantic
from paddlenlp.generation import GenerationConfig

from ..errors import QuantizationError
from ..runtime.json_io import read_json


class _Settings(pydantic.BaseModel, strict=True):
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


def require_usable(settings: Mapping[str, object], source: str) -> None:
    try:
        _Settings.model_validate(dict(settings))
    except pydantic.ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise QuantizationError(f"{source} has {settings[name]!r} as its {name}, where a number belongs.") from None


def read_generation_config(path: Path) -> GenerationConfig:
    settings = read_json(path)
    require_usable(settings, str(path))
    return GenerationConfig.from_dict(settings)
