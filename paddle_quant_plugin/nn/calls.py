"""Reads a call meant for the host's forward method."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle


@functools.cache
def _parameters(method: Callable) -> dict[str, Any]:
    named = list(inspect.signature(method).parameters.values())[1:]
    return {each.name: each.default for each in named if each.kind is each.POSITIONAL_OR_KEYWORD}


def by_name(layer: paddle.nn.Layer, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    defaults = _parameters(type(layer).forward)
    if len(args) > len(defaults) or kwargs.keys() & set(list(defaults)[: len(args)]):
        raise TypeError(f"{type(layer).__name__}.forward got too many arguments, or one of them twice")
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def unsupported(call: dict[str, Any], supported: set[str], inputs: Any) -> str | None:
    for name, value in call.items():
        if name not in supported and value is not None and value is not False:
            return f"the call asks for {name}"
    return (
        "the input needs gradients"
        if inputs is not None and paddle.is_grad_enabled() and not inputs.stop_gradient
        else None
    )
