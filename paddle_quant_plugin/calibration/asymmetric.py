"""Aims each layer at the float model, so that it makes up for the errors of the layers that were solved before it.

Let X be a layer's input in the float model, and X̃ its input in the model quantized so far. With its float weight W, the
layer misses by M = (X - X̃) W. If its output is added to the residual stream, M is the difference of the two sums, which
takes in that stream's error too. Ridge regression gives the change in W that removes most of M:

    (X̃ᵀX̃ + damping)⁻¹ X̃ᵀM

The later norms divide each token's sum by its size, and its error with it. So tokens are weighted by the inverse size.

Li et al., "GPTAQ: Efficient Finetuning-Free Quantization for Asymmetric Calibration", arXiv:2504.02692, section 4.
Zhang et al., "Qronos: Correcting the Past by Shaping the Future", arXiv:2505.11695, section 3.
"""

from collections.abc import Sequence

import numpy as np

from ..algorithms.gptq import damping_for
from ..numerics.algebra import algebra
from ..runtime.ranks import Ranks
from .moments import Moments
from .stream import CalibrationBlock, Observation, SharedInput, Stream

_SMALLEST_SIZE = 1e-6
_UNRELATED = 1.0  # the mean relative squared miss past which the two streams no longer hold the same tokens


def _aimed_at(input: SharedInput, observation: Observation) -> np.ndarray:
    """[tokens, width]: the residual sums, or else the input itself."""
    calls = (observation.inputs if input.sum_reader is None else observation.sums)[input.readers[0]]
    return np.concatenate([values.reshape(-1, values.shape[-1]) for values in calls] or [np.empty((0, 0), np.float32)])


class Targets:
    """What the float model computed within one block. Making them takes the float stream past that block."""

    def __init__(self, stream: Stream, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> None:
        self._spill = stream.spill
        for batch, observation in enumerate(stream.advance_float(block, inputs)):
            for input in inputs:
                self._spill[input.readers, batch] = _aimed_at(input, observation)

    def take(self, input: SharedInput, batch: int) -> np.ndarray:
        """Each is given once."""
        target = self._spill[input.readers, batch]
        self._spill.discard((input.readers, batch))
        return target


class Miss:
    """Sums X̃ᵀM for the readers of one input, beside its `moments`."""

    def __init__(self, input: SharedInput, moments: Moments, targets: Targets, width: int) -> None:
        self._input = input
        self._moments = moments
        self._targets = targets
        # Without a residual sum this is X̃ᵀ(X - X̃), which serves every reader.
        self._product = np.zeros((len(moments.gram), width), np.float32)
        self._relative_miss = 0.0

    def add(self, batch: int, observation: Observation) -> None:
        target = self._targets.take(self._input, batch)
        calls = observation.inputs[self._input.readers[0]]
        if not calls:
            return
        rows = np.concatenate([values.reshape(-1, values.shape[-1]) for values in calls])
        reached = _aimed_at(self._input, observation)
        if reached.shape != target.shape or len(reached) != len(rows):  # a router has chosen other tokens
            self._moments.add(rows)
            self._relative_miss = np.inf
            return

        miss = target - reached
        squared_sizes = np.maximum(np.einsum("tc,tc->t", target, target) / target.shape[1], _SMALLEST_SIZE**2)
        self._relative_miss += float((np.einsum("tc,tc->t", miss, miss) / squared_sizes).sum()) / target.shape[1]
        if self._input.sum_reader is None:
            self._moments.add(rows)
        else:
            self._moments.add(rows, weights=1 / squared_sizes)
            miss /= squared_sizes[:, None]
        algebra().add_product(self._product, rows, miss)

    def finish(self, ranks: Ranks) -> None:
        """After the moments have finished."""
        self._product = ranks.sum(self._product) / np.float32(self._moments.total_weight or 1)
        self._relative_miss = float(ranks.sum(np.array([self._relative_miss]))[0]) / max(self._moments.tokens, 1)

    def aimed(self, weights: list[np.ndarray]) -> list[np.ndarray]:
        """Of the readers, each [inputs, outputs]."""
        moments = self._moments
        if not (0 < self._relative_miss < _UNRELATED):
            return weights
        damped = moments.gram.copy()
        damped[np.diag_indices_from(damped)] += damping_for(moments.gram, moments.tokens)
        lower = algebra().cholesky(damped)
        if lower is None:
            return weights
        del damped
        change = algebra().solve_factored(lower, self._product)
        if self._input.sum_reader is not None:
            return [weight + change for weight in weights]
        aimed = [weight.copy() for weight in weights]
        for total, weight in zip(aimed, weights, strict=True):
            algebra().add_product(total, change.T, weight)
        return aimed
