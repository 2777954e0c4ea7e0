"""The samples on their way through a model, one block at a time, so that only that block's weights are in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..checkpoints.encoding import Tensors
from ..kernels.cache import CacheFormat, LayerStore
from ..kernels.operands import Matrix
from .folding import Producer
from .spill import Spill

TRIAL_TOKENS = 512
BLOCK_OUTPUT = ""  # as the reader of a residual sum


@dataclass(frozen=True, eq=False)
class SharedInput:
    """A tensor that linear layers read, or that one convolution reads.

    Attributes:
        producer: What its scales fold into.
        sum_reader: If its one reader's output is added to the residual stream, the layer that reads that sum.
        is_read_once: Each reader was seen to be called once in a call of the block.
    """

    readers: tuple[str, ...]
    producer: Producer | None = None
    sum_reader: str | None = None
    is_read_once: bool = True


@dataclass(frozen=True)
class CalibrationBlock:
    """A part of a model that is calibrated at once. Its layers and tensors go by their paths within it.

    Attributes:
        name: Its own path in the model. The empty path stands for all that lies outside the other blocks.
        inputs: In the order in which they are read.
        attention: The path in the model of the layer whose keys and values are cached, if the stream can see them.
        mlp_input: The first input after the attention, where the stream can wait. Given whenever `attention` is.
    """

    name: str
    inputs: tuple[SharedInput, ...]
    attention: str | None = None
    mlp_input: SharedInput | None = None


@dataclass
class BlockWeights:
    """What a block runs with, in place of its float tensors.

    Attributes:
        arrays: Float tensors. Any that is missing is the float model's own.
        matrices: The linear layers that run on integers, by their paths.
    """

    arrays: Tensors = field(default_factory=dict)
    matrices: dict[str, Matrix] = field(default_factory=dict)
    cache: CacheFormat = field(default_factory=CacheFormat)


@dataclass
class Observation:
    """What one batch showed inside a block.

    Attributes:
        samples: The places of the batch's samples among the stream's.
        inputs: By the first reader of each input, what it read in each of its calls. Padding is left out.
        sums: In the same way, the residual sums of the inputs that have one.
        cache: The keys and values of the batch's `tokens`, if an input after the attention was observed.
    """

    samples: list[int]
    inputs: dict[str, list[np.ndarray]]
    sums: dict[str, list[np.ndarray]]
    cache: LayerStore | None = None
    tokens: int = 0


class Stream(ABC):
    """It stands before its first block, and `advance` takes it past each of the `blocks` in turn.

    A float stream may run beside it. That must pass every block from the first, each before this one does.
    """

    blocks: list[CalibrationBlock]
    batch_count: int
    kv_heads: int = 0

    @property
    @abstractmethod
    def spill(self) -> Spill:
        """Where its activations wait, within one memory budget."""

    @abstractmethod
    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        """Runs every batch as far into the block as these inputs and their sums, and stays before it."""

    @abstractmethod
    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        """Takes the float stream past the block, batch by batch."""

    @abstractmethod
    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        """The block's output for a few samples, always the same ones, as [tokens, width]."""

    def advance_to_mlp(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """For a block with an `mlp_input`. Until `advance` takes it further, it sees nothing before that input."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        """Runs every batch through the block, and keeps the outputs for the next."""

    @abstractmethod
    def close(self) -> None: ...


def mean_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Squared, and relative to each row's own size, so that a few huge tokens do not hide the others."""
    sizes = np.square(expected).sum(1) + 1e-20
    return float(np.mean(np.square(actual - expected).sum(1) / sizes))
