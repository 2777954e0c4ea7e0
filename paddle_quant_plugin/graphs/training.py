"""Puts fake quantization into a live PIR program, and freezes it. Paddle's own passes fail on those."""

import logging

import numpy as np
import paddle
from paddle.base.core import Place
from paddle.pir import Program, Value
from paddle.static import Scope

from ..errors import QuantizationError
from ..numerics.rounding import symmetric_integers
from .program import SCALES
from .training_config import QuantAwareConfig
from .training_quantizers import Editor, input_quantizer, weight_quantizer
from .training_sites import MARK, WEIGHT, Site, all_ops, gradient_ops, parameter_name, sites_of
from .weight_only import Rounded

_log = logging.getLogger(__name__)


def _warn_of_idle_patterns(program: Program, settings: QuantAwareConfig) -> None:
    if "not_quant_pattern" not in settings.model_fields_set:
        return
    sites = sites_of(program, settings.model_copy(update={"not_quant_pattern": ()}))
    for pattern in settings.not_quant_pattern:
        if not any(site.matches(pattern) for site in sites):
            _log.warning(
                "not_quant_pattern %r matches nothing. A PIR program keeps no name scopes, so give part of a weight's "
                "name, such as %r.",
                pattern,
                sites[0].weight_name,
            )


def insert_roundings(program: Program, scope: Scope, place: Place, settings: QuantAwareConfig, updates: bool) -> None:
    """Adds fake quantizers, in place. If `updates` is set, they track their ranges as the program runs.

    A backward pass that is already there reads the rounded values too, which makes it straight-through.
    """
    sites = sites_of(program, settings)
    if not sites:
        raise QuantizationError(f"The program has no weight of {', '.join(settings.quantize_op_types)}.")
    if any(site.is_quantized for site in sites):
        raise QuantizationError("The program is already quantized. Clone the test program before quantizing either.")
    _warn_of_idle_patterns(program, settings)
    editor = Editor(program, scope, place, settings)
    with paddle.static.program_guard(program):
        for site in sites:
            readers = [site.op, *gradient_ops(site.op)]
            for quantizer in (input_quantizer(settings), weight_quantizer(settings)):
                rounded = editor.fake_quantized(site, quantizer, updates)
                for reader in readers:
                    reader.operand(quantizer.operand).set_source(rounded)
            site.op.set_str_attr(MARK, site.weight_name)
        paddle.pir.reset_insertion_point_to_end()


def _final_weight(editor: Editor, site: Site) -> Rounded:
    weight = editor.read(site.weight_name)
    if weight is None or not np.isfinite(weight).all():
        raise QuantizationError(
            f"The scope has no finite values for {site.weight_name}. Pass the scope that trained it."
        )
    editor.tracked_peak(site, input_quantizer(editor.settings))  # only to refuse an input without a range
    quantizer = weight_quantizer(editor.settings)
    axis = site.channel_axis if quantizer.method == "channel_wise_abs_max" else None
    codes, scales = symmetric_integers(weight, quantizer.bits, axis, editor.tracked_peak(site, quantizer))
    return Rounded(codes, scales)


def _stop_tracking(program: Program) -> None:
    """Removes each assignment to a quantizer's state, and lets the readers of the new state read the stored one."""
    for op in list(all_ops(program.global_block())):
        if op.name() != "pd_op.assign_out_":
            continue
        updated = op.operand_source(0)
        state = op.operand_source(1)
        name = parameter_name(state)
        if name and "@" in name:
            updated.replace_all_uses_with(state)
            op.erase()


def _remove_unused(value: Value) -> None:
    """Its operator, and then whatever only that one read."""
    last = value.get_defining_op()
    pending = {last.id(): last}
    while pending:
        op = pending.pop(max(pending))  # later operators have higher ids, so readers go first
        if op.name() == "pd_op.data" or not all(result.use_empty() for result in op.results()):
            continue
        for operand in op.operands_source():
            producer = operand.get_defining_op() if operand.initialized() else None
            if producer is not None:
                pending[producer.id()] = producer
        op.erase()


def _replace_weight(editor: Editor, site: Site, weight: Rounded, dtype: type[np.number]) -> None:
    codes = editor.add_parameter(f"{site.key}@{np.dtype(dtype).name}", weight.codes.astype(dtype), site)
    scales = editor.add_parameter(site.key + SCALES, weight.scales, site)
    fake_quantized = site.op.operand_source(WEIGHT)
    site.op.operand(WEIGHT).set_source(codes.astype("float32") * scales)
    site.op.erase_attr(MARK)
    _remove_unused(fake_quantized)


def freeze(program: Program, scope: Scope, place: Place, settings: QuantAwareConfig, dtype: type[np.number]) -> None:
    """In place. Each weight becomes codes of `dtype` times scales, under new names, and the ranges stop moving."""
    sites = sites_of(program, settings)
    if not sites or not all(site.is_quantized for site in sites):
        raise QuantizationError("convert takes a program from quant_aware or quant_post, with the same config, once.")
    if any(op.name().endswith("_grad") for op in all_ops(program.global_block())):
        raise QuantizationError(
            "This is a training program. Convert the test program, from quant_aware(for_test=True)."
        )
    editor = Editor(program, scope, place, settings)
    weights = [_final_weight(editor, site) for site in sites]  # before any edit, since it may refuse
    _stop_tracking(program)
    with paddle.static.program_guard(program):
        for site, weight in zip(sites, weights, strict=True):
            _replace_weight(editor, site, weight, dtype)
        paddle.pir.reset_insertion_point_to_end()
