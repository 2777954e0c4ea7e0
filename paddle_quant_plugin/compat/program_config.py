"""The `config` of `quant_aware`, `quant_post` and `convert`, and the base class of their program editors.

A "live" program is a static-graph Paddle program in memory, as opposed to a saved file.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
import paddle
import pydantic
from paddle.base.core import Place
from paddle.base.core import _Scope as Scope  # paddle.static.Scope is a function that makes one

from ..errors import QuantizationError
from ..graphs.program import CONVOLUTIONS, operator_kind
from ..recipe import describe_invalid, to_tuple

Config = Mapping[str, object] | None
LiveProgram: TypeAlias = paddle.pir.Program | paddle.base.framework.Program
_Method = Literal["abs_max", "moving_average_abs_max", "range_abs_max"]
_Bits = Annotated[int, pydantic.Field(ge=2, le=8)]

TRACKING_METHODS = ("moving_average_abs_max", "range_abs_max")
LEGACY_MATMULS = ("mul", "matmul", "matmul_v2")


class QuantAwareConfig(pydantic.BaseModel):
    """The settings of fake quantization in a static-graph program, under PaddleSlim's keys.

    Attributes:
        weight_quantize_type: How a weight's largest magnitude is found, from which its scale follows.
        activation_quantize_type: How an input's largest magnitude is found.
        window_size: The batches that range_abs_max remembers.
        moving_rate: The moving average's decay.
        not_quant_pattern: An operator stays in float if its name scope contains one of these strings.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    weight_quantize_type: Literal[_Method, "channel_wise_abs_max"] = "abs_max"
    activation_quantize_type: _Method = "abs_max"
    weight_bits: _Bits = 8
    activation_bits: _Bits = 8
    quantize_op_types: tuple[str, ...] = (*CONVOLUTIONS, *LEGACY_MATMULS)
    window_size: Annotated[int, pydantic.Field(ge=2, le=1 << 20)] = 10_000
    moving_rate: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.9
    not_quant_pattern: Annotated[tuple[str, ...], pydantic.BeforeValidator(to_tuple)] = ("skip_quant",)
    dtype: Literal["int8"] = "int8"

    @property
    def kinds(self) -> set[str]:
        """Returns `quantize_op_types` with aliases merged, such as "mul" and "matmul_v2" into "matmul"."""
        return {operator_kind(name) for name in self.quantize_op_types}


class FrozenPrograms(NamedTuple):
    """What `convert` returns for a program. `with_int8_weights` is None unless `save_int8` was set."""

    with_float_weights: LiveProgram
    with_int8_weights: LiveProgram | None


class ProgramEditor:
    """A live program, with the scope that holds its parameters and ranges. It checks the user's arguments."""

    def __init__(self, program: LiveProgram, scope: Scope | None, place: Place | str | None, config: Config) -> None:
        if not isinstance(program, LiveProgram):
            raise QuantizationError(f"Expected a paddle.static.Program, not a {type(program).__name__}.")
        if scope is not None and not hasattr(scope, "find_var"):
            raise QuantizationError("The arguments are program, scope, place and config, in that order.")
        if paddle.in_dynamic_mode():
            raise QuantizationError("Static programs need static mode. Call paddle.enable_static() first.")
        self.program = program
        self.scope = scope or paddle.static.global_scope()
        self.place = paddle.base.framework._get_paddle_place(place or "cpu")
        try:
            self.config = QuantAwareConfig.model_validate(config or {})
        except pydantic.ValidationError as error:
            raise QuantizationError(describe_invalid(error, "config")) from None
        unsupported = sorted(self.config.kinds - {*CONVOLUTIONS, "matmul"})
        if unsupported:
            raise QuantizationError(f"Cannot quantize {unsupported[0]}. Choose convolutions, mul and matmul.")

    def _read(self, name: str) -> np.ndarray | None:
        """Returns a variable's values, if the scope has any."""
        variable = self.scope.find_var(name)
        return np.array(variable.get_tensor()) if variable and variable.get_tensor()._is_initialized() else None
