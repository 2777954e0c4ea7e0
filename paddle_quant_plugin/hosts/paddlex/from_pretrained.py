"""Teaches `quantize=` to PaddleX's own copy of `from_pretrained`, which loads its dynamic models."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...context import set_context
from ...errors import QuantizationError
from ...result_files import has_manifest
from ...runtime.unpickling import data_only_pickles
from ...workflows.keyword import recipe_asked_for
from ..patches import PADDLEX_DYNAMIC_MODELS
from ..patching import apply_on_first_use
from .documents.models import is_document_class

if TYPE_CHECKING:
    from paddle.nn import Layer

    from ...recipe import Recipe


@dataclass
class _Request:
    recipe: Recipe
    was_applied: bool = False


# A predictor passes nothing on to `from_pretrained`, so the recipe waits here.
_pending: ContextVar[_Request | None] = ContextVar("pending", default=None)


@contextlib.contextmanager
def quantizing(recipe: Recipe, model_name: str) -> Iterator[None]:
    """Models that are loaded meanwhile are quantized. If there is none, the error names `model_name`."""
    apply_on_first_use(PADDLEX_DYNAMIC_MODELS)
    request = _Request(recipe)
    with set_context(_pending, request):
        yield
    if not request.was_applied:
        raise QuantizationError(f"{model_name} runs on an engine that cannot be quantized. Use a Paddle engine for it.")


def _document_folder(cls: type, name: object, args: tuple) -> Path | None:
    is_folder = isinstance(name, str | os.PathLike) and os.path.isdir(name)
    return Path(str(name)) if is_folder and not args and is_document_class(cls) else None


def _quantized(cls: type, folder: Path | None, options: dict[str, Any], recipe: Recipe, load: Callable) -> Layer:
    """`load` gives the float model."""
    from ...checkpoints.float_model import already_quantized
    from ...workflows.dynamic import in_memory

    if folder:
        from .documents.loading import load_cached

        if has_manifest(folder):
            raise already_quantized(f"{folder} is an output of paddle-quant-plugin")
        cached = load_cached(cls, folder, options, recipe)
        if cached is not None:
            return cached
    with data_only_pickles(folder or "the model's folder"):
        model = load()
    return in_memory.quantize(model, recipe, inplace=True)


def model_loader(original: Callable) -> Callable:
    def from_pretrained(
        cls: type, pretrained_model_name_or_path: object, *args: object, quantize: Any = None, **options: Any
    ) -> Layer:
        load = functools.partial(original, cls, pretrained_model_name_or_path, *args, **options)
        folder = _document_folder(cls, pretrained_model_name_or_path, args)
        request = _pending.get()
        recipe = request.recipe if request else recipe_asked_for(quantize)
        if recipe is None:
            if folder is None or not has_manifest(folder):
                return load()
            from .documents.loading import load_result

            return load_result(cls, folder, options)

        model = _quantized(cls, folder, options, recipe, load)
        if request:
            request.was_applied = True
        return model

    return from_pretrained
