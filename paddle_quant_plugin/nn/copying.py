"""Copies a user's model."""

import copy
import inspect
import threading
from contextvars import ContextVar
from types import FunctionType, ModuleType

from paddle.nn import Layer

from ..errors import QuantizationError

# Python copies none of these, and none holds a weight. PaddleOCR-VL has a context variable.
_SHARED_TYPES = (ContextVar, type(threading.Lock()), type(threading.RLock()), threading.local)


def _may_call_layers(forward: object) -> bool:
    """Whether it is a function that refers to anything but modules and numbers. Python copies no function."""
    if not isinstance(forward, FunctionType):
        return False
    names = inspect.getclosurevars(forward)
    known = (*names.nonlocals.values(), *names.globals.values(), *(forward.__defaults__ or ()))
    return not all(isinstance(each, ModuleType | int | float | str | None) for each in known)


def copy_of(model: Layer) -> Layer:
    shared: dict[int, object] = {}
    for name, layer in model.named_sublayers(include_self=True):
        shared |= {id(member): member for member in vars(layer).values() if isinstance(member, _SHARED_TYPES)}
        if _may_call_layers(vars(layer).get("forward")):
            raise QuantizationError(
                f"The forward of {name or 'the model'} is a plain function, which in a copy would go on calling the "
                "original's float layers. Bind it with types.MethodType, or pass inplace=True."
            )
    try:
        return copy.deepcopy(model, shared)
    except Exception as error:  # whatever its attributes make `copy` raise
        raise QuantizationError(
            f"The {type(model).__name__} cannot be copied ({error!r}). Remove that attribute, or pass inplace=True."
        ) from error
