"""The `config` of `quant_aware`, `quant_post` and `convert`, under Paddle's own names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from ..errors import QuantizationError
from ..recipe import describe_invalid
from .program import CONVOLUTIONS, operator_kind

_Bits = Annotated[int, pydantic.Field(ge=2, le=8)]


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    weight_quantize_type: Literal["abs_max", "channel_wise_abs_max", "moving_average_abs_max", "range_abs_max"] = (
        "abs_max"
    )
    activation_quantize_type: Literal["abs_max", "moving_average_abs_max", "range_abs_max"] = "abs_max"
    weight_bits: _Bits = 8
    activation_bits: _Bits = 8
    quantize_op_types: tuple[str, ...] = (*CONVOLUTIONS, "mul", "matmul", "matmul_v2")
    window_size: Annotated[int, pydantic.Field(ge=2, le=1 << 20)] = 10_000
    moving_rate: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.9
    dtype: Literal["int8"] = "int8"

    @property
    def kinds(self) -> set[str]:
        return set(map(operator_kind, self.quantize_op_types))


def settings_of(config: Mapping[str, Any] | None) -> Settings:
    try:
        settings = Settings.model_validate(config or {})
    except pydantic.ValidationError as error:
        raise QuantizationError(describe_invalid(error, "config")) from None
    if others := settings.kinds - {*CONVOLUTIONS, "matmul"}:
        raise QuantizationError(f"Cannot quantize {min(others)}. Choose convolutions, mul and matmul.")
    return settings
