"""One block's tensors while it is solved: what a stream runs it with at each stage, and what is stored of it."""

from collections.abc import Collection, Sequence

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
from .folding import Producer, fold_into_grid, fold_scales, folded_tensor_names
from .parts import PartialResult, SolvedWeight
from .stream import BlockWeights, CalibrationBlock


class BlockTensors:
    """The float and the solved tensors of one block, named by their paths in it.

    Attributes:
        specs: The block's layers that are to be quantized.
        untied: The layers in `specs` that own their weight.
        solved: The layers that have been quantized so far.
        static_scales: The scales of activations and of the KV cache that have been measured, by their stored names.
        notes: What the searches of AWQ and SmoothQuant had to say.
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
        self.solved: dict[str, SolvedWeight] = {}
        self.static_scales: Tensors = {}
        self.notes: list[str] = []

    def full_path(self, name: str) -> str:
        return join_path(self._block.name, name)

    def layer(self, name: str) -> Layer:
        return sublayer(self._float_model.model, self.full_path(name))

    def read_matrix(self, layer: str) -> np.ndarray:
        """Returns a copy of a layer's float weight, as [inputs, outputs]."""
        name = encoding.weight_name(layer)
        weight = self._read_float(name)
        return weight_to_matrix(self.layer(layer), self.specs[layer], weight.copy() if name in self._folded else weight)

    def fold_scales(self, readers: Sequence[str], producer: Producer, scales: np.ndarray) -> None:
        """Folds an input's scales into the float tensors, and into the grid of a producer that is solved already."""
        for name in folded_tensor_names(readers, producer):
            if self.full_path(name) in self._float_model.tensors:
                self._folded[name] = self._read_float(name)
        fold_scales(self._folded, readers, producer, scales)
        if producer.layer in self.solved:
            solved = self.solved[producer.layer]
            solved.weight = fold_into_grid(solved.weight, producer, scales)

    def encode(self, keeps_float_copies: bool) -> PartialResult:
        """Returns all that is solved, folded or measured so far, as it will be stored."""
        part = PartialResult(notes=list(self.notes))
        for layer, spec in self.untied.items():
            if layer in self.solved:
                float_copy = self._read_float(encoding.weight_name(layer)) if keeps_float_copies else None
                part.add_layer(self.full_path(layer), spec, self.solved[layer], float_copy)
        for name, array in self._folded.items():
            if name.removesuffix(".weight") not in self.solved:
                part.tensors[self.full_path(name)] = encoding.encode_float(array)
        part.tensors |= self.static_scales
        return part

    def release(self) -> None:
        """Frees the weights, once they have been encoded."""
        self._folded = {}
        self.solved = {}

    def float_weights(self) -> BlockWeights:
        """Returns the block's weights in float, with any scales folded in."""
        return BlockWeights(dict(self._folded))

    def current_weights(self, in_float: Collection[str] = ()) -> BlockWeights:
        """Returns weights under which the solved layers run on integers, except for those named `in_float`."""
        weights = self.float_weights()
        for layer, solved in self.solved.items():
            if layer not in in_float:
                self._add_matrix(weights, layer, solved.weight, self.static_scales)
        return weights

    def stored_weights(self, part: PartialResult, layers: Collection[str]) -> BlockWeights:
        """Returns weights with `layers` quantized, made from `part` alone, as those of a resumed run must be."""
        weights = BlockWeights()
        quantized = {encoding.weight_name(layer) for layer in layers}
        for full_name, tensor in part.tensors.items():
            name = relative_path(full_name, self._block.name)
            if full_name in self._float_model.tensors and name not in quantized:
                weights.arrays[name] = np.asarray(tensor, np.float32)
        for layer in layers:
            self.add_stored_layer(weights, layer, part)
        if self._block.attention:
            read = part.tensors.__getitem__
            weights.cache = cache_format(self._manifest, self._block.attention, self._kv_heads, read)
        return weights

    def add_stored_layer(self, weights: BlockWeights, layer: str, part: PartialResult) -> None:
        """Changes `weights` so that one layer runs with the quantized weight that `part` holds."""
        spec = self.specs[layer]
        weight = encoding.decode(self.full_path(layer), spec, part.tensors.__getitem__)
        if spec.kind == "convolution":
            weights.arrays[encoding.weight_name(layer)] = matrix_to_weight(self.layer(layer), spec, weight.dequantize())
        else:
            self._add_matrix(weights, layer, weight, part.tensors)

    def _add_matrix(self, weights: BlockWeights, layer: str, weight: QuantizedWeight, static_scales: Tensors) -> None:
        spec = self.specs[layer]
        bias_name = join_path(layer, "bias")
        bias = weights.arrays.get(bias_name)
        if bias is None and self.full_path(bias_name) in self._float_model.tensors:
            bias = self._read_float(bias_name)
        step = input_step(self.full_path(layer), spec, static_scales.__getitem__)
        weights.matrices[layer] = Matrix.packed(weight, bias, spec.activations, step, spec.rotated)

    def _read_float(self, name: str) -> np.ndarray:
        """Returns a float tensor, with any scales folded in."""
        return self._folded[name] if name in self._folded else self._float_model.read(self.full_path(name))
