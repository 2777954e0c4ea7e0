"""Swaps the layers of a model, or their mode."""

import contextlib
from collections.abc import Iterator, Mapping

import paddle


def replace_everywhere(
    model: paddle.nn.Layer, replacements: Mapping[paddle.nn.Layer, paddle.nn.Layer]
) -> paddle.nn.Layer:
    """In every place that holds them, with their hooks. The result is another object if the model itself is one."""
    for parent in model.sublayers(include_self=True):
        for holder in (parent._sub_layers, vars(parent)):
            for name, child in list(holder.items()):
                if isinstance(child, paddle.nn.Layer) and child in replacements:
                    holder[name] = replacements[child]
    for old, new in replacements.items():
        new._forward_pre_hooks, new._forward_post_hooks = old._forward_pre_hooks, old._forward_post_hooks
    return replacements.get(model, model)


@contextlib.contextmanager
def evaluating(model: paddle.nn.Layer) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    for layer, _ in modes:
        layer.training = False
    try:
        with paddle.no_grad():
            yield
    finally:
        for layer, training in modes:
            layer.training = training
