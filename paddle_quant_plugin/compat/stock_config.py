"""Paddle's own `PTQConfig`, in our terms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import QuantizationError
from ..numerics.rounding import fit_range
from ..numerics.weight import Grid, WeightFormat

if TYPE_CHECKING:
    from paddle.quantization import PTQConfig

_OBSERVERS = {"AbsmaxQuantizer": "abs_max", "KLQuantizer": "kl", "HistQuantizer": "percentile"}
_STORED_BITS = 8


@dataclass(frozen=True)
class StockWeightQuantizer:
    """Fewer `bits` than a layer stores leave its outer codes unused."""

    bits: int
    per_channel: bool

    def grid(self, weight: np.ndarray, format: WeightFormat) -> Grid:
        peaks = np.abs(weight).max(axis=0, keepdims=True)
        if not self.per_channel:
            peaks = np.full_like(peaks, peaks.max())
        largest_code = 2 ** (min(self.bits, format.bits) - 1) - 1
        spans = peaks * np.float32((2 ** (format.bits - 1) - 1) / largest_code)
        return fit_range(-spans, spans, format)


def observer_of(config: "PTQConfig") -> str:
    quantizer = config.in_act_quantizer
    if quantizer.quant_bits != _STORED_BITS:
        raise QuantizationError(
            f"The PTQConfig asks for {quantizer.quant_bits}-bit activations, and only 8-bit ones are supported. "
            'For activations in float, use ImperativePTQ("w8a16").'
        )
    name = type(quantizer).__name__
    return _OBSERVERS.get(name, name)


def weight_quantizer_of(config: "PTQConfig") -> StockWeightQuantizer:
    from paddle.quantization import PerChannelAbsmaxQuantizer

    quantizer = config.wt_quantizer
    if quantizer.quant_bits > _STORED_BITS:
        raise QuantizationError(f"The PTQConfig asks for {quantizer.quant_bits}-bit weights. Use at most 8.")
    return StockWeightQuantizer(quantizer.quant_bits, isinstance(quantizer, PerChannelAbsmaxQuantizer))
