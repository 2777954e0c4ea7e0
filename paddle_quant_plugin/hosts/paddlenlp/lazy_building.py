"""What it takes to build PaddleNLP's models without their weights."""

from collections.abc import Callable
from importlib import import_module

from paddlenlp.transformers import PretrainedModel

from .. import lazy_building

_FAMILIES_WITH_ONE_ROTARY_TABLE = ("llama", "qwen2", "mistral")


def without_weights(construct: Callable[[], PretrainedModel]) -> PretrainedModel:
    modules = [import_module(f"paddlenlp.transformers.{each}.modeling") for each in _FAMILIES_WITH_ONE_ROTARY_TABLE]
    return lazy_building.without_weights(construct, PretrainedModel, modules)
