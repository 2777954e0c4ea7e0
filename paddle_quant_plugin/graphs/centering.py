"""Takes the mean out of the hidden states between an encoder's sublayers, without changing what it computes.

A few channels of a norm's output are far from zero for nearly every token, and would set the scale of its whole row.
The mean can be moved into biases, which costs no time: x @ W = (x - mean) @ W + mean @ W.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..kernels.operands import Block, Matrix, Norm

Biased = TypeVar("Biased", Matrix, Norm)


def center_blocks(blocks: Sequence[Block], means: Sequence[np.ndarray]) -> list[Block]:
    """Returns post-norm blocks whose norms subtract their `means`, two a block. The last norm's output is unchanged."""
    zeros = np.zeros_like(means[0])
    shifts = [zeros, *means[:-1], zeros]
    return [
        replace(
            block,
            qkv=tuple(_restore_input(matrix, before) for matrix in block.qkv),
            output=_shift_output(block.output, before),  # for the residual sum
            attention_norm=_shift_output(block.attention_norm, -middle),
            up=tuple(_restore_input(matrix, middle) for matrix in block.up),
            down=_shift_output(block.down, middle),
            mlp_norm=_shift_output(block.mlp_norm, -after),
        )
        for block, before, middle, after in zip(blocks, shifts[:-1:2], shifts[1::2], shifts[2::2], strict=True)
    ]


def _shift_output(layer: Biased, shift: np.ndarray) -> Biased:
    return replace(layer, bias=shift if layer.bias is None else layer.bias + shift)


def _restore_input(matrix: Matrix, mean: np.ndarray) -> Matrix:
    return _shift_output(matrix, mean @ (matrix.unpack().dequantize() if matrix.layout else matrix.data))
