"""A decoder's forward pass on arrays: from token ids to hidden states and logits."""

from dataclasses import dataclass

import numpy as np
import paddle

from .. import plugins
from ..kernels.interface import Pass, Stack
from ..kernels.operands import Matrix
from ..kernels.portable import normalize
from .family import Family, sublayer
from .kv_cache import KVCache
from .layers import QuantizedLinear, head_is_transposed, look_up
from .tensors import view

_PROMPT_CHUNK = 768  # tokens a call: bounds the scratch memory, and lets Ctrl-C through


@dataclass
class Tokens:
    """New tokens, as ids [batch, tokens] or embeddings [batch, tokens, width], after `past` cached ones."""

    values: np.ndarray
    past: int = 0
    positions: np.ndarray | None = None
    mask: np.ndarray | None = None

    def checked_positions(self, family: Family) -> np.ndarray:
        batch, count = self.values.shape[:2]
        length, limit = self.past + count, family.context_limit
        if length > limit:
            raise ValueError(f"a context of {length} tokens is past the model's limit of {limit}")
        if self.mask is not None and self.mask.shape != (batch, length):
            raise ValueError(f"attention_mask must have shape {[batch, length]}, not {list(self.mask.shape)}")
        if self.positions is None:
            return np.tile(np.arange(self.past, length), (batch, 1))
        if self.positions.shape not in ((batch, count), (1, count), (count,)):
            raise ValueError(f"position_ids must have shape {[batch, count]}, not {list(self.positions.shape)}")
        if not 0 <= self.positions.min() <= self.positions.max() < limit:
            raise ValueError(f"position_ids must lie between 0 and the model's limit of {limit}")
        return np.broadcast_to(self.positions, (batch, count))


def embed(family: Family, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    architecture = family.architecture
    hidden = look_up(sublayer(family.base, architecture.embedding), values) if values.ndim == 2 else values
    if architecture.position_embedding:
        hidden = hidden + look_up(sublayer(family.base, architecture.position_embedding), positions)
    return hidden * np.float32(hidden.shape[-1] ** 0.5) if architecture.scaled_embedding else hidden


def final_norm(family: Family, hidden: np.ndarray) -> np.ndarray:
    if not family.architecture.final_norm:
        return hidden
    layer = sublayer(family.base, family.architecture.final_norm)
    bias = layer._parameters.get("bias")
    return normalize(family.norm(layer, view(layer.weight), None if bias is None else view(bias)), hidden)


def logits(head: paddle.nn.Layer, rows: np.ndarray) -> np.ndarray:
    if isinstance(head, QuantizedLinear):
        return plugins.kernels().matmul(head.matrix(), np.ascontiguousarray(rows))
    weight = view(head.weight)
    if head_is_transposed(head):
        return rows @ weight.T
    return plugins.kernels().matmul(Matrix(weight), np.ascontiguousarray(rows))


def run(
    family: Family, stack: Stack, tokens: Tokens, cache: KVCache, chunked: bool = True
) -> tuple[np.ndarray, KVCache]:
    """The final hidden states, of the last position alone if the cache is `generating`, and the longer cache."""
    positions = tokens.checked_positions(family)
    count = positions.shape[1]
    embedded = embed(family, tokens.values, positions)
    rotary = family.rotary(positions, tokens.past + count)
    mask = None if tokens.mask is None or tokens.mask.all() else tokens.mask
    cache = cache.extended(count, family.context_limit)
    size = max(64, _PROMPT_CHUNK // len(positions)) if chunked else count
    outputs = []
    for start in range(0, count, size):
        end = min(count, start + size)
        job = Pass(np.ascontiguousarray(embedded[:, start:end]), cache.store, tokens.past + start)
        job.rotary = None if rotary is None else np.ascontiguousarray(rotary[:, start:end])
        job.mask = None if mask is None else np.ascontiguousarray(mask[:, : tokens.past + end])
        job.only_token = end - start - 1 if cache.generating else None
        outputs.append(stack.run(job))
    return final_norm(family, outputs[-1] if cache.generating else np.concatenate(outputs, 1)), cache
