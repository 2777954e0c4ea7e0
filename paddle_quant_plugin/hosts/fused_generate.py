"""Replaces the greedy and sampling loops of `generate` with our fused loop, in both PaddleNLP and PaddleX.

The fused loop runs all transformer blocks in one native call. The loops of those two libraries, the *hosts*, take
thirty small operators for each token, and sort the vocabulary to sample. Here `call` holds a loop's arguments by name,
and `visible` is a bool [batch, tokens] that is False for padding.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ..context import set_context
from ..kernels.operands import SamplingSettings
from ..nn.fused.calls import Arguments, bind_arguments, is_set, is_users_method, only_hides_padding
from ..nn.fused.decoder import DecoderTokens, check_context_length, generating, positions_without_padding
from ..nn.fused.fusion import find_fusion, get_fusion
from ..nn.fused.generation import Decoder, DecodeRequest, TokenSampler, run_continuous_batching
from ..nn.fused.multimodal import capture_decoder_inputs
from ..nn.fused.transformer import TextTransformer, TransformerInputs
from ..nn.layers import compute_logits, is_plain_head, look_up
from ..nn.surgery import sublayer
from ..nn.tensors import flatten_ids, to_array, to_tensor
from ..nn.vocabulary_head import HEAD

IdsAndScores = tuple[paddle.Tensor, paddle.Tensor]

_SEARCH_ARGUMENTS = (
    "max_length",
    "pad_token_id",
    "eos_token_id",
    "trunc_input",
    "logits_processors",
    "stopping_criteria",
    "streamer",
)
_TEXT_INPUTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "use_cache")
# A vision-language model's call needs the host's loop if it sets one of these. Its other inputs only make the prompt.
_UNSUPPORTED_WITH_IMAGES = (
    "fast_ptq_sampling",
    "synced_gpus",
    "inputs_embeds",
    "past_key_values",
    "labels",
    "output_attentions",
    "output_hidden_states",
)
_is_deferring: ContextVar[bool] = ContextVar("is_deferring", default=False)


def read_positions(input_ids: paddle.Tensor, options: Arguments) -> np.ndarray:
    """Returns the call's `position_ids`, or else positions that do not count the padding."""
    if options.get("position_ids") is not None:
        return to_array(options["position_ids"], "position_ids", integers=True)
    mask = options.get("attention_mask")
    visible = np.ones(input_ids.shape, bool)
    if mask is not None and mask.ndim == 2:
        visible = to_array(mask, "attention_mask") != 0
    return positions_without_padding(visible)


class GenerateCall:
    """One call of `generate`, as a request to the continuous batching loop for each of its prompts.

    A request stops when its context is full, so that the others in the batch go on. The error is raised by `result`.
    """

    def __init__(
        self,
        prompts: list[TransformerInputs],
        visible: np.ndarray,
        call: Arguments,
        settings: SamplingSettings | None,
        context_limit: int,
    ) -> None:
        ids = to_array(call["input_ids"], "input_ids", integers=True)
        self._first_returned = ids.shape[1] if call["trunc_input"] else 0
        self._wanted_tokens = call["max_length"] - ids.shape[1]
        self._context_limit = context_limit
        self._sampler = TokenSampler(ids, call, settings)
        end_ids = flatten_ids(call["eos_token_id"])
        self.requests = []
        for row, prompt in enumerate(prompts):
            # the last new token is not fed back
            max_tokens = min(self._wanted_tokens, context_limit + 1 - prompt.length)
            prompt_ids = ids[row, visible[row]].tolist()
            self.requests.append(DecodeRequest(prompt, max_tokens, end_ids, prompt_ids, self._sampler, row))

    def result(self) -> IdsAndScores:
        """Returns the token ids and scores that the host's loop would return. The requests must have finished."""
        for each in self.requests:
            is_cut_short = len(each.tokens) == each.max_tokens < self._wanted_tokens
            if is_cut_short and each.tokens[-1] not in each.end_ids:
                check_context_length(self._context_limit, each.prompt.length + len(each.tokens))
        if self._sampler.streamer is not None:
            self._sampler.streamer.end()
        return to_tensor(self._sampler.ids[:, self._first_returned :]), to_tensor(self._sampler.mean_scores())


def generate_deferred(model: Layer, *args: Any, **kwargs: Any) -> GenerateCall | IdsAndScores:
    """Calls the model's `generate`, but leaves the decoding to the caller, who can batch it with other calls.

    Returns a `GenerateCall` if the fused loop can serve the call, and it has one prompt and no streamer. Any other call
    is decoded at once.
    """
    with set_context(_is_deferring, True):
        return model.generate(*args, **kwargs)


def find_fused_decoder(model: Layer) -> Decoder | None:
    """Returns the model's fused decoder, or None if the model, as it is now, must generate through its own layers."""
    fusion = find_fusion(model)
    stack = fusion.route().stack if fusion else None
    if fusion is None or stack is None or not fusion.may_skip_surroundings():
        return None
    transformer = fusion.transformer
    head = model.lm_head._sub_layers.get(HEAD, model.lm_head)
    if not is_plain_head(head) or is_users_method(transformer, "adjust_logits_during_generation"):
        return None
    embed = partial(look_up, sublayer(transformer.base, transformer.table.embedding))
    prefix_cache = getattr(transformer, "prefix_cache", None)
    return Decoder(transformer, stack, fusion.cache_formats, embed, partial(compute_logits, head), prefix_cache)


def greedy_search(model: Layer, *args: Any, **kwargs: Any) -> GenerateCall | IdsAndScores:
    """Replaces the model's `greedy_search`. The host's loop serves the calls that the fused loop cannot."""
    call = bind_arguments(model, args, kwargs, "greedy_search")
    return _run_fused_loop(model, call, None) or _run_host_loop(type(model).greedy_search, model, args, kwargs)


def sample(model: Layer, *args: Any, **kwargs: Any) -> GenerateCall | IdsAndScores:
    """Replaces the model's `sample`. The host's loop serves the calls that the fused loop cannot."""
    call = bind_arguments(model, args, kwargs, "sample")
    temperature = call.pop("temperature")
    top_k = call.pop("top_k")
    top_p = call.pop("top_p")
    settings = SamplingSettings(1 if temperature is None else temperature, top_k or 0, 1 if top_p is None else top_p)
    generated = _run_fused_loop(model, call, settings) if call.pop("min_tokens_to_keep") == 1 else None
    return generated or _run_host_loop(type(model).sample, model, args, kwargs)


def _run_host_loop(loop: Callable, model: Layer, args: tuple, kwargs: Arguments) -> IdsAndScores:
    """Runs the host's own `loop`. Where that is safe, the LM head computes only the prompt's last position."""
    with generating() if get_fusion(model).may_skip_surroundings() else contextlib.nullcontext():
        return loop(model, *args, **kwargs)


def _run_fused_loop(
    model: Layer, call: Arguments, settings: SamplingSettings | None
) -> GenerateCall | IdsAndScores | None:
    """Generates, greedily if `settings` is None. Returns None if only the host's loop can serve the call."""
    decoder = find_fused_decoder(model)
    visible = _read_token_mask(call)
    if decoder is None or visible is None or call["max_length"] is None:
        return None
    is_text = isinstance(decoder.transformer, TextTransformer)
    prompts = _embed_text_prompts(decoder, call, visible) if is_text else _embed_image_prompt(model, call, visible)
    if prompts is None:
        return None
    get_fusion(model).note_path(None)

    search = GenerateCall(prompts, visible, call, settings, decoder.transformer.dimensions.context_limit)
    if _is_deferring.get() and len(prompts) == 1 and call["streamer"] is None:
        return search
    if len(prompts) > 1:
        decoder = replace(decoder, prefix_cache=None)
    list(run_continuous_batching(decoder, search.requests, len(prompts)))
    return search.result()


def _read_token_mask(call: Arguments) -> np.ndarray | None:
    """Returns which prompt tokens are not padding, or None if the mask hides more than padding, or a last token."""
    ids = call["input_ids"]
    mask = call.get("attention_mask")
    if ids.ndim != 2 or not ids.size:
        return None
    values = np.ones(ids.shape) if mask is None else to_array(mask, "attention_mask")
    if values.ndim == 4 and values.dtype.kind == "f" and not values.any():  # PaddleX's own mask is additive
        return np.ones(ids.shape, bool)
    return values != 0 if values.ndim == 2 and only_hides_padding(values) and values[:, -1].all() else None


def _embed_text_prompts(decoder: Decoder, call: Arguments, visible: np.ndarray) -> list[TransformerInputs] | None:
    """Returns each row's decoder inputs without its padding, or None if the call has an unsupported argument."""
    if any(is_set(value) for name, value in call.items() if name not in (*_SEARCH_ARGUMENTS, *_TEXT_INPUTS)):
        return None
    ids = to_array(call["input_ids"], "input_ids", integers=True)
    tokens = DecoderTokens(ids, 0, read_positions(call["input_ids"], call), visible)
    positions = tokens.checked_positions(decoder.transformer.dimensions)
    return [
        TransformerInputs(decoder.embed(ids[row, is_text][None]), positions[row, is_text][None])
        for row, is_text in enumerate(visible)
    ]


def _embed_image_prompt(model: Layer, call: Arguments, visible: np.ndarray) -> list[TransformerInputs] | None:
    """Returns the decoder inputs of a vision-language model's one unpadded prompt, or None for any other call."""
    if len(visible) > 1 or not visible.all() or any(is_set(call.get(name)) for name in _UNSUPPORTED_WITH_IMAGES):
        return None
    limit = get_fusion(model).transformer.dimensions.context_limit
    check_context_length(limit, visible.size)  # before the slow vision encoder runs
    inputs = {
        name: value for name, value in call.items() if name not in (*_SEARCH_ARGUMENTS, *_UNSUPPORTED_WITH_IMAGES)
    }
    return [capture_decoder_inputs(model, inputs)]
