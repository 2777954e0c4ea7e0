"""Checks that a fused transformer block computes what the model's own layers do, before the model uses it.

A fused block runs in one call of our kernels. The host is the library that defines the layers, such as PaddleNLP.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from paddle.nn import Layer

from ... import plugins
from ...kernels.cache import CacheFormat
from ...kernels.interface import Pass, Stack
from ...kernels.operands import Block, Matrix
from ...kernels.portable import PortableStack
from ..layers import QuantizedLinear, linear_operand, quantized_matmul
from ..surgery import evaluating, replacing_forward, sublayer, without_hooks
from ..tensors import flatten_outputs
from .encoder import Packing, run_encoder
from .transformer import NotFusable, TextTransformer, Transformer, TransformerInputs

_TOLERANCE = 5e-3  # of what the block adds to its input, which can be small beside the input
_FLOAT_NOISE = 1e-5  # of the whole output


class _StackFinished(BaseException):
    """Raised to abort the host's forward pass after the layers that the fused path replaces."""


def build_stack(*blocks: Block) -> Stack:
    """Returns a stack of these blocks, on the native kernels if there are any."""
    make_stack = plugins.kernels()._stack or PortableStack
    return make_stack(blocks)


def check_against_host(transformer: Transformer) -> None:
    """Runs a few tokens through the first block, fused and in the host's layers. Raises NotFusable if the two differ.

    The later blocks need not hold their weights.
    """
    try:
        # With 16-bit activations, since an 8-bit value that rounds the other way would pass for a difference.
        layers = (sublayer(transformer.blocks[0], name) for name in transformer.projections.names)
        matrices = {layer: replace(linear_operand(layer), precision="int16") for layer in layers}
        block_input, block_output, final = _run_host(transformer, matrices)
        trial = transformer.trial()
        fused_output = _run_fused(transformer, TransformerInputs(block_input, trial.positions), matrices)
        agreements = {
            "block": _is_close(fused_output, block_output, block_output - block_input),
            "final norm": _is_close(transformer.final_norm(block_output), final, final),
            "embedding": _is_close(trial.hidden, block_input, block_input),
        }
    except Exception as error:  # a wrong architecture table can make either side raise anything
        raise NotFusable(f"the {transformer.table.name} table does not fit the model ({error!r})") from error
    for part, agrees in agreements.items():
        if not agrees:
            raise NotFusable(f"the fused {part} of the {transformer.table.name} table differs from the model's own")


def _is_close(actual: np.ndarray, expected: np.ndarray, scale: np.ndarray) -> bool:
    """Returns whether the difference is small beside `scale`, or is only the float noise of `expected`."""
    allowed = _TOLERANCE * np.linalg.norm(scale) + _FLOAT_NOISE * np.linalg.norm(expected)
    return actual.shape == expected.shape and bool(np.linalg.norm(actual - expected) <= allowed)


def _run_host(transformer: Transformer, matrices: Mapping[Layer, Matrix]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Runs the host with its first block alone. Returns that block's input and output, and the final hidden states."""
    first_block, *later_blocks = transformer.blocks
    block_forward = first_block.forward
    stack_forward = transformer.blocks_parent.forward
    seen: dict[str, Any] = {}

    def run_first_block(*args: Any, **kwargs: Any) -> object:
        seen["input"] = flatten_outputs([args, kwargs])[0].copy()
        seen["output"] = block_forward(*args, **kwargs)
        return seen["output"]

    def run_stack(*args: Any, **kwargs: Any) -> None:
        seen["final"] = transformer.final_states(stack_forward(*args, **kwargs))
        raise _StackFinished

    forwards: dict[Layer, Callable] = dict.fromkeys(later_blocks, lambda *args, **kwargs: seen["output"])
    forwards[first_block] = run_first_block
    forwards[transformer.blocks_parent] = run_stack
    for layer, matrix in matrices.items():
        if isinstance(layer, QuantizedLinear):
            forwards[layer] = partial(quantized_matmul, matrix)
    base = transformer.base
    with evaluating(base), without_hooks(base), replacing_forward(forwards), contextlib.suppress(_StackFinished):
        transformer.run_trial()
    return seen["input"], flatten_outputs(seen["output"])[0], seen["final"]


def _run_fused(transformer: Transformer, inputs: TransformerInputs, matrices: Mapping[Layer, Matrix]) -> np.ndarray:
    """Returns the fused first block's output for these inputs."""
    stack = build_stack(transformer.current_block(0, matrices.__getitem__))
    batch, tokens, _ = inputs.hidden.shape
    if isinstance(transformer, TextTransformer) and not transformer.table.causal:
        packing = Packing(np.ones((batch, tokens), bool))
        return packing.unpack(run_encoder(transformer, stack, packing.pack(inputs.hidden), packing))
    cache = stack.new_cache([CacheFormat()], batch, tokens)
    return stack.run(Pass(inputs.hidden.copy(), cache, rotary=transformer.rotary(inputs.positions, tokens)))
