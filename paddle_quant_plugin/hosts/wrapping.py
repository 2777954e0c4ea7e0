"""Wraps a host's functions. `wrap` is given the original, and returns what stands in for it."""

import functools
import sys
from collections.abc import Callable

Wrap = Callable[[Callable], Callable]
_SHARING_PACKAGES = ("paddlex", "paddleocr")  # the second imports the first one's functions


def wrapped(original: Callable, wrap: Wrap) -> Callable:
    return functools.wraps(original)(wrap(original))


def wrap_everywhere(original: Callable, wrap: Wrap) -> None:
    """Each module of the hosts that has imported the function holds a reference of its own."""
    replacement = wrapped(original, wrap)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _SHARING_PACKAGES and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)
