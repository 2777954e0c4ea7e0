"""Finds code that is not the host's own in a model's layers. The fused path would skip it."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType

from paddle.nn import Layer

from ..surgery import own_method

# The hosts' modules import functions from these, and decorate their own with them.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "decorator", "typing_extensions", __name__.partition(".")[0]}
_NOT_COMPUTING = ("__init__", "extra_repr")  # one host patches the latter on Paddle's own layers, for all


def is_users(member: object, packages: Collection[str]) -> bool:
    """Whether it is a function that was written outside these `packages`. `functools.wraps` does not hide that."""
    function = getattr(member, "__func__", member)
    if not isinstance(function, FunctionType):
        return False
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in packages and package not in _LIBRARIES:
        return True
    return is_users(getattr(function, "__wrapped__", None), packages)  # PaddleNLP wraps a patch on its `forward`


def namespaces(classes: Iterable[type]) -> dict[str, Mapping[str, object]]:
    """Those of these layers' classes and of their bases."""
    found: dict[str, Mapping[str, object]] = {}
    for base in dict.fromkeys(base for each in classes for base in each.__mro__):
        if base not in Layer.__mro__:
            found[f"{base.__module__}.{base.__qualname__}"] = vars(base)
    return found


def modules(classes: Iterable[type], packages: Collection[str]) -> dict[str, Mapping[str, object]]:
    """The host's modules of these classes, whose functions they call."""
    names = {each.__module__ for each in classes if each.__module__.partition(".")[0] in packages}
    return {name: vars(sys.modules[name]) for name in names & sys.modules.keys()}


def in_namespaces(spaces: Mapping[str, Mapping[str, object]], packages: Collection[str]) -> Iterator[str]:
    for space, members in spaces.items():
        for name, member in members.items():
            if name not in _NOT_COMPUTING and is_users(member, packages):
                yield f"{space}.{name}"


def on_instances(layers: Iterable[Layer]) -> Iterator[str]:
    for layer in layers:
        for name in vars(layer):
            if callable(getattr(type(layer), name, None)) and own_method(layer, name):
                yield f"the {name} of a {type(layer).__name__}"
