"""The interface of a calibration stream, which takes the samples through a model one block at a time.

A stream holds every batch's activations between two blocks, so only one block's weights need be in memory. There are
two kinds: `FusedStream` runs blocks on the native kernels, and `HostStream` on the model's own layers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..checkpoints.encoding import Tensors
from ..kernels.cache import CacheFormat, LayerStore
from ..kernels.operands import Matrix
from .folding import Producer
from .spill import Spill

TRIAL_TOKENS = 512  # of the samples on which a layer's sensitivity is measured
OUTSIDE = ""  # the name of the pseudo-block that holds every layer outside the real blocks
BLOCK_OUTPUT = ""  # the `sum_reader` of a residual sum that is the block's own output


@dataclass(frozen=True, eq=False)
class SharedInput:
    """A tensor within a block that linear layers read, or that one convolution reads.

    Attributes:
        readers: The layers that read it. They share one Gram matrix.
        producer: The layer into which the scales of AWQ or SmoothQuant fold, if there is one.
        sum_reader: If its one reader's output is added to the residual stream, the layer that reads that sum.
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
        mlp_input: The first input after the attention, where the stream can wait. It is given whenever `attention` is.
    """

    name: str
    inputs: tuple[SharedInput, ...]
    attention: str | None = None
    mlp_input: SharedInput | None = None


@dataclass
class BlockWeights:
    """The weights that a block runs with, in place of the float model's.

    Attributes:
        arrays: Float tensors. Any that is missing is the float model's own.
        matrices: The linear layers that run on integers, by their paths.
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

    For asymmetric calibration, the float model's activations travel beside the quantized model's. `advance_float` must
    take them past every block from the first, each before `advance` does.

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
        """Runs every batch as far into the block as these inputs and their residual sums, without advancing."""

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
