"""Finds and swaps the layers of a model, their methods and their mode."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle.nn import Layer

from .vocabulary_head import lent_name

# Stored results, and the fingerprints in them, know a tied table by its name in the embedding.
_HEADS = ("lm_head.", "cls.")


def sublayer(layer: Layer, path: str) -> Layer:
    """Raises KeyError if there is none. The empty path names the layer itself."""
    for name in filter(None, path.split(".")):
        layer = layer._sub_layers[name]
    return layer


def walk_layers(layer: Layer, path: str = "", seen: set[Layer] | None = None) -> Iterator[tuple[str, Layer]]:
    """The layer and all below it, by path. A layer that stands in two places comes twice, and what it holds once."""
    seen = set() if seen is None else seen
    yield path, layer
    if layer in seen:
        return
    seen.add(layer)
    for name, child in layer._sub_layers.items():
        if child is not None:
            yield from walk_layers(child, join_path(path, name), seen)


def weight_matrices(layer: Layer) -> list[paddle.Tensor]:
    """The parameters of two or more axes that the layer itself computes with."""
    own = (each for name, each in layer._parameters.items() if name != lent_name(layer))
    return [each for each in own if each is not None and len(each.shape) > 1]


def join_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


def is_within(name: str, path: str) -> bool:
    """Whether a layer or tensor is the one at `path`, or lies below it."""
    return not path or name == path or name.startswith(f"{path}.")


def relative_path(name: str, path: str) -> str:
    """The name of a layer or tensor within the layer at `path`."""
    return name.removeprefix(path).removeprefix(".")


def _hand_on_hooks(old: Layer, new: Layer) -> None:
    new._forward_pre_hooks = old._forward_pre_hooks
    new._forward_post_hooks = old._forward_post_hooks


def replace_at(model: Layer, path: str, new: Layer) -> Layer:
    """Replaces the layer in one place, and hands on its hooks. The empty path replaces the model, which it returns."""
    old = sublayer(model, path)
    _hand_on_hooks(old, new)
    if not path:
        return new
    parent_path, _, name = path.rpartition(".")
    parent = sublayer(model, parent_path)
    parent._sub_layers[name] = new
    if vars(parent).get(name) is old:
        vars(parent)[name] = new
    return model


def replace_everywhere(model: Layer, replacements: Mapping[Layer, Layer]) -> Layer:
    """Replaces layers in every place that holds them, and hands on their hooks.

    The result is another object only if the model is itself one of them.
    """
    for parent in model.sublayers(include_self=True):
        for holder in (parent._sub_layers, vars(parent)):
            for name, child in list(holder.items()):
                if isinstance(child, Layer) and child in replacements:
                    holder[name] = replacements[child]
    for old, new in replacements.items():
        _hand_on_hooks(old, new)
    return replacements.get(model, model)


class _Override(functools.partial):
    """A function bound to one layer. Unlike a method, it follows the layer through `pickle` as well as `deepcopy`.

    Attributes:
        name: That of the method which it stands for.
        displaced: What the instance itself had under that name, if anything.
    """

    name: str
    displaced: Callable | None

    @property
    def __signature__(self) -> inspect.Signature:
        """A trainer chooses the columns of its data by the signature of `forward`."""
        (layer,) = self.args
        return inspect.signature(overridden(layer, self.name))


def override(layer: Layer, name: str, function: Callable) -> None:
    """Replaces a method on one instance."""
    method = _Override(function, layer)
    method.name = name
    method.displaced = own_method(layer, name)
    vars(layer)[name] = method


def has_override(layer: Layer, name: str) -> bool:
    return isinstance(vars(layer).get(name), _Override)


def own_method(layer: Layer, name: str) -> Callable | None:
    """What someone else has put on this instance in place of its class's method."""
    method = vars(layer).get(name)
    return method.displaced if isinstance(method, _Override) else method


def overridden(layer: Layer, name: str) -> Callable:
    """The bound method that the layer would have without `override`."""
    method = vars(layer).get(name)
    if isinstance(method, _Override) and method.displaced:
        return method.displaced
    return inspect.getattr_static(type(layer), name).__get__(layer, type(layer))


def remove_overrides(model: Layer) -> None:
    """Undoes `override` throughout a model."""
    for layer in model.sublayers(include_self=True):
        for name, method in list(vars(layer).items()):
            if not isinstance(method, _Override):
                continue
            del vars(layer)[name]
            if method.displaced:
                vars(layer)[name] = method.displaced


@contextlib.contextmanager
def replacing_forward(forwards: Mapping[Layer, Callable]) -> Iterator[None]:
    """For a while, each function is called in place of its layer's `forward`, with the same arguments."""
    before = {layer: vars(layer).get("forward") for layer in forwards}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer, own_forward in before.items():
            if own_forward is None:
                del vars(layer)["forward"]
            else:
                vars(layer)["forward"] = own_forward


def watching(watchers: Mapping[Layer, Callable[[paddle.Tensor], None]]) -> contextlib.AbstractContextManager[None]:
    """For a while, each function is shown its layer's first input. A hook would miss one that is passed by keyword."""

    def watched(forward: Callable, watcher: Callable[[paddle.Tensor], None], *args: Any, **kwargs: Any) -> Any:
        watcher(next(iter((*args, *kwargs.values()))))
        return forward(*args, **kwargs)

    return replacing_forward(
        {layer: functools.partial(watched, layer.forward, each) for layer, each in watchers.items()}
    )


def has_hooks(layer: Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


@contextlib.contextmanager
def hooked(hooks: Iterable[tuple[Layer, Callable]]) -> Iterator[None]:
    """For a while, each hook is called after its layer, with the layer, its inputs and its output."""
    handles = [layer.register_forward_post_hook(hook) for layer, hook in hooks]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextlib.contextmanager
def without_hooks(model: Layer) -> Iterator[None]:
    layers = list(filter(has_hooks, model.sublayers(include_self=True)))
    hooks = [(layer._forward_pre_hooks, layer._forward_post_hooks) for layer in layers]
    for layer in layers:
        layer._forward_pre_hooks = OrderedDict()
        layer._forward_post_hooks = OrderedDict()
    try:
        yield
    finally:
        for layer, (before, after) in zip(layers, hooks, strict=True):
            layer._forward_pre_hooks = before
            layer._forward_post_hooks = after


@contextlib.contextmanager
def evaluating(model: Layer) -> Iterator[None]:
    """Eval mode without gradients, after which every layer has the mode that it had."""
    modes = {layer: layer.training for layer in model.sublayers(include_self=True)}
    for layer in modes:
        layer.training = False
    try:
        with paddle.no_grad():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def tensor_aliases(model: Layer) -> list[list[str]]:
    """The names of each distinct tensor in the state dict. It is stored under the first."""
    groups: dict[int, list[str]] = {}
    for name, tensor in model.state_dict().items():
        groups.setdefault(id(tensor), []).append(name)
    return [sorted(names, key=lambda name: name.startswith(_HEADS)) for names in groups.values()]


def shared_names(model: Layer) -> set[str]:
    return {name for names in tensor_aliases(model) if len(names) > 1 for name in names}
