"""How one layer is quantized."""

from dataclasses import dataclass
from typing import Literal

from .weight import WeightFormat


@dataclass(frozen=True)
class LayerSpec:
    """`transposed` weights are [outputs, inputs] in Paddle. A layer `tied_to` another stores no weight of its own."""

    kind: Literal["linear", "embedding", "head"]
    inputs: int
    outputs: int
    format: WeightFormat
    activations: Literal["int8", "int16", "static"] = "int8"
    transposed: bool = False
    tied_to: str | None = None
    weight_only: bool = False  # its activations are rounded only where that is faster: by the native kernels

    @property
    def stored_bytes(self) -> int:
        """The bytes of the codes, scales and zero points in a file."""
        if self.tied_to:
            return 0
        format = self.format
        per_group = (2 if format.group_size > 0 else 4) + (not format.symmetric)
        return self.outputs * (-(-self.inputs * format.bits // 8) + per_group * format.group_count(self.inputs))
