"""Detects changes to a model, such as a new hook or a patched method, that the fused path would ignore.

The fused path runs whole transformer blocks in one native call, and never calls the layers that it replaces. The host
is the library that defines those layers, such as PaddleNLP.
"""

import operator
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from types import FunctionType
from typing import NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ..layers import INPUT_STEP, QuantizedLayer, is_plain
from ..surgery import has_hooks, users_instance_method
from ..tensors import view

IN_TRAINING = "the model is in training mode"

_SLOTS = ("_sub_layers", "_parameters", "_buffers", "_forward_pre_hooks", "_forward_post_hooks")
_SETTING_TYPES = (bool, int, float, str, FunctionType, type(None))
_BOOKKEEPING = set(vars(Layer()))

# The hosts' modules import functions and decorators from these packages, so those do not count as a user's code.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "decorator", "typing_extensions", __name__.partition(".")[0]}
_NOT_COMPUTING = ("__init__", "extra_repr")  # a host patches `extra_repr` on Paddle's own layers, process-wide


class LayerDescription(NamedTuple):
    """A layer without its tensors. `settings` are its plain attributes, such as an epsilon or an activation."""

    kind: type
    settings: dict[str, object]


def describe_layer(layer: Layer, idle_settings: Collection[str]) -> LayerDescription:
    """Returns a layer's class and settings, without the `idle_settings`, which do not affect what it computes.

    All linear layers get the same description, since the kernels' operands hold all that matters about them.
    """
    if isinstance(layer, QuantizedLayer) or is_plain(layer, paddle.nn.Linear):
        return LayerDescription(QuantizedLayer, {})
    settings: dict[str, object] = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, _SETTING_TYPES) and name not in _BOOKKEEPING and name not in idle_settings
    }
    return LayerDescription(type(layer), settings)


def describe_difference(one: Sequence[LayerDescription], other: Sequence[LayerDescription]) -> str | None:
    """Names the first layer or setting of `one` that differs in the `other`, or returns None if none does."""
    if [each.kind for each in one] != [each.kind for each in other]:
        return "a layer"
    for first, second in zip(one, other, strict=True):
        for name, value in first.settings.items():
            if second.settings.get(name) != value:
                return f"the {name} of a {first.kind.__name__}"
    return None


def _watched_attributes(layer: Layer) -> list[str]:
    """Returns the names of the layer's attributes that bear on what it computes."""
    if isinstance(layer, QuantizedLayer):
        return ["is_accelerated", "float_type"]
    return ["training", "forward", *describe_layer(layer, ()).settings]


class Snapshot:
    """The state of some layers at one moment. A swapped layer, tensor, hook, method or setting makes it stale.

    Args:
        layers: The layers that the fused path replaces.
        packages: The packages whose code the fused path is known to reproduce. Code from elsewhere is a user's.
        callers: Layers whose `forward` the fused path replaces, but which are still called. Only their classes are
            watched, since their hooks still run.
    """

    def __init__(self, layers: Sequence[Layer], packages: Collection[str], callers: Sequence[Layer] = ()) -> None:
        self.layers = layers
        self.parameters = [each for layer in layers for each in layer._parameters.values() if each is not None]
        self._packages = packages
        self._instances = (*layers, *callers)
        classes = dict.fromkeys(map(type, self._instances))
        bases = dict.fromkeys(base for each in classes for base in each.__mro__ if base not in Layer.__mro__)
        modules = {each.__module__ for each in classes if each.__module__.partition(".")[0] in packages}
        # The code that the layers run: their classes, and the host's modules, whose functions those call.
        self._code: dict[str, Mapping] = {f"{base.__module__}.{base.__qualname__}": vars(base) for base in bases}
        self._code |= {name: vars(sys.modules[name]) for name in modules & sys.modules.keys()}

        slots = [getattr(layer, slot) for layer in layers for slot in _SLOTS]
        spaces = [*slots, *self._code.values()]
        self._members = [space.values() for space in spaces if space]
        self._counted = [*spaces, *map(vars, layers)]
        settings = [(vars(layer), name) for layer in layers for name in _watched_attributes(layer)]
        self._setting_owners = [attributes for attributes, _ in settings]
        self._setting_names = [name for _, name in settings]

        self._quantized = [layer for layer in layers if isinstance(layer, QuantizedLayer)]
        self._allocated = [parameter for parameter in self.parameters if parameter._is_initialized()]
        scales = [layer._buffers[INPUT_STEP] for layer in self._quantized if INPUT_STEP in layer._buffers]
        self._scales = list(map(view, scales))
        self._tensors = self._allocated + [layer.qweight for layer in self._quantized] + scales
        self._held = list(self._objects())
        self._state = self._current_state()

    def _objects(self) -> Iterator[object]:
        """Yields all that is compared by identity."""
        settings = map(dict.get, self._setting_owners, self._setting_names)
        return chain(*self._members, map(type, self._instances), settings)

    def _current_state(self) -> list[object]:
        """Returns all that is compared by value."""
        return [
            *map(len, self._counted),
            *map(paddle.Tensor.data_ptr, self._tensors),
            *map(np.ndarray.tobytes, self._scales),
        ]

    def is_current(self) -> bool:
        """Returns whether nothing that is watched has changed since the snapshot was taken."""
        # This runs for every call of the model, so it stays out of Python loops.
        return self._current_state() == self._state and all(map(operator.is_, self._objects(), self._held))

    def needs_gradients(self) -> bool:
        """Returns whether a call now would have to compute gradients for one of the layers' parameters."""
        return paddle.is_grad_enabled() and not all(parameter.stop_gradient for parameter in self.parameters)

    def find_users_code(self) -> str | None:
        """Returns a fallback reason if a layer would run a method or a function that is not the host's own code."""
        for layer in self.layers:
            for name in vars(layer):
                if callable(getattr(type(layer), name, None)) and users_instance_method(layer, name):
                    return f"the {name} of a {type(layer).__name__} is not the host's own code"
        for space, members in self._code.items():
            for name, member in members.items():
                if name not in _NOT_COMPUTING and is_users_function(member, self._packages):
                    return f"{space}.{name} is not the host's own code"
        return None

    def fallback_reason(self) -> str | None:
        """Returns why the fused path cannot replace these layers, or None if it can."""
        if any(layer.training for layer in self.layers if not isinstance(layer, QuantizedLayer)):
            return IN_TRAINING
        if any(map(has_hooks, self.layers)):
            return "a layer has forward hooks"
        is_accelerated = any(layer.is_accelerated for layer in self._quantized)
        if is_accelerated or not all(parameter.place.is_cpu_place() for parameter in self._allocated):
            return "it is on an accelerator"
        is_cast = any(layer.float_type != "float32" for layer in self._quantized)
        if is_cast or any(parameter.dtype != paddle.float32 for parameter in self.parameters):
            return "the model was cast to another type than float32"
        return self.find_users_code()


def is_users_function(member: object, packages: Collection[str]) -> bool:
    """Returns whether this is a function from outside these `packages`. `functools.wraps` does not hide that."""
    function = getattr(member, "__func__", member)
    if not isinstance(function, FunctionType):
        return False
    package = function.__globals__.get("__name__", "").partition(".")[0]
    if package not in packages and package not in _LIBRARIES:
        return True
    # PaddleNLP wraps a patched `forward` in a function of its own, so the wrapped function is checked too.
    return is_users_function(getattr(function, "__wrapped__", None), packages)
