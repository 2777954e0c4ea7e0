"""Fake quantization in a live legacy program, through Paddle's own passes."""

from typing import Any

import paddle
from paddle.base import core
from paddle.base.framework import IrGraph

from .settings import Settings


def _graph(program: Any, for_test: bool) -> IrGraph:
    return IrGraph(core.Graph(program.desc), for_test=for_test)


def with_roundings(program: Any, scope: Any, place: Any, settings: Settings, updates: bool) -> Any:
    from paddle.static.quantization import QuantizationTransformPass

    graph = _graph(program, not updates)
    options = settings.model_dump(exclude={"quantize_op_types", "dtype"})
    kinds = list(settings.quantize_op_types) + ["mul", "matmul", "matmul_v2"] * ("matmul" in settings.kinds)
    with paddle.utils.unique_name.guard("quantized_"):  # so that the test program's state has the same names
        rounding = QuantizationTransformPass(
            scope, place, quantizable_op_type=sorted(set(kinds)), is_test=not updates, **options
        )
        for each in graph.all_sub_graphs():
            rounding.apply(each)
    return graph.to_program()


def frozen(program: Any, scope: Any, place: Any, settings: Settings, save_int8: bool) -> tuple[Any, Any]:
    from paddle.static.quantization import ConvertToInt8Pass, QuantizationFreezePass

    graph = _graph(program.clone(for_test=True), True)
    freezing = QuantizationFreezePass(
        scope,
        place,
        weight_bits=settings.weight_bits,
        activation_bits=settings.activation_bits,
        weight_quantize_type=settings.weight_quantize_type,
    )
    for each in graph.all_sub_graphs():
        freezing.apply(each)
    result = graph.to_program()
    for each in graph.all_sub_graphs() if save_int8 else ():
        ConvertToInt8Pass(scope, place).apply(each)
    return result, graph.to_program() if save_int8 else None
