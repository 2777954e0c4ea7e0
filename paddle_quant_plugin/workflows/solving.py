"""Solves the layers that read one input, and stores what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..algorithms.chain import solve
from ..algorithms.error import relative_error, some_columns
from ..algorithms.interface import Algorithm, Problem
from ..checkpoints import encoding
from ..numerics.rounding import round_to_nearest
from ..numerics.spec import LayerSpec
from ..numerics.weight import QuantizedWeight
from .parts import Part
from .statistics import Moments

FLOAT_COPY = "@float"  # kept in the parts for a budget, which may want the layer at more bits


@dataclass
class Solved:
    weight: QuantizedWeight
    error: float
    notes: list[str]


def _solved(exact: np.ndarray, weight: QuantizedWeight, gram: np.ndarray | None, notes: list[str]) -> Solved:
    columns = some_columns(exact.shape[1])
    return Solved(weight, relative_error(exact[:, columns], weight.columns(columns).dequantize(), gram), notes)


def nearest(exact: np.ndarray, spec: LayerSpec) -> Solved:
    return _solved(exact, round_to_nearest(exact, spec.format), None, [])


def problem_of(
    weights: Sequence[np.ndarray], spec: LayerSpec, moments: Moments, sources: np.ndarray | None = None
) -> Problem:
    weight = np.hstack(weights) if len(weights) > 1 else weights[0]
    return Problem(weight, spec.format, moments.gram, moments.peaks, moments.tokens, spec.activations, sources)


def solve_together(
    chain: Sequence[Algorithm], weights: Mapping[str, np.ndarray], spec: LayerSpec, moments: Moments
) -> dict[str, Solved]:
    """Layers of one format and one input share a factorization."""
    problem = problem_of(list(weights.values()), spec, moments)
    joined, solved, start = solve(chain, problem), {}, 0
    for name, exact in weights.items():
        solved[name] = _solved(exact, joined.columns(slice(start, start + exact.shape[1])), moments.gram, problem.notes)
        start += exact.shape[1]
    return solved


def record(part: Part, name: str, spec: LayerSpec, solved: Solved, float_copy: np.ndarray | None) -> None:
    part.tensors |= encoding.encode(name, spec, solved.weight)
    part.errors[name] = float(f"{solved.error:.4g}")
    part.notes += [f"{name}: {note}" for note in solved.notes]
    if float_copy is not None:
        part.tensors[encoding.weight_name(name) + FLOAT_COPY] = encoding.encode_float(
            float_copy.T if spec.transposed else float_copy
        )
