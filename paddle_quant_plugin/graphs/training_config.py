"""The `config` of `quant_aware`, `quant_post` and `convert`, under Paddle's own names."""

from collections.abc import Mapping
from typing import Annotated, Literal

import pydantic

from ..errors import QuantizationError
from ..recipe import as_tuple, describe_invalid
from .program import CONVOLUTIONS, operator_kind

# How the largest magnitude of a tensor is found, from which its scale follows.
WeightMethod = Literal["abs_max", "channel_wise_abs_max", "moving_average_abs_max", "range_abs_max"]
ActivationMethod = Literal["abs_max", "moving_average_abs_max", "range_abs_max"]
_Bits = Annotated[int, pydantic.Field(ge=2, le=8)]

TRACKING_METHODS = ("moving_average_abs_max", "range_abs_max")
LEGACY_MATMULS = ("mul", "matmul", "matmul_v2")
_SUPPORTED_KINDS = {*CONVOLUTIONS, "matmul"}


class QuantAwareConfig(pydantic.BaseModel):
    """Under PaddleSlim's keys.

    Attributes:
        window_size: The batches that range_abs_max remembers.
        moving_rate: The moving average's decay.
        not_quant_pattern: An operator stays in float if its name scope holds one of these texts.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    weight_quantize_type: WeightMethod = "abs_max"
    activation_quantize_type: ActivationMethod = "abs_max"
    weight_bits: _Bits = 8
    activation_bits: _Bits = 8
    quantize_op_types: tuple[str, ...] = (*CONVOLUTIONS, *LEGACY_MATMULS)
    window_size: Annotated[int, pydantic.Field(ge=2, le=1 << 20)] = 10_000
    moving_rate: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.9
    not_quant_pattern: Annotated[tuple[str, ...], pydantic.BeforeValidator(as_tuple)] = ("skip_quant",)
    dtype: Literal["int8"] = "int8"

    @property
    def kinds(self) -> set[str]:
        return {operator_kind(name) for name in self.quantize_op_types}


def settings_of(config: Mapping[str, object] | None) -> QuantAwareConfig:
    try:
        settings = QuantAwareConfig.model_validate(config or {})
    except pydantic.ValidationError as error:
        raise QuantizationError(describe_invalid(error, "config")) from None
    unsupported = sorted(settings.kinds - _SUPPORTED_KINDS)
    if unsupported:
        raise QuantizationError(f"Cannot quantize {unsupported[0]}. Choose convolutions, mul and matmul.")
    return settings
