"""How one layer is quantized."""

from dataclasses import dataclass
from typing import Literal

from .activations import Precision
from .packing import packed_length
from .weight import WeightFormat

LayerKind = Literal["linear", "embedding", "head", "convolution"]


@dataclass(frozen=True)
class LayerSpec:
    """How one layer is quantized: its weight as a matrix [inputs, outputs], and the precision of its input.

    Attributes:
        transposed: Paddle holds the weight as [outputs, inputs].
        tied_to: The layer whose weight this one shares. It then stores none of its own.
        weight_only: The activations are quantized only where that is faster, which is on the native kernels.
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
        """Returns the bytes that the codes, scales and zero points take in a file."""
        if self.tied_to:
            return 0
        format = self.format
        code_bytes = self.inputs if format.bits == 8 else packed_length(self.inputs, format.bits)
        scale_bytes = 2 if format.group_size > 0 else 4
        zero_point_bytes = 0 if format.symmetric else 1
        return self.outputs * (code_bytes + format.group_count(self.inputs) * (scale_bytes + zero_point_bytes))
