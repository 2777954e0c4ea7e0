"""The parts of the host's `generate` that a quantized decoder replaces."""

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.generation.stopping_criteria import validate_stopping_criteria

from ...kernels.sampling import Sampling
from ...nn.fused.batching import Continuation, Decoder, finish_together
from ...nn.fused.decoder import Tokens
from ...nn.fused.kv_cache import HostCache, KVCache
from ...nn.fused.transformer import Entrance
from ...nn.layers import QuantizedLinear, look_up
from ...nn.state import fusion_of
from ...nn.surgery import sublayer
from ...nn.tensors import beside, to_array, to_tensor
from ..calls import Arguments, by_name, is_users_method, only_hides_padding, route_of
from ..generate_calls import IdsAndScores, TokenIds, flat_ids
from .bare_heads import HEAD
from .choosing import Callbacks, HostsChoice
from .heads import is_output_head
from .transformer import PaddleNLPTransformer, head_logits

_SUPPORTED = {
    *("input_ids", "attention_mask", "position_ids", "token_type_ids", "use_cache"),
    *("max_length", "pad_token_id", "eos_token_id", "trunc_input"),
    *("logits_processors", "stopping_criteria", "streamer"),
}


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


def positions_without_padding(visible: np.ndarray) -> np.ndarray:
    """Padding takes no position, so a padded sequence gives what it gives alone."""
    return np.maximum(visible.cumsum(-1) - 1, 0)


def _positions(input_ids: paddle.Tensor, options: Arguments) -> np.ndarray:
    if options.get("position_ids") is not None:
        return to_array(options["position_ids"], "position_ids", integers=True)
    mask = options.get("attention_mask")
    visible = np.ones(input_ids.shape, bool)
    if mask is not None and mask.ndim == 2:
        visible = to_array(mask, "attention_mask") != 0
    return positions_without_padding(visible)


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


def greedy_search(model: Layer, *args: Any, **kwargs: Any) -> IdsAndScores:
    call = by_name(model, args, kwargs, "greedy_search")
    return _on_arrays(model, call, None) or type(model).greedy_search(model, *args, **kwargs)


def sample(model: Layer, *args: Any, **kwargs: Any) -> IdsAndScores:
    call = by_name(model, args, kwargs, "sample")
    temperature = call.pop("temperature")
    top_k = call.pop("top_k")
    top_p = call.pop("top_p")
    fewest_kept = call.pop("min_tokens_to_keep")
    settings = Sampling(1 if temperature is None else temperature, top_k or 0, 1 if top_p is None else top_p)
    generated = _on_arrays(model, call, settings) if fewest_kept == 1 else None
    return generated or type(model).sample(model, *args, **kwargs)


def _on_arrays(model: Layer, call: Arguments, settings: Sampling | None) -> IdsAndScores | None:
    """None if only the host's loop can do it. That takes thirty small operators a token, and sorts to sample."""
    fusion = fusion_of(model)
    stack = route_of(fusion, call, _SUPPORTED).stack
    if stack is None or not _is_plain_search(model, call):
        return None
    transformer = fusion.transformer
    assert isinstance(transformer, PaddleNLPTransformer)
    ids = to_array(call["input_ids"], "input_ids", integers=True)
    visible = to_array(call["attention_mask"], "attention_mask") != 0
    positions = Tokens(ids, 0, _positions(call["input_ids"], call), visible).checked_positions(transformer.dimensions)
    if not visible[:, -1].all():
        return None

    fusion.note_path(None)
    embed = partial(look_up, sublayer(transformer.base, transformer.table.embedding))
    kept = transformer.kept_cache if len(ids) == 1 else None
    decoder = Decoder(transformer, stack, fusion.cache_formats, embed, partial(head_logits, _head_of(model)), kept)
    most_tokens = call["max_length"] - ids.shape[1]
    continuations = []
    for own_ids, own_positions, is_text in zip(ids, positions, visible, strict=True):
        prompt = Entrance(embed(own_ids[None, is_text]), own_positions[None, is_text])
        prompt_ids = own_ids[is_text].tolist()
        continuations.append(Continuation(prompt, most_tokens, flat_ids(call["eos_token_id"]), prompt_ids=prompt_ids))

    criteria = call["stopping_criteria"] and validate_stopping_criteria(call["stopping_criteria"], call["max_length"])
    callbacks = Callbacks(call["logits_processors"], criteria, call["streamer"])
    choice = HostsChoice(continuations, ids, call["pad_token_id"], settings, callbacks)
    list(finish_together(decoder, continuations, len(continuations), choice))
    if callbacks.streamer is not None:
        callbacks.streamer.end()
    all_ids = choice.ids[:, ids.shape[1] :] if call["trunc_input"] else choice.ids
    return to_tensor(all_ids), to_tensor(choice.scores())


def _is_plain_search(model: Layer, call: Arguments) -> bool:
    head = _head_of(model)
    ids = call["input_ids"]
    mask = call.get("attention_mask")
    adjusts_logits = is_users_method(fusion_of(model).transformer, "adjust_logits_during_generation")
    return (
        mask is not None
        and mask.ndim == ids.ndim == 2
        and only_hides_padding(to_array(mask, "attention_mask"))
        and bool(ids.size)
        and call["max_length"] is not None
        and (isinstance(head, QuantizedLinear) or is_output_head(head))
        and fusion_of(model).may_skip_surroundings()
        and not adjusts_logits
    )


METHODS = (prepare_attention_mask_for_generation, prepare_inputs_for_generation, reorder_cache, greedy_search, sample)
