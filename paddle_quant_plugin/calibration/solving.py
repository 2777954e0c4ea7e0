"""Solves the layers that read one input, and stores what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..algorithms.chain import rotated, solve
from ..algorithms.error import relative_error, some_columns
from ..algorithms.interface import Algorithm, Problem
from ..checkpoints import encoding
from ..numerics.rotation import rotate_weight
from ..numerics.rounding import round_to_nearest
from ..numerics.spec import LayerSpec
from ..numerics.weight import QuantizedWeight
from .moments import Moments
from .parts import Part

FLOAT_COPY = "@float"  # kept in the parts for a budget, which may want the layer at more bits


@dataclass
class Solved:
    weight: QuantizedWeight
    error: float
    notes: list[str] = field(default_factory=list)


def _error(exact: np.ndarray, weight: QuantizedWeight, gram: np.ndarray | None) -> float:
    columns = some_columns(exact.shape[1])
    return relative_error(exact[:, columns], weight.columns(columns).dequantize(), gram)


def nearest(matrix: np.ndarray, spec: LayerSpec) -> Solved:
    if spec.rotated:
        matrix = rotate_weight(matrix)
    weight = round_to_nearest(matrix, spec.format)
    return Solved(weight, _error(matrix, weight, None))


def problem_of(
    matrices: Sequence[np.ndarray], spec: LayerSpec, moments: Moments, sources: np.ndarray | None = None
) -> Problem:
    return Problem(
        weight=np.hstack(matrices) if len(matrices) > 1 else matrices[0],
        format=spec.format,
        gram=moments.gram,
        peaks=moments.peaks,
        tokens=moments.tokens,
        activations=spec.activations,
        sources=sources,
        rotated=spec.rotated,
    )


def solve_together(
    chain: Sequence[Algorithm], matrices: Mapping[str, np.ndarray], spec: LayerSpec, moments: Moments
) -> dict[str, Solved]:
    """Layers of one format and one input share a factorization."""
    if not moments.tokens:
        solved = {name: nearest(matrix, spec) for name, matrix in matrices.items()}
        for solution in solved.values():
            solution.notes.append("fell back to round-to-nearest, because no calibration batch reached it")
        return solved

    problem = problem_of(list(matrices.values()), spec, moments)
    if spec.rotated:
        problem = rotated(problem)
    joined = solve(chain, problem)
    solved = {}
    start = 0
    for name, matrix in matrices.items():
        columns = slice(start, start + matrix.shape[1])
        weight = joined.columns(columns)
        solved[name] = Solved(weight, _error(problem.weight[:, columns], weight, problem.gram), problem.notes)
        start = columns.stop
    return solved


def record(part: Part, name: str, spec: LayerSpec, solved: Solved, float_copy: np.ndarray | None) -> None:
    """`float_copy` has the shape of the layer's own weight."""
    part.tensors |= encoding.encode(name, spec, solved.weight)
    part.errors[name] = float(f"{solved.error:.4g}")
    part.notes += [f"{name}: {note}" for note in solved.notes]
    if float_copy is not None:
        part.tensors[encoding.weight_name(name) + FLOAT_COPY] = encoding.encode_float(float_copy)
