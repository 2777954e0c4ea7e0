"""How close a static model stays to float, in the terms of its task."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import QuantizationError
from ..progress import track
from .scoring import Metric
from .tasks import Sample

Answerer = Callable[[Sample], tuple[Metric | None, Any]]


def squared_error(exact: Sequence[np.ndarray], rounded: Sequence[np.ndarray]) -> np.ndarray:
    """The error's energy and the exact outputs'. An output that changed its shape, or is not finite, is all error."""
    totals = np.zeros(2)
    for first, second in zip(exact, rounded, strict=True):
        size = np.square(first, dtype=np.float64).sum()
        if not np.isfinite(size):
            raise QuantizationError("The float model's output is not finite. Check the model and the data.")
        error = np.square(np.subtract(first, second, dtype=np.float64)).sum() if first.shape == second.shape else size
        totals += (error if np.isfinite(error) else size), size
    return totals


def _wanted(metric: Metric, sample: Sample) -> Any:
    try:
        return metric.label(sample.label) if metric.label and sample.label is not None else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise QuantizationError(
            f"{sample.where}: {(sample.label or '')[:60]!r} is no label for {metric.name}. Give this model's own list."
        ) from None


def _share(totals: np.ndarray) -> float:
    return float(totals[0] / totals[1]) if totals[1] else 1.0


def measure(samples: Sequence[Sample], exact: Answerer, rounded: Answerer, description: str = "") -> dict[str, Any]:
    """`drop` is what `--max-drop` bounds, in `drop_unit`."""
    error, agreed, float_right, right = np.zeros((4, 2))
    metric, examples = None, list[dict[str, str]]()
    for sample in track(samples, description) if description else samples:
        (metric, expected), (_, answer) = exact(sample), rounded(sample)
        if metric is None:
            error += squared_error(expected, answer)
            continue
        agreed += metric.match(answer, expected)
        if (wanted := _wanted(metric, sample)) is not None:
            float_right += metric.match(expected, wanted)
            right += metric.match(answer, wanted)
        if isinstance(answer, str | int) and (len(examples) < 3 or (answer != expected and len(examples) < 8)):
            examples.append({"input": sample.where, "float": str(expected), "quantized": str(answer)})
    figures: dict[str, Any] = {"task": metric.name if metric else "output error", "samples": len(samples)}
    if metric is None:
        relative = math.sqrt(error[0] / max(error[1], 1e-30))
        return figures | {"relative_error": relative, "drop": 100 * relative, "drop_unit": "% output error"}
    figures |= {"agreement": _share(agreed), "examples": examples}
    if right[1]:
        scores = {"float_accuracy": _share(float_right), "accuracy": _share(right)}
        return (
            figures | scores | {"drop": 100 * (_share(float_right) - _share(right)), "drop_unit": "points of accuracy"}
        )
    return figures | {"drop": 100 * (1 - _share(agreed)), "drop_unit": "points of agreement"}


def distance(figures: dict[str, Any]) -> float:
    """From float, in percent, whatever the labels say."""
    return 100 * (1 - figures["agreement"]) if "agreement" in figures else figures["drop"]
