"""What the two formats of static Paddle programs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SCALES = "@scales"
CONVOLUTIONS = ("conv2d", "depthwise_conv2d", "conv2d_transpose")
OPERATORS = (*CONVOLUTIONS, "matmul", "embedding")
_OTHER_NAMES = {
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
    return _OTHER_NAMES.get(name, name)


def channel_axis(kind: str, operand: int, transposed: bool) -> int:
    """The axis of a weight along which the operator's outputs lie; for an embedding, its rows."""
    if kind == "matmul":
        return -1 if (operand == 1) != transposed else -2
    return int(kind == "conv2d_transpose")


@dataclass(frozen=True)
class Use:
    """An operator that reads a parameter as its weight."""

    parameter: str
    kind: str
    axis: int


class Program(ABC):
    """A program file and its parameters, edited without running Paddle."""

    suffix: str
    parameters: dict[str, np.ndarray]

    @abstractmethod
    def inputs(self) -> dict[str, tuple[list[int], str]]:
        """Shapes, with -1 where free, and types."""

    @abstractmethod
    def uses(self) -> Iterator[Use]:
        """In every block."""

    @abstractmethod
    def store_integers(self, name: str, codes: np.ndarray, scales: np.ndarray) -> None:
        """Replaces a parameter by codes × scales. Paddle Inference folds that product as it loads."""

    @abstractmethod
    def write(self, path: Path) -> None:
        """The program alone."""
