"""Builds a quantized dynamic-graph (eager) model from its tensors, writes its folder, and describes it for the report.

The model gets the fused path, which runs all transformer blocks in one native call, if that path computes what the
layers of its host (PaddleNLP or PaddleX) do.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import paddle
from paddle.nn import Layer

from ... import plugins
from ...checkpoints.assemble import assemble, make_reader, read_cache_format
from ...checkpoints.encoding import TensorReader, Tensors
from ...checkpoints.lazy_tensors import QuantizedState
from ...checkpoints.weight_files import SHARD_BYTES, write_weights
from ...errors import QuantizationError
from ...evaluation.report import Report, Runtime, Size
from ...kernels.memory import release_unused
from ...manifest import Manifest
from ...nn.fused.check import check_against_host
from ...nn.fused.fusion import Fusion, warn_of_slow_path
from ...nn.fused.transformer import NotFusable, Transformer
from ...nn.layers import QuantizedLayer
from ...nn.state import ModelState, get_state, guard_state_dicts
from ...nn.surgery import freeze
from ...nn.tensors import move
from ...numerics.schemes import LayerSpec
from ...recipe import KV_INT8
from ...runtime.devices import solving_on
from ...runtime.model_folders import copy_files
from ..backend import report_from_manifest
from .adapter import Adapter, get_adapter
from .plan import int8_cache_error


def build_model(model: Layer, contents: QuantizedState, companions: Mapping[str, Path] | None = None) -> Layer:
    """Turns a float model, with or without its weights, into the quantized model, in place.

    Every entry point ends here. `companions` are the tokenizer and config files that are saved with the model.
    """
    manifest = contents.manifest
    get_adapter(model).expose_heads()
    model = assemble(model, manifest, contents.tensors)
    state = ModelState(manifest, companions or {})
    state.attach(model)
    adapter = get_adapter(model)
    _install_fused_path(adapter, state, make_reader(model, contents.tensors))
    adapter.prepare_for_users()
    guard_state_dicts(model)
    release_unused()
    return model


def _install_fused_path(adapter: Adapter, state: ModelState, read: TensorReader) -> None:
    """Installs the fused path for the transformer and any vision encoder, or records the fallback reason."""
    try:
        state.fusion = _make_fusion(adapter.transformer(), state.manifest, read)
    except NotFusable as reason:
        if state.manifest.kv_cache:
            raise int8_cache_error(str(reason)) from None
        state.why_not_fused = str(reason)
    try:
        vision_encoder = adapter.vision_encoder()
        state.vision_encoder = _make_fusion(vision_encoder, state.manifest, read) if vision_encoder else None
    except NotFusable as reason:
        state.why_not_fused = str(reason)

    for fusion in state.fusions():
        freeze(adapter.model)  # or a call outside no_grad would need gradients, and skip the fused path
        adapter.install(fusion)


def _make_fusion(transformer: Transformer, manifest: Manifest, read: TensorReader) -> Fusion:
    """Returns the fused path of a transformer, after a comparison with the host's layers. Raises NotFusable."""
    users_code = transformer.snapshot().find_users_code()
    if users_code and manifest.kv_cache and transformer.table.causal:
        raise NotFusable(users_code)
    try:
        check_against_host(transformer)
    except NotFusable as reason:
        warn_of_slow_path(str(reason))
        raise
    kv_heads = transformer.dimensions.kv_heads
    return Fusion(
        transformer, [read_cache_format(manifest, name, kv_heads, read) for name in transformer.attention_names()]
    )


def build_on_current_device(construct: Callable[[], Layer]) -> Layer:
    """Builds a quantized model on the CPU, and puts it on the caller's device."""
    device = paddle.get_device()
    with solving_on(device):
        model = construct()
    return model if device == "cpu" else accelerate(model, device)


def accelerate(model: Layer, device: str) -> Layer:
    """Moves a built model to an accelerator, where it runs layer by layer."""
    if get_state(model).manifest.kv_cache:
        raise QuantizationError(
            f"{KV_INT8} runs on the CPU alone, and the device is {device}. Use the CPU, or drop it."
        )
    quantized = [layer for layer in model.sublayers(include_self=True) if isinstance(layer, QuantizedLayer)]
    for layer in quantized:
        layer.is_accelerated = True
    move(model, device, staying={id(buffer) for layer in quantized for buffer in layer.buffers()})
    return model


def write_folder(
    folder: Path,
    adapter: Adapter,
    manifest: Manifest,
    tensors: Iterable[Tensors],
    companions: Mapping[str, Path],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a quantized model's weights, tokenizer files, config and manifest."""
    write_weights(folder, tensors, shard_bytes, plain_first=adapter.needs_plain_weights_name)
    copy_files(companions, folder)
    settings = adapter.write_config(folder)
    manifest.model_copy(update={"settings": settings}).write(folder)


def _describe_format(spec: LayerSpec) -> str:
    format = spec.format
    scales = f"groups of {format.group_size}" if format.group_size > 0 else "per channel"
    return f"int{format.bits}, {scales}" + (", rotated" if spec.rotated else "")


def describe_manifest(manifest: Manifest, size: Size) -> Report:
    """Returns the part of the report that the manifest gives, without running the model."""
    kinds = {name: _describe_format(spec) for name, spec in manifest.layers.items()}
    report = report_from_manifest(
        manifest, size, kinds, {name: spec.format.bits for name, spec in manifest.layers.items()}
    )
    report.kv_cache = dict(Counter(manifest.kv_cache.values()))
    return report


def describe_runtime(model: Layer) -> Runtime:
    """Returns whether an ordinary call takes the fused path, and why.

    It makes a call to find out, since a config can send every call through the host's layers.
    """
    state = get_state(model)
    adapter = get_adapter(model)
    reason = state.why_not_fused
    for fusion in state.fusions():
        if not reason:
            fusion.last_fallback_reason = "its forward pass does not reach the fused blocks"
            adapter.call_with_test_input(fusion.transformer)
            reason = fusion.last_fallback_reason
    if reason:
        return Runtime(kernels=plugins.describe_kernels(), path="layer-by-layer", reason=reason)
    return Runtime(kernels=plugins.describe_kernels(), path="fused", reason=adapter.describe_fused_path())
