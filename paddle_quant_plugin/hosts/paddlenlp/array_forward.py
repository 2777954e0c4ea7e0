"""A whole encoder on arrays: its embeddings, its blocks and its head.

The host's operators around the blocks would work on the padding too, and take a tenth of a short sentence's time. And
if the head reads the first token alone, the last block need finish no other. A head that has no form on arrays runs
as the host wrote it, over a base model that does.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ...nn.fused.encoder import Packing, encode
from ...nn.fused.fusion import Fusion
from ...nn.fused.transformer import NotFusable, Transformer
from ...nn.fused.users_code import is_users
from ...nn.state import fusion_of, state_of
from ...nn.surgery import evaluating, override, own_method, standing_in, without_hooks
from ...nn.tensors import to_array, to_tensor
from ..calls import Arguments, by_name, is_set, route_of
from .array_parts import Head, Tokens, embed, has_plain_layers, possible_heads
from .encoder_calls import EncoderCall
from .unread_cache import UnreadCache

_PER_TOKEN = ("input_ids", "token_type_ids", "position_ids", "attention_mask")
# The host's forward passes go by these as they run.
_CONFIG_OPTIONS = ("return_dict", "output_hidden_states", "output_attentions", "use_cache")


@dataclass(frozen=True)
class _Form:
    """What a trial showed of one forward pass.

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


def install(fusion: Fusion) -> None:
    transformer = fusion.transformer
    for owner in dict.fromkeys([transformer.base, transformer.model]):
        if own_method(owner, "forward") or is_users(type(owner).forward, transformer.host_packages):
            continue
        form = _form_of(transformer, owner)
        if form:
            state_of(transformer.model).attach(owner)
            override(owner, "forward", form.forward)


def _config_options(owner: Layer) -> tuple[object, ...]:
    return tuple(getattr(owner.config, name, None) for name in _CONFIG_OPTIONS)


def _forward(form: _Form, owner: Layer, args: tuple, kwargs: Arguments) -> object:
    fusion = fusion_of(owner)
    if not fusion.may_skip_surroundings(owner):
        return type(owner).forward(owner, *args, **kwargs)
    call = by_name(owner, args, kwargs)
    stack = route_of(fusion, call, _PER_TOKEN).stack
    if stack is None or not _is_plain_call(form, owner, call):
        return type(owner).forward(owner, *args, **kwargs)

    tokens = _tokens_of(call)
    only_first = all(output and output.is_pooled for output in form.head)
    packing = Packing(_visible(form.hidden_ids, tokens, call), only_first)
    rows = encode(fusion.transformer, stack, embed(fusion.transformer, tokens, packing), packing)
    rows = fusion.transformer.final_norm(rows)
    outputs = [output and to_tensor(output.compute(owner, rows, packing)) for output in form.head]
    fusion.note_path(None)
    if form.gives_cache:
        inputs = {name: call[name].clone() for name in _PER_TOKEN if call.get(name) is not None}
        base = fusion.transformer.base
        outputs.append(UnreadCache(lambda: type(base).forward(base, **inputs)[-1]))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_plain_call(form: _Form, owner: Layer, call: Arguments) -> bool:
    ids = call["input_ids"]
    mask = call.get("attention_mask")
    given = [call[name] for name in _PER_TOKEN if call.get(name) is not None]
    return (
        ids is not None
        and all(isinstance(tensor, paddle.Tensor) and tensor.shape == ids.shape for tensor in given)
        and (mask is None or not mask.is_floating_point())  # some families add a float mask as it is
        and _config_options(owner) == form.options
        and not any(value is False and getattr(owner.config, name, False) for name, value in call.items())
        and has_plain_layers(owner, form.head)
    )


def _tokens_of(call: Arguments) -> Tokens:
    def given(name: str) -> np.ndarray | None:
        return None if call.get(name) is None else to_array(call[name], name, integers=True)

    ids = to_array(call["input_ids"], "input_ids", integers=True)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must have shape [batch, tokens], not {list(ids.shape)}")
    return Tokens(ids, given("token_type_ids"), given("position_ids"))


def _visible(hidden_ids: tuple[int, ...], tokens: Tokens, call: Arguments) -> np.ndarray:
    if call.get("attention_mask") is not None:
        return to_array(call["attention_mask"], "attention_mask") != 0
    return (tokens.ids[..., None] != hidden_ids).all(-1)


class _HostRun(NamedTuple):
    """What the host gave its blocks in one `call`, and what it made of their `final` states."""

    call: Arguments
    entering: np.ndarray
    visible: np.ndarray | None
    final: np.ndarray
    outputs: tuple


def _form_of(transformer: Transformer, owner: Layer) -> _Form | None:
    """None unless the arrays give what the host's own code does, on every kind of call that they will take."""
    heads = [head for head in possible_heads(transformer, owner) if has_plain_layers(owner, head)]
    if not heads:
        return None
    try:
        runs = [_run_host(transformer, owner, call) for call in _trial_calls(transformer, owner)]
        ids = runs[0].call["input_ids"].numpy()
        hidden_ids = tuple(set(ids[~np.asarray(runs[0].visible)].tolist()))
        if not all(_enters_alike(transformer, run, hidden_ids) for run in runs):
            return None
        gives_cache = isinstance(runs[0].outputs[-1], UnreadCache)
        head = next((head for head in heads if _ends_alike(owner, head, runs[0], gives_cache)), None)
    except Exception:  # a family with other inputs or other embeddings may raise anything
        return None
    return _Form(head, hidden_ids, gives_cache, _config_options(owner)) if head else None


def _trial_calls(transformer: Transformer, owner: Layer) -> list[Arguments]:
    """Token ids alone, with every usual id of padding among them, and then all the arguments that it takes."""
    text = transformer.trial_ids()
    ids = np.stack([text, text[::-1]])
    ids[0, -3:] = 0, 1, owner.config.pad_token_id or 0
    every = {
        "input_ids": ids,
        "token_type_ids": ids % max(1, getattr(owner.config, "type_vocab_size", 1)),
        "position_ids": ids % len(text),
        "attention_mask": ids % 2,
    }
    taken = inspect.signature(type(owner).forward).parameters
    return [{"input_ids": to_tensor(ids)}, {name: to_tensor(every[name]) for name in every if name in taken}]


def _run_host(transformer: Transformer, owner: Layer, call: Arguments) -> _HostRun:
    """The blocks are left out, so that no rounding in them can pass for a difference."""
    seen: dict[str, Any] = {}

    def skip_blocks(*args: Any, **kwargs: Any) -> object:
        inner = EncoderCall(transformer.stack_owner, *args, **kwargs)
        if any(is_set(value) for name, value in inner.options.items() if name != "return_dict"):
            raise NotFusable("the config asks the blocks for more than their output")
        final = np.random.default_rng(0).standard_normal(inner.hidden.shape, np.float32)
        seen.update(entering=inner.hidden.numpy(), visible=inner.visible_tokens(), final=final)
        return inner.result(paddle.to_tensor(final))

    base = transformer.base
    forwards: dict[Layer, Callable] = {transformer.stack_owner: skip_blocks, base: partial(type(base).forward, base)}
    with evaluating(owner), without_hooks(owner), standing_in(forwards):
        output = type(owner).forward(owner, **{name: tensor.clone() for name, tensor in call.items()})
    return _HostRun(call, **seen, outputs=output if isinstance(output, tuple) else (output,))


def _is_close(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    error = np.linalg.norm(actual - expected) if actual.shape == expected.shape else np.inf
    return bool(error <= tolerance * np.linalg.norm(expected))


def _enters_alike(transformer: Transformer, run: _HostRun, hidden_ids: tuple[int, ...]) -> bool:
    tokens = _tokens_of(run.call)
    everything = Packing(np.ones(tokens.ids.shape, bool))
    entering = everything.unpack(embed(transformer, tokens, everything))
    has_same_mask = run.visible is not None and np.array_equal(_visible(hidden_ids, tokens, run.call), run.visible)
    return has_same_mask and _is_close(entering, run.entering, tolerance=2e-3)  # a projection may round otherwise


def _ends_alike(owner: Layer, head: Head, run: _HostRun, gives_cache: bool) -> bool:
    expected = run.outputs[:-1] if gives_cache else run.outputs
    if [output is None for output in head] != [tensor is None for tensor in expected]:
        return False
    everything = Packing(np.ones(run.final.shape[:2], bool))
    rows = everything.pack(run.final)
    return all(
        _is_close(output.compute(owner, rows, everything), tensor.numpy(), tolerance=2e-3)
        for output, tensor in zip(head, expected, strict=True)
        if output
    )
