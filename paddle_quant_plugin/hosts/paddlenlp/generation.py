"""The parts of the host's `generate` that a quantized decoder replaces."""

from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.generation.stopping_criteria import validate_stopping_criteria

from ...nn.fused import decoder
from ...nn.fused.decoder import Tokens
from ...nn.fused.kv_cache import HostCache, KVCache
from ...nn.layers import QuantizedLinear
from ...nn.state import fusion_of
from ...nn.tensors import beside, to_array, to_tensor
from ..calls import Arguments, TokenIds, flat_ids, route_of
from .bare_heads import HEAD
from .heads import is_output_head
from .transformer import head_logits

_SUPPORTED = {"attention_mask", "position_ids", "token_type_ids", "use_cache"}


def marks_padding(pad_token_id: int | None, eos_token_id: TokenIds) -> bool:
    """A token that also ends a text cannot be told from padding."""
    return pad_token_id is not None and pad_token_id not in flat_ids(eos_token_id)


def prepare_attention_mask_for_generation(
    model: Layer, input_ids: paddle.Tensor, pad_token_id: int | None, eos_token_id: TokenIds
) -> paddle.Tensor:
    """The host builds a four-axis mask here, which its own decoders then fail on."""
    ids = to_array(input_ids, "input_ids", integers=True)
    visible = ids != pad_token_id if marks_padding(pad_token_id, eos_token_id) else np.ones(ids.shape)
    return beside(visible.astype(np.int64), input_ids)


def _positions(input_ids: paddle.Tensor, options: Arguments) -> np.ndarray:
    """Padding takes no position, so a padded sequence gives what it gives alone."""
    if options.get("position_ids") is not None:
        return to_array(options["position_ids"], "position_ids", integers=True)
    mask = options.get("attention_mask")
    visible = np.ones(input_ids.shape, bool)
    if mask is not None and mask.ndim == 2:
        visible = to_array(mask, "attention_mask") != 0
    return np.maximum(visible.cumsum(-1) - 1, 0)


def prepare_inputs_for_generation(
    model: Layer,
    input_ids: paddle.Tensor,
    use_cache: bool = False,
    past_key_values: HostCache | None = None,
    **options: Any,
) -> Arguments:
    positions = _positions(input_ids, options)
    if past_key_values:
        inputs = {"input_ids": input_ids[:, -1:]}
        positions = positions[..., -1:]
    elif options.get("inputs_embeds") is not None:
        inputs = {"inputs_embeds": options["inputs_embeds"]}
    else:
        inputs = {"input_ids": input_ids}
    fusion = fusion_of(model)
    if use_cache and not past_key_values and fusion.may_skip_surroundings() and fusion.route().stack:
        past_key_values = KVCache.empty(fusion, input_ids.shape[0], 0, generating=True)
    return inputs | {
        "position_ids": beside(positions, input_ids),
        "attention_mask": options.get("attention_mask"),
        "use_cache": use_cache,
        "past_key_values": past_key_values,
    }


def reorder_cache(model: Layer, cache: HostCache, beam_idx: paddle.Tensor) -> HostCache:
    if isinstance(cache, KVCache):
        return cache.select(to_array(beam_idx, "beam indices", integers=True).ravel())
    return type(model).reorder_cache(model, cache, beam_idx)


def _head_of(model: Layer) -> Layer:
    return model.lm_head._sub_layers.get(HEAD, model.lm_head)


def _is_plain_search(model: Layer, input_ids: paddle.Tensor, mask: paddle.Tensor | None) -> bool:
    head = _head_of(model)
    return (
        mask is not None
        and mask.ndim == input_ids.ndim == 2
        and bool(input_ids.size)
        and (isinstance(head, QuantizedLinear) or is_output_head(head))
        and fusion_of(model).may_skip_surroundings()
    )


class _Sequences:
    """A batch as it grows. A sequence that has ended is padded, and its score is the mean of its chosen logits."""

    def __init__(self, prompts: np.ndarray, pad_id: int | None, end_ids: list[int]) -> None:
        self.ids = prompts
        self.prompt_length = prompts.shape[1]
        self.scores = np.zeros((len(prompts), 1), np.float32)
        self.running = np.ones((len(prompts), 1), bool)
        self._pad_id = pad_id
        self._end_ids = end_ids

    def extend(self, logits: np.ndarray) -> np.ndarray:
        """Returns the new tokens, [batch, 1]."""
        chosen = logits.argmax(-1)[:, None]
        count = self.ids.shape[1] - self.prompt_length
        scores = (self.scores * count + np.take_along_axis(logits, chosen, 1)) / (count + 1)
        self.scores = np.where(self.running, scores, self.scores)
        if self._end_ids:
            chosen = np.where(self.running, chosen, self._pad_id)  # type: ignore[arg-type]
            self.running &= (chosen != self._end_ids).all(1, keepdims=True)
        self.ids = np.hstack([self.ids, chosen])
        return chosen


def greedy_search(
    model: Layer,
    input_ids: paddle.Tensor,
    logits_processors: Any,
    max_length: int,
    pad_token_id: int | None,
    eos_token_id: TokenIds,
    stopping_criteria: Any = None,
    streamer: Any = None,
    trunc_input: bool = True,
    **options: Any,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The host's greedy search on arrays. Its thirty small operators a token would cost a fifth of the speed."""
    fusion = fusion_of(model)
    stack = route_of(fusion, options, _SUPPORTED).stack
    if stack is None or not _is_plain_search(model, input_ids, options.get("attention_mask")):
        arguments = input_ids, logits_processors, max_length, pad_token_id, eos_token_id, stopping_criteria, streamer
        return type(model).greedy_search(model, *arguments, trunc_input=trunc_input, **options)

    fusion.note_path(None)
    if stopping_criteria:
        stopping_criteria = validate_stopping_criteria(stopping_criteria, max_length)
    sequences = _Sequences(to_array(input_ids, "input_ids", integers=True), pad_token_id, flat_ids(eos_token_id))
    batch = len(sequences.ids)
    head = _head_of(model)
    positions = _positions(input_ids, options)
    visible = to_array(options["attention_mask"], "attention_mask") != 0
    tokens = Tokens(sequences.ids, 0, positions, visible)
    cache = KVCache.empty(fusion, batch, min(max_length, fusion.transformer.dimensions.context_limit), generating=True)

    def is_finished() -> bool:
        if stopping_criteria:
            return bool(stopping_criteria(to_tensor(sequences.ids), to_tensor(sequences.scores)))
        return sequences.ids.shape[1] >= max_length

    while True:
        hidden, cache = decoder.run(fusion.transformer, stack, tokens, cache)
        logits = head_logits(head, hidden[:, 0])
        if logits_processors:
            logits = logits_processors(to_tensor(sequences.ids), to_tensor(logits)).numpy()
        chosen = sequences.extend(logits)
        if streamer is not None:
            streamer.put(to_tensor(chosen.copy()))
        if is_finished() or not sequences.running.any():
            break
        positions = positions[..., -1:] + 1
        visible = np.hstack([visible, np.ones((batch, 1), bool)])
        tokens = Tokens(chosen, cache.length, positions, visible)

    if streamer is not None:
        streamer.end()
    ids = sequences.ids[:, sequences.prompt_length :] if trunc_input else sequences.ids
    return to_tensor(ids), to_tensor(sequences.scores)


METHODS = (prepare_attention_mask_for_generation, prepare_inputs_for_generation, reorder_cache, greedy_search)
