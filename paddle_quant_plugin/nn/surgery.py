"""Swaps layers of a model, and copies one."""

import contextlib
import copy
from collections.abc import Iterator, Mapping

import paddle

from ..errors import QuantizationError
from .tensors import fill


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


def float32_model(layer: paddle.nn.Layer, inplace: bool) -> paddle.nn.Layer:
    if not isinstance(layer, paddle.nn.Layer):
        raise QuantizationError(
            f"Expected a paddle.nn.Layer, not a {type(layer).__name__}. "
            "For a folder, use from_pretrained(path, quantize=...)."
        )
    if any("_quantizing" in vars(each) for each in layer.sublayers(include_self=True)):
        raise QuantizationError("The model is already being calibrated or trained. Finish that with convert(model).")
    model = layer if inplace else copy.deepcopy(layer)
    for original, copied in zip(layer.parameters(), model.parameters(), strict=True):
        copied.name = original.name  # an optimizer's checkpoint knows parameters by these
    for tensor in model.parameters() + model.buffers():
        if tensor.dtype in (paddle.float16, paddle.bfloat16, paddle.float64):
            fill(tensor, tensor.astype("float32").numpy())
    return model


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
