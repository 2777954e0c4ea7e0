"""Reads from a document model what the tables of its decoder and its vision encoder do not say."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlex.inference.models.common.transformers.transformers.model_outputs import (
    BaseModelOutput,
    BaseModelOutputWithPastAndCrossAttentions,
)

from ....architectures.paddlex import HEAD
from ....architectures.tables import Architecture
from ....kernels.interface import Pass
from ....nn.fused.calls import Arguments, by_name, fill_from_config, has_users_forward, route_of
from ....nn.fused.fusion import Fusion, fusion_of
from ....nn.fused.multimodal import VisionEncoder
from ....nn.fused.transformer import Dimensions, Transformer, TransformerInputs, fused_activation
from ....nn.surgery import sublayer
from ....nn.tensors import to_array, to_tensor

MOST_PATCHES = 32768  # the rows of the vision encoder's own table of positions
_TIME_ROW_COLUMN = (3,)
_ROW_COLUMN = (2,)
_TRIAL_POSITIONS = 1000
_TRIAL_GRID = (1, 2, 4)

PatchGrid = tuple[int, int, int]  # the frames, rows and columns of an image's patches

# The host itself ignores the last two.
_SUPPORTED = {"inputs_embeds", "image_grid_thw", "use_rope", "cu_seqlens", "vision_or_text"}
_FROM_CONFIG = ("output_attentions", "output_hidden_states")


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
            activation=fused_activation(base.config.hidden_act),
            context_limit=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            position_axes=_TIME_ROW_COLUMN if self._sections else (),
        )
        super().__init__(model, base_path, table, dimensions)

    def surroundings(self, owner: Layer | None = None) -> list[Layer]:
        """Returns the layers that the host calls for each new token. The others make the prompt, and run as ever."""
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

    def trial(self) -> TransformerInputs:
        positions = self._trial_positions()
        return TransformerInputs(self.embed_tokens(self.trial_ids()[None], positions), positions)

    def run_trial(self) -> None:
        ids = to_tensor(self.trial_ids()[None])
        self.base(input_ids=ids, position_ids=to_tensor(self._trial_positions()), attention_mask=paddle.ones_like(ids))


class SiglipEncoder(_DocumentTransformer, VisionEncoder):
    """Half of its rotary's angles turn by a patch's row, and the others by its column."""

    def __init__(self, model: Layer, base_path: str, table: Architecture) -> None:
        base = sublayer(model, base_path)
        heads = base.config.num_attention_heads
        dimensions = Dimensions(
            heads=heads,
            kv_heads=heads,
            head_dim=base.config.hidden_size // heads,
            activation=fused_activation(base.config.hidden_act),
            context_limit=MOST_PATCHES,
            vocabulary=0,
            position_axes=_ROW_COLUMN,
        )
        super().__init__(model, base_path, table, dimensions)

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray:
        frequencies = sublayer(self.base, self.table.rotary or "").inv_freq.numpy()
        by_row, by_column = positions.astype(np.float32)[..., None] * frequencies
        return _cosines_then_sines(np.concatenate([by_row, by_column], axis=-1))

    def read_call(self, args: tuple, kwargs: Arguments) -> TransformerInputs:
        call = by_name(self.stack_owner, args, kwargs)
        require_few_patches(call["inputs_embeds"].shape[1])
        return TransformerInputs(call["inputs_embeds"].numpy(), _positions(self.stack_owner, call))

    def wrap_output(self, hidden: np.ndarray) -> BaseModelOutput:
        return BaseModelOutput(last_hidden_state=to_tensor(hidden))

    def trial(self) -> TransformerInputs:
        shape = (1, np.prod(_TRIAL_GRID), self.base.config.hidden_size)
        return TransformerInputs(
            np.random.default_rng(0).standard_normal(shape, np.float32), patch_positions([_TRIAL_GRID])
        )

    def run_trial(self) -> None:
        self.stack_owner(to_tensor(self.trial().hidden), image_grid_thw=[_TRIAL_GRID], use_rope=True)


def patch_positions(grids: Iterable[PatchGrid]) -> np.ndarray:
    """The row and the column of each patch of these images, which follow one another, as [2, 1, patches]."""
    by_image = [np.indices(tuple(map(int, grid))).reshape(3, 1, -1)[1:] for grid in grids]
    return np.concatenate(by_image, axis=-1)


def vision_encoder_forward(encoder: Layer, *args: Any, **kwargs: Any) -> object:
    fusion = fusion_of(encoder)
    if has_users_forward(fusion, encoder):
        return type(encoder).forward(encoder, *args, **kwargs)
    call = _completed(encoder, by_name(encoder, args, kwargs))
    require_few_patches(call["inputs_embeds"].shape[1])
    route = route_of(fusion, call, _SUPPORTED, call["inputs_embeds"])
    fusion.note_path(route.obstacle)
    if route.stack is None:
        return type(encoder).forward(encoder, *args, **kwargs)

    hidden = to_array(call["inputs_embeds"], "the vision encoder's input", integers=False)
    batch, patches = hidden.shape[:2]
    cache = route.stack.new_cache(fusion.cache_formats, batch, patches, transient=True)
    output = route.stack.run(Pass(hidden, cache, rotary=_rotary(fusion, encoder, call)))
    return BaseModelOutput(last_hidden_state=to_tensor(output))


def require_few_patches(count: int) -> None:
    if count > MOST_PATCHES:
        raise ValueError(f"an image of {count} patches is past the model's limit of {MOST_PATCHES}; lower max_pixels")


def _completed(encoder: Layer, call: Arguments) -> Arguments:
    """With the config's defaults, and None for no window."""
    fill_from_config(encoder, call, _FROM_CONFIG)
    if call["window_size"] <= 0:
        call["window_size"] = None
    return call


def _positions(encoder: Layer, call: Arguments) -> np.ndarray:
    positions = patch_positions(encoder.flatten_list(call["image_grid_thw"]))
    patches = call["inputs_embeds"].shape[1]
    if positions.shape[-1] != patches:
        raise ValueError(f"image_grid_thw describes {positions.shape[-1]} patches, but there are {patches}")
    return positions


def _rotary(fusion: Fusion, encoder: Layer, call: Arguments) -> np.ndarray | None:
    if call["use_rope"] is not True:
        return None
    batch, patches = call["inputs_embeds"].shape[:2]
    return fusion.transformer.rotary(_positions(encoder, call).repeat(batch, axis=1), patches)
