"""Turns a skeleton or a float model into the quantized model that stored tensors describe, and back."""

from collections.abc import Iterator, Mapping

import numpy as np
import paddle

from ..kernels.cache import CacheFormat
from ..kernels.layout import pack
from ..kernels.memory import release_unused
from ..nn.family import Family, family_of, sublayer
from ..nn.install import fuse
from ..nn.layers import QuantizedEmbedding, QuantizedLayer, QuantizedLinear
from ..nn.tensors import fill, to_tensor
from ..numerics.spec import LayerSpec
from . import encoding
from .encoding import Tensors, damaged
from .manifest import Manifest
from .names import aliases
from .stored import BFLOAT16, Stored


def assemble(model: paddle.nn.Layer, manifest: Manifest, tensors: Mapping[str, Stored]) -> paddle.nn.Layer:
    """Works in place. The result is another object only if the model is itself a layer to replace."""

    def read(name: str) -> np.ndarray:
        if name not in tensors:
            raise damaged(f"it has no tensor {name}, which a {type(model).__name__} needs")
        return tensors[name].read()

    holder = paddle.nn.LayerDict({"root": model})
    packed: dict[str, paddle.Tensor] = {}
    for name, spec in manifest.layers.items():
        owner = spec.tied_to or name
        if owner not in packed:
            packed[owner] = to_tensor(
                pack(encoding.decode(owner, manifest.layers.get(owner, spec), read)).view(np.int32)
            )
        step = (
            encoding.decode_steps(encoding.input_step_name(name), (1,), read)[0] if spec.activations == "static" else 0
        )
        _replace(holder, name, spec, packed[owner], float(step))
    model = holder["root"]
    state = model.state_dict()
    for names in aliases(model):
        tensor = state[names[0]]
        stored = next((name for name in names if name in tensors), None)
        if stored or isinstance(tensor, paddle.base.framework.EagerParamBase):
            values = read(stored or names[0])
            if values.dtype.kind in "iu" and tensor.dtype == paddle.float32:
                raise damaged(f"{names[0]} holds integers, but is not listed as quantized")
            if values.shape != tuple(tensor.shape):
                raise damaged(f"{names[0]} has shape {list(values.shape)}, and {list(tensor.shape)} by the config")
            fill(tensor, values.astype(np.float32) if values.dtype in (np.float16, BFLOAT16) else values)
    if family := family_of(model):
        fuse(family, [cache_format(family, manifest, name, read) for name in family.attention_names()])
    model.eval()
    release_unused()
    return model


def cache_format(family: Family, manifest: Manifest, attention: str, read: encoding.Reader) -> CacheFormat:
    if manifest.kv_cache.get(attention) != "static":
        return CacheFormat(attention in manifest.kv_cache)
    return CacheFormat(True, encoding.decode_steps(encoding.cache_steps_name(attention), (2, family.kv_heads), read))


def _replace(holder: paddle.nn.LayerDict, name: str, spec: LayerSpec, qweight: paddle.Tensor, step: float) -> None:
    path, _, child = f"root.{name}".rstrip(".").rpartition(".")
    try:
        parent = sublayer(holder, path)
        old = parent._sub_layers[child]
        shape = list(old._parameters["weight"].shape)
    except KeyError:
        raise damaged(f"the model has no layer {name} with a weight") from None
    if shape != [spec.inputs, spec.outputs][:: -1 if spec.transposed else 1]:
        raise damaged(f"{name} has shape {shape} by the config, and another in the files")
    new = (QuantizedEmbedding if spec.kind == "embedding" else QuantizedLinear)(
        spec, qweight, old._parameters.get("bias"), step
    )
    if spec.kind == "embedding":
        new._padding_idx = old._padding_idx
    new._forward_pre_hooks, new._forward_post_hooks = old._forward_pre_hooks, old._forward_post_hooks
    parent._sub_layers[child] = new
    if parent.__dict__.get(child) is old:
        parent.__dict__[child] = new


def disassemble(model: paddle.nn.Layer, manifest: Manifest) -> Iterator[Tensors]:
    """The tensors that `assemble` takes, a layer at a time."""
    for name, spec in manifest.layers.items():
        layer = sublayer(model, name)
        if not isinstance(layer, QuantizedLayer):
            raise TypeError(f"{name} was replaced after quantization, so the model cannot be saved")
        if not spec.tied_to:
            yield encoding.encode(name, spec, layer.matrix().unpack())
        if spec.activations == "static":
            yield {encoding.input_step_name(name): np.array([layer.step], np.float32)}
    state = model.state_dict()
    for names in aliases(model):
        if not names[0].endswith("qweight"):
            yield {names[0]: encoding.encode_float(state[names[0]].numpy())}
    if manifest.kv_cache:
        fusion = model.base_model._fusion
        for name, format in zip(fusion.family.attention_names(), fusion.cache_formats, strict=True):
            if format.steps is not None:
                yield {encoding.cache_steps_name(name): format.steps}
