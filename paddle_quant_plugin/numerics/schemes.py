"""The built-in schemes."""

from dataclasses import dataclass
from typing import Literal

from .weight import GraphFormat, WeightFormat

_INT8 = WeightFormat(8)


@dataclass(frozen=True)
class Scheme:
    """A named choice of how weights and activations are quantized.

    Attributes:
        name: What `--scheme` calls it.
        weights: The format of the linear layers' weights.
        activations: How the kernels quantize those layers' inputs, with a scale for each block of up to 64 values:
            "int8" to 8 bits, or "int16" to about 15, as the sum of two int8 terms.
        algorithm: What `--algorithm auto` stands for: an algorithm's name, or several joined by "+".
        aliases: Other names that `--scheme` takes.
        table_weights: The format of embeddings and output heads.
        weight_only: If true, only the native kernels quantize activations, because that makes them faster. The
            portable kernels and other engines take them as they are.
    """

    name: str
    weights: WeightFormat
    activations: Literal["int8", "int16"] = "int8"
    algorithm: str = "rtn"
    aliases: tuple[str, ...] = ()
    table_weights: WeightFormat = _INT8
    weight_only: bool = False


SCHEMES = (
    Scheme("w8a8", _INT8, activations="int8", algorithm="smoothquant+gptq", aliases=("int8",)),
    Scheme("w8a16", _INT8, activations="int16", algorithm="gptq", aliases=("w8",), weight_only=True),
    Scheme(
        "w4a16",
        WeightFormat(4, group_size=64, symmetric=False),
        activations="int8",
        algorithm="awq+gptq",
        aliases=("int4",),
        weight_only=True,
    ),
    Scheme("w16", GraphFormat(16), activations="int16"),
)
