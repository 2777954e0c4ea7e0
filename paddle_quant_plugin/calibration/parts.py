"""Solves the layers that read one input, and keeps the finished pieces of a result, in memory or on disk."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ..algorithms.chain import solve
from ..algorithms.error import relative_error, some_columns
from ..algorithms.gptq import add_damping
from ..algorithms.interface import Algorithm, Problem
from ..checkpoints import encoding
from ..checkpoints.encoding import Tensors
from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import open_weights, save_atomically
from ..numerics.rotation import rotate_inputs, rotate_weight
from ..numerics.rounding import round_to_nearest
from ..numerics.spec import LayerSpec
from ..numerics.weight import QuantizedWeight
from .moments import Moments

FLOAT_COPY = "@float"  # the suffix of a float weight that is kept for a budget, which may want the layer at more bits


@dataclass
class SolvedWeight:
    """A quantized weight, its relative error, and any fallback that the user should know of."""

    weight: QuantizedWeight
    error: float
    notes: list[str]


def _measure_error(reference: np.ndarray, weight: QuantizedWeight, gram: np.ndarray | None) -> float:
    columns = some_columns(reference.shape[1])
    return relative_error(reference[:, columns], weight.columns(columns).dequantize(), gram)


def solve_without_data(matrix: np.ndarray, spec: LayerSpec, notes: Sequence[str] = ()) -> SolvedWeight:
    """Rounds a weight [inputs, outputs] to nearest, after the rotation if the layer has one."""
    if spec.rotated:
        matrix = rotate_weight(matrix)
    weight = round_to_nearest(matrix, spec.format)
    return SolvedWeight(weight, _measure_error(matrix, weight, None), list(notes))


def make_problem(matrices: Sequence[np.ndarray], spec: LayerSpec, moments: Moments) -> Problem:
    """Returns the problem of weights that read the same input, side by side and not yet rotated."""
    weight = np.hstack(matrices) if len(matrices) > 1 else matrices[0]
    return Problem(
        weight, spec.format, moments.gram, moments.peaks, moments.tokens, spec.activations, rotated=spec.rotated
    )


def solve_layers(
    chain: Sequence[Algorithm], matrices: Mapping[str, np.ndarray], spec: LayerSpec, moments: Moments
) -> dict[str, SolvedWeight]:
    """Solves layers of one format and one input as a single matrix, so that they share a factorization."""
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
class PartialResult:
    """Some tensors of the quantized model, usually one block's, and what was found about their layers.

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


def in_memory(tensors: Tensors) -> dict[str, LazyTensor]:
    return {name: LazyTensor(array.shape, array.view) for name, array in tensors.items()}


class PartialResultStore:
    """Collects the partial results of a run. Given a `folder`, it writes each there, so that the run can be resumed.

    What an earlier run left in the folder is kept if that run had the same `resume_key`, and is removed otherwise.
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

    def resume(self, name: str) -> PartialResult | None:
        """Returns the part that an interrupted run left under this name, if there is one."""
        if self._folder is None:
            return None
        path = self._folder / f"{name}.safetensors"
        try:
            with safe_open(path, "np") as file:
                part = PartialResult(load_file(path), **json.loads(file.metadata()["findings"]))
        except (FileNotFoundError, SafetensorError):
            return None
        self._resumed.add(name)
        return part

    def add(self, name: str, part: PartialResult) -> None:
        self.errors |= part.errors
        self.sensitivities |= part.sensitivities
        self.notes += part.notes
        if self._folder is None:
            self.tensors |= in_memory(part.tensors)
            return
        path = self._folder / f"{name}.safetensors"
        if name not in self._resumed:
            findings = {"errors": part.errors, "sensitivities": part.sensitivities, "notes": part.notes}
            save_atomically(part.tensors, path, {"findings": json.dumps(findings)})
        self.tensors |= open_weights([path]).tensors
