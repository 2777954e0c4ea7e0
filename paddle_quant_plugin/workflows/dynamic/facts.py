"""What the report says of a quantized dynamic model without running any data through it."""

from collections import Counter

from paddle.nn import Layer

from ... import plugins
from ...evaluation.report import Report, Runtime, Size
from ...manifest import Manifest
from ...nn.state import state_of
from ...numerics.spec import LayerSpec
from ..backend import facts_of
from .adapter import adapter_of


def _describe_format(spec: LayerSpec) -> str:
    format = spec.format
    scales = f"groups of {format.group_size}" if format.group_size > 0 else "per channel"
    return f"int{format.bits}, {scales}" + (", rotated" if spec.rotated else "")


def dynamic_facts(manifest: Manifest, size: Size) -> Report:
    """Returns the part of the report that the manifest gives, without running the model."""
    kinds = {name: _describe_format(spec) for name, spec in manifest.layers.items()}
    report = facts_of(manifest, size, kinds, {name: spec.format.bits for name, spec in manifest.layers.items()})
    report.kv_cache = dict(Counter(manifest.kv_cache.values()))
    return report


def runtime_of(model: Layer) -> Runtime:
    """Returns the path that an ordinary call takes. It makes one, since a config can send every call to the layers."""
    state = state_of(model)
    adapter = adapter_of(model)
    reason = state.why_not_fused
    for fusion in state.fusions():
        if not reason:
            fusion.last_obstacle = "its forward pass does not reach the fused blocks"
            adapter.call_on_trial(fusion.transformer)
            reason = fusion.last_obstacle
    if reason:
        return Runtime(kernels=plugins.describe_kernels(), path="layer-by-layer", reason=reason)
    return Runtime(kernels=plugins.describe_kernels(), path="fused", reason=adapter.describe_fused_path())
