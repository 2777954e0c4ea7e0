"""`generate` on a batch that is padded on the right. The host continues each row from its last position."""

from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.generation import GenerationConfig

from ...context import holding
from ...nn.surgery import overridden
from ...nn.tensors import beside, to_array
from ..calls import Arguments
from ..generate_calls import flat_ids
from .generation import marks_padding
from .padded_batches import prompt_mask

_PER_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")


def generate(model: Layer, input_ids: paddle.Tensor | None = None, *args: Any, **options: Any) -> Any:
    """Moves the padding to the left, so that each row gives what it gives alone."""
    host_generate = overridden(model, "generate")
    config = args[0] if args else options.get("generation_config")
    if _is_batch(options.get("attention_mask")):
        options["attention_mask"] = options["attention_mask"].astype("int64")  # GPT's steps fail on any other type
    inputs = options | {"input_ids": input_ids}
    visible = _visible(model, config, inputs)
    if visible is None or visible.all() or options.get("past_key_values"):
        return host_generate(input_ids, *args, **options)

    if options.get("attention_mask") is None:
        inputs["attention_mask"] = beside(visible.astype(np.int64), input_ids)
    trailing_pads = visible[:, ::-1].argmax(1)
    order = (np.arange(visible.shape[1]) - trailing_pads[:, None]) % visible.shape[1]
    moved = {name: _in_order(inputs[name], order) for name in _PER_TOKEN if _is_per_token(inputs.get(name), order)}
    with holding(prompt_mask, None if input_ids is None else np.take_along_axis(visible, order, 1)):
        ids, *others = host_generate(moved.pop("input_ids", None), *args, **options | moved)
    if input_ids is not None and _setting("trunc_input", model, config, options) is False:
        prompts = input_ids.repeat_interleave(len(ids) // len(input_ids), axis=0)
        ids = paddle.concat([prompts.astype(ids.dtype), ids[:, prompts.shape[1] :]], axis=1)
    return ids, *others


def _setting(name: str, model: Layer, config: GenerationConfig | None, options: Arguments) -> Any:
    """From where the host takes it."""
    value = options.get(name, getattr(config or model.generation_config, name, None))
    return getattr(model.config, name, None) if value is None else value


def _visible(model: Layer, config: GenerationConfig | None, inputs: Arguments) -> np.ndarray | None:
    """[batch, tokens], by the mask or else by the pad id. None if neither tells."""
    mask = inputs.get("attention_mask")
    if mask is not None:
        return to_array(mask, "attention_mask") != 0 if _is_batch(mask) else None
    if not _is_batch(inputs["input_ids"]):
        return None
    ids = to_array(inputs["input_ids"], "input_ids")
    pad_id = _setting("pad_token_id", model, config, inputs)
    end_ids = _setting("eos_token_id", model, config, inputs)
    if marks_padding(pad_id, end_ids):
        return ids != pad_id
    return _between_end_tokens(np.isin(ids, flat_ids(end_ids)))


def _between_end_tokens(is_end: np.ndarray) -> np.ndarray:
    """Takes the end tokens at a row's edges for padding, except one that all rows have there."""
    visible = np.ones(is_end.shape, bool)
    for step in (1, -1):
        run_lengths = is_end[:, ::step].cumprod(1).sum(1)
        if run_lengths.min() > 1 and len(is_end) > 1:
            raise ValueError("every prompt is padded with the end token, so give the tokenizer's attention_mask too")
        visible[:, ::step] &= np.arange(is_end.shape[1]) >= (run_lengths - run_lengths.min())[:, None]
    visible[~visible.any(1), -1] = True
    return visible


def _is_batch(tensor: object) -> bool:
    return isinstance(tensor, paddle.Tensor) and tensor.ndim == 2 and bool(tensor.size)


def _is_per_token(tensor: object, order: np.ndarray) -> bool:
    return isinstance(tensor, paddle.Tensor) and tuple(tensor.shape[:2]) == order.shape


def _in_order(tensor: paddle.Tensor, order: np.ndarray) -> paddle.Tensor:
    rows = np.arange(len(order))[:, None]
    return tensor[beside(rows, tensor), beside(order, tensor)]
