"""The operands of the CPU kernels: linear layers (`Matrix`), norms, transformer blocks and sampling settings.

The C++ code trusts the pointers and sizes that it is given. So a `Matrix` or a `Block` checks its arrays' types and
shapes when it is built, and a `Norm` is checked before the native kernels get it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..numerics.activations import PRECISIONS, Precision
from ..numerics.rotation import unrotate_weight
from ..numerics.weight import QuantizedWeight
from .layout import PackedLayout, pack, unpack

# In the order of `Nonlinearity` in csrc/api.h.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")

# The sampling of one row of logits. The caller sets `uniform`, a random number in [0, 1). The kernel sets the `token`
# that it selects, and that token's log-probability before temperature, top-k and top-p. A NaN logit gives the token -1.
DRAW = np.dtype([("uniform", np.float64), ("token", np.int64), ("log_probability", np.float64)])


def check_array(name: str, array: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> None:
    """Raises unless C++ can read `array` as this `shape` and `dtype`. The message calls it `name`."""
    if array.dtype != dtype:
        raise TypeError(f"{name} must be {np.dtype(dtype).name}, not {array.dtype.name}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(array.shape)}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be contiguous and aligned")


def are_indices(values: NDArray[np.int64], count: int) -> bool:
    """Returns whether all values are in `range(count)`. There must be at least one value.

    One comparison suffices, because a negative value is huge when it is read as unsigned.
    """
    return int(np.maximum.reduce(values.view(np.uint64))) < count


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer, as a matmul gets it: output = input @ weight + bias.

    Attributes:
        data: With a `layout`, the packed words of a quantized weight, which `unpack` reads. Without one, a float32
            weight [inputs, outputs].
        bias: float32 [outputs], or None.
        layout: The sizes and format of a quantized weight; None for a float one.
        precision: How the input of a quantized weight is quantized: "int8" or "int16", with a dynamic scale for each
            `layout.block` values, or "static", to int8 with the scale `step`.
        step: The input's static scale, if `precision` is "static".
        weight_only: If true, quantizing the input is optional. The native kernels still do it, for speed, and the NumPy
            kernels multiply the float input.
        rotated: If true, the weight expects an input that has had the Hadamard rotation of `--rotate`. A plugin's
            `matmul` is given the input already rotated.
    """

    data: NDArray[np.uint32] | NDArray[np.float32]
    bias: NDArray[np.float32] | None = None
    layout: PackedLayout | None = None
    precision: Precision = "int8"
    step: float = 0.0
    weight_only: bool = False
    rotated: bool = False

    def __post_init__(self) -> None:
        if self.layout:
            check_array("a packed weight", self.data, self.layout.shape, np.uint32)
        else:
            check_array("a weight", self.data, (self.inputs, self.outputs))
        if self.bias is not None:
            check_array("a bias", self.bias, (self.outputs,))
        if not (self.inputs and self.outputs):
            raise ValueError("a weight must not be empty")
        lacks_step = self.precision == "static" and not 0 < self.step < math.inf
        if self.precision not in PRECISIONS or lacks_step:
            raise ValueError(f"no such activation precision: {self.precision} with step {self.step}")

    @classmethod
    def packed(
        cls,
        weight: QuantizedWeight,
        bias: NDArray[np.float32] | None = None,
        precision: Precision = "int8",
        step: float = 0.0,
        rotated: bool = False,
    ) -> "Matrix":
        """Packs a quantized `weight` into the kernels' layout. The other arguments set the fields of the same names."""
        inputs, outputs = weight.codes.shape
        return cls(pack(weight), bias, PackedLayout(inputs, outputs, weight.format), precision, step, rotated=rotated)

    @property
    def inputs(self) -> int:
        """Returns the width of a row of the input."""
        return self.layout.inputs if self.layout else self.data.shape[0]

    @property
    def outputs(self) -> int:
        """Returns the width of a row of the output."""
        return self.layout.outputs if self.layout else self.data.shape[-1]

    def unpack(self, columns: NDArray[np.integer] | slice = slice(None)) -> QuantizedWeight:
        """Returns the quantized weight of some output `columns`, by default all. A float matrix raises TypeError."""
        if not self.layout:
            raise TypeError("a float matrix has no integer codes")
        return unpack(self.data, self.layout, columns)

    def _float_weight(self) -> NDArray[np.float32]:
        """Returns the dequantized weight [inputs, outputs], with any rotation undone."""
        values = self.unpack().dequantize()
        return unrotate_weight(values) if self.rotated else values


@dataclass(frozen=True, eq=False)
class Norm:
    """A layer norm or an RMS norm.

    Attributes:
        weight: float32 [width], which multiplies the normalized row.
        bias: float32 [width], or None.
        centered: Whether the row's mean is subtracted first, as a layer norm does.
        epsilon: What is added to the mean square before its root is taken.
        weight_offset: What is added to every weight. Gemma's norm multiplies by 1 + weight.
    """

    weight: np.ndarray
    bias: np.ndarray | None
    centered: bool
    epsilon: float
    weight_offset: float = 0.0

    def check(self, width: int) -> None:
        """Raises unless the kernels can apply this norm to rows of this width."""
        check_array("a norm's weight", self.weight, (width,))
        if self.bias is not None:
            check_array("a norm's bias", self.bias, (width,))


class HeadNorms(NamedTuple):
    """The norms of each query head and each key head, which come before the rotary embedding."""

    query: Norm
    key: Norm


@dataclass(frozen=True, eq=False)
class Block:
    """A transformer block: attention, then an MLP, each added to the hidden states.

    Attributes:
        attention_norm: The norm of the attention sublayer.
        mlp_norm: The norm of the MLP.
        qkv: The query, key and value matrices, or one that holds them all.
        output: The projection of attention's result.
        up: The MLP's first projection. A gated MLP has the gate and then the values, as two matrices or joined in one.
        down: The MLP's second projection.
        heads: The count of query heads.
        kv_heads: The count of key and value heads, which divides `heads`.
        activation: One of `ACTIVATIONS`.
        pre_norm: Whether each norm comes before its sublayer, and not after the residual sum.
        causal: Whether a token sees only itself and those before it.
        packed_by_head: Whether a combined `qkv` matrix has the queries, key and value of each key head in turn. If not,
            it has all queries, then all keys, then all values.
        head_norms: The query and key norms of a causal block, if it has any.
        window: The sliding window of a causal block: how many tokens a token sees, itself included. None means all.
        interleaved_rope: Whether a causal block's RoPE pairs each even element of a head with the next, and not the
            head's first half with its second.
    """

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
    packed_by_head: bool = True
    head_norms: HeadNorms | None = None
    window: int | None = None
    interleaved_rope: bool = False

    @property
    def width(self) -> int:
        return self.down.outputs

    @property
    def head_dim(self) -> int:
        return self.output.inputs // self.heads

    @property
    def gated(self) -> bool:
        """Returns whether the MLP is a GLU, such as SwiGLU: activation(gate) × up."""
        return sum(matrix.outputs for matrix in self.up) == 2 * self.down.inputs

    def __post_init__(self) -> None:
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads or self.output.inputs % self.heads:
            raise ValueError(f"{self.heads} heads and {self.kv_heads} key heads do not fit this block")
        if not (self._shapes_fit() and self.activation in ACTIVATIONS):
            raise ValueError("the layers' shapes and activation do not form a transformer block")
        self.attention_norm.check(self.width)
        self.mlp_norm.check(self.width)
        for norm in self.head_norms or ():
            norm.check(self.head_dim)
        if (self.head_norms or self.window) and not self.causal:
            raise ValueError("only a causal block has head norms or a window")
        if self.window is not None and not 0 < self.window < 2**31:
            raise ValueError(f"no token can see a window of {self.window}")

    def _shapes_fit(self) -> bool:
        queries = self.output.inputs
        keys = self.kv_heads * self.head_dim
        inner = self.down.inputs
        qkv_outputs = [matrix.outputs for matrix in self.qkv]
        up_outputs = [matrix.outputs for matrix in self.up]
        return (
            qkv_outputs in ([queries, keys, keys], [queries + 2 * keys])  # separate or joined
            and up_outputs in ([inner], [inner, inner], [2 * inner])  # plain, gated, or gated and joined
            and all(matrix.inputs == self.width for matrix in (*self.qkv, *self.up))
            and self.output.outputs == self.width
        )


@dataclass(frozen=True)
class SamplingSettings:
    """The settings of sampling, as PaddleNLP reads them. A token exactly as likely as a kept one is kept too.

    Attributes:
        top_k: Only so many of the likeliest tokens are kept. 0 keeps all.
        top_p: A token is kept if the likelier tokens together have at most this probability. The probabilities are not
            renormalized after `top_k`.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"sampling needs a temperature above 0, not {self.temperature}; greedy search takes none")
        if not (self.top_k >= 0 and self.top_p >= 0):
            raise ValueError(f"top_k and top_p must not be negative, and are {self.top_k} and {self.top_p}")
