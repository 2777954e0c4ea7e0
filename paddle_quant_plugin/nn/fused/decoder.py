"""A decoder's forward pass on arrays: from token ids to final hidden states."""

from dataclasses import dataclass

import numpy as np

from ...kernels.interface import Pass, Stack
from .kv_cache import KVCache
from .transformer import Dimensions, Transformer

_PROMPT_CHUNK = 768  # tokens a call: bounds the scratch memory, and lets Ctrl-C through
_MIN_CHUNK = 64


@dataclass
class Tokens:
    """New tokens, as ids [batch, tokens] or embeddings [batch, tokens, width], after `past` cached ones."""

    values: np.ndarray
    past: int = 0
    positions: np.ndarray | None = None
    mask: np.ndarray | None = None

    def checked_positions(self, dimensions: Dimensions) -> np.ndarray:
        """Returns each token's position, as in `TransformerInputs`. Raises ValueError unless they fit the context."""
        limit = dimensions.context_limit
        batch, count = self.values.shape[:2]
        length = self.past + count
        shape = (*dimensions.position_axes, batch, count)
        require_room(limit, length)
        if self.mask is not None and self.mask.shape != (batch, length):
            raise ValueError(f"attention_mask must have shape {[batch, length]}, not {list(self.mask.shape)}")
        if self.positions is None:
            return np.broadcast_to(np.arange(self.past, length), shape)
        if self.positions.shape not in (shape, (1, count), (count,)):
            raise ValueError(f"position_ids must have shape {list(shape)}, not {list(self.positions.shape)}")
        if not 0 <= self.positions.min() <= self.positions.max() < limit:
            raise ValueError(f"position_ids must lie between 0 and the model's limit of {limit}")
        return np.broadcast_to(self.positions, shape)


def require_room(limit: int, length: int) -> None:
    """Raises ValueError if a context of this length is past the model's limit."""
    if length > limit:
        raise ValueError(f"a context of {length} tokens is past the model's limit of {limit}")


def run(
    transformer: Transformer, stack: Stack, tokens: Tokens, cache: KVCache, chunked: bool = True
) -> tuple[np.ndarray, KVCache]:
    """Runs tokens through the fused blocks, and returns the final hidden states and the longer cache.

    If the cache is `generating`, the hidden states are those of the last position alone.
    """
    limit = transformer.dimensions.context_limit
    positions = tokens.checked_positions(transformer.dimensions)
    batch, count = positions.shape[-2:]
    embedded = transformer.embed_tokens(tokens.values, positions)
    rotary = transformer.rotary(positions, tokens.past + count)
    mask = None if tokens.mask is None or tokens.mask.all() else tokens.mask
    cache = cache.reserve(count, limit)

    chunk = max(_MIN_CHUNK, _PROMPT_CHUNK // batch) if chunked else count
    outputs = []
    for start in range(0, count, chunk):
        end = min(count, start + chunk)
        job = Pass(np.ascontiguousarray(embedded[:, start:end]), cache.store, tokens.past + start)
        if rotary is not None:
            job.rotary = np.ascontiguousarray(rotary[:, start:end])
        if mask is not None:
            job.mask = np.ascontiguousarray(mask[:, : tokens.past + end])
        if cache.generating:
            job.only_token = end - start - 1
        outputs.append(stack.run(job))

    hidden = outputs[-1] if cache.generating else np.concatenate(outputs, 1)
    return transformer.final_norm(hidden), cache


def positions_without_padding(visible: np.ndarray) -> np.ndarray:
    """Returns each token's position. Padding takes none, so a padded sequence gives what it gives alone."""
    return np.maximum(visible.cumsum(-1) - 1, 0)
