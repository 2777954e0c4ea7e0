"""Teaches `quantize=` to PaddleX's own copy of `from_pretrained`, which loads its dynamic models."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from ..errors import QuantizationError

# A predictor passes nothing on to `from_pretrained`, so the recipe waits here, beside the models that took it.
_pending: ContextVar[tuple[Any, list[type]] | None] = ContextVar("pending", default=None)


@contextlib.contextmanager
def quantizing(recipe: Any, name: str) -> Iterator[None]:
    taken: list[type] = []
    token = _pending.set((recipe, taken))
    try:
        yield
    finally:
        _pending.reset(token)
    if not taken:
        raise QuantizationError(f"{name} runs on an engine that cannot be quantized. Use a Paddle engine for it.")


def patch(module: ModuleType) -> None:
    original = vars(module.PretrainedModel)["from_pretrained"].__func__

    @functools.wraps(original)
    def from_pretrained(cls: type, *args: Any, quantize: Any = None, **options: Any) -> Any:
        if pending := _pending.get():
            quantize = pending[0]
        if quantize is None or quantize is False:
            return original(cls, *args, **options)
        from ..recipe import as_recipe
        from ..workflows import in_memory

        recipe = as_recipe(quantize)
        model = in_memory.quantize(original(cls, *args, **options), recipe, inplace=True)
        if pending:
            pending[1].append(cls)
        return model

    module.PretrainedModel.from_pretrained = classmethod(from_pretrained)
