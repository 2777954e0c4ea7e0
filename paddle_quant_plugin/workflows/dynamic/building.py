"""Builds the model that users get: assembled from its tensors, fused if that checks out, and on their device."""

from collections.abc import Callable, Mapping
from pathlib import Path

import paddle
from paddle.nn import Layer

from ...checkpoints.assemble import assemble, cache_format, reader_of
from ...checkpoints.contents import Contents
from ...checkpoints.encoding import Reader
from ...errors import QuantizationError
from ...kernels.memory import release_unused
from ...manifest import Manifest
from ...nn.fused.check import check_against_host
from ...nn.fused.fusion import Fusion, warn_of_slow_path
from ...nn.fused.transformer import NotFusable, Transformer
from ...nn.layers import QuantizedLayer
from ...nn.state import ModelState, state_of
from ...nn.state_dicts import guard_state_dicts
from ...nn.tensors import move
from ...recipe import KV_INT8
from ...runtime.devices import solving_on
from .adapter import Adapter, adapter_of
from .plan import no_int8_cache


def build(model: Layer, contents: Contents, companions: Mapping[str, Path] | None = None) -> Layer:
    """Every entrance ends here. It works in place, on a skeleton or a float model."""
    manifest = contents.manifest
    adapter_of(model).expose_heads()
    model = assemble(model, manifest, contents.tensors)
    state = ModelState(manifest, companions or {})
    state.attach(model)
    adapter = adapter_of(model)
    _fuse(adapter, state, reader_of(model, contents.tensors))
    adapter.adopt()
    guard_state_dicts(model)
    release_unused()
    return model


def _fuse(adapter: Adapter, state: ModelState, read: Reader) -> None:
    try:
        state.fusion = _checked_fusion(adapter.transformer(), state.manifest, read)
    except NotFusable as reason:
        if state.manifest.kv_cache:
            raise no_int8_cache(str(reason)) from None
        state.why_not_fused = str(reason)
    try:
        tower = adapter.tower()
        state.tower = _checked_fusion(tower, state.manifest, read) if tower else None
    except NotFusable as reason:
        state.why_not_fused = str(reason)

    for fusion in state.fusions():
        for parameter in adapter.model.parameters():
            parameter.stop_gradient = True  # or a call outside no_grad would take the slow path
        adapter.install(fusion)


def _checked_fusion(transformer: Transformer, manifest: Manifest, read: Reader) -> Fusion:
    users_code = transformer.snapshot().users_code()
    if users_code and manifest.kv_cache and transformer.table.causal:
        raise NotFusable(users_code)
    try:
        check_against_host(transformer)
    except NotFusable as reason:
        warn_of_slow_path(str(reason))
        raise
    kv_heads = transformer.dimensions.kv_heads
    return Fusion(transformer, [cache_format(manifest, name, kv_heads, read) for name in transformer.attention_names()])


def built_for_caller(build_model: Callable[[], Layer]) -> Layer:
    """Builds a quantized model on the CPU, and puts it on the caller's device."""
    device = paddle.get_device()
    with solving_on(device):
        model = build_model()
    return model if device == "cpu" else accelerate(model, device)


def accelerate(model: Layer, device: str) -> Layer:
    """Moves a built model to an accelerator, where it runs layer by layer."""
    if state_of(model).manifest.kv_cache:
        raise QuantizationError(
            f"{KV_INT8} runs on the CPU alone, and the device is {device}. Use the CPU, or drop it."
        )
    quantized = [layer for layer in model.sublayers(include_self=True) if isinstance(layer, QuantizedLayer)]
    for layer in quantized:
        layer.is_accelerated = True
    move(model, device, staying={id(buffer) for layer in quantized for buffer in layer.buffers()})
    return model
