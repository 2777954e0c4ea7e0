"""Describes the decoder and the vision encoder of PaddleX's document models, for quantization and the fused path.

A *document model* is a vision-language model such as PaddleOCR-VL. The *fused path* runs all transformer blocks in one
native call, in place of the `forward` of their `blocks_parent`. It is first checked against PaddleX's code on a small
*trial* input. A `table` is an architecture table, which names the layers of a block.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.static import InputSpec
from paddlex.inference.models.common.transformers.transformers import model_outputs

from ....architectures.paddlex import DECODERS, HEAD, VISION_ENCODERS
from ....architectures.tables import Architecture, BoundTable
from ....errors import QuantizationError
from ....kernels.interface import Pass
from ....nn.fused.calls import Arguments, bind_arguments, fill_from_config, has_users_forward, route_call
from ....nn.fused.decoder import install_decoder
from ....nn.fused.fusion import Fusion, get_fusion
from ....nn.fused.multimodal import VisionEncoder, document_decoder_forward
from ....nn.fused.transformer import (
    Dimensions,
    NotFusable,
    Transformer,
    TransformerInputs,
    bind_transformer,
    fused_activation,
)
from ....nn.surgery import is_within, sublayer
from ....nn.tensors import to_array, to_tensor
from ....workflows.documents.crops import PromptRunner
from ....workflows.dynamic.adapter import Adapter
from ....workflows.dynamic.runner import Runner
from ...fused_generate import greedy_search, sample
from ..catalog import list_document_classes
from .checkpoint import mark_config

_MAX_PATCHES = 32768  # the rows of the vision encoder's own position embedding
_TIME_ROW_COLUMN = (3,)  # the axes of a token's position under M-RoPE
_ROW_COLUMN = (2,)  # the axes of a patch's position
_MAX_TRIAL_POSITION = 1000
_TRIAL_GRID = (1, 2, 4)
# The arguments of the vision encoder that the fused path serves. PaddleX itself ignores the last two.
_SUPPORTED_ARGUMENTS = {"inputs_embeds", "image_grid_thw", "use_rope", "cu_seqlens", "vision_or_text"}


class DocumentAdapter(Adapter):
    """What our workflows need to know about a document model, or about its decoder or its vision encoder alone.

    Its `base_path` points at the decoder, so that all other layers keep 8 bits under a 4-bit scheme.
    """

    host_name = "PaddleX"
    keeps_convolutions = True
    needs_plain_weights_name = True

    def __init__(self, model: Layer) -> None:
        super().__init__(model)
        self.decoder_table = _find_table(model, DECODERS)
        self.vision_table = _find_table(model, VISION_ENCODERS)
        self._is_whole_model = HEAD in model._sub_layers
        if self.decoder_table:
            self.base_path = self.decoder_table.base_path

    def layers_read_directly(self) -> Collection[Layer]:
        """Returns the vision encoder's position embedding, whose weight it interpolates without calling the layer."""
        if self.vision_table is None:
            return ()
        return [sublayer(self.model, self.vision_table.base_path).embeddings.position_embedding]

    def amplifies_errors(self, name: str) -> bool:
        """Returns whether a linear layer needs grouped scales at 8 bits, as every layer before the decoder does.

        A vision encoder has outliers in every block. Grouped scales cut SigLIP's weight error to under a third.
        """
        is_in_decoder = self.decoder_table is not None and is_within(name, self.decoder_table.base_path)
        return not is_in_decoder and name != HEAD

    def runner(self, companions: Mapping[str, Path] | None = None) -> Runner:
        """Returns the object that calls the model on samples, for calibration and evaluation."""
        return PromptRunner(self.model) if self._is_whole_model else super().runner()

    def tables(self) -> list[BoundTable]:
        return [*filter(None, (self.vision_table, self.decoder_table)), *super().tables()]

    def transformer(self) -> Transformer:
        """Returns the decoder as the fused path sees it. Raises NotFusable if there is none that it can run."""
        if self.decoder_table is None:
            raise NotFusable(f"a {self.family} has no decoder")
        return bind_transformer(DocumentDecoder, self.model, self.decoder_table)

    def vision_encoder(self) -> Transformer | None:
        """Returns the vision encoder as the fused path sees it, or None if no architecture table describes it."""
        return bind_transformer(SiglipEncoder, self.model, self.vision_table) if self.vision_table else None

    def install(self, fusion: Fusion) -> None:
        """Overrides the methods of the decoder or of the vision encoder, so that they take the fused path."""
        if fusion.transformer.table.causal:
            install_decoder(fusion, document_decoder_forward, [greedy_search, sample])
        else:
            fusion.override(fusion.transformer.blocks_parent, "forward", vision_encoder_forward)

    def describe_fused_path(self) -> str:
        if self.vision_table:
            return "the vision encoder's blocks run in one native call, and so do the decoder's"
        return "the decoder's blocks run in one native call, and the vision encoder's layer by layer"

    def settings(self) -> str:
        """Returns, as text, all that decides what the model computes besides its tensors."""
        return repr(self.model.config.to_dict())

    def input_specs(self) -> list[InputSpec] | None:
        """Refuses to export a whole document model as a graph. The inputs of a part of one are unknown."""
        if self._is_whole_model:
            raise QuantizationError("A document model does not export as a graph. Give its folder to PaddleX.")
        return None

    def write_config(self, folder: Path) -> dict[str, Any]:
        """Marks the folder's config as quantized. Returns the settings that must not change afterwards."""
        return mark_config(folder)


def _find_table(model: Layer, tables: Mapping[str, Architecture]) -> BoundTable | None:
    """Returns the architecture table of the model's first layer whose class has one, bound to that layer's path."""
    for path, layer in model.named_sublayers(include_self=True):
        for class_name in tables.keys() & list_document_classes(type(layer)):
            table = tables[class_name]
            heads = layer.config.num_attention_heads
            if class_name == "Ernie4_5Model" and layer.config.num_key_value_heads in (None, heads):
                table = replace(table, packed_by_head=True)  # its attention has another branch for this case
            return BoundTable(table, path, heads)
    return None


def _build_rotary_table(angles: np.ndarray) -> np.ndarray:
    """Returns the cosines and then the sines of RoPE's angles, as the kernels take them."""
    return np.ascontiguousarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=-1))


class _PaddleXTransformer(Transformer):
    """What the decoder and the vision encoder share. `idle_settings` are ignored when blocks are compared."""

    host_packages = ("paddle", "paddlex")
    table_packages = host_packages
    idle_settings = ("layer_idx", "max_seq_len_cached", "enable_recompute", "layerwise_recompute", "_is_initialized")


class DocumentDecoder(_PaddleXTransformer):
    """A document model's decoder, as the fused path sees it.

    Under multimodal RoPE (M-RoPE), a position has a time, a row and a column. The frequencies are split into sections,
    and each section takes its angles from one of these axes.
    """

    output_class = model_outputs.BaseModelOutputWithPastAndCrossAttentions

    def __init__(self, model: Layer, base_path: str, table: Architecture) -> None:
        base = sublayer(model, base_path)
        config = base.config
        attention = sublayer(base, table.blocks)[0].self_attn
        self._sections = (getattr(attention, "rope_scaling", None) or {}).get("mrope_section")
        dimensions = Dimensions(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads or config.num_attention_heads,
            head_dim=attention.head_dim,
            activation=fused_activation(config.hidden_act),
            context_limit=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            position_axes=_TIME_ROW_COLUMN if self._sections else (),
        )
        super().__init__(model, base_path, table, dimensions)

    def surroundings(self, owner: Layer | None = None) -> list[Layer]:
        """Returns the layers around the blocks that PaddleX calls for each new token, and that the fused loop skips.

        The model's other layers only embed the prompt, and always run through PaddleX's code.
        """
        parts = self.base_path.split(".")
        enclosing = [sublayer(self.model, ".".join(parts[:depth])) for depth in range(len(parts) + 1)]
        return [*enclosing, *filter(None, [self.model._sub_layers.get(HEAD)])]

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray:
        """Returns RoPE's cosines and then its sines at `positions`."""
        path = self.table.rotary or ""
        owner = self.base if path in self.base._sub_layers else self.blocks[0]
        frequencies = sublayer(owner, path).inv_freq.numpy()
        if self._sections:
            axis_of_frequency = np.repeat(np.arange(len(self._sections)), self._sections)
            by_frequency = np.moveaxis(positions, 0, -1)[..., axis_of_frequency]
        else:
            by_frequency = positions[..., None]
        return _build_rotary_table(by_frequency.astype(np.float32) * frequencies)

    def _draw_trial_positions(self) -> np.ndarray:
        """Returns positions for the check against PaddleX.

        Under M-RoPE they are far apart and differ by axis, so that a mistake in slow frequencies shows too. Qwen2 takes
        only consecutive positions.
        """
        count = len(self.trial_ids())
        if not self._sections:
            return np.arange(count)[None]
        highest = min(_MAX_TRIAL_POSITION, self.dimensions.context_limit)
        return np.random.default_rng(0).integers(highest, size=(*_TIME_ROW_COLUMN, 1, count))

    def trial(self) -> TransformerInputs:
        """Returns the fixed inputs on which the fused path is compared with PaddleX's blocks."""
        positions = self._draw_trial_positions()
        return TransformerInputs(self.embed_tokens(self.trial_ids()[None], positions), positions)

    def run_trial(self) -> None:
        """Runs the inputs of `trial` through PaddleX's own decoder."""
        ids = to_tensor(self.trial_ids()[None])
        positions = to_tensor(self._draw_trial_positions())
        self.base(input_ids=ids, position_ids=positions, attention_mask=paddle.ones_like(ids))


class SiglipEncoder(_PaddleXTransformer, VisionEncoder):
    """PaddleOCR-VL's vision encoder. Half of its RoPE angles follow a patch's row, and the other half its column."""

    def __init__(self, model: Layer, base_path: str, table: Architecture) -> None:
        config = sublayer(model, base_path).config
        dimensions = Dimensions(
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
            activation=fused_activation(config.hidden_act),
            context_limit=_MAX_PATCHES,
            vocabulary=0,
            position_axes=_ROW_COLUMN,
        )
        super().__init__(model, base_path, table, dimensions)

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray:
        frequencies = sublayer(self.base, self.table.rotary or "").inv_freq.numpy()
        by_row, by_column = positions.astype(np.float32)[..., None] * frequencies
        return _build_rotary_table(np.concatenate([by_row, by_column], axis=-1))

    def read_call(self, args: tuple, kwargs: Arguments) -> TransformerInputs:
        """Returns the patch embeddings and their positions, from the arguments of a call of the encoder."""
        call = _bind_vision_call(self.blocks_parent, args, kwargs)
        return TransformerInputs(call["inputs_embeds"].numpy(), _read_patch_positions(self.blocks_parent, call))

    def wrap_output(self, hidden: np.ndarray) -> model_outputs.BaseModelOutput:
        """Returns the last block's output in the form that PaddleX's encoder returns."""
        return model_outputs.BaseModelOutput(last_hidden_state=to_tensor(hidden))

    def trial(self) -> TransformerInputs:
        """Returns the fixed inputs on which the fused path is compared with PaddleX's blocks."""
        shape = (1, np.prod(_TRIAL_GRID), self.base.config.hidden_size)
        hidden = np.random.default_rng(0).standard_normal(shape, np.float32)
        return TransformerInputs(hidden, _list_patch_positions([_TRIAL_GRID]))

    def run_trial(self) -> None:
        """Runs the inputs of `trial` through PaddleX's own encoder."""
        self.blocks_parent(to_tensor(self.trial().hidden), image_grid_thw=[_TRIAL_GRID], use_rope=True)


def vision_encoder_forward(encoder: Layer, *args: Any, **kwargs: Any) -> object:
    """Runs the vision encoder's blocks on the fused path, or through PaddleX's `forward` if the call needs that."""
    fusion = get_fusion(encoder)
    if has_users_forward(fusion, encoder):
        return type(encoder).forward(encoder, *args, **kwargs)
    call = _bind_vision_call(encoder, args, kwargs)
    fill_from_config(encoder, call, ("output_attentions", "output_hidden_states"))
    if call["window_size"] <= 0:  # this means no window, and so asks for nothing
        call["window_size"] = None
    route = route_call(fusion, call, _SUPPORTED_ARGUMENTS, call["inputs_embeds"])
    fusion.note_path(route.fallback_reason)
    if route.stack is None:
        return type(encoder).forward(encoder, *args, **kwargs)

    hidden = to_array(call["inputs_embeds"], "the vision encoder's input", integers=False)
    batch, patches = hidden.shape[:2]
    cache = route.stack.new_cache(fusion.cache_formats, batch, patches, transient=True)
    rotary = None
    if call["use_rope"] is True:
        rotary = fusion.transformer.rotary(_read_patch_positions(encoder, call).repeat(batch, axis=1), patches)
    output = route.stack.run(Pass(hidden, cache, rotary=rotary))
    return model_outputs.BaseModelOutput(last_hidden_state=to_tensor(output))


def _bind_vision_call(encoder: Layer, args: tuple, kwargs: Arguments) -> Arguments:
    """Returns the arguments of the vision encoder by name, and refuses an image with too many patches."""
    call = bind_arguments(encoder, args, kwargs)
    count = call["inputs_embeds"].shape[1]
    if count > _MAX_PATCHES:
        raise ValueError(f"an image of {count} patches is past the model's limit of {_MAX_PATCHES}; lower max_pixels")
    return call


def _read_patch_positions(encoder: Layer, call: Arguments) -> np.ndarray:
    positions = _list_patch_positions(encoder.flatten_list(call["image_grid_thw"]))
    patches = call["inputs_embeds"].shape[1]
    if positions.shape[-1] != patches:
        raise ValueError(f"image_grid_thw describes {positions.shape[-1]} patches, but there are {patches}")
    return positions


def _list_patch_positions(grids: Iterable[tuple[int, int, int]]) -> np.ndarray:
    """Returns each patch's row and column, as [2, 1, patches], given each image's (frames, rows, columns)."""
    by_image = [np.indices(tuple(map(int, grid))).reshape(3, 1, -1)[1:] for grid in grids]
    return np.concatenate(by_image, axis=-1)
