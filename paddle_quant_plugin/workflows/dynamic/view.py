"""Makes `ModelView`, the read-only description of a quantized model's layers and tensors that exporters get."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NoReturn

import numpy as np
import paddle
from paddle.nn import Layer

from ...checkpoints.encoding import weight_name
from ...errors import QuantizationError
from ...nn.convolution import KERNEL_OFFSETS, PACKED_KERNEL, QuantizedConvolution
from ...nn.fused.fusion import CACHE_SCALES
from ...nn.layers import INPUT_STEP, QuantizedLayer, is_plain
from ...nn.state import find_state
from ...nn.surgery import walk_layers
from ...nn.vocabulary_head import is_output_head, is_transposed_head
from ...numerics.schemes import LayerSpec
from ...numerics.weight import standard_format, to_standard_format
from ...plugin_api import LayerView, ModelView
from .adapter import get_adapter

_INTEGER_TENSORS = ("qweight", PACKED_KERNEL, KERNEL_OFFSETS, "weight_scales", INPUT_STEP, CACHE_SCALES)


class _LazyArrays(Mapping[str, np.ndarray]):
    """Arrays by name, each of which is read only when it is asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> np.ndarray:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def make_model_view(model: Layer) -> ModelView:
    layers = {}
    float_matrices: dict[str, Callable[[], np.ndarray]] = {}
    for name, layer in walk_layers(model):
        is_embedding = is_plain(layer, paddle.nn.Embedding)
        if isinstance(layer, QuantizedLayer):
            layers[name] = _matrix_view(layer)
        elif isinstance(layer, QuantizedConvolution):
            layers[name] = _convolution_view(layer)
        elif is_embedding or is_output_head(layer) or is_plain(layer, paddle.nn.Linear):
            float_matrices[name] = partial(_float_matrix, layer, is_embedding or is_transposed_head(layer))

    matrix_names = set(map(weight_name, float_matrices))
    tensors = {
        name: tensor.numpy
        for name, tensor in model.state_dict().items()
        if name not in matrix_names and name.rpartition(".")[2] not in _INTEGER_TENSORS
    }
    adapter = get_adapter(model)
    state = find_state(model)
    cache_scales = {}
    if state and state.fusion:
        static_scales = copy.deepcopy(state.fusion.static_cache_scales())
        cache_scales = {name: static_scales.get(name) for name in state.manifest.kv_cache}
    return ModelView(
        family=adapter.family,
        base_path=adapter.base_path,
        config=MappingProxyType(copy.deepcopy(adapter.portable_config())),
        recipe=MappingProxyType(copy.deepcopy(state.manifest.recipe) if state else {}),
        layers=MappingProxyType(layers),
        float_matrices=_LazyArrays(float_matrices),
        tensors=_LazyArrays(tensors),
        kv_cache=MappingProxyType(cache_scales),
    )


def _float_matrix(layer: Layer, transposed: bool) -> np.ndarray:
    weight = layer.weight.numpy()
    return weight.T if transposed else weight


def view_planned_layer(spec: LayerSpec) -> LayerView:
    """Returns what a layer will be once it is quantized, without its scales and its weight."""
    is_dynamic = spec.activations == "int8" and not spec.weight_only
    return LayerView(
        kind=spec.kind,
        inputs=spec.inputs,
        outputs=spec.outputs,
        format=standard_format(spec.format),
        activations="static" if spec.activations == "static" else "int8" if is_dynamic else "float",
        input_step=None,
        tied_to=spec.tied_to,
        weight=_refuse_weight,
    )


def _refuse_weight() -> NoReturn:
    raise QuantizationError("An exporter's check cannot read weights, since it also runs before they are quantized.")


def _matrix_view(layer: QuantizedLayer) -> LayerView:
    matrix = layer.matrix()
    return replace(
        view_planned_layer(layer.spec),
        input_step=layer.step if layer.spec.activations == "static" else None,
        weight=lambda: to_standard_format(matrix.unpack()),
    )


def _convolution_view(layer: QuantizedConvolution) -> LayerView:
    weight = layer.unpack()
    quantizer = layer.input_rounding
    return LayerView(
        kind="convolution",
        inputs=weight.codes.shape[0],
        outputs=weight.codes.shape[1],
        format=weight.format,
        activations="float" if quantizer is None else "static",
        input_step=None if quantizer is None else float(quantizer.scale),
        tied_to=None,
        weight=layer.unpack,
    )
