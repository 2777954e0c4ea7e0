"""Reads from a document model what the tables of its decoder and its tower do not say."""

from collections.abc import Iterable

import numpy as np
import paddle
from paddle.nn import Layer
from paddlex.inference.models.common.transformers.transformers.model_outputs import (
    BaseModelOutputWithPastAndCrossAttentions,
)

from ....architectures.tables import Architecture, BoundTable
from ....nn.fused.transformer import Dimensions, Entrance, NotFusable, Transformer
from ....nn.surgery import sublayer
from ....nn.tensors import to_tensor
from .architectures import HEAD

MOST_PATCHES = 32768  # the rows of the tower's own table of positions
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "relu": "relu", "gelu_pytorch_tanh": "gelu_tanh"}
_TIME_ROW_COLUMN = (3,)
_ROW_COLUMN = (2,)
_TRIAL_POSITIONS = 1000
_TRIAL_GRID = (1, 2, 4)

Grid = tuple[int, int, int]  # the frames, rows and columns of an image's patches


def bind(model: Layer, bound: BoundTable) -> Transformer:
    """Raises NotFusable unless the model is what the table describes."""
    kind = DecoderTransformer if bound.table.causal else TowerTransformer
    try:
        transformer = kind(model, bound.base_path, bound.table)
        transformer.require_plain_layers()
    except (KeyError, IndexError):
        raise NotFusable(f"the model lacks layers that the {bound.table.name} table names") from None
    return transformer


def _activation(base: Layer) -> str:
    name = base.config.hidden_act
    if name not in _ACTIVATIONS:
        raise NotFusable(f"the fused block has no {name} activation")
    return _ACTIVATIONS[name]


def _cosines_then_sines(angles: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=-1))


class _DocumentTransformer(Transformer):
    host_packages = ("paddle", "paddlex")
    table_packages = host_packages
    idle_settings = ("layer_idx", "max_seq_len_cached", "enable_recompute", "layerwise_recompute", "_is_initialized")


class DecoderTransformer(_DocumentTransformer):
    """With `mrope_section`, each run of its rotary's frequencies turns by another axis of a token's position."""

    output_class = BaseModelOutputWithPastAndCrossAttentions

    def __init__(self, model: Layer, base_path: str, table: Architecture) -> None:
        base = sublayer(model, base_path)
        config = base.config
        attention = sublayer(base, table.blocks)[0].self_attn
        self._sections = (getattr(attention, "rope_scaling", None) or {}).get("mrope_section")
        dimensions = Dimensions(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads or config.num_attention_heads,
            head_dim=attention.head_dim,
            activation=_activation(base),
            context_limit=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            position_axes=_TIME_ROW_COLUMN if self._sections else (),
        )
        super().__init__(model, base_path, table, dimensions)

    def surroundings(self, owner: Layer | None = None) -> list[Layer]:
        """Those that the host calls for each new token. The tower and the projector run as ever, for the prompt."""
        parts = self.base_path.split(".")
        enclosing = [sublayer(self.model, ".".join(parts[:depth])) for depth in range(len(parts) + 1)]
        return [*enclosing, *filter(None, [self.model._sub_layers.get(HEAD)])]

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray:
        path = self.table.rotary or ""
        owner = self.base if path in self.base._sub_layers else self.blocks[0]
        frequencies = sublayer(owner, path).inv_freq.numpy()
        if self._sections:
            axis_of_frequency = np.repeat(np.arange(len(self._sections)), self._sections)
            by_frequency = np.moveaxis(positions, 0, -1)[..., axis_of_frequency]
        else:
            by_frequency = positions[..., None]
        return _cosines_then_sines(by_frequency.astype(np.float32) * frequencies)

    def _trial_positions(self) -> np.ndarray:
        """Far apart and unlike on each axis, so that slow frequencies show a mistake too. Qwen2 takes none such."""
        count = len(self.trial_ids())
        if not self._sections:
            return np.arange(count)[None]
        highest = min(_TRIAL_POSITIONS, self.dimensions.context_limit)
        return np.random.default_rng(0).integers(highest, size=(*_TIME_ROW_COLUMN, 1, count))

    def trial(self) -> Entrance:
        positions = self._trial_positions()
        return Entrance(self.embed_tokens(self.trial_ids()[None], positions), positions)

    def run_trial(self) -> None:
        ids = to_tensor(self.trial_ids()[None])
        self.base(input_ids=ids, position_ids=to_tensor(self._trial_positions()), attention_mask=paddle.ones_like(ids))


class TowerTransformer(_DocumentTransformer):
    """Half of its rotary's angles turn by a patch's row, and the others by its column."""

    def __init__(self, model: Layer, base_path: str, table: Architecture) -> None:
        base = sublayer(model, base_path)
        heads = base.config.num_attention_heads
        dimensions = Dimensions(
            heads=heads,
            kv_heads=heads,
            head_dim=base.config.hidden_size // heads,
            activation=_activation(base),
            context_limit=MOST_PATCHES,
            vocabulary=0,
            position_axes=_ROW_COLUMN,
        )
        super().__init__(model, base_path, table, dimensions)

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray:
        frequencies = sublayer(self.base, self.table.rotary or "").inv_freq.numpy()
        by_row, by_column = positions.astype(np.float32)[..., None] * frequencies
        return _cosines_then_sines(np.concatenate([by_row, by_column], axis=-1))

    def trial(self) -> Entrance:
        shape = (1, np.prod(_TRIAL_GRID), self.base.config.hidden_size)
        return Entrance(np.random.default_rng(0).standard_normal(shape, np.float32), patch_positions([_TRIAL_GRID]))

    def run_trial(self) -> None:
        self.stack_owner(to_tensor(self.trial().hidden), image_grid_thw=[_TRIAL_GRID], use_rope=True)


def patch_positions(grids: Iterable[Grid]) -> np.ndarray:
    """The row and the column of each patch of these images, which follow one another, as [2, 1, patches]."""
    by_image = [np.indices(tuple(map(int, grid))).reshape(3, 1, -1)[1:] for grid in grids]
    return np.concatenate(by_image, axis=-1)
