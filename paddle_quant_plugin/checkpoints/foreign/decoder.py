"""A quantized decoder, taken apart into the separate projections that other formats name."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle

from ...errors import QuantizationError
from ...nn.family import Family, family_of, sublayer
from ...nn.layers import QuantizedLayer, head_is_transposed
from ..encoding import Tensors, encode_float
from .layers import ForeignLayer


@dataclass
class Decoder:
    """Names lack the base model's prefix. `matrices` are the float projections and the head, [inputs, outputs]."""

    family: Family
    layers: dict[str, ForeignLayer]
    matrices: Tensors
    others: Tensors

    @property
    def is_tied(self) -> bool:
        return "lm_head" not in self.matrices


def _parts(family: Family, name: str, outputs: int) -> Iterator[tuple[str, np.ndarray | slice]]:
    parent, _, child = name.rpartition(".")
    if child == "qkv_proj":
        columns = np.arange(outputs).reshape(family.kv_heads, -1, family.head_dim)
        for letter, part in zip("qkv", np.split(columns, [-2, -1], 1), strict=True):
            yield f"{parent}.{letter}_proj", part.ravel()
    elif child == "gate_up_fused_proj":
        yield from ((f"{parent}.gate_proj", slice(outputs // 2)), (f"{parent}.up_proj", slice(outputs // 2, None)))
    else:
        yield name, slice(None)


def _table(layer: paddle.nn.Layer, transposed: bool) -> np.ndarray:
    """[width, vocabulary]. The formats keep these in float; 16 bits hold an int8 table closely enough."""
    if not isinstance(layer, QuantizedLayer):
        return encode_float(layer.weight.numpy().T if transposed else layer.weight.numpy())
    values = layer.matrix().unpack().dequantize()
    return values.astype(np.float16) if 1e-2 < np.abs(values).max() < 6e4 else values


def take_apart(model: paddle.nn.Layer, format: str, families: tuple[str, ...]) -> Decoder:
    family = family_of(model)
    if not (family and family.architecture.name in families and "lm_head" in model._sub_layers):
        raise QuantizationError(
            f"{format} holds language models of the families {', '.join(families)}, and this is a "
            f"{type(model).__name__}. An encoder or a CNN exports as onnx or paddle."
        )
    base, head, decoder = family.base, model.lm_head, Decoder(family, {}, {}, {})
    projections = [
        f"{block.removeprefix(family.prefix)}.{x}"
        for block in family.block_names
        for site in family.sites
        for x in site
    ]
    for name in projections:
        layer = sublayer(base, name)
        is_integer = isinstance(layer, QuantizedLayer)
        for part, columns in _parts(family, name, layer.spec.outputs if is_integer else layer.weight.shape[1]):
            if is_integer:
                activations = (
                    "float" if layer.spec.weight_only or layer.spec.activations == "int16" else layer.spec.activations
                )
                decoder.layers[part] = ForeignLayer(layer.matrix().unpack(columns), activations, layer.step)
            else:
                decoder.matrices[part] = encode_float(layer.weight.numpy()[:, columns])
            if layer.bias is not None:
                decoder.others[f"{part}.bias"] = layer.bias.numpy()[columns]
    if not decoder.layers:
        raise QuantizationError(f"No projection is quantized, so {format} has nothing to hold. Use --scheme w4a16.")
    table, output = (
        _table(base.embed_tokens, True),
        _table(head, not isinstance(head, QuantizedLayer) and head_is_transposed(head)),
    )
    decoder.others["embed_tokens.weight"] = table.T
    decoder.others |= {name: each.numpy() for name, each in base.named_parameters() if "norm" in name}
    if not np.array_equal(table, output):
        decoder.matrices["lm_head"] = output
    return decoder
