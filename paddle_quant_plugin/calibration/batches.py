"""Samples that go through a model together."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..datasets.samples import TokenSample
from ..errors import QuantizationError

_BATCH_TOKENS = 512

Forward = Callable[[], list[np.ndarray]]  # runs the whole model on one batch, and gives the outputs that count


@dataclass(frozen=True)
class SampleBatch:
    """The places of some samples among the stream's, and how to run them. `visible` is false for padding."""

    samples: list[int]
    forward: Forward
    visible: np.ndarray | None = None


def batches_of_equal_length(samples: Sequence[TokenSample]) -> list[list[int]]:
    """The places of the samples in each batch. No padding is ever needed."""

    def lengths_of(place: int) -> tuple[int, int]:
        sample = samples[place]
        return len(sample.ids), 0 if sample.target is None else len(sample.target)

    batches = []
    for lengths, group in itertools.groupby(sorted(range(len(samples)), key=lengths_of), lengths_of):
        places = list(group)
        size = max(1, _BATCH_TOKENS // max(lengths))
        batches += [places[start : start + size] for start in range(0, len(places), size)]
    return batches


@contextlib.contextmanager
def blaming_the_batch(number: int) -> Iterator[None]:
    try:
        yield
    except (QuantizationError, OSError, MemoryError):
        raise
    except Exception as error:  # the user's own forward pass
        raise QuantizationError(
            f"The model fails on calibration batch {number}: {error!r}. Give batches that it accepts."
        ) from error
