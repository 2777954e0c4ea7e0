"""Builds a quantized model from its stored tensors (`assemble`), and gets those tensors back (`disassemble`).

`assemble` starts from a float model, or from a skeleton, which is a model whose parameters have no values yet.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from paddle.nn import Layer

from ..errors import QuantizationError
from ..kernels.cache import CacheFormat
from ..kernels.layout import pack
from ..manifest import Manifest
from ..nn.convolution import QuantizedConvolution
from ..nn.fused.fusion import CACHE_SCALES
from ..nn.layers import INPUT_STEP, ROTATED, QuantizedEmbedding, QuantizedLayer, QuantizedLinear
from ..nn.state import get_state
from ..nn.surgery import replace_at, replace_everywhere, sublayer, tensor_aliases
from ..nn.tensors import fill, to_tensor
from ..nn.vocabulary_head import drop_replaced_weights
from ..numerics.schemes import LayerSpec
from . import encoding
from .encoding import TensorReader, Tensors, damaged_error, decode_grids
from .lazy_tensors import BFLOAT16, LazyTensor

_LARGE_WEIGHT_BYTES = 64 << 20


def make_reader(model: Layer, tensors: Mapping[str, LazyTensor]) -> TensorReader:
    """Returns a function that reads a tensor by its name, and raises a QuantizationError if it is missing."""
    model_class = type(model).__name__

    def read(name: str) -> np.ndarray:
        if name not in tensors:
            raise QuantizationError(
                f"The quantized model has no tensor {name}, which a {model_class} needs. Load it for the task that it "
                "was trained for. If this is that task, the model is damaged: copy it again."
            )
        return tensors[name].read()

    return read


def assemble(model: Layer, manifest: Manifest, tensors: Mapping[str, LazyTensor]) -> Layer:
    """Turns the model into the quantized one in place, and returns it, or its replacement if it is a lone layer."""
    read = make_reader(model, tensors)
    convolutions = {name: spec for name, spec in manifest.layers.items() if spec.kind == "convolution"}
    packed: dict[str, paddle.Tensor] = {}
    # Packing a weight takes its memory twice, so large weights, such as embedding tables, are packed first.
    others = [(name, spec) for name, spec in manifest.layers.items() if name not in convolutions]
    for name, spec in sorted(others, key=lambda item: item[1].stored_bytes < _LARGE_WEIGHT_BYTES):
        owner = spec.tied_to or name
        if owner not in packed:
            weight = encoding.decode(owner, manifest.layers.get(owner, spec), read)
            packed[owner] = to_tensor(pack(weight).view(np.int32))
        layer = _build_layer(model, name, spec, packed[owner], read_input_scale(name, spec, read))
        model = replace_at(model, name, layer)
    drop_replaced_weights(model)

    # A quantized convolution folds in its bias and its batch norm as it is built, so those tensors are filled first.
    _fill_tensors(model, tensors, read, skipped=set(map(encoding.weight_name, convolutions)))
    model = replace_everywhere(model, _build_convolutions(model, manifest, convolutions, read))
    model.eval()
    return model


def read_input_scale(name: str, spec: LayerSpec, read: TensorReader) -> float:
    """Returns the static scale of a linear layer's input, or 0 if it has none."""
    if spec.activations != "static":
        return 0.0
    return float(encoding.decode_scales(encoding.input_scale_name(name), (1,), read)[0])


def read_cache_format(manifest: Manifest, attention: str, kv_heads: int, read: TensorReader) -> CacheFormat:
    """Returns the format of one attention layer's KV cache, with any static scales."""
    if manifest.kv_cache.get(attention) != "static":
        return CacheFormat(attention in manifest.kv_cache)
    return CacheFormat(True, encoding.decode_scales(encoding.cache_scales_name(attention), (2, kv_heads), read))


def _build_layer(model: Layer, name: str, spec: LayerSpec, qweight: paddle.Tensor, scale: float) -> QuantizedLayer:
    """Returns the quantized replacement of the linear layer or embedding at `name`."""
    try:
        original = sublayer(model, name)
        shape = list(original._parameters["weight"].shape)
    except KeyError:
        raise damaged_error(f"the model has no layer {name} with a weight") from None
    if shape != ([spec.outputs, spec.inputs] if spec.transposed else [spec.inputs, spec.outputs]):
        raise damaged_error(f"{name} has shape {shape} by the config, and another in the files")
    if spec.kind != "embedding":
        return QuantizedLinear(spec, qweight, original._parameters.get("bias"), scale)
    embedding = QuantizedEmbedding(spec, qweight)
    embedding._padding_idx = original._padding_idx
    return embedding


def _fill_tensors(model: Layer, tensors: Mapping[str, LazyTensor], read: TensorReader, skipped: set[str]) -> None:
    """Gives the model's unquantized parameters and buffers their stored values, except for the `skipped` ones."""
    state = model.state_dict()
    for names in tensor_aliases(model):
        tensor = state[names[0]]
        stored_names = [name for name in names if name in tensors]
        is_needed = isinstance(tensor, EagerParamBase)  # a buffer that was not stored keeps its values
        if not skipped.isdisjoint(names) or not (stored_names or is_needed):
            continue
        values = read((stored_names or names)[0])
        if values.dtype.kind in "iu" and tensor.dtype == paddle.float32:
            raise damaged_error(f"{names[0]} holds integers, but is not listed as quantized")
        if values.shape != tuple(tensor.shape):
            raise damaged_error(f"{names[0]} has shape {list(values.shape)}, and {list(tensor.shape)} by the config")
        fill(tensor, values.astype(np.float32) if values.dtype in (np.float16, BFLOAT16) else values)


def _build_convolutions(
    model: Layer, manifest: Manifest, convolutions: Mapping[str, LayerSpec], read: TensorReader
) -> dict[Layer, Layer]:
    """Returns the replacement of each convolution, and an identity for each batch norm that is folded into one."""
    replacements: dict[Layer, Layer] = {}
    for name, spec in convolutions.items():
        layer = sublayer(model, name)
        if layer in replacements:
            continue
        norm = None
        if name in manifest.batch_norms:
            norm = sublayer(model, manifest.batch_norms[name])
            replacements[norm] = paddle.nn.Identity()
        weight = encoding.decode(spec.tied_to or name, spec, read)
        grids = decode_grids(name, read) if spec.activations == "static" else None
        replacements[layer] = QuantizedConvolution(layer, weight, norm, grids)
    return replacements


def disassemble(model: Layer) -> Iterator[Tensors]:
    """Yields the tensors that `assemble` takes, a layer at a time, for a model without quantized convolutions."""
    model_state = get_state(model)
    for name, spec in model_state.manifest.layers.items():
        try:
            layer = sublayer(model, name)
        except KeyError:
            raise TypeError(f"{name} was removed after quantization, so the model cannot be saved") from None
        if not isinstance(layer, QuantizedLayer):
            raise TypeError(f"{name} was replaced after quantization, so the model cannot be saved")
        if not spec.tied_to:
            yield encoding.encode(name, spec, layer.matrix().unpack())
        if spec.activations == "static":
            yield {encoding.input_scale_name(name): np.array([layer.step], np.float32)}

    tensors = model.state_dict()
    for name, *_ in tensor_aliases(model):
        if name.rpartition(".")[2] not in ("qweight", INPUT_STEP, ROTATED, CACHE_SCALES):
            tensor = tensors[name].astype("float32") if tensors[name].is_floating_point() else tensors[name]
            yield {name: encoding.encode_float(tensor.numpy())}

    if model_state.fusion:
        for attention, scales in model_state.fusion.static_cache_scales().items():
            yield {encoding.cache_scales_name(attention): scales}
