"""Asymmetric calibration: corrects a layer's weight so that it makes up for the errors of the layers before it.

Let X be a layer's input in the float model, and X̃ its input in the model quantized so far. With its float weight W, the
layer's output is off by E = (X - X̃) W. If that output is added to the residual stream, E is the difference of the two
models' sums, which includes that stream's error too. Ridge regression gives the change in W that removes most of E:

    (X̃ᵀX̃ + damping)⁻¹ X̃ᵀE

The later norms divide each token's residual sum, and so its error, by its RMS. So tokens are weighted by 1 / RMS².

Li et al., "GPTAQ: Efficient Finetuning-Free Quantization for Asymmetric Calibration", arXiv:2504.02692, section 4.
Zhang et al., "Qronos: Correcting the Past by Shaping the Future", arXiv:2505.11695, section 3.
"""

from collections.abc import Sequence

import numpy as np

from ..algorithms.gptq import add_damping
from ..numerics.algebra import current_algebra
from ..runtime.ranks import Ranks
from .moments import Moments
from .stream import CalibrationBlock, Observation, SharedInput, Spill, Stream

_MIN_TOKEN_SIZE = 1e-6
_MAX_RELATIVE_ERROR = 1.0  # past this mean square, the two models are no longer working on the same tokens


def advance_reference(stream: Stream, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> None:
    """Takes the float model past the block, and leaves its activations for these inputs in `stream.spill`."""
    for batch, observation in enumerate(stream.advance_float(block, inputs)):
        for input in inputs:
            stream.spill[input.readers, batch] = _compared_rows(input, observation)


def _concatenate_rows(calls: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([values.reshape(-1, values.shape[-1]) for values in calls] or [np.empty((0, 0), np.float32)])


def _compared_rows(input: SharedInput, observation: Observation) -> np.ndarray:
    """Returns what the two models are compared by, [tokens, width]: the residual sums, or else the input itself."""
    return _concatenate_rows((observation.inputs if input.sum_reader is None else observation.sums)[input.readers[0]])


class AsymmetricCorrection:
    """Sums X̃ᵀE for the readers of one input, and fills its `moments` on the way.

    Without a residual sum it sums X̃ᵀ(X - X̃), which serves every reader. `width` is then the width of X, and else of E.
    """

    def __init__(self, input: SharedInput, moments: Moments, width: int) -> None:
        self._input = input
        self._moments = moments
        self._product = np.zeros((len(moments.gram), width), np.float32)
        self._relative_error = 0.0

    def add(self, observation: Observation, spill: Spill, batch: int) -> None:
        """Compares a batch of the quantized model with what `advance_reference` left in the spill, and frees that."""
        reference = spill[self._input.readers, batch]
        spill.discard((self._input.readers, batch))
        rows = _concatenate_rows(observation.inputs[self._input.readers[0]])
        if not len(rows):
            return
        quantized = _compared_rows(self._input, observation)
        if quantized.shape != reference.shape or len(quantized) != len(rows):  # a router has chosen other tokens
            self._moments.add(rows)
            self._relative_error = np.inf
            return

        error = reference - quantized
        width = reference.shape[1]
        squared_sizes = np.maximum(np.einsum("tc,tc->t", reference, reference) / width, _MIN_TOKEN_SIZE**2)
        self._relative_error += float((np.einsum("tc,tc->t", error, error) / squared_sizes).sum()) / width
        if self._input.sum_reader is None:
            self._moments.add(rows)
        else:
            self._moments.add(rows, weights=1 / squared_sizes)
            error /= squared_sizes[:, None]
        current_algebra().add_product(self._product, rows, error)

    def apply(self, weights: dict[str, np.ndarray], ranks: Ranks) -> None:
        """Finishes the sums, and replaces the readers' weights, each [inputs, outputs], by corrected ones."""
        moments = self._moments
        moments.finish(ranks)
        self._product = ranks.sum(self._product) / np.float32(moments.total_weight or 1)
        relative_error = float(ranks.sum(np.array([self._relative_error]))[0]) / max(moments.tokens, 1)
        if not (0 < relative_error < _MAX_RELATIVE_ERROR):
            return
        lower = current_algebra().cholesky(add_damping(moments.gram, moments.tokens))
        if lower is None:
            return
        change = current_algebra().solve_factored(lower, self._product)
        for layer, weight in weights.items():
            if self._input.sum_reader is None:
                weights[layer] = weight.copy()
                current_algebra().add_product(weights[layer], change.T, weight)
            else:
                weights[layer] = weight + change
