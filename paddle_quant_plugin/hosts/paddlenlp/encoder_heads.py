"""Runs an encoder's own embeddings and head, to learn which form on arrays gives the same, if any does."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ...nn.fused.calls import Arguments, is_set
from ...nn.fused.encoder import Packing
from ...nn.fused.encoder_model import (
    ArrayForward,
    EncoderHead,
    HeadOutput,
    config_options,
    embed,
    has_plain_layers,
    tokens_of,
    visible_tokens,
)
from ...nn.fused.lazy_tuple import LazyTuple
from ...nn.fused.transformer import NotFusable, Transformer
from ...nn.surgery import evaluating, replacing_forward, without_hooks
from ...nn.tensors import to_tensor
from .encoder_forward import EncoderCall

_TOLERANCE = 2e-3  # a quantized projection may round otherwise


class _HostRun(NamedTuple):
    """What the host gave its blocks in one `call`, and what it made of their `final` states."""

    call: Arguments
    entering: np.ndarray
    visible: np.ndarray | None
    final: np.ndarray
    outputs: tuple


def proven_forward(transformer: Transformer, owner: Layer) -> ArrayForward | None:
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
        gives_cache = isinstance(runs[0].outputs[-1], LazyTuple)
        head = next((head for head in heads if _ends_alike(owner, head, runs[0], gives_cache)), None)
    except Exception:  # a family with other inputs or other embeddings may raise anything
        return None
    return ArrayForward(head, hidden_ids, gives_cache, config_options(owner)) if head else None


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
    with evaluating(owner), without_hooks(owner), replacing_forward(forwards):
        output = type(owner).forward(owner, **{name: tensor.clone() for name, tensor in call.items()})
    return _HostRun(call, **seen, outputs=output if isinstance(output, tuple) else (output,))


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    error = np.linalg.norm(actual - expected) if actual.shape == expected.shape else np.inf
    return bool(error <= _TOLERANCE * np.linalg.norm(expected))


def _enters_alike(transformer: Transformer, run: _HostRun, hidden_ids: tuple[int, ...]) -> bool:
    tokens = tokens_of(run.call)
    everything = Packing(np.ones(tokens.ids.shape, bool))
    entering = everything.unpack(embed(transformer, tokens, everything))
    has_same_mask = run.visible is not None and np.array_equal(
        visible_tokens(hidden_ids, tokens, run.call), run.visible
    )
    return has_same_mask and _is_close(entering, run.entering)


def _ends_alike(owner: Layer, head: EncoderHead, run: _HostRun, gives_cache: bool) -> bool:
    expected = run.outputs[:-1] if gives_cache else run.outputs
    if [output is None for output in head] != [tensor is None for tensor in expected]:
        return False
    everything = Packing(np.ones(run.final.shape[:2], bool))
    rows = everything.pack(run.final)
    return all(
        _is_close(output.compute(owner, rows, everything), tensor.numpy())
        for output, tensor in zip(head, expected, strict=True)
        if output
    )


def _relu(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows, 0)


def _gelu(rows: np.ndarray) -> np.ndarray:
    return paddle.nn.functional.gelu(to_tensor(rows)).numpy()


def _sigmoid(rows: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -rows))


def _first_column(rows: np.ndarray) -> np.ndarray:
    return rows[:, 0]


def _second_column(rows: np.ndarray) -> np.ndarray:
    return rows[:, 1]


def possible_heads(transformer: Transformer, owner: Layer) -> Iterator[EncoderHead]:
    """What the forward pass of the model, or of its base model, may compute. Only a trial tells."""
    kind = type(owner).__name__
    if owner is transformer.base:
        yield HeadOutput(), HeadOutput(("pooler.dense", np.tanh), is_pooled=True)
        yield HeadOutput(), HeadOutput(("pooler.dense",), is_pooled=True)
        yield HeadOutput(), None
        yield (HeadOutput(),)
    elif kind.endswith("ForSequenceClassification"):
        yield (HeadOutput((f"{transformer.base_path}.pooler.dense", np.tanh, "classifier"), is_pooled=True),)
        yield (HeadOutput(("pre_classifier", _relu, "classifier"), is_pooled=True),)
        for activation in (np.tanh, _gelu):
            yield (HeadOutput(("classifier.dense", activation, "classifier.out_proj"), is_pooled=True),)
    elif kind.endswith("ForTokenClassification"):
        yield (HeadOutput(("classifier",)),)
    elif kind.endswith("ForQuestionAnswering"):
        for layer in ("classifier", "qa_outputs"):
            yield HeadOutput((layer, _first_column)), HeadOutput((layer, _second_column))
    elif kind in ("UIE", "UIEM"):
        yield HeadOutput(("linear_start", _sigmoid, _first_column)), HeadOutput(("linear_end", _sigmoid, _first_column))
