"""Fake quantization in a live legacy program, through Paddle's own passes."""

from typing import NamedTuple

import numpy as np
import paddle
from paddle.base.core import Graph, Place
from paddle.base.framework import IrGraph, Program
from paddle.static import Scope

from ..errors import QuantizationError
from .training_config import LEGACY_MATMULS, TRACKING_METHODS, QuantAwareConfig

_INITIAL_RANGE = np.float32(0.001)  # what Paddle's transform pass starts each tracked range at


class FrozenPrograms(NamedTuple):
    with_float_weights: Program
    with_int8_weights: Program | None


def with_roundings(program: Program, scope: Scope, place: Place, settings: QuantAwareConfig, updates: bool) -> Program:
    """A copy with fake quantizers. If `updates` is set, they track their ranges as it runs."""
    from paddle.static.quantization import QuantizationTransformPass

    graph = IrGraph(Graph(program.desc), for_test=not updates)
    op_types = set(settings.quantize_op_types)
    if "matmul" in settings.kinds:
        op_types.update(LEGACY_MATMULS)
    options = settings.model_dump(exclude={"quantize_op_types", "dtype", "not_quant_pattern"})
    with paddle.utils.unique_name.guard("quantized_"):  # so that the test program's state has the same names
        transform = QuantizationTransformPass(
            scope,
            place,
            quantizable_op_type=sorted(op_types),
            is_test=not updates,
            skip_pattern=list(settings.not_quant_pattern),
            **options,
        )
        for sub_graph in graph.all_sub_graphs():
            transform.apply(sub_graph)
    return graph.to_program()


def frozen(program: Program, scope: Scope, place: Place, settings: QuantAwareConfig, save_int8: bool) -> FrozenPrograms:
    """Copies with rounded weights and fixed ranges. The one that stores int8 is made only for `save_int8`."""
    from paddle.static.quantization import ConvertToInt8Pass, QuantizationFreezePass

    graph = IrGraph(Graph(program.clone(for_test=True).desc), for_test=True)
    freeze = QuantizationFreezePass(
        scope,
        place,
        weight_bits=settings.weight_bits,
        activation_bits=settings.activation_bits,
        weight_quantize_type=_method_for_freezing(program, scope, settings),
    )
    for sub_graph in graph.all_sub_graphs():
        freeze.apply(sub_graph)
    with_float_weights = graph.to_program()
    if not save_int8:
        return FrozenPrograms(with_float_weights, None)
    for sub_graph in graph.all_sub_graphs():
        ConvertToInt8Pass(scope, place).apply(sub_graph)
    return FrozenPrograms(with_float_weights, graph.to_program())


def _method_for_freezing(program: Program, scope: Scope, settings: QuantAwareConfig) -> str:
    """The pass reads each weight's range from the scope, however it was found.

    But it takes that range for a single number only under the name "abs_max", and fails under the tracking methods'.
    """
    method = settings.weight_quantize_type
    if method not in TRACKING_METHODS:
        return method
    _require_tracked_ranges(program, scope, f"fake_quantize_{method}")
    return "abs_max"


def _require_tracked_ranges(program: Program, scope: Scope, quantizer_type: str) -> None:
    """Freezing overwrites the weights, and an initial range would clip them to almost nothing."""
    weights = {variable.name for variable in program.list_vars() if variable.persistable}
    quantizers = [op for block in program.blocks for op in block.ops if op.type == quantizer_type]
    for quantizer in quantizers:
        (name,) = quantizer.input("X")
        if name not in weights:
            continue
        (range_name,) = quantizer.input("InScale")
        tracked = np.array(scope.find_var(range_name).get_tensor())
        if tracked.item() == _INITIAL_RANGE:
            raise QuantizationError(f"No data has reached {name}, so it has no range. Run the program first.")
