"""What the report says of a quantized dynamic model without running any data through it."""

from collections import Counter
from typing import TYPE_CHECKING

from paddle.nn import Layer

from ... import plugins
from ...evaluation.report import Report, Runtime, Size
from ...manifest import Manifest
from ...nn.state import state_of
from ...numerics.spec import LayerSpec
from ..backend import facts_of
from .adapter import adapter_of

if TYPE_CHECKING:
    pass


def _in_words(spec: LayerSpec) -> str:
    format = spec.format
    scales = f"groups of {format.group_size}" if format.group_size > 0 else "per channel"
    return f"int{format.bits}, {scales}" + (", rotated" if spec.rotated else "")


def dynamic_facts(manifest: Manifest, size: Size) -> Report:
    kinds = {name: _in_words(spec) for name, spec in manifest.layers.items()}
    report = facts_of(manifest, size, kinds, {name: spec.format.bits for name, spec in manifest.layers.items()})
    report.kv_cache = dict(Counter(manifest.kv_cache.values()))
    return report


def _why_layer_by_layer(model: Layer) -> str | None:
    """It makes an ordinary call, since a config can ask every call for what only the host's layers give."""
    state = state_of(model)
    if state.why_not_fused:
        return state.why_not_fused
    for fusion in state.fusions():
        fusion.last_obstacle = "its forward pass does not reach the fused blocks"
        adapter_of(model).call_on_trial(fusion.transformer)
        if fusion.last_obstacle:
            return fusion.last_obstacle
    return None


def runtime_of(model: Layer) -> Runtime:
    obstacle = _why_layer_by_layer(model)
    if obstacle is not None:
        return Runtime(kernels=plugins.describe_kernels(), path="layer-by-layer", reason=obstacle)
    return Runtime(kernels=plugins.describe_kernels(), path="fused", reason=adapter_of(model).describe_fused_path())
