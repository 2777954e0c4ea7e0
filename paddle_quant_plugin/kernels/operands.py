"""What the kernels compute with. Each operand checks itself, so none that exists can crash them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ..numerics.activations import PRECISIONS
from ..numerics.weight import QuantizedWeight
from .layout import Layout, pack, unpack

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


def check_array(name: str, array: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
    if array.dtype != dtype:
        raise TypeError(f"{name} must be {np.dtype(dtype).name}, not {array.dtype.name}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(array.shape)}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be contiguous and aligned")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer's operands: packed words with their layout, or float32 [inputs, outputs] without one."""

    data: np.ndarray
    bias: np.ndarray | None = None
    layout: Layout | None = None
    precision: str = "int8"
    step: float = 0.0
    weight_only: bool = False

    def __post_init__(self) -> None:
        if self.layout:
            check_array("a packed weight", self.data, self.layout.shape, np.uint32)
        else:
            check_array("a weight", self.data, (self.inputs, self.outputs))
        if self.bias is not None:
            check_array("a bias", self.bias, (self.outputs,))
        if not (self.inputs and self.outputs):
            raise ValueError("a weight must not be empty")
        if self.precision not in PRECISIONS or (self.precision == "static" and not 0 < self.step < math.inf):
            raise ValueError(f"no such activation precision: {self.precision} with step {self.step}")

    @classmethod
    def packed(
        cls, weight: QuantizedWeight, bias: np.ndarray | None = None, precision: str = "int8", step: float = 0.0
    ) -> "Matrix":
        return cls(pack(weight), bias, Layout(len(weight.codes), weight.codes.shape[1], weight.format), precision, step)

    @property
    def inputs(self) -> int:
        return self.layout.inputs if self.layout else self.data.shape[0]

    @property
    def outputs(self) -> int:
        return self.layout.outputs if self.layout else self.data.shape[-1]

    def unpack(self, columns: np.ndarray | slice = slice(None)) -> QuantizedWeight:
        if not self.layout:
            raise TypeError("a float matrix has no integer codes")
        return unpack(self.data, self.layout, columns)


@dataclass(frozen=True, eq=False)
class Norm:
    weight: np.ndarray
    bias: np.ndarray | None
    centered: bool
    epsilon: float
    weight_offset: float = 0.0


@dataclass(frozen=True, eq=False)
class Block:
    """A transformer block. A single `qkv` matrix holds the queries, key and value of each key head in turn."""

    attention_norm: Norm
    mlp_norm: Norm
    qkv: tuple[Matrix, ...]
    output: Matrix
    up: tuple[Matrix, ...]
    down: Matrix
    heads: int
    kv_heads: int
    activation: str
    pre_norm: bool
    causal: bool

    @property
    def width(self) -> int:
        return self.down.outputs

    @property
    def head_dim(self) -> int:
        return self.output.inputs // self.heads

    @property
    def gated(self) -> bool:
        return sum(matrix.outputs for matrix in self.up) == 2 * self.down.inputs

    def __post_init__(self) -> None:
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads or self.output.inputs % self.heads:
            raise ValueError(f"{self.heads} heads and {self.kv_heads} key heads do not fit this block")
        queries, keys, inner = self.output.inputs, self.kv_heads * self.head_dim, self.down.inputs
        fits = (
            [matrix.outputs for matrix in self.qkv] in ([queries, keys, keys], [queries + 2 * keys])
            and [matrix.outputs for matrix in self.up] in ([inner], [inner, inner], [2 * inner])
            and {self.output.outputs, *(matrix.inputs for matrix in self.qkv + self.up)} == {self.width}
        )
        if not fits or self.activation not in ACTIVATIONS:
            raise ValueError("the layers' shapes and activation do not form a transformer block")
        for norm in (self.attention_norm, self.mlp_norm):
            check_array("a norm's weight", norm.weight, (self.width,))
            if norm.bias is not None:
                check_array("a norm's bias", norm.bias, (self.width,))
