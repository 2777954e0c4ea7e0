"""How a gate is computed in uint8, where ONNX Runtime has a table for the sigmoid and for nothing like GELU.

The normal distribution's tails are thinner than a sigmoid's. A sigmoid whose outermost codes are cut off, and the rest
stretched over 0 to 1, gives GELU to within 0.016, and to within 0.004 from -2 to 2. Its constants are a
least-squares fit for inputs of mean -0.5 and deviation 1, since most of a trained network's lie in the negative dip.
The fit with the least largest error moves the outputs of the PP-OCRv6 models almost four times as far.
"""

import math
from typing import NamedTuple

from ..numerics.activations import ByteGrid
from .gates import Gate

_CODES = 255
HARD_SIGMOID_REACH = 3.0
UNIT_GRID = ByteGrid.spanning(0, 1)


class TrimmedSigmoid(NamedTuple):
    """The sigmoid of `slope` × x, less `trimmed` codes at each end."""

    slope: float
    trimmed: int

    @property
    def written_on(self) -> ByteGrid:
        """Its upper end is trimmed by saturating."""
        return ByteGrid(1 / (_CODES + self.trimmed), 0)

    @property
    def read_on(self) -> ByteGrid:
        return ByteGrid(1 / (_CODES - self.trimmed), self.trimmed)

    @property
    def reach(self) -> float:
        """At minus this it is shut, and from this on it is open."""
        lowest_code = max(self.trimmed, 0.25)
        return math.log(_CODES / lowest_code) / self.slope


SIGMOIDS = {Gate.NORMAL: TrimmedSigmoid(slope=1.578, trimmed=5), Gate.SIGMOID: TrimmedSigmoid(slope=1.0, trimmed=0)}


def reach_of(gate: Gate) -> float:
    return SIGMOIDS[gate].reach if gate in SIGMOIDS else HARD_SIGMOID_REACH
