"""Reads the arguments of an intercepted call to a model, and decides whether the call can take the fused path.

The fused path runs whole transformer blocks in one native call. The host is the library that defines the model.
"""

import functools
import inspect
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ..surgery import users_instance_method
from .change_detection import is_users_function
from .fusion import Fusion, Route
from .transformer import Transformer

Arguments = dict[str, Any]


@functools.cache
def _defaults(method: Callable) -> Arguments:
    """Returns the method's named parameters, after `self`, with their defaults."""
    _self, *parameters = inspect.signature(method).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}


def bind_positional(layer: Layer, args: tuple, method: str = "forward") -> Arguments:
    """Returns a call's positional arguments by name, without any that the method takes as `*args`."""
    return dict(zip(_defaults(getattr(type(layer), method)), args, strict=False))


def bind_arguments(layer: Layer, args: tuple, kwargs: Arguments, method: str = "forward") -> Arguments:
    """Returns every argument of a call of the layer's method by name, with its default unless it was given."""
    defaults = _defaults(getattr(type(layer), method))
    positional = bind_positional(layer, args, method)
    if len(args) > len(defaults) or positional.keys() & kwargs.keys():
        raise TypeError(f"{type(layer).__name__}.{method} got too many arguments, or one of them twice")
    return defaults | positional | kwargs


def fill_from_config(layer: Layer, call: Arguments, names: Iterable[str]) -> None:
    """Replaces each of these arguments that is None with the config's value, as the host does."""
    for name in names:
        if call[name] is None:
            call[name] = getattr(layer.config, name)


def has_users_forward(fusion: Fusion, layer: Layer) -> bool:
    """Returns whether a user has patched the `forward` of the layer's class, and if so records the fallback reason.

    Such a `forward` may take any arguments, so call this function before reading them.
    """
    if not is_users_function(type(layer).forward, fusion.transformer.table_packages):
        return False
    fusion.note_path(f"the forward of its {type(layer).__name__} is not the host's own code")
    return True


def is_set(value: object) -> bool:
    """Returns whether an argument is neither None nor False. `bool` would fail on a tensor."""
    return value is not None and value is not False


def route_call(fusion: Fusion, call: Arguments, supported: Container[str], input: paddle.Tensor | None = None) -> Route:
    """Returns whether this call runs fused, or else why not. The fused path knows only the `supported` arguments."""
    for name, value in call.items():
        if name not in supported and is_set(value):
            return Route(fallback_reason=f"the call asks for {name}")
    if input is not None and paddle.is_grad_enabled() and not input.stop_gradient:
        return Route(fallback_reason="the input needs gradients")
    return fusion.route()


def is_users_method(transformer: Transformer, name: str) -> bool:
    """Returns whether a user has replaced the model's method of this name, on the instance or on its class."""
    model = transformer.model
    return bool(users_instance_method(model, name)) or is_users_function(
        getattr(type(model), name), transformer.table_packages
    )


def only_hides_padding(mask: np.ndarray) -> bool:
    """Returns whether a mask is all ones and zeros. Model families differ in what they make of other values."""
    return bool(((mask == 0) | (mask == 1)).all())
