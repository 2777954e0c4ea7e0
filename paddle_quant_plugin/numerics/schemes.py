"""The built-in schemes."""

from dataclasses import dataclass

from .weight import GraphFormat, WeightFormat

_INT8 = WeightFormat(8)


@dataclass(frozen=True)
class Scheme:
    """A named choice of weight format and activation precision ("int8" or "int16").

    `algorithm` is what `auto` stands for. Embeddings and output heads take `table_weights`. In a `weight_only`
    scheme only the native kernels round activations; the portable path and other engines take them as they are.
    """

    name: str
    weights: WeightFormat
    activations: str = "int8"
    algorithm: str = "rtn"
    aliases: tuple[str, ...] = ()
    table_weights: WeightFormat = _INT8
    weight_only: bool = False


SCHEMES = (
    Scheme("w8a8", _INT8, "int8", "smoothquant+gptq", ("int8",)),
    Scheme("w8a16", _INT8, "int16", "gptq", ("w8",), weight_only=True),
    Scheme("w4a16", WeightFormat(4, 64, symmetric=False), "int8", "awq+gptq", ("int4",), weight_only=True),
    Scheme("w16", GraphFormat(16), "int16"),
)
