"""Solves a language model's head for the final states, and with it any embedding that shares its weight.

Those states lie mostly along a few directions, so GPTQ removes most of the error that rounding to nearest leaves.
"""

import numpy as np

from ..algorithms.gptq import GPTQ
from ..checkpoints import encoding
from ..nn.convolution import weight_to_matrix
from ..nn.surgery import sublayer
from ..numerics.weight import Grid, QuantizedWeight
from . import solving
from .block_solver import Calibration
from .fused_stream import FusedStream
from .moments import Moments
from .parts import Part

_WEIGHTS_AT_A_TIME = 1 << 22


def head_to_solve(calibration: Calibration) -> str | None:
    """The layer that owns its weight. The host stream has a head among its own blocks."""
    stream = calibration.stream
    if not (isinstance(stream, FusedStream) and stream.is_causal):
        return None
    specs = calibration.manifest.layers
    return next((spec.tied_to or name for name, spec in specs.items() if spec.kind == "head"), None)


def solve_head(calibration: Calibration, name: str) -> Part:
    """Once the stream is past its last block. Only the first rank gets the result."""
    stream = calibration.stream
    assert isinstance(stream, FusedStream)
    spec = calibration.manifest.layers[name]
    moments = Moments(name, spec.inputs)
    for states in stream.final_states():
        moments.add(states)
    moments.finish(calibration.ranks)
    part = Part()
    if calibration.ranks.rank:
        return part

    float_model = calibration.float_model
    weight = float_model.read(encoding.weight_name(name))
    matrix = weight_to_matrix(sublayer(float_model.model, name), spec, weight)
    step = max(1, _WEIGHTS_AT_A_TIME // spec.inputs)
    shares = (np.ascontiguousarray(matrix[:, start : start + step]) for start in range(0, spec.outputs, step))
    solved = _joined([solving.solve_together([GPTQ], {name: share}, spec, moments)[name] for share in shares])
    solving.record(part, name, spec, solved, weight if calibration.keeps_float_copies else None)
    return part


def _joined(shares: list[solving.Solved]) -> solving.Solved:
    weights = [share.weight for share in shares]
    grid = Grid(np.hstack([each.grid.scales for each in weights]), np.hstack([each.grid.zeros for each in weights]))
    weight = QuantizedWeight(np.hstack([each.codes for each in weights]), grid, weights[0].format)
    return solving.Solved(weight, float(np.mean([share.error for share in shares])), shares[0].notes)
