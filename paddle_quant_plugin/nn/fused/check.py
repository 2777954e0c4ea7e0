"""Compares the fused block with the host's own, before any model uses it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from paddle.nn import Layer

from ... import plugins
from ...kernels.cache import CacheFormat
from ...kernels.interface import Pass, Stack
from ...kernels.operands import Block, Matrix
from ...kernels.portable import PortableStack
from ..layers import QuantizedLinear, matrix_of, multiply
from ..surgery import evaluating, replacing_forward, sublayer, without_hooks
from ..tensors import flat_outputs, view
from .encoder import Packing, encode
from .transformer import NotFusable, TextTransformer, Transformer, TransformerInputs

_TOLERANCE = 5e-3  # of what the block adds to its input, which can be small beside the input
_FLOAT_NOISE = 1e-5  # of the whole output


@dataclass
class _HostRun:
    """What the host computed with one block: the block's input and output, and the output of the whole stack."""

    entering: np.ndarray
    leaving: np.ndarray
    final: np.ndarray


class _StackFinished(BaseException):
    """Leaves the host's forward pass where the fused path ends."""


def stack_of(*blocks: Block) -> Stack:
    """On the native kernels, if there are any."""
    make_stack = plugins.kernels()._stack or PortableStack
    return make_stack(blocks)


def check_against_host(transformer: Transformer) -> None:
    """Runs a few tokens through the first block in both ways. Raises NotFusable unless they agree.

    The later blocks need not hold their weights.
    """
    try:
        matrices = _precise_matrices(transformer)
        host = _run_host(transformer, matrices)
        trial = transformer.trial()
        leaving = _run_fused(transformer, TransformerInputs(host.entering, trial.positions), matrices)
        agreements = {
            "block": _is_close(leaving, host.leaving, host.leaving - host.entering),
            "final norm": _is_close(transformer.final_norm(host.leaving), host.final, host.final),
            "embedding": _is_close(trial.hidden, host.entering, host.entering),
        }
    except Exception as error:  # a wrong table can make either side raise anything
        raise NotFusable(f"the {transformer.table.name} table does not fit the model ({error!r})") from error
    for part, agrees in agreements.items():
        if not agrees:
            raise NotFusable(f"the fused {part} of the {transformer.table.name} table differs from the model's own")


def _is_close(actual: np.ndarray, expected: np.ndarray, scale: np.ndarray) -> bool:
    allowed = _TOLERANCE * np.linalg.norm(scale) + _FLOAT_NOISE * np.linalg.norm(expected)
    return actual.shape == expected.shape and bool(np.linalg.norm(actual - expected) <= allowed)


def _precise_matrices(transformer: Transformer) -> dict[Layer, Matrix]:
    """With 16-bit activations, since an 8-bit rounding that falls the other way would pass for a difference."""
    layers = (sublayer(transformer.blocks[0], name) for name in transformer.projections.names)
    return {layer: replace(matrix_of(layer), precision="int16") for layer in layers}


def _run_host(transformer: Transformer, matrices: Mapping[Layer, Matrix]) -> _HostRun:
    first_block, *later_blocks = transformer.blocks
    block_forward = first_block.forward
    stack_forward = transformer.stack_owner.forward
    seen: dict[str, Any] = {}

    def run_first_block(*args: Any, **kwargs: Any) -> object:
        seen["entering"] = flat_outputs([args, kwargs])[0].copy()
        seen["leaving"] = block_forward(*args, **kwargs)
        return seen["leaving"]

    def skip_block(*args: Any, **kwargs: Any) -> object:
        return seen["leaving"]

    def run_stack(*args: Any, **kwargs: Any) -> None:
        seen["final"] = transformer.final_states(stack_forward(*args, **kwargs))
        raise _StackFinished

    forwards: dict[Layer, Callable] = dict.fromkeys(later_blocks, skip_block)
    forwards[first_block] = run_first_block
    forwards[transformer.stack_owner] = run_stack
    for layer, matrix in matrices.items():
        if isinstance(layer, QuantizedLinear):
            forwards[layer] = partial(multiply, matrix)
    base = transformer.base
    with evaluating(base), without_hooks(base), replacing_forward(forwards), contextlib.suppress(_StackFinished):
        transformer.run_trial()
    return _HostRun(seen["entering"], flat_outputs(seen["leaving"])[0], seen["final"])


def _run_fused(transformer: Transformer, entrance: TransformerInputs, matrices: Mapping[Layer, Matrix]) -> np.ndarray:
    layer = transformer.blocks[0]
    arrays = {name: view(parameter) for name, parameter in layer.named_parameters()}
    stack = stack_of(transformer.block(0, lambda name: matrices[sublayer(layer, name)], arrays.get))
    batch, tokens, _ = entrance.hidden.shape
    if isinstance(transformer, TextTransformer) and not transformer.table.causal:
        packing = Packing(np.ones((batch, tokens), bool))
        return packing.unpack(encode(transformer, stack, packing.pack(entrance.hidden), packing))
    cache = stack.new_cache([CacheFormat()], batch, tokens)
    return stack.run(Pass(entrance.hidden.copy(), cache, rotary=transformer.rotary(entrance.positions, tokens)))
