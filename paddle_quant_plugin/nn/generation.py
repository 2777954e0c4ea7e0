"""The parts of the host's `generate` that a quantized decoder replaces."""

from typing import Any

import numpy as np
import paddle
from paddlenlp.generation.stopping_criteria import validate_stopping_criteria

from . import decoder
from .kv_cache import KVCache
from .layers import QuantizedLinear, has_hooks, is_output_head
from .tensors import to_array, to_tensor


def prepare_attention_mask_for_generation(
    model: paddle.nn.Layer, input_ids: paddle.Tensor, pad_token_id: Any, eos_token_id: Any
) -> paddle.Tensor:
    """The host builds a four-axis mask here, which its own decoders then fail on."""
    ids = to_array(input_ids, "input_ids", True)
    padded = pad_token_id is not None and pad_token_id not in _flat(eos_token_id)
    return to_tensor((ids != pad_token_id if padded else np.ones(ids.shape)).astype(np.int64))


def _flat(ids: Any) -> list[int]:
    if isinstance(ids, list | tuple):
        return [token for each in ids for token in _flat(each)]
    return [] if ids is None else [ids]


def _positions(input_ids: paddle.Tensor, mask: paddle.Tensor | None, given: paddle.Tensor | None) -> np.ndarray:
    """Padding takes no position, so a padded sequence gives what it gives alone."""
    if given is not None:
        return to_array(given, "position_ids", True)
    visible = (
        to_array(mask, "attention_mask") != 0 if mask is not None and mask.ndim == 2 else np.ones(input_ids.shape, bool)
    )
    return np.maximum(visible.cumsum(-1) - 1, 0)


def prepare_inputs_for_generation(
    model: paddle.nn.Layer,
    input_ids: paddle.Tensor,
    use_cache: bool = False,
    past_key_values: Any = None,
    **options: Any,
) -> dict[str, Any]:
    fusion, mask = model.base_model._fusion, options.get("attention_mask")
    positions = _positions(input_ids, mask, options.get("position_ids"))
    inputs = {"input_ids": input_ids}
    if past_key_values:
        inputs, positions = {"input_ids": input_ids[:, -1:]}, positions[..., -1:]
    else:
        if options.get("inputs_embeds") is not None:
            inputs = {"inputs_embeds": options["inputs_embeds"]}
        if use_cache:
            past_key_values = KVCache.empty(fusion, input_ids.shape[0], 0, generating=True)
    return inputs | {
        "position_ids": to_tensor(positions),
        "attention_mask": mask,
        "use_cache": use_cache,
        "past_key_values": past_key_values,
    }


def reorder_cache(model: paddle.nn.Layer, cache: Any, beam_idx: paddle.Tensor) -> Any:
    if isinstance(cache, KVCache):
        return cache.select(to_array(beam_idx, "beam indices", True).ravel())
    return type(model).reorder_cache(model, cache, beam_idx)


def greedy_search(
    model: paddle.nn.Layer,
    input_ids: paddle.Tensor,
    logits_processors: Any,
    max_length: int,
    pad_token_id: int | None,
    eos_token_id: Any,
    stopping_criteria: Any = None,
    streamer: Any = None,
    trunc_input: bool = True,
    **options: Any,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The host's greedy search on arrays. Its thirty small operators a token would cost a fifth of the speed."""
    fusion, head, mask = model.base_model._fusion, model.lm_head, options.get("attention_mask")
    family, stack = fusion.family, fusion.stack()
    asked = {name for name, value in options.items() if value is not None and value is not False}
    if (
        isinstance(stack, str)
        or not asked <= {"attention_mask", "position_ids", "token_type_ids", "use_cache"}
        or mask is None
        or mask.ndim != 2
        or input_ids.ndim != 2
        or not input_ids.size
        or not (isinstance(head, QuantizedLinear) or is_output_head(head))
        or any(map(has_hooks, (model, model.base_model, head)))
    ):
        arguments = input_ids, logits_processors, max_length, pad_token_id, eos_token_id, stopping_criteria, streamer
        return type(model).greedy_search(model, *arguments, trunc_input=trunc_input, **options)

    ids = to_array(input_ids, "input_ids", True)
    (batch, prompt), end_tokens = ids.shape, _flat(eos_token_id)
    if stopping_criteria:
        stopping_criteria = validate_stopping_criteria(stopping_criteria, max_length)
    positions, visible = _positions(input_ids, mask, options.get("position_ids")), to_array(mask, "attention_mask") != 0
    tokens = decoder.Tokens(ids, 0, positions, visible)
    cache = KVCache.empty(fusion, batch, min(max_length, family.context_limit), generating=True)
    scores, running = np.zeros((batch, 1), np.float32), np.ones((batch, 1), bool)
    while True:
        hidden, cache = decoder.run(family, stack, tokens, cache)
        logits = decoder.logits(head, hidden[:, 0])
        if logits_processors:
            logits = logits_processors(to_tensor(ids), to_tensor(logits)).numpy()
        chosen, done = logits.argmax(-1)[:, None], ids.shape[1] - prompt
        scores = np.where(running, (scores * done + np.take_along_axis(logits, chosen, 1)) / (done + 1), scores)
        if end_tokens:
            chosen = np.where(running, chosen, pad_token_id)  # type: ignore[arg-type]
            running &= (chosen != end_tokens).all(1, keepdims=True)
        ids = np.hstack([ids, chosen])
        if streamer is not None:
            streamer.put(to_tensor(chosen.copy()))
        stopped = (
            stopping_criteria(to_tensor(ids), to_tensor(scores)) if stopping_criteria else ids.shape[1] >= max_length
        )
        if stopped or not running.any():
            break
        positions, visible = positions[..., -1:] + 1, np.hstack([visible, np.ones((batch, 1), bool)])
        tokens = decoder.Tokens(chosen, cache.length, positions, visible)
    if streamer is not None:
        streamer.end()
    return to_tensor(ids[:, prompt:] if trunc_input else ids), to_tensor(scores)


METHODS = prepare_attention_mask_for_generation, prepare_inputs_for_generation, reorder_cache, greedy_search
