"""Describes a PaddleNLP model to the fused path, which runs all its transformer blocks in one native call.

The family's architecture table (`table`) names the layers of a block. All else is read from the model and its config.
The `base` is the model without its task head, and the `blocks_parent` is the layer whose `forward` runs the blocks.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from numpy.lib.stride_tricks import sliding_window_view
from paddle.nn import Layer
from paddlenlp.transformers import PretrainedConfig
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from ...architectures.tables import Architecture
from ...datasets.samples import TokenSample
from ...importers.hugging_face.attention import WindowedMistralAttention, WindowedQwen2Attention
from ...importers.hugging_face.qwen3_ernie import Qwen3ErnieAttention
from ...kernels.operands import Block, HeadNorms, Matrix
from ...nn.fused.generation import PrefixCache
from ...nn.fused.transformer import Dimensions, NotFusable, TextTransformer, fused_activation
from ...nn.layers import compute_logits, look_up
from ...nn.surgery import join_path, replacing_forward, sublayer
from ...nn.tensors import CachedValue, to_array, to_tensor, view
from ...nn.vocabulary_head import is_output_head
from .encoder import EncoderCall
from .runner import call_on_tokens, has_decoder, is_multiple_choice, must_run_without_mask

_MIN_ROTARY_LENGTH = 256
# PaddleX's transformer models patch `paddle.nn.TransformerEncoder` with a copy of PaddleNLP's code, for every model.
HOST_PACKAGES = ("paddle", "paddlenlp", "paddlex")


def _read_dimensions(config: PretrainedConfig, table: Architecture, block: Layer) -> Dimensions:
    activation = table.activation or getattr(config, "hidden_act", None) or getattr(config, "activation_function", None)
    heads = getattr(config, "num_attention_heads", None) or sublayer(block, table.attention).num_heads
    # The families without a rotary layer ignore this setting.
    kv_heads = getattr(config, "num_key_value_heads", None) if table.rotary else None
    return Dimensions(
        heads=heads,
        kv_heads=kv_heads or heads,
        head_dim=getattr(sublayer(block, table.attention), "head_dim", None) or config.hidden_size // heads,
        activation=fused_activation(activation),
        context_limit=_read_context_limit(config, table, block),
        vocabulary=config.vocab_size,
    )


def _read_context_limit(config: PretrainedConfig, table: Architecture, block: Layer) -> int:
    """Returns the most tokens that the model takes."""
    if table.rotary and table.causal:
        rotary = sublayer(block, table.rotary)
        return int(rotary.max_position_embeddings * (rotary.scaling_factor if _has_dynamic_scaling(rotary) else 1))
    first_position = config.pad_token_id + 1 if table.positions_follow_padding else 0
    if table.position_embedding:  # a decoder's position embedding has extra rows for its offset
        return config.max_position_embeddings
    return config.max_position_embeddings - first_position - table.position_offset


def _has_dynamic_scaling(rotary: Layer) -> bool:
    return "Dynamic" in type(rotary).__name__


def _compute_rotary_table(rotary: Layer, length: int) -> np.ndarray:
    """Returns the RoPE table [length, head_dim]: cosines, then sines. PaddleNLP's layer gives each value twice."""
    halves = []
    for part in rotary(paddle.zeros([1], "float32"), seq_len=length):
        values = to_array(part, "the rotary table").reshape(length, -1)
        halves.append(values[:, : values.shape[1] // 2])
    return np.hstack(halves)


def _find_family_package(config: PretrainedConfig) -> str:
    """Returns the package of the class that first gave the config its `model_type`, which a subclass only repeats."""
    family = type(config).model_type
    *_, origin = (base for base in type(config).__mro__ if vars(base).get("model_type") == family)
    return origin.__module__.partition(".")[0]


class _ReachedBlocks(BaseException):
    """The signal that aborts PaddleNLP's forward pass where its blocks begin."""


class PaddleNLPTransformer(TextTransformer):
    """A PaddleNLP encoder or decoder as the fused path sees it. Raises NotFusable for a variant that it cannot run."""

    output_class = BaseModelOutputWithPastAndCrossAttentions
    host_packages = HOST_PACKAGES
    # These attributes are ignored when blocks are compared with one another.
    idle_settings = (
        "layer_idx",
        "ipp",
        "need_weights",
        "max_seq_len_cached",
        "enable_recompute",
        "_is_initialized",
        "_use_cache",
        "window",  # the kernels take a sliding window for each block
    )

    def __init__(self, model: Layer, base_path: str, table: Architecture) -> None:
        for option, value in table.unless:
            if getattr(model.config, option, None) == value:
                raise NotFusable(f"the config sets {option}={value}")
        if "decoder" in model._sub_layers and has_decoder(model.base_model) and model is not model.base_model:
            raise NotFusable(f"a {type(model).__name__} runs only its decoder")
        first_block = sublayer(model.base_model, table.blocks)[0]
        super().__init__(model, base_path, table, _read_dimensions(model.config, table, first_block))
        self.table_packages = (*HOST_PACKAGES, _find_family_package(model.config))
        self._cached_rotary = CachedValue()
        self.prefix_cache = PrefixCache()
        if table.causal and table.rotary:
            self.rotary_follows_length = _has_dynamic_scaling(sublayer(self.blocks[0], table.rotary))

    @property
    def can_stream(self) -> bool:
        """Returns whether calibration can run the blocks one at a time on our kernels.

        It cannot for an encoder-decoder, a multiple-choice model, or a model that builds its own mask.
        """
        has_other_inputs = has_decoder(self.base) or is_multiple_choice(self.model) or must_run_without_mask(self.model)
        return super().can_stream and not has_other_inputs

    def embedding_paths(self) -> list[str]:
        """Returns the paths of the layers that make the first block's input.

        For an encoder model, it returns every child of the base model except the `blocks_parent`.
        """
        if self.table.causal:
            return super().embedding_paths()
        others = [name for name, child in self.base.named_children() if child is not self.blocks_parent]
        return [join_path(self.base_path, name) for name in others]

    def block(self, index: int, matrix: Callable[[str], Matrix], array: Callable[[str], np.ndarray | None]) -> Block:
        """Returns one block's kernel operands, with any sliding window, interleaved RoPE and query and key norms."""
        block = super().block(index, matrix, array)
        attention = sublayer(self.blocks[index], self.table.attention)
        if isinstance(attention, WindowedMistralAttention | WindowedQwen2Attention | Qwen3ErnieAttention):
            block = replace(block, window=attention.window)
        if isinstance(attention, Qwen3ErnieAttention):
            block = replace(block, interleaved_rope=attention.interleaved_rope)
            if "q_norm" in attention._sub_layers:
                names = (f"{self.table.attention}.{name}" for name in ("q_norm", "k_norm"))
                block = replace(block, head_norms=HeadNorms(*(self.block_norm(index, name, array) for name in names)))
        return block

    def final_states(self, output: Any) -> np.ndarray:
        """Returns the last block's hidden states from the output of `blocks_parent`. MPNet lists every block's."""
        return output[0][-1].numpy() if self.table.position_bias else super().final_states(output)

    def packed_rotary(self, length: int) -> np.ndarray | None:
        """Returns an encoder's RoPE table (cosines, then sines) for positions below `length`, or None without RoPE.

        It serves a packed batch, in which the sequences are concatenated without padding.
        """
        if not self.table.rotary:
            return None
        layer = sublayer(self.blocks[0], self.table.rotary)
        if length > len(layer.cos):
            raise ValueError(f"{length} tokens are past the model's limit of {len(layer.cos)}")
        return np.hstack([view(layer.cos)[:length], view(layer.sin)[:length]])

    def distance_bias(self, length: int) -> np.ndarray | None:
        """Returns MPNet's relative position bias, [heads, length, length], or None for a model without one."""
        if not self.table.position_bias:
            return None
        buckets = self.blocks_parent.relative_position_bucket(paddle.arange(1 - length, length)).numpy()
        by_distance = np.ascontiguousarray(look_up(sublayer(self.base, self.table.position_bias), buckets).T)
        return sliding_window_view(by_distance, length, axis=1)[:, ::-1]  # each query's window starts one earlier

    def rotary(self, positions: np.ndarray, length: int) -> np.ndarray | None:
        """Returns RoPE's cosines and sines at `positions` in a context of `length` tokens, or None without RoPE."""
        if not self.table.rotary:
            return None
        layer = sublayer(self.blocks[0], self.table.rotary)
        needed = max(length, int(positions.max()) + 1)
        limit = self.dimensions.context_limit
        if _has_dynamic_scaling(layer):
            limit = layer.max_position_embeddings
            if needed > limit:  # past the trained length, each token changes the whole RoPE table
                return _compute_rotary_table(layer, needed)[positions]

        cached = self._cached_rotary
        table = cached.value  # read once, since another thread may put a shorter RoPE table there
        if table is None or cached.key is not layer or len(table) < needed:
            next_power_of_two = 1 << (needed - 1).bit_length()
            table = _compute_rotary_table(layer, min(max(_MIN_ROTARY_LENGTH, next_power_of_two), limit))
            cached.value = table
            cached.key = layer
        return table[positions]

    def embed(self, samples: Sequence[TokenSample]) -> np.ndarray:
        """Returns the first block's input. For an encoder, it is captured from PaddleNLP's own forward pass."""
        if self.table.causal:
            ids = np.stack([sample.ids for sample in samples])
            return self.embed_tokens(ids, np.broadcast_to(np.arange(ids.shape[1]), ids.shape))
        captured = []

        def stop(*args: Any, **kwargs: Any) -> None:
            captured.append(EncoderCall(self.blocks_parent, *args, **kwargs).hidden.numpy())
            raise _ReachedBlocks

        with replacing_forward({self.blocks_parent: stop}), contextlib.suppress(_ReachedBlocks):
            call_on_tokens(self.base, samples, with_mask=True)
        return captured[0]

    def run_base(self, sample: TokenSample) -> None:
        """Calls the base model on a sample, so that the fused path can be checked against PaddleNLP's blocks."""
        call_on_tokens(self.base, [sample], with_mask=True)

    def output_from_hidden(self, sample: TokenSample, hidden: np.ndarray) -> object:
        """Returns the model's output for a sample, given the `hidden` states after its last block.

        It applies the final norm and the head. Any head but a plain LM head runs in the model's own `forward`, with the
        blocks skipped.
        """
        hidden = self.final_norm(hidden)
        head = self.model._sub_layers.get("lm_head")
        if self.table.causal and head is not None and is_output_head(head):
            return compute_logits(head, hidden[0])[None]

        output = to_tensor(hidden)

        def skip_blocks(*args: Any, **kwargs: Any) -> object:
            if not self.table.causal:
                return EncoderCall(self.blocks_parent, *args, **kwargs).make_result(output)
            return output if self.table.bare_output else (output,)

        with replacing_forward({self.blocks_parent: skip_blocks}):
            return call_on_tokens(self.model, [sample], with_mask=True)
