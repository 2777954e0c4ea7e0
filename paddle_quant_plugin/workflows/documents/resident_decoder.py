"""A stored decoder, whole in memory and on our kernels. Writing a text needs every block for each token."""

import contextlib
from collections.abc import Iterator
from functools import partial

import numpy as np

from ... import plugins
from ...architectures.paddlex import HEAD
from ...checkpoints.float_model import FloatModel
from ...kernels.cache import CacheFormat
from ...kernels.operands import Block, Matrix
from ...nn.fused.batching import Decoder
from ...nn.fused.check import stack_of
from ...nn.fused.transformer import Transformer
from ...nn.surgery import join_path
from ...nn.vocabulary_head import is_transposed_head
from ...numerics.rounding import round_to_nearest
from ...numerics.weight import WeightFormat


def _array(float_model: FloatModel, name: str) -> np.ndarray | None:
    return float_model.read(name) if name in float_model.tensors else None


def _matrix(weight: np.ndarray, bias: np.ndarray | None, rounded: bool) -> Matrix:
    if rounded:
        return Matrix.packed(round_to_nearest(weight, WeightFormat(8)), bias, "int16")
    return Matrix(np.ascontiguousarray(weight), bias)


def head_matrix(float_model: FloatModel, rounded: bool = False) -> Matrix:
    weight = float_model.read(f"{HEAD}.weight")
    return _matrix(weight.T if is_transposed_head(float_model.model.lm_head) else weight, None, rounded)


def _block(float_model: FloatModel, transformer: Transformer, index: int, rounded: bool) -> Block:
    path = transformer.block_names[index]

    def array(name: str) -> np.ndarray | None:
        return _array(float_model, join_path(path, name))

    def matrix(layer: str) -> Matrix:
        return _matrix(float_model.read(join_path(path, layer, "weight")), array(f"{layer}.bias"), rounded)

    return transformer.block(index, matrix, array)


@contextlib.contextmanager
def resident_decoder(float_model: FloatModel, transformer: Transformer, rounded: bool) -> Iterator[Decoder]:
    """In float or, if `rounded`, in a quarter of the memory."""
    head = head_matrix(float_model, rounded)  # first, since reading it takes twice its memory
    blocks = [_block(float_model, transformer, index, rounded) for index in range(len(transformer.block_names))]
    (embedding,) = transformer.embedding_paths()
    table = float_model.tensors[f"{embedding}.weight"].read()  # as it is stored, which may be in half the memory
    final_norm = join_path(transformer.base_path, transformer.table.final_norm or "")
    with float_model.loaded(float_model.names_within(final_norm)):
        yield Decoder(
            transformer=transformer,
            stack=stack_of(*blocks),
            cache_formats=[CacheFormat()] * len(blocks),
            embed=lambda ids: table[ids].astype(np.float32),
            head=partial(plugins.kernels().matmul, head),
        )
