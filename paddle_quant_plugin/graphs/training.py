"""Fake quantization in a live PIR program. Paddle's own passes fail on those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from ..errors import QuantizationError
from ..numerics.rounding import symmetric_integers
from .program import CONVOLUTIONS, channel_axis, operator_kind
from .settings import Settings

_FLOOR = 1e-12
# A program's Python object is made anew at each use, so what we did to it is noted on its operators.
_MARK = "paddle_quant_weight"


@dataclass(frozen=True)
class Site:
    """An operator with a weight. `key` is the same in a training program and in its test program."""

    op: Any
    weight: str
    key: str
    axis: int


def _ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _ops(inner)


def _parameter(value: Any) -> str | None:
    op = value.get_defining_op()
    return op.attrs()["parameter_name"] if op is not None and op.name() == "builtin.parameter" else None


def _unrounded(value: Any) -> Any:
    """What one of our roundings was applied to: they end in `value + change`."""
    return value.get_defining_op().operand_source(0)


def _sites(program: Any, settings: Settings) -> list[Site]:
    sites: list[Site] = []
    for op in _ops(program.global_block()):
        kind = operator_kind(op.name().partition(".")[2])
        if kind in settings.kinds and kind in (*CONVOLUTIONS, "matmul"):
            weight = op.operand_source(1)
            if name := _parameter(_unrounded(weight) if op.has_attr(_MARK) else weight):
                axis = channel_axis(kind, 1, bool(op.attrs().get("transpose_y") or op.attrs().get("transpose_weight")))
                sites.append(Site(op, name, f"{name}.{sum(each.weight == name for each in sites)}", axis))
    return sites


class _Editor:
    def __init__(self, program: Any, scope: Any, place: Any, settings: Settings) -> None:
        self.program, self.scope, self.place, self.settings = program, scope, place, settings

    def read(self, name: str) -> np.ndarray | None:
        variable = self.scope.find_var(name)
        return np.array(variable.get_tensor()) if variable and variable.get_tensor()._is_initialized() else None

    def stored(self, name: str, values: np.ndarray, before: Any) -> Any:
        with paddle.static.program_guard(self.program, paddle.static.Program()):
            initializer = paddle.nn.initializer.Constant(0)
            value = paddle.pir.core.create_parameter(
                values.dtype.name, list(values.shape), name, initializer=initializer, trainable=False
            )
        value.stop_gradient = True
        self.scope.var(name).get_tensor().set(values, self.place)
        paddle.pir.set_insertion_point(before)
        return value

    def _tracked(self, peak: Any, kind: str, name: str, updates: bool, before: Any) -> Any:
        """The state is a window of peaks, or their decayed sum and count. While empty, the batch's peak serves."""
        windowed, held = kind == "range_abs_max", self.read(name)
        size = self.settings.window_size if windowed else 2
        now = state = self.stored(name, np.zeros(size, np.float32) if held is None else held, before)
        if updates:
            peak = peak.reshape([1])
            now = (
                paddle.concat([state[1:], peak])
                if windowed
                else state * self.settings.moving_rate + paddle.concat([peak, paddle.ones([1])])
            )
            paddle.assign(now, state)
        tracked = now.max() if windowed else now[0] / now[1].clip(_FLOOR)
        return paddle.where(tracked > 0, tracked, peak.reshape([]))

    def rounded(self, value: Any, kind: str, bits: int, axis: int, name: str, updates: bool, before: Any) -> Any:
        paddle.pir.set_insertion_point(before)
        top, rank = float(2 ** (bits - 1) - 1), len(value.shape)
        with paddle.no_grad():
            if kind == "channel_wise_abs_max":
                peak = value.abs().max([each for each in range(rank) if each != axis % rank], keepdim=True)
            else:
                peak = value.abs().max()
            peak.stop_gradient = True
            if kind in ("moving_average_abs_max", "range_abs_max"):
                peak = self._tracked(peak, kind, name, updates, before)
            step = peak.clip(_FLOOR) / top
            change = (value / step).round().clip(-top, top) * step - value
        change.stop_gradient = True
        return value + change


def _gradient_ops(site: Site) -> list[Any]:
    inputs = [site.op.operand_source(index) for index in (0, 1)]
    return [
        op
        for op in inputs[1].all_used_ops()
        if op.name() == f"{site.op.name()}_grad" and op.operand_source(0).is_same(inputs[0])
    ]


def insert_roundings(program: Any, scope: Any, place: Any, settings: Settings, updates: bool) -> None:
    """In place. A backward pass that is already there reads the rounded values too, which makes it straight-through."""
    sites, editor = _sites(program, settings), _Editor(program, scope, place, settings)
    if not sites:
        raise QuantizationError(f"The program has no weight of {', '.join(settings.quantize_op_types)}.")
    if any(site.op.has_attr(_MARK) for site in sites):
        raise QuantizationError("The program is already quantized. Clone the test program before quantizing either.")
    operands = (
        ("input", settings.activation_quantize_type, settings.activation_bits),
        ("weight", settings.weight_quantize_type, settings.weight_bits),
    )
    with paddle.static.program_guard(program):
        for site in sites:
            readers = [site.op, *_gradient_ops(site)]
            for index, (role, kind, bits) in enumerate(operands):
                value = editor.rounded(
                    site.op.operand_source(index), kind, bits, site.axis, f"{site.key}@{role}.{kind}", updates, site.op
                )
                for op in readers:
                    op.operand(index).set_source(value)
            site.op.set_str_attr(_MARK, site.weight)
        paddle.pir.reset_insertion_point_to_end()


def _tracked_peak(editor: _Editor, site: Site, role: str, kind: str) -> float | None:
    if kind not in ("moving_average_abs_max", "range_abs_max"):
        return None
    state = editor.read(f"{site.key}@{role}.{kind}")
    if state is None or not state.any():
        raise QuantizationError(f"No data has reached {site.weight}, so it has no {kind} scale. Run the program first.")
    return float(state.max() if kind == "range_abs_max" else state[0] / state[1])


def _remove_unused(value: Any) -> None:
    """Its operator, and then whatever only that one read."""
    pending = {(op := value.get_defining_op()).id(): op}
    while pending:
        op = pending.pop(max(pending))  # later operators have higher ids, so readers go first
        if op.name() != "pd_op.data" and all(each.use_empty() for each in op.results()):
            sources = (each.get_defining_op() for each in op.operands_source() if each.initialized())
            pending |= {each.id(): each for each in sources if each is not None}
            op.erase()


def freeze(program: Any, scope: Any, place: Any, settings: Settings, dtype: type) -> None:
    """In place. Each weight becomes codes of `dtype` times scales, under new names, and the ranges stop moving."""
    editor, sites = _Editor(program, scope, place, settings), _sites(program, settings)
    if not sites or not all(site.op.has_attr(_MARK) for site in sites):
        raise QuantizationError("convert takes a program from quant_aware or quant_post, with the same config, once.")
    if any(op.name().endswith("_grad") for op in _ops(program.global_block())):
        raise QuantizationError(
            "This is a training program. Convert the test program, from quant_aware(for_test=True)."
        )
    frozen = []
    for site in sites:
        if (weight := editor.read(site.weight)) is None or not np.isfinite(weight).all():
            raise QuantizationError(
                f"The scope has no finite values for {site.weight}. Pass the scope that trained it."
            )
        _tracked_peak(editor, site, "input", settings.activation_quantize_type)
        axis = site.axis if settings.weight_quantize_type == "channel_wise_abs_max" else None
        peak = _tracked_peak(editor, site, "weight", settings.weight_quantize_type)
        frozen.append(symmetric_integers(weight, settings.weight_bits, axis, peak))
    for op in list(_ops(program.global_block())):
        if op.name() == "pd_op.assign_out_" and "@" in (_parameter(op.operand_source(1)) or ""):
            op.operand_source(0).replace_all_uses_with(op.operand_source(1))
            op.erase()
    with paddle.static.program_guard(program):
        for site, (codes, scales) in zip(sites, frozen, strict=True):
            stored = editor.stored(f"{site.key}@{np.dtype(dtype).name}", codes.astype(dtype), site.op)
            steps, old = editor.stored(f"{site.key}@scales", scales, site.op), site.op.operand_source(1)
            site.op.operand(1).set_source(stored.astype("float32") * steps)
            site.op.erase_attr(_MARK)
            _remove_unused(old)
        paddle.pir.reset_insertion_point_to_end()
