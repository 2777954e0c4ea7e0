"""Finds and swaps the layers of a model, their methods and their train or eval mode."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle.nn import Layer

from .vocabulary_head import lent_name

# Quantized folders, and the fingerprints in them, know a tied weight by its name in the embedding, not in these heads.
_HEADS = ("lm_head.", "cls.")


def sublayer(layer: Layer, path: str) -> Layer:
    """Returns the layer at a dotted path, or raises KeyError. The empty path names the layer itself."""
    for name in filter(None, path.split(".")):
        layer = layer._sub_layers[name]
    return layer


def walk_layers(layer: Layer, path: str = "", seen: set[Layer] | None = None) -> Iterator[tuple[str, Layer]]:
    """Yields the layer and all layers below it, with their paths.

    A shared layer is yielded at each of its paths, and its sublayers only under the first.
    """
    seen = set() if seen is None else seen
    yield path, layer
    if layer in seen:
        return
    seen.add(layer)
    for name, child in layer._sub_layers.items():
        if child is not None:
            yield from walk_layers(child, join_path(path, name), seen)


def weight_matrices(layer: Layer) -> list[paddle.Tensor]:
    """Returns the parameters of two or more axes that the layer itself computes with."""
    own = (each for name, each in layer._parameters.items() if name != lent_name(layer))
    return [each for each in own if each is not None and len(each.shape) > 1]


def join_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_within(name: str, path: str) -> bool:
    """Returns whether a layer or tensor is the one at `path`, or lies below it."""
    return not path or name == path or name.startswith(f"{path}.")


def relative_path(name: str, path: str) -> str:
    """Returns the name of a layer or tensor within the layer at `path`."""
    return name.removeprefix(path).removeprefix(".")


def _transfer_hooks(old: Layer, new: Layer) -> None:
    new._forward_pre_hooks = old._forward_pre_hooks
    new._forward_post_hooks = old._forward_post_hooks


def replace_at(model: Layer, path: str, new: Layer) -> Layer:
    """Replaces the layer at one path, transfers its hooks, and returns the model. The empty path replaces the model."""
    old = sublayer(model, path)
    _transfer_hooks(old, new)
    if not path:
        return new
    parent_path, _, name = path.rpartition(".")
    parent = sublayer(model, parent_path)
    parent._sub_layers[name] = new
    if vars(parent).get(name) is old:
        vars(parent)[name] = new
    return model


def replace_everywhere(model: Layer, replacements: Mapping[Layer, Layer]) -> Layer:
    """Replaces layers in every place that holds them, and transfers their hooks.

    Returns the model, or its replacement if the model is itself one of the replaced layers.
    """
    for parent in model.sublayers(include_self=True):
        for holder in (parent._sub_layers, vars(parent)):
            for name, child in list(holder.items()):
                if isinstance(child, Layer) and child in replacements:
                    holder[name] = replacements[child]
    for old, new in replacements.items():
        _transfer_hooks(old, new)
    return replacements.get(model, model)


class _Override(functools.partial):
    """A function bound to one layer. Unlike a method, it follows the layer through `pickle` as well as `deepcopy`.

    Attributes:
        name: The name of the method that it replaces.
        displaced: What the instance itself had under that name, if anything.
    """

    name: str
    displaced: Callable | None

    @property
    def __signature__(self) -> inspect.Signature:
        """Returns the replaced method's signature, since a trainer chooses its data's columns by that of `forward`."""
        (layer,) = self.args
        return inspect.signature(original_method(layer, self.name))


def override(layer: Layer, name: str, function: Callable) -> None:
    """Replaces a method on one instance. `function` gets the layer as its first argument."""
    method = _Override(function, layer)
    method.name = name
    method.displaced = users_instance_method(layer, name)
    vars(layer)[name] = method


def has_override(layer: Layer, name: str) -> bool:
    return isinstance(vars(layer).get(name), _Override)


def users_instance_method(layer: Layer, name: str) -> Callable | None:
    """Returns the method that someone other than `override` has set on this instance, if there is one."""
    method = vars(layer).get(name)
    return method.displaced if isinstance(method, _Override) else method


def original_method(layer: Layer, name: str) -> Callable:
    """Returns the bound method that the layer would have without `override`."""
    method = vars(layer).get(name)
    if isinstance(method, _Override) and method.displaced:
        return method.displaced
    return inspect.getattr_static(type(layer), name).__get__(layer, type(layer))


def remove_overrides(model: Layer) -> None:
    """Undoes `override` throughout a model."""
    for layer in model.sublayers(include_self=True):
        for name, method in list(vars(layer).items()):
            if isinstance(method, _Override):
                del vars(layer)[name]
                if method.displaced:
                    vars(layer)[name] = method.displaced


@contextlib.contextmanager
def _replacing_attribute(name: str, values: Mapping[Layer, object]) -> Iterator[None]:
    """Temporarily sets the attribute `name` of each layer to that layer's value in `values`."""
    before = {layer: vars(layer).get(name) for layer in values}
    for layer, value in values.items():
        vars(layer)[name] = value
    try:
        yield
    finally:
        for layer, own_value in before.items():
            if own_value is None:
                del vars(layer)[name]
            else:
                vars(layer)[name] = own_value


def replacing_forward(forwards: Mapping[Layer, Callable]) -> contextlib.AbstractContextManager[None]:
    """Temporarily has each function called in place of its layer's `forward`, with the same arguments."""
    return _replacing_attribute("forward", forwards)


def watching(watchers: Mapping[Layer, Callable[[paddle.Tensor], None]]) -> contextlib.AbstractContextManager[None]:
    """Temporarily calls each watcher with its layer's first input. A hook would miss an input passed by keyword."""

    def watched(forward: Callable, watcher: Callable[[paddle.Tensor], None], *args: Any, **kwargs: Any) -> Any:
        watcher(next(iter((*args, *kwargs.values()))))
        return forward(*args, **kwargs)

    forwards = {layer: functools.partial(watched, layer.forward, watcher) for layer, watcher in watchers.items()}
    return replacing_forward(forwards)


def has_hooks(layer: Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


@contextlib.contextmanager
def adding_hooks(hooks: Iterable[tuple[Layer, Callable]]) -> Iterator[None]:
    """Temporarily has each hook called after its layer, with the layer, its inputs and its output."""
    with contextlib.ExitStack() as undo:
        for layer, hook in hooks:
            undo.callback(layer.register_forward_post_hook(hook).remove)
        yield


@contextlib.contextmanager
def without_hooks(model: Layer) -> Iterator[None]:
    """Temporarily turns off the forward hooks of all layers."""
    layers = list(filter(has_hooks, model.sublayers(include_self=True)))
    with contextlib.ExitStack() as undo:
        for name in ("_forward_pre_hooks", "_forward_post_hooks"):
            undo.enter_context(_replacing_attribute(name, {layer: OrderedDict() for layer in layers}))
        yield


@contextlib.contextmanager
def evaluating(model: Layer) -> Iterator[None]:
    """Temporarily puts the model in eval mode without gradients. Afterwards every layer has the mode that it had."""
    with _replacing_attribute("training", dict.fromkeys(model.sublayers(include_self=True), False)), paddle.no_grad():
        yield


def tensor_aliases(model: Layer) -> list[list[str]]:
    """Returns the names of each distinct tensor in the state dict. A tensor is stored under its first name."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model.state_dict().items():
        groups.setdefault(id(tensor), []).append(name)
    return [sorted(names, key=lambda name: name.startswith(_HEADS)) for names in groups.values()]


def shared_names(model: Layer) -> set[str]:
    """Returns the names in the state dict whose tensor has another name too."""
    return {name for names in tensor_aliases(model) if len(names) > 1 for name in names}


def freeze(model: Layer) -> None:
    """Stops the gradients of all parameters. Those of the model's inputs stay right."""
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for layer in model.sublayers():
        if isinstance(layer, paddle.nn.LayerNorm) and not users_instance_method(layer, "forward"):
            override(layer, "forward", _frozen_layer_norm)


def _frozen_layer_norm(norm: paddle.nn.LayerNorm, input: paddle.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Normalizes as usual. On a CPU, Paddle 3.3 would leave a frozen weight out of the input's gradient."""
    weight = norm.weight
    if weight is not None and weight.stop_gradient and not input.stop_gradient:
        weight = weight.detach()
        weight.stop_gradient = False
        attributes = vars(norm) | {"weight": weight}
        norm = object.__new__(type(norm))
        vars(norm).update(attributes)
    return type(norm).forward(norm, input, *args, **kwargs)
