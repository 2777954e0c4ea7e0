"""Copies a user's model."""

import contextlib
import copy
import functools
import threading
from contextvars import ContextVar
from types import CellType, FunctionType, MethodType
from typing import Any

from paddle.nn import Layer

from ..errors import QuantizationError

# `deepcopy` fails on these types, and none holds a weight, so copies share them.
# PaddleOCR-VL has a context variable.
_SHARED_TYPES = (ContextVar, type(threading.Lock()), type(threading.RLock()), threading.local)


def copy_model(model: Layer) -> Layer:
    """Returns a deep copy of the model, in which a `forward` that was set on an instance calls the copied layers."""
    layers = model.sublayers(include_self=True)
    copies: dict[int, Any] = {  # by the id of each original, as `deepcopy` keeps them
        id(member): member for layer in layers for member in vars(layer).values() if isinstance(member, _SHARED_TYPES)
    }
    try:
        result = copy.deepcopy(model, copies)
    except Exception as error:  # whatever its attributes make `copy` raise
        raise QuantizationError(
            f"The {type(model).__name__} cannot be copied ({error!r}). Remove that attribute, or pass inplace=True."
        ) from error
    # `deepcopy` copies no function, so a `forward` that is a function would still call the original's layers.
    # PaddleNLP wraps a method in such a function.
    for layer in result.sublayers(include_self=True):
        if isinstance(vars(layer).get("forward"), FunctionType):
            vars(layer)["forward"] = _redirect(vars(layer)["forward"], copies)
    return result


def _redirect(value: Any, copies: dict[int, Any]) -> Any:
    """Returns the value with each original object that it refers to replaced by that object's copy."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _redirect(value.__self__, copies))
    if type(value) in (list, tuple) and any(id(each) in copies for each in value):
        return type(value)(_redirect(each, copies) for each in value)
    return _redirect_function(value, copies) if isinstance(value, FunctionType) else value


def _redirect_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """Returns a function like this one, whose globals, closure and defaults refer to the copies."""
    named = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    changed = {name: _redirect(each, copies) for name, each in named.items() if isinstance(each, Layer | MethodType)}
    scope = function.__globals__ | changed if changed else function.__globals__
    cells = tuple(CellType() for _ in function.__closure__ or ())
    result = FunctionType(function.__code__, scope, closure=cells)
    copies[id(function)] = result  # it may refer to itself
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value
            cell.cell_contents = _redirect(original.cell_contents, copies)
    result.__defaults__ = tuple(_redirect(each, copies) for each in function.__defaults__ or ())
    result.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(result, function)  # PaddleNLP reads its signature
    return result
