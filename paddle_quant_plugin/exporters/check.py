"""Compares an export with the quantized model that it was made from."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from ..evaluation import tasks
from ..evaluation.fidelity import Reference, measure
from ..evaluation.metrics import PooledEmbedding
from ..evaluation.outputs import squared_error
from ..evaluation.report import Fidelity
from ..evaluation.tasks import Answer

# With 8-bit activations, two correct outputs differ by the values that round the other way.
INT8_TOLERANCE = 0.1
NOISE_MARGIN = 3  # An engine that rounds activations more coarsely may add this many times the noise that ours does.
_TOLERANCE = 0.02
_SCALE_TOLERANCE = 0.02
_CHANCE_SHARE = 0.5  # of the noise is allowed as scale error, since in a small output noise can mimic a wrong scale

Outputs = Sequence[list[np.ndarray]]  # all outputs of each batch


def measure_export(expected: Outputs, actual: Outputs) -> Fidelity:
    """Returns the report's accuracy figures for an export, with the quantized model as the reference."""
    has_class_scores = expected[0][0].ndim == 2 and expected[0][0].shape[1] > 1
    task = tasks.CLASS_SCORES if has_class_scores else tasks.OUTPUT_ERROR
    reference = Reference(range(len(expected)), lambda batch: Answer(task, expected[batch]))
    return measure(reference, lambda batch: Answer(task, actual[batch])).fidelity


def measure_embedder(expected: Outputs, actual: Outputs) -> Fidelity:
    """Returns the figures for an embedder's last output, its vectors, which are all that its users read."""
    wanted, found = (
        [Answer(tasks.TEXT_EMBEDDING, PooledEmbedding(vector, vector[None])) for batch in each for vector in batch[-1]]
        for each in (expected, actual)
    )
    return measure(Reference(range(len(wanted)), wanted.__getitem__), found.__getitem__).fidelity


def _pair_by_output(expected: Outputs, actual: Outputs) -> Iterator[tuple[Sequence[np.ndarray], Sequence[np.ndarray]]]:
    """Yields each output's expected batches, and its actual ones."""
    return zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True)


def largest_error(expected: Outputs, actual: Outputs) -> float:
    """Returns the relative error of the output that is farthest off."""
    return max(squared_error(wanted, found).value ** 0.5 for wanted, found in _pair_by_output(expected, actual))


def _pair_by_sample(expected: Outputs, actual: Outputs) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """Yields each output's samples, as pairs of the expected and the actual values."""
    for wanted, found in _pair_by_output(expected, actual):
        yield list(zip(chain(*map(np.atleast_1d, wanted)), chain(*map(np.atleast_1d, found)), strict=True))


def typical_error(expected: Outputs, actual: Outputs) -> float:
    """Returns the median sample's relative error, in the output that is farthest off.

    In some models, such as multilingual BERT, any rounding changes a few samples wholly, so their mean is mere chance.
    """
    errors = (
        [squared_error([one], [other]).value for one, other in each] for each in _pair_by_sample(expected, actual)
    )
    return float(max(map(np.median, errors))) ** 0.5


def typically_has_wrong_scale(expected: Outputs, actual: Outputs) -> bool:
    """Returns whether most samples of any output have a wrong scale."""
    findings = ([_has_wrong_scale([one], [other]) for one, other in each] for each in _pair_by_sample(expected, actual))
    return any(np.mean(each) > 0.5 for each in findings)


def _has_wrong_scale(wanted: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> bool:
    """Returns whether every value is off by the same factor, which quantization noise hardly causes."""
    squared = squared_error(wanted, found)
    pairs = [(one, other) for one, other in zip(wanted, found, strict=True) if one.shape == other.shape]
    product = sum(np.vdot(one.astype(np.float64), other) for one, other in pairs)
    scale_error = abs(product / squared.denominator - 1) if squared.denominator else 0.0
    noise = max(0.0, squared.value - scale_error**2) ** 0.5
    return not scale_error <= _SCALE_TOLERANCE + _CHANCE_SHARE * noise


def excessive_error(expected: Outputs, actual: Outputs, has_int8_activations: bool) -> float | None:
    """Returns the relative error of the first output that is too far off, if any is.

    Args:
        has_int8_activations: Either side may quantize its activations to 8 bits.
    """
    for wanted, found in _pair_by_output(expected, actual):
        error = squared_error(wanted, found).value ** 0.5
        if error > (INT8_TOLERANCE if has_int8_activations else _TOLERANCE) or _has_wrong_scale(wanted, found):
            return error
    return None
