"""The interface of a calibration stream, which takes batches of samples through a model one block at a time.

A stream holds every batch's activations between two blocks, in a `Spill`, so only one block's weights need be in
memory. `FusedStream` runs the blocks on our C++ kernels, and `HostStream` on the model's own Paddle layers.
"""

import contextlib
import itertools
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..checkpoints.encoding import Tensors
from ..datasets.samples import TokenSample
from ..errors import QuantizationError
from ..kernels.cache import CacheFormat, LayerStore
from ..kernels.operands import Matrix
from .folding import Producer

_BATCH_TOKENS = 512

Forward = Callable[[], list[np.ndarray]]  # runs the whole model on one batch, and returns the outputs to evaluate

TRIAL_TOKENS = 512  # of the samples on which a layer's sensitivity is measured
OUTSIDE = ""  # the name of the pseudo-block that holds every layer outside the real blocks
BLOCK_OUTPUT = ""  # the `sum_reader` of a residual sum that is the block's own output


class _OnDisk(NamedTuple):
    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]


class Spill:
    """Arrays by key: in memory up to a budget of bytes, and past it in temporary files within `folder`."""

    def __init__(self, budget: int, folder: Path | None) -> None:
        self._room = budget
        self._parent = folder
        self._folder: tempfile.TemporaryDirectory | None = None
        self._entries: dict[Hashable, np.ndarray | _OnDisk] = {}
        self._files_written = 0

    def __getitem__(self, key: Hashable) -> np.ndarray:
        """Returns a copy of the array."""
        entry = self._entries[key]
        if isinstance(entry, _OnDisk):
            return np.fromfile(entry.path, entry.dtype).reshape(entry.shape)
        return entry.copy()

    def __setitem__(self, key: Hashable, array: np.ndarray) -> None:
        self.discard(key)
        if array.nbytes <= self._room:
            self._room -= array.nbytes
            self._entries[key] = array
            return
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="spill-", dir=self._parent)
        self._files_written += 1
        path = Path(self._folder.name, str(self._files_written))
        path.write_bytes(np.ascontiguousarray(array).data)  # NumPy's own writers do not say that the disk is full
        self._entries[key] = _OnDisk(path, array.dtype, array.shape)

    def discard(self, key: Hashable) -> None:
        entry = self._entries.pop(key, None)
        if isinstance(entry, _OnDisk):
            entry.path.unlink()
        elif entry is not None:
            self._room += entry.nbytes

    def close(self) -> None:
        self._entries.clear()
        if self._folder:
            self._folder.cleanup()


@dataclass(frozen=True)
class SampleBatch:
    """Samples that run together: their indices, and their forward pass. The mask `visible` is false for padding."""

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


@dataclass(frozen=True, eq=False)
class SharedInput:
    """A tensor within a block that linear layers read, or that one convolution reads.

    Attributes:
        readers: The layers that read it. They share one Gram matrix.
        producer: The layer into which the scales of AWQ or SmoothQuant fold, if there is one.
        sum_reader: If the only reader's output is added to the residual stream, the layer that reads that sum.
        is_read_once: Each reader was seen to be called once in a call of the block.
    """

    readers: tuple[str, ...]
    producer: Producer | None = None
    sum_reader: str | None = None
    is_read_once: bool = True


@dataclass(frozen=True)
class CalibrationBlock:
    """A part of a model that is calibrated at once. Its layers and tensors are named by their paths within it.

    Attributes:
        name: Its own path in the model, or `OUTSIDE`.
        inputs: Its layers' inputs, in the order in which they are read.
        attention: The path in the model of the layer whose keys and values are cached, if the stream can see them.
        mlp_input: The first input after the attention, where `advance_to_mlp` stops. It is set if `attention` is.
    """

    name: str
    inputs: tuple[SharedInput, ...]
    attention: str | None = None
    mlp_input: SharedInput | None = None


@dataclass
class BlockWeights:
    """The weights that a block runs with, in place of the float model's.

    Attributes:
        arrays: Float tensors. Any tensor that is missing here is read from the float model.
        matrices: The linear layers that run on integers, by their paths.
        cache: The format of the block's KV cache.
    """

    arrays: Tensors = field(default_factory=dict)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    cache: CacheFormat = field(default_factory=CacheFormat)


@dataclass
class Observation:
    """The activations of one batch inside a block.

    Attributes:
        samples: The indices of the batch's samples among the stream's.
        inputs: For the first reader of each input, what it read in each of its calls. Padding is left out.
        sums: The residual sums of the inputs that have one, arranged like `inputs`.
        cache: The keys and values of the batch's `tokens`, if an input after the attention was observed.
    """

    samples: list[int]
    inputs: dict[str, list[np.ndarray]]
    sums: dict[str, list[np.ndarray]]
    cache: LayerStore | None = None
    tokens: int = 0


class Stream(ABC):
    """The calibration samples on their way through a model. `advance` takes them past each of the `blocks` in turn.

    For asymmetric calibration, which corrects each layer for the errors of earlier layers, the stream also holds the
    float model's activations. `advance_float` must then be called for every block from the first, before `advance`.

    Attributes:
        spill: Holds the activations, within one memory budget.
        successor: The stream that the samples enter after the last block, as a decoder follows a vision encoder.
    """

    blocks: list[CalibrationBlock]
    spill: Spill
    batch_count: int = 0
    kv_heads: int = 0
    successor: "Stream | None" = None

    @abstractmethod
    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        """Yields each batch's values of these inputs and of their residual sums, without advancing the stream."""

    @abstractmethod
    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        """Takes the float model's activations past the block, batch by batch, and observes these inputs."""

    @abstractmethod
    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        """Returns the block's output for a few samples, always the same ones, as [tokens, width]."""

    def advance_to_mlp(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """Advances to the block's `mlp_input`, after which nothing before that input can be observed."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """Runs every batch through the block, and keeps the outputs for the next."""

    def close(self) -> None:
        self.spill.close()
        if self.successor:
            self.successor.close()


def mean_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the mean squared error relative to each row's own size, so that a few huge tokens hide no others."""
    sizes = np.square(expected).sum(1) + 1e-20
    return float(np.mean(np.square(actual - expected).sum(1) / sizes))
