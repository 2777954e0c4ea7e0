"""How a whole model is quantized, by a named scheme, and how one layer is, by its spec."""

from dataclasses import dataclass
from typing import Literal

from .activations import Precision
from .weight import GraphFormat, WeightFormat, packed_length

_INT8 = WeightFormat(8)

LayerKind = Literal["linear", "embedding", "head", "convolution"]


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
        table_weights: The format of embedding tables and output heads.
        weight_only: If true, the scheme's activations are nominally float, and the portable kernels and other engines
            do not quantize them. The native kernels still do, because integer matmuls are faster.
    """

    name: str
    weights: WeightFormat
    activations: Literal["int8", "int16"] = "int8"
    algorithm: str = "rtn"
    aliases: tuple[str, ...] = ()
    table_weights: WeightFormat = _INT8
    weight_only: bool = False


# A static graph starts from w8a8. workflows/dynamic/auto.py has the start of any other model.
AUTO = Scheme("auto", _INT8, activations="int8", algorithm="smoothquant+gptq")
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
    AUTO,
)


@dataclass(frozen=True)
class LayerSpec:
    """How one layer is quantized: its weight as a matrix [inputs, outputs], and the precision of its input.

    Attributes:
        transposed: Paddle holds the weight as [outputs, inputs].
        tied_to: The layer whose weight this layer shares. A tied layer stores no weight of its own.
        weight_only: If true, only the native kernels quantize the layer's input, for speed. Elsewhere it stays float.
        rotated: The weight is stored for an input that has been through `rotation.rotate_inputs`.
    """

    kind: LayerKind
    inputs: int
    outputs: int
    format: WeightFormat
    activations: Precision = "int8"
    transposed: bool = False
    tied_to: str | None = None
    weight_only: bool = False
    rotated: bool = False

    @property
    def stored_bytes(self) -> int:
        """Returns the bytes that the integer codes, scales and zero points take in a file."""
        if self.tied_to:
            return 0
        format = self.format
        code_bytes = self.inputs if format.bits == 8 else packed_length(self.inputs, format.bits)
        scale_bytes = 2 if format.group_size > 0 else 4
        zero_point_bytes = 0 if format.symmetric else 1
        return self.outputs * (code_bytes + format.group_count(self.inputs) * (scale_bytes + zero_point_bytes))
