"""Inserts fake quantization into an in-memory PIR program, and freezes it to integer weights and fixed ranges.

PIR is the static-graph IR of Paddle 3. Paddle's own quantization passes fail on it.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import paddle
from paddle.pir import Block, Operation, Value

from ..errors import QuantizationError
from ..graphs.program import SCALES, channel_axis, operator_kind
from ..nn.fake_quant import fake_quantize
from ..numerics.weight import quantize_symmetric
from .program_config import TRACKING_METHODS, FrozenPrograms, ProgramEditor

_log = logging.getLogger(__name__)

# Positions among the operands of a convolution or a matmul, and of its gradient.
_INPUT = 0
_WEIGHT = 1
# A program's Python object is made anew at each use, so this attribute marks the operators that we have quantized.
_MARK = "paddle_quant_weight"
_MIN_DIVISOR = 1e-12


@dataclass(frozen=True)
class _WeightedOp:
    """An operator with a weight. `key` is the same in a training program and in its test program."""

    op: Operation
    weight_name: str
    key: str
    channel_axis: int

    def matches(self, pattern: str) -> bool:
        """Returns whether `pattern` is in the operator's layer names or weight name. PIR keeps no name scopes."""
        return pattern in self.op.attrs().get("struct_name", "") or pattern in self.weight_name


@dataclass(frozen=True)
class _OperandQuantizer:
    """How an operator's input or weight is quantized. A tracking `method` keeps its range in the parameter `state`."""

    operand: int
    method: str
    bits: int
    state: str


def _all_ops(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _all_ops(inner)


def _parameter_name(value: Value) -> str | None:
    op = value.get_defining_op()
    return op.attrs()["parameter_name"] if op is not None and op.name() == "builtin.parameter" else None


def _gradient_ops(op: Operation) -> list[Operation]:
    """Returns the backward operators of a convolution or a matmul."""
    gradients = [each for each in op.operand_source(_WEIGHT).all_used_ops() if each.name() == f"{op.name()}_grad"]
    return [each for each in gradients if each.operand_source(_INPUT).is_same(op.operand_source(_INPUT))]


def _remove_unused(value: Value) -> None:
    """Removes the operator that computes a value, and then the operators that only it depended on."""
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


class PirEditor(ProgramEditor):
    """Edits a PIR program in place. Its values have no names, so a caller could not fetch from a copy or save it."""

    def insert_fake_quantizers(self, tracks: bool) -> paddle.pir.Program:
        """Adds the fake quantizers. If `tracks` is set, they update their ranges as the program runs.

        An existing backward pass reads their outputs too, which gives straight-through gradients.
        """
        patterns = self.config.not_quant_pattern
        targets = self._find_targets(patterns)
        if not targets:
            raise QuantizationError(f"The program has no weight of {', '.join(self.config.quantize_op_types)}.")
        if any(target.op.has_attr(_MARK) for target in targets):
            raise QuantizationError(
                "The program is already quantized. Clone the test program before quantizing either."
            )
        if "not_quant_pattern" in self.config.model_fields_set:
            self._warn_of_unmatched_patterns()
        with paddle.static.program_guard(self.program):
            for target in targets:
                readers = [target.op, *_gradient_ops(target.op)]
                for quantizer in self._quantizers(target):
                    quantized = self._fake_quantize(target, quantizer, tracks)
                    for reader in readers:
                        reader.operand(quantizer.operand).set_source(quantized)
                target.op.set_str_attr(_MARK, target.weight_name)
            paddle.pir.reset_insertion_point_to_end()
        return self.program

    def freeze(self, save_int8: bool) -> FrozenPrograms:
        """Turns each weight into integer codes × scales, under new names, and fixes the ranges.

        The codes are stored as int8 if `save_int8` is set, and both fields of the returned pair are then this program.
        """
        targets = self._find_targets(self.config.not_quant_pattern)
        if not targets or not all(target.op.has_attr(_MARK) for target in targets):
            raise QuantizationError(
                "convert takes a program from quant_aware or quant_post, with the same config, once."
            )
        if any(op.name().endswith("_grad") for op in _all_ops(self.program.global_block())):
            raise QuantizationError(
                "This is a training program. Convert the test program, from quant_aware(for_test=True)."
            )
        weights = [self._quantize_weight(target) for target in targets]  # before any edit, since it may refuse
        self._stop_tracking()
        dtype = "int8" if save_int8 else "float32"
        with paddle.static.program_guard(self.program):
            for target, (codes, scales) in zip(targets, weights, strict=True):
                stored_codes = self._add_parameter(f"{target.key}@{dtype}", codes.astype(dtype), target)
                stored_scales = self._add_parameter(target.key + SCALES, scales, target)
                fake_quantized = target.op.operand_source(_WEIGHT)
                target.op.operand(_WEIGHT).set_source(stored_codes.astype("float32") * stored_scales)
                target.op.erase_attr(_MARK)
                _remove_unused(fake_quantized)
            paddle.pir.reset_insertion_point_to_end()
        return FrozenPrograms(self.program, self.program if save_int8 else None)

    def _find_targets(self, skipped_patterns: tuple[str, ...]) -> list[_WeightedOp]:
        """Returns the operators of the config's kinds that have a weight, and match none of the patterns."""
        targets: list[_WeightedOp] = []
        kinds = self.config.kinds
        for op in _all_ops(self.program.global_block()):
            kind = operator_kind(op.name().partition(".")[2])
            if kind not in kinds:
                continue
            weight = op.operand_source(_WEIGHT)
            if op.has_attr(_MARK):  # a fake quantizer ends in `weight + quantization error`
                weight = weight.get_defining_op().operand_source(0)
            name = _parameter_name(weight)
            if not name:
                continue
            transposed = bool(op.attrs().get("transpose_y") or op.attrs().get("transpose_weight"))
            earlier_uses = sum(target.weight_name == name for target in targets)
            target = _WeightedOp(op, name, f"{name}.{earlier_uses}", channel_axis(kind, _WEIGHT, transposed))
            if not any(map(target.matches, skipped_patterns)):
                targets.append(target)
        return targets

    def _warn_of_unmatched_patterns(self) -> None:
        targets = self._find_targets(())
        for pattern in self.config.not_quant_pattern:
            if not any(target.matches(pattern) for target in targets):
                _log.warning(
                    "not_quant_pattern %r matches nothing. A PIR program keeps no name scopes, so give part of a "
                    "weight's name, such as %r.",
                    pattern,
                    targets[0].weight_name,
                )

    def _quantizers(self, target: _WeightedOp) -> tuple[_OperandQuantizer, _OperandQuantizer]:
        """Returns the quantizers of an operator's input and of its weight."""
        input_method = self.config.activation_quantize_type
        weight_method = self.config.weight_quantize_type
        return (
            _OperandQuantizer(_INPUT, input_method, self.config.activation_bits, f"{target.key}@input.{input_method}"),
            _OperandQuantizer(_WEIGHT, weight_method, self.config.weight_bits, f"{target.key}@weight.{weight_method}"),
        )

    def _add_parameter(self, name: str, values: np.ndarray, target: _WeightedOp) -> Value:
        """Adds a parameter to the program and its scope. Operators that are made afterwards go before the target."""
        # The values go straight into the scope, so the startup program that would initialize them is thrown away.
        with paddle.static.program_guard(self.program, paddle.static.Program()):
            initializer = paddle.nn.initializer.Constant(0)
            parameter = paddle.pir.core.create_parameter(
                values.dtype.name, list(values.shape), name, initializer=initializer, trainable=False
            )
        parameter.stop_gradient = True
        self.scope.var(name).get_tensor().set(values, self.place)
        paddle.pir.set_insertion_point(target.op)
        return parameter

    def _fake_quantize(self, target: _WeightedOp, quantizer: _OperandQuantizer, tracks: bool) -> Value:
        """Returns an operand, quantized and dequantized. Its gradient passes straight through."""
        value = target.op.operand_source(quantizer.operand)
        max_code = float(2 ** (quantizer.bits - 1) - 1)
        paddle.pir.set_insertion_point(target.op)
        with paddle.no_grad():
            if quantizer.method == "channel_wise_abs_max":
                rank = len(value.shape)
                other_axes = [axis for axis in range(rank) if axis != target.channel_axis % rank]
                peak = value.abs().max(other_axes, keepdim=True)
            else:
                peak = value.abs().max()
            peak.stop_gradient = True
            if quantizer.method in TRACKING_METHODS:
                peak = self._track_peak(target, quantizer, peak.reshape([1]), tracks)  # oneDNN has no scalars
            error = fake_quantize(value, peak.clip(_MIN_DIVISOR) / max_code, -max_code, max_code) - value
        error.stop_gradient = True
        return value + error

    def _track_peak(self, target: _WeightedOp, quantizer: _OperandQuantizer, batch_peak: Value, tracks: bool) -> Value:
        """Returns the peak that a tracking method gives, which is the batch's own while its state is still empty.

        The state of range_abs_max is the peaks of the latest batches. The moving average's state is the decayed sum
        of the peaks, and their decayed count. A test program shares the state of its training program.
        """
        has_window = quantizer.method == "range_abs_max"
        values = self._read(quantizer.state)
        if values is None:
            values = np.zeros(self.config.window_size if has_window else 2, np.float32)
        state = self._add_parameter(quantizer.state, values, target)
        if tracks:
            if has_window:
                updated = paddle.concat([state[1:], batch_peak])
            else:
                updated = state * self.config.moving_rate + paddle.concat([batch_peak, paddle.ones([1])])
            paddle.assign(updated, state)
            state = updated
        tracked = state.max(keepdim=True) if has_window else state[:1] / state[1:].clip(_MIN_DIVISOR)
        return paddle.where(tracked > 0, tracked, batch_peak)

    def _read_tracked_peak(self, target: _WeightedOp, quantizer: _OperandQuantizer) -> float | None:
        """Returns the peak in a quantizer's state, if its method tracks one. It refuses a state that saw no data."""
        if quantizer.method not in TRACKING_METHODS:
            return None
        state = self._read(quantizer.state)
        if state is None or not state.any():
            raise QuantizationError(
                f"No data has reached {target.weight_name}, so it has no {quantizer.method} scale. "
                "Run the program first."
            )
        return float(state.max() if quantizer.method == "range_abs_max" else state[0] / state[1])

    def _quantize_weight(self, target: _WeightedOp) -> tuple[np.ndarray, np.ndarray]:
        """Returns the final integer codes and scales of an operator's weight."""
        name = target.weight_name
        weight = self._read(name)
        if weight is None or not np.isfinite(weight).all():
            raise QuantizationError(f"The scope has no finite values for {name}. Pass the scope that trained it.")
        input_quantizer, quantizer = self._quantizers(target)
        self._read_tracked_peak(target, input_quantizer)  # only to refuse an input without a range
        axis = target.channel_axis if quantizer.method == "channel_wise_abs_max" else None
        return quantize_symmetric(weight, quantizer.bits, axis, self._read_tracked_peak(target, quantizer))

    def _stop_tracking(self) -> None:
        """Removes each assignment to a quantizer's state, and lets the readers of the new state read the stored one."""
        for op in list(_all_ops(self.program.global_block())):
            if op.name() == "pd_op.assign_out_" and "@" in (_parameter_name(op.operand_source(1)) or ""):
                op.operand_source(0).replace_all_uses_with(op.operand_source(1))
                op.erase()
