"""The fake quantizers of a live PIR program, and the ranges that they track in its scope."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from paddle.base.core import Place
from paddle.pir import Program, Value
from paddle.static import Scope

from ..errors import QuantizationError
from ..nn.fake_quant import round_to_step
from .training_config import TRACKING_METHODS, QuantAwareConfig, WeightMethod
from .training_sites import INPUT, WEIGHT, Site

_SMALLEST_DIVISOR = 1e-12


class FakeQuantizer(NamedTuple):
    """How one operand of every site is rounded."""

    operand: int
    role: str
    method: WeightMethod
    bits: int

    def state_name(self, site: Site) -> str:
        """Of the parameter in which a tracking method keeps its range."""
        return f"{site.key}@{self.role}.{self.method}"


def input_quantizer(settings: QuantAwareConfig) -> FakeQuantizer:
    return FakeQuantizer(INPUT, "input", settings.activation_quantize_type, settings.activation_bits)


def weight_quantizer(settings: QuantAwareConfig) -> FakeQuantizer:
    return FakeQuantizer(WEIGHT, "weight", settings.weight_quantize_type, settings.weight_bits)


@dataclass(frozen=True)
class Editor:
    """Adds operators to a program, and their parameters to its scope."""

    program: Program
    scope: Scope
    place: Place
    settings: QuantAwareConfig

    def read(self, name: str) -> np.ndarray | None:
        variable = self.scope.find_var(name)
        if not variable or not variable.get_tensor()._is_initialized():
            return None
        return np.array(variable.get_tensor())

    def add_parameter(self, name: str, values: np.ndarray, site: Site) -> Value:
        """Operators that are made afterwards go before the site's."""
        # The values go straight into the scope, so the startup program that would initialize them is thrown away.
        with paddle.static.program_guard(self.program, paddle.static.Program()):
            initializer = paddle.nn.initializer.Constant(0)
            parameter = paddle.pir.core.create_parameter(
                values.dtype.name, list(values.shape), name, initializer=initializer, trainable=False
            )
        parameter.stop_gradient = True
        self.scope.var(name).get_tensor().set(values, self.place)
        paddle.pir.set_insertion_point(site.op)
        return parameter

    def _add_state(self, site: Site, quantizer: FakeQuantizer, size: int) -> Value:
        """A test program shares the values that its training program has put into the scope."""
        name = quantizer.state_name(site)
        values = self.read(name)
        if values is None:
            values = np.zeros(size, np.float32)
        return self.add_parameter(name, values, site)

    def _window_maximum(self, site: Site, quantizer: FakeQuantizer, batch_peak: Value, updates: bool) -> Value:
        """The state is the peaks of the latest batches."""
        state = self._add_state(site, quantizer, self.settings.window_size)
        if not updates:
            return state.max(keepdim=True)
        window = paddle.concat([state[1:], batch_peak])
        paddle.assign(window, state)
        return window.max(keepdim=True)

    def _moving_average(self, site: Site, quantizer: FakeQuantizer, batch_peak: Value, updates: bool) -> Value:
        """The state is the decayed sum of the peaks, and their decayed count."""
        state = self._add_state(site, quantizer, 2)
        if updates:
            updated = state * self.settings.moving_rate + paddle.concat([batch_peak, paddle.ones([1])])
            paddle.assign(updated, state)
            state = updated
        return state[:1] / state[1:].clip(_SMALLEST_DIVISOR)

    def _peak(self, site: Site, quantizer: FakeQuantizer, value: Value, updates: bool) -> Value:
        """The magnitude that the largest code stands for."""
        if quantizer.method == "channel_wise_abs_max":
            rank = len(value.shape)
            other_axes = [axis for axis in range(rank) if axis != site.channel_axis % rank]
            batch_peak = value.abs().max(other_axes, keepdim=True)
        else:
            batch_peak = value.abs().max()
        batch_peak.stop_gradient = True
        if quantizer.method not in TRACKING_METHODS:
            return batch_peak

        batch_peak = batch_peak.reshape([1])  # as the state's entries are; oneDNN has no scalars
        if quantizer.method == "range_abs_max":
            tracked = self._window_maximum(site, quantizer, batch_peak, updates)
        else:
            tracked = self._moving_average(site, quantizer, batch_peak, updates)
        # While the state is still empty, the batch's own peak serves.
        return paddle.where(tracked > 0, tracked, batch_peak)

    def fake_quantized(self, site: Site, quantizer: FakeQuantizer, updates: bool) -> Value:
        """The site's operand, rounded. Its gradient passes straight through."""
        value = site.op.operand_source(quantizer.operand)
        largest_code = float(2 ** (quantizer.bits - 1) - 1)
        paddle.pir.set_insertion_point(site.op)
        with paddle.no_grad():
            peak = self._peak(site, quantizer, value, updates)
            step = peak.clip(_SMALLEST_DIVISOR) / largest_code
            rounding_error = round_to_step(value, step, -largest_code, largest_code) - value
        rounding_error.stop_gradient = True
        return value + rounding_error

    def tracked_peak(self, site: Site, quantizer: FakeQuantizer) -> float | None:
        """None for a method that tracks nothing. It refuses a tracking one that has seen no data."""
        if quantizer.method not in TRACKING_METHODS:
            return None
        state = self.read(quantizer.state_name(site))
        if state is None or not state.any():
            raise QuantizationError(
                f"No data has reached {site.weight_name}, so it has no {quantizer.method} scale. Run the program first."
            )
        if quantizer.method == "range_abs_max":
            return float(state.max())
        return float(state[0] / state[1])
