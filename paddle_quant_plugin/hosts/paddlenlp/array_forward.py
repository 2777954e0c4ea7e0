"""A whole encoder on arrays: its embeddings, its blocks and its head.

The host's operators around the blocks would work on the padding too, and take a tenth of a short sentence's time. And
if the head reads the first token alone, the last block need finish no other. A head that has no form on arrays runs
as the host wrote it, over a base model that does.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...nn.fused.encoder import Packing, encode
from ...nn.state import fusion_of
from ...nn.tensors import to_array, to_tensor
from ..calls import Arguments, by_name, only_hides_padding, route_of
from .array_parts import EncoderTokens, Head, embed, has_plain_layers
from .unread_cache import UnreadCache

_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids", "attention_mask")
# The host's forward passes go by these as they run.
_CONFIG_OPTIONS = ("return_dict", "output_hidden_states", "output_attentions", "use_cache")


@dataclass(frozen=True)
class ArrayForward:
    """Stands in for one forward pass, as `array_trial` found it to be.

    Attributes:
        hidden_ids: The tokens that it masks if it is given no mask.
        gives_cache: Its keys and values follow the head's outputs.
        options: The config's, as they were.
    """

    head: Head
    hidden_ids: tuple[int, ...]
    gives_cache: bool
    options: tuple[object, ...]

    def forward(self, owner: Layer, *args: Any, **kwargs: Any) -> object:
        return _forward(self, owner, args, kwargs)


def config_options(owner: Layer) -> tuple[object, ...]:
    return tuple(getattr(owner.config, name, None) for name in _CONFIG_OPTIONS)


def _forward(form: ArrayForward, owner: Layer, args: tuple, kwargs: Arguments) -> object:
    fusion = fusion_of(owner)
    if not fusion.may_skip_surroundings(owner):
        return type(owner).forward(owner, *args, **kwargs)
    call = by_name(owner, args, kwargs)
    stack = route_of(fusion, call, _PER_TOKEN).stack
    if stack is None or not _is_plain_call(form, owner, call):
        return type(owner).forward(owner, *args, **kwargs)

    tokens = tokens_of(call)
    only_first = all(output and output.is_pooled for output in form.head)
    packing = Packing(visible_tokens(form.hidden_ids, tokens, call), only_first)
    rows = encode(fusion.transformer, stack, embed(fusion.transformer, tokens, packing), packing)
    rows = fusion.transformer.final_norm(rows)
    outputs = [output and to_tensor(output.compute(owner, rows, packing)) for output in form.head]
    fusion.note_path(None)
    if form.gives_cache:
        inputs = {name: call[name].clone() for name in _PER_TOKEN if call.get(name) is not None}
        base = fusion.transformer.base
        outputs.append(UnreadCache(lambda: type(base).forward(base, **inputs)[-1]))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_plain_call(form: ArrayForward, owner: Layer, call: Arguments) -> bool:
    ids = call["input_ids"]
    mask = call.get("attention_mask")
    given = [call[name] for name in _PER_TOKEN if call.get(name) is not None]
    return (
        ids is not None
        and all(isinstance(tensor, paddle.Tensor) and tensor.shape == ids.shape for tensor in given)
        and (mask is None or _is_plain_mask(mask))
        and config_options(owner) == form.options
        and not _turns_off_a_config_option(owner, call)
        and has_plain_layers(owner, form.head)
    )


def _is_plain_mask(mask: paddle.Tensor) -> bool:
    """Some families add a float mask to the scores as it is."""
    return not mask.is_floating_point() and only_hides_padding(to_array(mask, "attention_mask"))


def _turns_off_a_config_option(owner: Layer, call: Arguments) -> bool:
    return any(value is False and getattr(owner.config, name, False) for name, value in call.items())


def tokens_of(call: Arguments) -> EncoderTokens:
    def given(name: str) -> np.ndarray | None:
        return None if call.get(name) is None else to_array(call[name], name, integers=True)

    ids = to_array(call["input_ids"], "input_ids", integers=True)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must have shape [batch, tokens], not {list(ids.shape)}")
    return EncoderTokens(ids, given("token_type_ids"), given("position_ids"))


def visible_tokens(hidden_ids: tuple[int, ...], tokens: EncoderTokens, call: Arguments) -> np.ndarray:
    if call.get("attention_mask") is not None:
        return to_array(call["attention_mask"], "attention_mask") != 0
    return (tokens.ids[..., None] != hidden_ids).all(-1)
