"""Leaves ever more layers in float, until the result is close enough."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

from ...checkpoints.manifest import GraphLayer
from ...graphs.files import GraphFiles
from ...graphs.runtimes import Runtime
from ..progress import track
from . import fidelity
from .scoring import for_cropping
from .tasks import Sample, Task

# Percent from float. Past the first, layers are rescued unasked; past the second, the result is refused.
RESCUE_PAST, NONSENSE_PAST = 10, 50
_MARGIN = 0.8
_STAGE_RESCUE_PAST = 2  # the errors of a pipeline's stages compound


class Quantizer(ABC):
    """A solved model, of which any layers can be written in integers."""

    layers: dict[str, GraphLayer]
    float_layers: dict[str, str]
    errors: dict[str, float]
    notes: list[str]

    def fallback(self, name: str) -> GraphLayer | None:
        """How a layer that is left out is stored, unless in float."""
        return None

    @abstractmethod
    def ranking(self) -> tuple[list[str], int]:
        """The layers from the least worth quantizing to the most, and how many are plainly not worth it."""

    @abstractmethod
    def write(self, folder: Path, names: Collection[str]) -> GraphFiles: ...

    @abstractmethod
    def runtime(self, names: Collection[str]) -> Runtime: ...


def to_raise(
    quantizer: Quantizer, task: Task, samples: Sequence[Sample], max_drop: float | None, is_stage: bool
) -> list[str]:
    """The layers to leave in float. At least one is always quantized."""
    order, first = quantizer.ranking()
    if not samples:
        return order[:first]
    unchanged, remembered = quantizer.runtime(()), dict[str, tuple]()

    def exact(sample: Sample) -> tuple:
        answer = remembered.get(sample.key) or task.answer(sample, unchanged)
        if answer[0] and is_stage:
            answer = for_cropping(answer[0]), answer[1]
        if answer[0] and answer[0].name != "mask overlap":  # whole tensors would grow with the samples
            remembered[sample.key] = answer
        return answer

    def holds(count: int) -> bool:
        figures = fidelity.measure(
            samples, exact, functools.partial(task.answer, runtime=quantizer.runtime(order[count:]))
        )
        if max_drop is None:
            return fidelity.distance(figures) <= (_STAGE_RESCUE_PAST if is_stage else RESCUE_PAST)
        return figures["drop"] <= _MARGIN * max_drop and fidelity.distance(figures) <= max(RESCUE_PAST, max_drop)

    last = len(order) - 1
    counts = sorted({min(last, first + round(1.5**step) - 1) for step in range(24)})
    for count in track(counts, "Trying the result"):
        if count == last or holds(count):
            break
    return order[:count]
