"""Adds `quantize` to PaddleX's own copy of `from_pretrained`, which loads its dynamic models."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...context import set_context
from ...errors import QuantizationError
from ...recipe import Recipe
from ...result_files import has_manifest
from ...runtime.unpickling import data_only_pickles
from ...workflows.keyword import recipe_asked_for
from ..patches import PADDLEX_DYNAMIC_MODELS
from ..patching import apply_on_first_use
from .catalog import is_document_class

if TYPE_CHECKING:
    from paddle.nn import Layer


@dataclass
class _PendingRecipe:
    """A recipe on its way from `create_predictor` to `from_pretrained`. The predictor between passes nothing on."""

    recipe: Recipe
    was_applied: bool = False


_pending_recipe: ContextVar[_PendingRecipe | None] = ContextVar("pending_recipe", default=None)


@contextlib.contextmanager
def quantizing_loaded_models(recipe: Recipe, model_name: str) -> Iterator[None]:
    """Has `from_pretrained` quantize each model that it loads within the block, and raises if it loads none."""
    apply_on_first_use(PADDLEX_DYNAMIC_MODELS)
    pending = _PendingRecipe(recipe)
    with set_context(_pending_recipe, pending):
        yield
    if not pending.was_applied:
        raise QuantizationError(f"{model_name} runs on an engine that cannot be quantized. Use a Paddle engine for it.")


def model_loader(original: Callable) -> Callable:
    """Makes `from_pretrained` take `quantize` and the folders of quantized document models."""

    def from_pretrained(
        cls: type, pretrained_model_name_or_path: object, *args: object, quantize: Any = None, **options: Any
    ) -> Layer:
        name = pretrained_model_name_or_path
        is_folder = isinstance(name, str | os.PathLike) and os.path.isdir(name)
        document_folder = Path(str(name)) if is_folder and not args and is_document_class(cls) else None
        pending = _pending_recipe.get()
        recipe = pending.recipe if pending else recipe_asked_for(quantize)
        if pending:
            pending.was_applied = True

        if document_folder and (recipe or has_manifest(document_folder)):
            from .documents.checkpoint import load_quantized

            model = load_quantized(cls, document_folder, options, recipe)
            if model is not None:
                return model
        if recipe is None:
            return original(cls, name, *args, **options)
        from ...workflows.dynamic import in_memory

        with data_only_pickles(document_folder or "the model's folder"):
            model = original(cls, name, *args, **options)
        return in_memory.quantize(model, recipe, inplace=True)

    return from_pretrained
