"""The tensors that calibration produces: a layer's quantized weight, a block's tensors, and a resumable store.

To "solve" a layer is to choose its integers and scales. A "block" is usually a transformer block. "Folded" tensors are
float tensors that the scales of AWQ or SmoothQuant have been multiplied into.
"""

import json
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from paddle.nn import Layer
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ..algorithms.gptq import add_damping
from ..algorithms.problem import Algorithm, Problem, relative_error, sample_columns, solve
from ..checkpoints import encoding
from ..checkpoints.assemble import read_cache_format, read_input_scale
from ..checkpoints.encoding import Tensors
from ..checkpoints.float_model import FloatModel
from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import open_weights, save_atomically
from ..kernels.operands import Matrix
from ..manifest import Manifest
from ..nn.convolution import matrix_to_weight, weight_to_matrix
from ..nn.surgery import join_path, relative_path, sublayer
from ..numerics.rotation import rotate_inputs, rotate_weight
from ..numerics.schemes import LayerSpec
from ..numerics.weight import QuantizedWeight, round_to_nearest
from .folding import Producer, fold_into_grid, fold_scales, folded_tensor_names
from .moments import Moments
from .stream import BlockWeights, CalibrationBlock

FLOAT_COPY = "@float"  # the suffix of a float weight that is kept in case the layer later needs more bits, or float


@dataclass
class SolvedWeight:
    """A quantized weight, its relative error, and any fallback that the user should know of."""

    weight: QuantizedWeight
    error: float
    notes: list[str]


def _measure_error(reference: np.ndarray, weight: QuantizedWeight, gram: np.ndarray | None) -> float:
    columns = sample_columns(reference.shape[1])
    return relative_error(reference[:, columns], weight.columns(columns).dequantize(), gram)


def solve_without_data(matrix: np.ndarray, spec: LayerSpec, notes: Sequence[str] = ()) -> SolvedWeight:
    """Rounds a weight [inputs, outputs] to nearest, after the rotation if the layer has one."""
    if spec.rotated:
        matrix = rotate_weight(matrix)
    weight = round_to_nearest(matrix, spec.format)
    return SolvedWeight(weight, _measure_error(matrix, weight, None), list(notes))


def make_problem(matrices: Sequence[np.ndarray], spec: LayerSpec, moments: Moments) -> Problem:
    """Returns the algorithms' `Problem` for weights that read the same input, concatenated and not yet rotated."""
    weight = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
    return Problem(
        weight, spec.format, moments.gram, moments.peaks, moments.tokens, spec.activations, rotated=spec.rotated
    )


def solve_layers(
    chain: Sequence[Algorithm], matrices: Mapping[str, np.ndarray], spec: LayerSpec, moments: Moments
) -> dict[str, SolvedWeight]:
    """Solves layers of one format and one input as a single matrix, so that they share a factorization.

    `chain` is the algorithms to apply, in order. A rotated layer is solved in its rotated basis.
    """
    if not moments.tokens:
        note = "fell back to round-to-nearest, because no calibration batch reached it"
        return {name: solve_without_data(matrix, spec, [note]) for name, matrix in matrices.items()}

    problem = make_problem(list(matrices.values()), spec, moments)
    if spec.rotated:
        gram = rotate_inputs(rotate_weight(add_damping(problem.gram, problem.tokens)))
        problem = replace(problem, weight=rotate_weight(problem.weight), gram=gram)
    joined = solve(chain, problem)
    solved = {}
    start = 0
    for name, matrix in matrices.items():
        columns = slice(start, start + matrix.shape[1])
        weight = joined.columns(columns)
        error = _measure_error(problem.weight[:, columns], weight, problem.gram)
        solved[name] = SolvedWeight(weight, error, problem.notes)
        start = columns.stop
    return solved


@dataclass
class SolvedPart:
    """Some tensors of the quantized model, usually one block's, and the errors and warnings of their layers.

    Attributes:
        errors: Each layer's relative error.
        sensitivities: How far each layer, quantized alone, moves its block's output.
    """

    tensors: Tensors = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    sensitivities: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_layer(self, name: str, spec: LayerSpec, solved: SolvedWeight, float_copy: np.ndarray | None) -> None:
        """Encodes a solved layer for storage. `float_copy` has the shape of the layer's own weight."""
        self.tensors |= encoding.encode(name, spec, solved.weight)
        self.errors[name] = float(f"{solved.error:.4g}")
        self.notes += [f"{name}: {note}" for note in solved.notes]
        if float_copy is not None:
            self.tensors[encoding.weight_name(name) + FLOAT_COPY] = encoding.encode_float(float_copy)


def to_lazy_tensors(tensors: Tensors) -> dict[str, LazyTensor]:
    return {name: LazyTensor(array.shape, array.view) for name, array in tensors.items()}


class SolvedPartStore:
    """Collects the `SolvedPart`s of a job. Given a `folder`, it writes each there, so that the job can be resumed.

    What an earlier job left in the folder is kept if that job had the same `resume_key`, and is removed otherwise.
    """

    def __init__(self, folder: Path | None, resume_key: str) -> None:
        self.tensors: dict[str, LazyTensor] = {}
        self.errors: dict[str, float] = {}
        self.sensitivities: dict[str, float] = {}
        self.notes: list[str] = []
        self._folder = folder
        self._resumed: set[str] = set()
        if folder is None:
            return
        stamp = folder / "identity"
        if not (stamp.exists() and stamp.read_text() == resume_key):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            stamp.write_text(resume_key)

    def resume(self, name: str) -> SolvedPart | None:
        """Returns the part that an interrupted job left under this name, if there is one."""
        if self._folder is None:
            return None
        path = self._folder / f"{name}.safetensors"
        try:
            with safe_open(path, "np") as file:
                part = SolvedPart(load_file(path), **json.loads(file.metadata()["findings"]))
        except (FileNotFoundError, SafetensorError):
            return None
        self._resumed.add(name)
        return part

    def add(self, name: str, part: SolvedPart) -> None:
        """Adds a part's tensors, errors and notes to the collection.

        Given a folder, the part is saved under `name`, unless it was resumed from there, and its tensors are then read
        lazily from that file.
        """
        self.errors |= part.errors
        self.sensitivities |= part.sensitivities
        self.notes += part.notes
        if self._folder is None:
            self.tensors |= to_lazy_tensors(part.tensors)
            return
        path = self._folder / f"{name}.safetensors"
        if name not in self._resumed:
            findings = {"errors": part.errors, "sensitivities": part.sensitivities, "notes": part.notes}
            save_atomically(part.tensors, path, {"findings": json.dumps(findings)})
        self.tensors |= open_weights([path]).tensors


class BlockTensors:
    """The float and the solved tensors of one block, named by their paths in it.

    Attributes:
        specs: The block's layers that are to be quantized.
        untied: The layers in `specs` whose weight is not tied to another layer's weight.
        solved: The layers that have been quantized so far.
        static_scales: The scales of activations and of the KV cache that have been measured, by their stored names.
        notes: The warnings from the scale searches of AWQ and SmoothQuant.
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
        """Folds an input's AWQ or SmoothQuant scales into its `readers` and into `producer`, the layer before them.

        If the producer is quantized already, its quantization scales are divided too.
        """
        for name in folded_tensor_names(readers, producer):
            if self.full_path(name) in self._float_model.tensors:
                self._folded[name] = self._read_float(name)
        fold_scales(self._folded, readers, producer, scales)
        if producer.layer in self.solved:
            solved = self.solved[producer.layer]
            solved.weight = fold_into_grid(solved.weight, producer, scales)

    def encode(self, keeps_float_copies: bool) -> SolvedPart:
        """Returns all that is solved, folded or measured so far, as it will be stored.

        If `keeps_float_copies` is set, each solved layer's float weight is included, under the suffix `FLOAT_COPY`.
        """
        part = SolvedPart(notes=list(self.notes))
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
        """Returns the overrides that run the block in float: only the folded tensors, as the rest are unchanged."""
        return BlockWeights(dict(self._folded))

    def current_weights(self, in_float: Collection[str] = ()) -> BlockWeights:
        """Returns the overrides that run the solved layers on integers, except for the layers in `in_float`."""
        weights = self.float_weights()
        for layer, solved in self.solved.items():
            if layer not in in_float:
                self._add_matrix(weights, layer, solved.weight, self.static_scales)
        return weights

    def stored_weights(self, part: SolvedPart, layers: Collection[str]) -> BlockWeights:
        """Returns the overrides that run the block as it is stored in `part`, with `layers` on integers.

        It uses nothing that was solved in memory, because a resumed job has only `part`.
        """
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
            weights.cache = read_cache_format(self._manifest, self._block.attention, self._kv_heads, read)
        return weights

    def add_stored_layer(self, weights: BlockWeights, layer: str, part: SolvedPart) -> None:
        """Changes `weights` so that one layer runs with the quantized weight that `part` holds."""
        spec = self.specs[layer]
        weight = encoding.decode(self.full_path(layer), spec, part.tensors.__getitem__)
        if spec.kind == "convolution":
            weights.arrays[encoding.weight_name(layer)] = matrix_to_weight(self.layer(layer), spec, weight.dequantize())
        else:
            self._add_matrix(weights, layer, weight, part.tensors)

    def _add_matrix(self, weights: BlockWeights, layer: str, weight: QuantizedWeight, static_scales: Tensors) -> None:
        """Changes `weights` so that a linear layer runs on the integer kernels, with its bias and any static scale."""
        spec = self.specs[layer]
        bias_name = join_path(layer, "bias")
        bias = weights.arrays.get(bias_name)
        if bias is None and self.full_path(bias_name) in self._float_model.tensors:
            bias = self._read_float(bias_name)
        step = read_input_scale(self.full_path(layer), spec, static_scales.__getitem__)
        weights.matrices[layer] = Matrix.packed(weight, bias, spec.activations, step, spec.rotated)

    def _read_float(self, name: str) -> np.ndarray:
        """Returns a float tensor, with any scales folded in."""
        return self._folded[name] if name in self._folded else self._float_model.read(self.full_path(name))
