"""The stream of a model whose first blocks make the input of its later ones, as a vision encoder does for a decoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from .fused_stream import EnteringBatch, FusedStream
from .spill import Spill
from .stream import BlockWeights, CalibrationBlock, Observation, SharedInput, Stream


class ChainedStream(Stream):
    """The samples enter the `second` stream, by `entrances`, once they have passed every block of the `first`."""

    def __init__(
        self, first: FusedStream, second: FusedStream, entrances: Callable[[], Iterable[EnteringBatch]]
    ) -> None:
        self.blocks = first.blocks + second.blocks
        self.batch_count = first.batch_count
        self.kv_heads = second.kv_heads
        self._current = first
        self._second = second
        self._entrances = entrances

    @property
    def spill(self) -> Spill:
        return self._current.spill

    def advance_float(self, block: CalibrationBlock, inputs: Sequence[SharedInput]) -> Iterator[Observation]:
        """The second float stream starts from what the quantized first one made."""
        return self._current.advance_float(block, inputs)

    def observe(
        self, block: CalibrationBlock, weights: BlockWeights, inputs: Sequence[SharedInput]
    ) -> Iterator[Observation]:
        return self._current.observe(block, weights, inputs)

    def trial_output(self, block: CalibrationBlock, weights: BlockWeights) -> np.ndarray:
        return self._current.trial_output(block, weights)

    def advance_to_mlp(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        self._current.advance_to_mlp(block, weights)

    def advance(self, block: CalibrationBlock, weights: BlockWeights) -> None:
        self._current.advance(block, weights)
        if self._current is not self._second and block is self._current.blocks[-1]:
            self._second.enter(self._entrances())
            self._current.close()
            self._current = self._second

    def close(self) -> None:
        self._current.close()
        self._second.close()
