"""Puts the fused path behind one model's ordinary methods. The host's classes stay as they are."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import paddle

from ..kernels.cache import CacheFormat
from .family import Family, sublayer, why_no_family
from .fusion import Fusion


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
    from . import forward, generation  # these import PaddleNLP, which a plain layer does not need

    fusion = Fusion(family, cache_formats or [CacheFormat()] * len(family.block_names))
    for parameter in family.base.parameters():
        parameter.stop_gradient = True  # or a call outside no_grad would take the slow path
    owner = stack_owner(family)
    owner._fusion = family.base._fusion = fusion
    override(owner, "forward", forward.decoder_forward if family.architecture.causal else forward.encoder_forward)
    if fusion.int8_cache:
        for block in family.blocks:
            override(sublayer(block, family.architecture.attention), "forward", forward.caching_attention)
    if family.architecture.causal and "lm_head" in family.model._sub_layers:
        for name in (
            "prepare_attention_mask_for_generation",
            "prepare_inputs_for_generation",
            "reorder_cache",
            "greedy_search",
        ):
            override(family.model, name, getattr(generation, name))


def describe_path(model: paddle.nn.Layer) -> tuple[str, str]:
    """Which path the model is on, and why."""
    reason = why_no_family(model) or model.base_model._fusion.stack()
    if isinstance(reason, str):
        return "layer-by-layer", reason
    return "fused", f"every {model.config.model_type} block runs in one native call"
