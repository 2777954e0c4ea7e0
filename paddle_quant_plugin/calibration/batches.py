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
    """Samples that run together: their indices among all, and how to run them. `visible` is false for padding."""

    samples: list[int]
    forward: Forward
    visible: np.ndarray | None = None


def batches_of_equal_length(samples: Sequence[TokenSample]) -> list[list[int]]:
    """Groups the samples' indices into batches that need no padding."""

    def sample_lengths(index: int) -> tuple[int, int]:
        sample = samples[index]
        return len(sample.ids), 0 if sample.target is None else len(sample.target)

    batches = []
    for lengths, group in itertools.groupby(sorted(range(len(samples)), key=sample_lengths), sample_lengths):
        indices = list(group)
        size = max(1, _BATCH_TOKENS // max(lengths))
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


@contextlib.contextmanager
def explaining_batch_failure(number: int) -> Iterator[None]:
    """Turns an error of the user's own forward pass into one that names the batch, counted from 1."""
    try:
        yield
    except (QuantizationError, OSError, MemoryError):
        raise
    except Exception as error:
        raise QuantizationError(
            f"The model fails on calibration batch {number}: {error!r}. Give batches that it accepts."
        ) from error
