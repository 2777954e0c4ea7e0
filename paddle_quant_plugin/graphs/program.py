"""What the two formats of static Paddle programs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

SCALES = "@scales"  # ends the name of the parameter that holds a weight's scales
FREE_SIZE = -1
CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv2d_transpose")
OPERATORS = (*CONVOLUTIONS, "matmul", "embedding")
_KIND_OF_ALIAS = {
    "depthwise_conv2d_transpose": "conv2d_transpose",
    "mul": "matmul",
    "matmul_v2": "matmul",
    "matmul_with_flatten": "matmul",
    "legacy_matmul": "matmul",
    "linear_v2": "matmul",
    "lookup_table": "embedding",
    "lookup_table_v2": "embedding",
}


def operator_kind(name: str) -> str:
    """The one of OPERATORS that an operator is a form of, or else its own name."""
    return _KIND_OF_ALIAS.get(name, name)


def channel_axis(kind: str, operand: int, transposed: bool) -> int:
    """The axis of a weight along which the operator's outputs lie; for an embedding, its rows.

    Only for a matmul does it matter whether the weight is `operand` 0 or 1, and whether it is read `transposed`.
    """
    if kind == "conv2d_transpose":
        return 1
    if kind != "matmul":
        return 0
    if operand == 1:
        return -2 if transposed else -1
    return -1 if transposed else -2


class DeclaredInput(NamedTuple):
    """`shape` has FREE_SIZE where any size will do. `dtype` is NumPy's name for the type, if it has one."""

    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class WeightUse:
    """An operator that reads a parameter as its weight. `axis` is the weight's `channel_axis`."""

    parameter: str
    kind: str
    axis: int


class Program(ABC):
    """A program file and its parameters, edited without running Paddle."""

    suffix: str
    parameters: dict[str, np.ndarray]

    @abstractmethod
    def parameter_shapes(self) -> dict[str, list[int]]:
        """As the program declares them."""

    @abstractmethod
    def inputs(self) -> dict[str, DeclaredInput]:
        """In the program's order."""

    @abstractmethod
    def uses(self) -> Iterator[WeightUse]:
        """In every block."""

    @abstractmethod
    def operators(self) -> set[str]:
        """The names of those that it has, in every block."""

    @abstractmethod
    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        """Replaces a parameter by codes × scales. Paddle Inference folds that product as it loads."""

    @abstractmethod
    def write(self, path: Path) -> None:
        """The program alone."""
