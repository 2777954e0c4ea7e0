"""The error for a layer that gets no static scale."""

from ..errors import QuantizationError


def unreached(layer: str) -> QuantizationError:
    return QuantizationError(
        f"No calibration data reached {layer}, so it has no static scale. Exclude it, or add data that uses it."
    )
