"""Puts the fused path behind one model's ordinary methods. The host's classes stay as they are."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import paddle

from ..errors import QuantizationError
from ..kernels.cache import CacheFormat
from . import classifier_forward, decoder_forward, encoder_forward, generation
from .family import Family, sublayer, why_no_family
from .fusion import Fusion
from .layers import QuantizedLayer
from .tensors import move


def override(layer: paddle.nn.Layer, name: str, function: Callable) -> None:
    """Replaces a method on one instance. A bound method follows its instance through `copy.deepcopy`."""

    @functools.wraps(getattr(type(layer), name) if name == "forward" else function)  # Trainer reads the signature
    def method(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    layer.__dict__[name] = MethodType(method, layer)


def stack_owner(family: Family) -> paddle.nn.Layer:
    """The layer whose forward pass the fused path replaces."""
    architecture = family.architecture
    return family.base if architecture.causal else sublayer(family.base, architecture.blocks.rpartition(".")[0])


def fuse(family: Family, cache_formats: Sequence[CacheFormat] = ()) -> None:
    fusion = Fusion(family, cache_formats or [CacheFormat()] * len(family.block_names))
    for parameter in family.model.parameters():
        parameter.stop_gradient = True  # or a call outside no_grad would take the slow path
    stack_owner(family)._fusion = family.base._fusion = fusion
    (_fuse_decoder if family.architecture.causal else _fuse_encoder)(family)


def _fuse_decoder(family: Family) -> None:
    override(family.base, "forward", decoder_forward.decoder_forward)
    if family.base._fusion.int8_cache:
        for block in family.blocks:
            override(sublayer(block, family.architecture.attention), "forward", decoder_forward.caching_attention)
    if "lm_head" in family.model._sub_layers:
        for method in generation.METHODS:
            override(family.model, method.__name__, method)


def _fuse_encoder(family: Family) -> None:
    override(stack_owner(family), "forward", encoder_forward.encoder_forward)
    kind = type(family.model)
    if kind.__module__.startswith("paddlenlp.") and kind.__name__ in classifier_forward.HEADS:
        override(family.model, "forward", classifier_forward.classifier_forward)


def accelerate(model: paddle.nn.Layer, device: str) -> paddle.nn.Layer:
    """Moves an assembled model to an accelerator, where the host's own forward pass runs it."""
    layers = model.sublayers(include_self=True)
    if any(each._fusion.int8_cache for each in layers if "_fusion" in vars(each)):
        raise QuantizationError(f"kvint8 runs on the CPU alone, and the device is {device}. Use the CPU, or drop it.")
    for layer in layers:
        for name in ("forward", *(method.__name__ for method in generation.METHODS)):
            vars(layer).pop(name, None)
        vars(layer)["is_accelerated"] = True
    move(model, device, {id(layer.qweight) for layer in layers if isinstance(layer, QuantizedLayer)})
    return model


def describe_path(model: paddle.nn.Layer) -> tuple[str, str]:
    """Which path the model is on, and why."""
    if vars(model).get("is_accelerated"):
        return "layer-by-layer", "it is on an accelerator"
    reason = why_no_family(model) or model.base_model._fusion.stack()
    if isinstance(reason, str):
        return "layer-by-layer", reason
    return "fused", f"every {model.config.model_type} block runs in one native call"
