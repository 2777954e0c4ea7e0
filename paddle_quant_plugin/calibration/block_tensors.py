"""One block's tensors while it is solved: what a stream runs it with at each stage, and what is stored of it."""

from collections.abc import Collection

import numpy as np
from paddle.nn import Layer

from ..checkpoints import encoding
from ..checkpoints.assemble import cache_format, input_step
from ..checkpoints.encoding import Tensors
from ..checkpoints.float_model import FloatModel
from ..kernels.operands import Matrix
from ..manifest import Manifest
from ..nn.convolution import matrix_to_weight, weight_to_matrix
from ..nn.surgery import join_path, relative_path, sublayer
from ..numerics.weight import QuantizedWeight
from . import folding, solving
from .parts import Part
from .stream import BlockWeights, CalibrationBlock, SharedInput


class BlockTensors:
    """Layers and tensors go by their paths in the block, until they are stored in a `Part`.

    Attributes:
        specs: Of the block's layers that are to be quantized.
        untied: Those of them that own their weight.
        solved: The layers that have been rounded so far.
        steps: The static scales that have been measured so far, by the names that they are stored under.
        notes: What the searches for scales had to say.
    """

    def __init__(self, float_model: FloatModel, manifest: Manifest, block: CalibrationBlock, kv_heads: int) -> None:
        self._float_model = float_model
        self._manifest = manifest
        self._block = block
        self._kv_heads = kv_heads
        self._folded: Tensors = {}

        paths = {layer: self.full_path(layer) for input in block.inputs for layer in input.readers}
        self.specs = {layer: manifest.layers[path] for layer, path in paths.items() if path in manifest.layers}
        self.untied = {layer: spec for layer, spec in self.specs.items() if not spec.tied_to}
        self.solved: dict[str, solving.Solved] = {}
        self.steps: Tensors = {}
        self.notes: list[str] = []

    def full_path(self, name: str) -> str:
        return join_path(self._block.name, name)

    def layer(self, name: str) -> Layer:
        return sublayer(self._float_model.model, self.full_path(name))

    def float_matrix(self, layer: str) -> np.ndarray:
        """A copy, as [inputs, outputs]."""
        name = encoding.weight_name(layer)
        weight = self._float_tensor(name)
        return weight_to_matrix(self.layer(layer), self.specs[layer], weight.copy() if name in self._folded else weight)

    def fold(self, input: SharedInput, scales: np.ndarray) -> None:
        """Into the float tensors, and into the grid of a producer that is solved already."""
        producer = input.producer
        assert producer
        for name in folding.folded_names(input.readers, producer):
            if self.full_path(name) in self._float_model.tensors:
                self._folded[name] = self._float_tensor(name)
        folding.fold(self._folded, input.readers, producer, scales)
        if producer.layer in self.solved:
            solved = self.solved[producer.layer]
            solved.weight = folding.fold_into_grid(solved.weight, producer, scales)

    def part(self, keeps_float_copies: bool) -> Part:
        """Of what is solved so far."""
        part = Part(notes=list(self.notes))
        for layer, spec in self.untied.items():
            if layer in self.solved:
                float_copy = self._float_tensor(encoding.weight_name(layer)) if keeps_float_copies else None
                solving.record(part, self.full_path(layer), spec, self.solved[layer], float_copy)
        for name, array in self._folded.items():
            if name.removesuffix(".weight") not in self.solved:
                part.tensors[self.full_path(name)] = encoding.encode_float(array)
        part.tensors |= self.steps
        return part

    def release(self) -> None:
        """Frees the weights, once their part has been made."""
        self._folded = {}
        self.solved = {}

    def in_float(self) -> BlockWeights:
        """With any scales folded in."""
        return BlockWeights(dict(self._folded))

    def so_far(self, before: SharedInput | None = None) -> BlockWeights:
        """The solved layers run on integers, but for the readers of `before`, which still lack any static scale."""
        weights = self.in_float()
        for layer, solved in self.solved.items():
            if before is None or layer not in before.readers:
                self._add_matrix(weights, layer, solved.weight, self.steps)
        return weights

    def with_only(self, layer: str, part: Part) -> BlockWeights:
        """This layer is quantized, and all others are in float."""
        weights = self.in_float()
        self._add_stored(weights, layer, part)
        return weights

    def as_stored(self, part: Part, layers: Collection[str]) -> BlockWeights:
        """With `layers` quantized. The stream advances on stored tensors alone, as that of a resumed run must."""
        weights = BlockWeights()
        quantized = {encoding.weight_name(layer) for layer in layers}
        for full_name, tensor in part.tensors.items():
            name = relative_path(full_name, self._block.name)
            if full_name in self._float_model.tensors and name not in quantized:
                weights.arrays[name] = np.asarray(tensor, np.float32)
        for layer in layers:
            self._add_stored(weights, layer, part)
        if self._block.attention:
            read = part.tensors.__getitem__
            weights.cache = cache_format(self._manifest, self._block.attention, self._kv_heads, read)
        return weights

    def _float_tensor(self, name: str) -> np.ndarray:
        """With any scales folded in."""
        return self._folded[name] if name in self._folded else self._float_model.read(self.full_path(name))

    def _add_stored(self, weights: BlockWeights, layer: str, part: Part) -> None:
        spec = self.specs[layer]
        weight = encoding.decode(self.full_path(layer), spec, part.tensors.__getitem__)
        if spec.kind == "convolution":
            values = matrix_to_weight(self.layer(layer), spec, weight.dequantize())
            weights.arrays[encoding.weight_name(layer)] = values
        else:
            self._add_matrix(weights, layer, weight, part.tensors)

    def _add_matrix(self, weights: BlockWeights, layer: str, weight: QuantizedWeight, steps: Tensors) -> None:
        spec = self.specs[layer]
        bias_name = join_path(layer, "bias")
        bias = weights.arrays.get(bias_name)
        if bias is None and self.full_path(bias_name) in self._float_model.tensors:
            bias = self._float_tensor(bias_name)
        step = input_step(self.full_path(layer), spec, steps.__getitem__)
        weights.matrices[layer] = Matrix.packed(weight, bias, spec.activations, step, spec.rotated)
