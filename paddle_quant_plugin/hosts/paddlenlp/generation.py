"""Replacements for the parts of PaddleNLP's `generate` that mishandle padded batches or our KV cache.

Each public function here replaces the method of the same name on a quantized language model.
"""

from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.generation import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
)
from paddlenlp.generation.logits_process import NoRepeatNGramLogitsProcessor

from ...context import set_context
from ...importers.hugging_face.attention import is_distinct_pad_id
from ...nn.fused.calls import Arguments
from ...nn.fused.decoder import HostCache, KVCache
from ...nn.fused.fusion import get_fusion
from ...nn.surgery import original_method
from ...nn.tensors import flatten_ids, to_array, to_tensor_like
from ..fused_generate import read_positions

_PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")

# Which tokens of the prompts are not padding, as bool [batch, tokens], while a batch with padding is generated.
_prompt_mask: ContextVar[np.ndarray | None] = ContextVar("prompt_mask", default=None)


def generate(model: Layer, input_ids: paddle.Tensor | None = None, *args: Any, **options: Any) -> Any:
    """Calls PaddleNLP's `generate` with all padding moved to the left, so that padding changes no row's output."""
    host_generate = original_method(model, "generate")
    config = args[0] if args else options.get("generation_config")
    if _is_batch(options.get("attention_mask")):
        options["attention_mask"] = options["attention_mask"].astype("int64")  # GPT fails on any other dtype
    inputs = options | {"input_ids": input_ids}
    visible = _read_token_mask(model, config, inputs)
    if visible is None or visible.all() or options.get("past_key_values"):
        return host_generate(input_ids, *args, **options)

    if options.get("attention_mask") is None:
        inputs["attention_mask"] = to_tensor_like(visible.astype(np.int64), input_ids)
    trailing_pads = visible[:, ::-1].argmax(1)
    order = (np.arange(visible.shape[1]) - trailing_pads[:, None]) % visible.shape[1]
    rows = np.arange(len(order))[:, None]
    moved = {
        name: value[to_tensor_like(rows, value), to_tensor_like(order, value)]
        for name, value in inputs.items()
        if name in _PER_TOKEN_INPUTS and isinstance(value, paddle.Tensor) and tuple(value.shape[:2]) == order.shape
    }
    with set_context(_prompt_mask, None if input_ids is None else np.take_along_axis(visible, order, 1)):
        ids, *others = host_generate(moved.pop("input_ids", None), *args, **options | moved)
    if input_ids is not None and _read_option("trunc_input", model, config, options) is False:
        prompts = input_ids.repeat_interleave(len(ids) // len(input_ids), axis=0)
        ids = paddle.concat([prompts.astype(ids.dtype), ids[:, prompts.shape[1] :]], axis=1)
    return ids, *others


def _read_option(name: str, model: Layer, config: GenerationConfig | None, options: Arguments) -> Any:
    """Returns an option of `generate` as PaddleNLP finds it: in the call, a generation config or the model's config."""
    value = options.get(name, getattr(config or model.generation_config, name, None))
    return getattr(model.config, name, None) if value is None else value


def _read_token_mask(model: Layer, config: GenerationConfig | None, inputs: Arguments) -> np.ndarray | None:
    """Returns which tokens are not padding, by the mask or else by the pad id.

    Returns None unless the mask, or without a mask the ids, have the shape [batch, tokens].
    """
    mask = inputs.get("attention_mask")
    if mask is not None:
        return to_array(mask, "attention_mask") != 0 if _is_batch(mask) else None
    if not _is_batch(inputs["input_ids"]):
        return None
    ids = to_array(inputs["input_ids"], "input_ids")
    pad_id = _read_option("pad_token_id", model, config, inputs)
    end_ids = _read_option("eos_token_id", model, config, inputs)
    if is_distinct_pad_id(pad_id, end_ids):
        return ids != pad_id
    return _mask_end_token_padding(np.isin(ids, flatten_ids(end_ids)))


def _mask_end_token_padding(is_end: np.ndarray) -> np.ndarray:
    """Returns which tokens are not padding, for a batch that may be padded with the end token.

    End tokens at either edge of a row count as padding. But if every row has one at that edge, one is kept in each row.
    """
    visible = np.ones(is_end.shape, bool)
    for step in (1, -1):
        end_counts = is_end[:, ::step].cumprod(1).sum(1)
        if end_counts.min() > 1 and len(is_end) > 1:
            raise ValueError("every prompt is padded with the end token, so give the tokenizer's attention_mask too")
        visible[:, ::step] &= np.arange(is_end.shape[1]) >= (end_counts - end_counts.min())[:, None]
    visible[~visible.any(1), -1] = True
    return visible


def _is_batch(tensor: object) -> bool:
    return isinstance(tensor, paddle.Tensor) and tensor.ndim == 2 and bool(tensor.size)


class _UnpaddedProcessor(LogitsProcessor):
    """A wrapper that calls another logits processor on each row alone, without the row's padding."""

    def __init__(self, processor: LogitsProcessor, mask: np.ndarray) -> None:
        self.unpadded_processor = processor
        self._mask = mask

    def __call__(self, input_ids: paddle.Tensor, logits: paddle.Tensor) -> paddle.Tensor:
        ids = input_ids.numpy()
        is_text = np.ones(ids.shape, bool)
        # Beams and several sequences for one prompt are in neighbouring rows.
        is_text[:, : self._mask.shape[1]] = self._mask.repeat(len(ids) // len(self._mask), axis=0)
        texts = [to_tensor_like(ids[row, is_text[row]][None], input_ids) for row in range(len(ids))]
        rows = [self.unpadded_processor(text, logits[row : row + 1].clone()) for row, text in enumerate(texts)]
        return paddle.concat(rows)


def get_logits_processor(model: Layer, *args: Any, **kwargs: Any) -> LogitsProcessorList:
    """Returns PaddleNLP's logits processors. Those that penalize repetition are wrapped to ignore the padding."""
    processors = original_method(model, "get_logits_processor")(*args, **kwargs)
    mask = _prompt_mask.get()
    for key, processor in list(processors._processors.items()):
        if mask is not None and isinstance(processor, RepetitionPenaltyLogitsProcessor | NoRepeatNGramLogitsProcessor):
            processors._processors[key] = _UnpaddedProcessor(processor, mask)
    return processors


def prepare_inputs_for_generation(
    model: Layer,
    input_ids: paddle.Tensor,
    use_cache: bool = False,
    past_key_values: HostCache | None = None,
    **options: Any,
) -> Arguments:
    """Returns the inputs of one decoding step, with positions that skip padding.

    The first step gets our KV cache if the model takes the fused path, which runs all its blocks in one native call.
    """
    positions = read_positions(input_ids, options)
    if past_key_values:
        inputs = {"input_ids": input_ids[:, -1:]}
        positions = positions[..., -1:]
    elif options.get("inputs_embeds") is not None:
        inputs = {"inputs_embeds": options["inputs_embeds"]}
    else:
        inputs = {"input_ids": input_ids}
    fusion = get_fusion(model)
    if use_cache and not past_key_values and fusion.may_skip_surroundings() and fusion.route().stack:
        past_key_values = KVCache.empty(fusion, input_ids.shape[0], 0, generating=True)
    return inputs | {
        "position_ids": to_tensor_like(positions, input_ids),
        "attention_mask": options.get("attention_mask"),
        "use_cache": use_cache,
        "past_key_values": past_key_values,
    }


def reorder_cache(model: Layer, cache: HostCache, beam_idx: paddle.Tensor) -> HostCache:
    """Returns the rows of the cache that beam search keeps."""
    if isinstance(cache, KVCache):
        return cache.select(to_array(beam_idx, "beam indices", integers=True).ravel())
    return type(model).reorder_cache(model, cache, beam_idx)
