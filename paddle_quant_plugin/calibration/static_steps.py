"""Measures the scales of static activations and of a static cache, within one block."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .. import plugins
from ..checkpoints import encoding
from ..checkpoints.encoding import Tensors
from ..errors import QuantizationError
from ..nn.surgery import join_path
from ..numerics.rotation import rotate_inputs
from ..numerics.spec import LayerSpec
from ..runtime.ranks import Ranks
from .ranges import Magnitudes
from .stream import BlockWeights, CalibrationBlock, Observation, SharedInput, Stream


@dataclass(frozen=True)
class StaticSteps:
    """`specs` go by the layers' paths in the block. Of all `sample_count` samples, each rank holds its share."""

    stream: Stream
    block: CalibrationBlock
    specs: Mapping[str, LayerSpec]
    observer: str
    ranks: Ranks
    sample_count: int

    def of_inputs(self, inputs: Sequence[SharedInput], weights: BlockWeights) -> Tensors:
        magnitudes = {input: Magnitudes(self.sample_count) for input in filter(self._static_readers, inputs)}
        if not magnitudes:
            return {}
        for samples, observation in self._numbered(self.stream.observe(self.block, weights, list(magnitudes))):
            for input, own in magnitudes.items():
                is_rotated = self.specs[self._static_readers(input)[0]].rotated
                for values in observation.inputs[input.readers[0]]:
                    own.add(rotate_inputs(values) if is_rotated else values, samples)

        steps: Tensors = {}
        for input, own in magnitudes.items():
            layers = [join_path(self.block.name, layer) for layer in self._static_readers(input)]
            step = self._step(layers[0], own)
            steps |= {encoding.input_step_name(layer): np.array([step], np.float32) for layer in layers}
        return steps

    def of_cache(self, weights: BlockWeights) -> Tensors:
        attention = self.block.attention
        assert attention
        of_heads = [Magnitudes(self.sample_count) for _ in range(2 * self.stream.kv_heads)]  # keys, then values
        for samples, observation in self._numbered(self.stream.observe(self.block, weights, self.block.inputs)):
            assert observation.cache
            by_head = np.concatenate(observation.cache.read(observation.tokens), 1).swapaxes(0, 1)
            for values, magnitudes in zip(by_head, of_heads, strict=True):
                magnitudes.add(values, samples)
        steps = [self._step(attention, magnitudes) for magnitudes in of_heads]
        return {encoding.cache_steps_name(attention): np.array(steps, np.float32).reshape(2, -1)}

    def _static_readers(self, input: SharedInput) -> list[str]:
        """Convolutions get their grids afterwards, since those depend on the layers around them."""
        specs = {layer: self.specs[layer] for layer in input.readers if layer in self.specs}
        return [layer for layer, spec in specs.items() if spec.activations == "static" and spec.kind == "linear"]

    def _numbered(self, observations: Iterable[Observation]) -> Iterator[tuple[list[int], Observation]]:
        """With the places of each one's samples among those of all ranks."""
        for observation in observations:
            yield [place * self.ranks.size + self.ranks.rank for place in observation.samples], observation

    def _step(self, layer: str, magnitudes: Magnitudes) -> float:
        observed = magnitudes.finish(self.ranks)
        if observed is None:
            raise unreached(layer)
        return plugins.lookup("observers", self.observer).step(observed)


def unreached(layer: str) -> QuantizationError:
    return QuantizationError(
        f"No calibration data reached {layer}, so it has no static scale. Exclude it, or add data that uses it."
    )
