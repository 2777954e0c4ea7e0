"""Puts a PaddleNLP encoder on the fused path, which runs all its transformer blocks in one native call.

The *encoder* is the layer that holds the blocks (`Transformer.blocks_parent`). The families differ in how they call it
and in what it returns. The embeddings before it and the task head after it also bypass Paddle and run on NumPy arrays,
if a *trial* on made-up inputs shows that this matches the code of PaddleNLP (the *host*).
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPastAndCrossAttentions

from ...nn.fused.calls import Arguments, bind_arguments, has_users_forward, is_set, only_hides_padding, route_call
from ...nn.fused.change_detection import is_users_function
from ...nn.fused.encoder import (
    ArrayForward,
    EncoderHead,
    HeadOutput,
    LazyTuple,
    Packing,
    config_options,
    embed_packed,
    has_plain_layers,
    read_tokens,
    run_encoder,
    visible_tokens,
)
from ...nn.fused.fusion import Fusion, get_fusion
from ...nn.fused.transformer import NotFusable, Transformer
from ...nn.surgery import evaluating, replacing_forward, users_instance_method, without_hooks
from ...nn.tensors import to_array, to_tensor

_MAX_PADDING_BIAS = -1e4  # the host adds this, or less, to the attention scores of padding
_PADDLE_MASK_SCALE = np.float32(1e9)  # Paddle's own layers subtract this from those scores
_TOLERANCE = 2e-3  # a quantized projection may round its input differently on arrays


def install_encoder(fusion: Fusion) -> None:
    """Replaces the encoder's `forward`, and also the base model's and the model's `forward` if their trials pass."""
    transformer = fusion.transformer
    fusion.override(transformer.blocks_parent, "forward", _encoder_forward)
    for owner in dict.fromkeys([transformer.base, transformer.model]):  # a model without a head is its own base
        if users_instance_method(owner, "forward") or is_users_function(type(owner).forward, transformer.host_packages):
            continue
        on_arrays = _find_array_forward(transformer, owner)
        if on_arrays:
            fusion.override(owner, "forward", on_arrays.forward)


class EncoderCall:
    """One call of an encoder. Every family passes the `hidden` states first, the `mask` second, and then `options`."""

    def __init__(self, encoder: Layer, /, *args: Any, **kwargs: Any) -> None:
        self._encoder = encoder
        self.options = bind_arguments(encoder, args, kwargs)
        hidden_name, mask_name, *_ = self.options
        self.hidden: paddle.Tensor = self.options.pop(hidden_name)
        self.mask: paddle.Tensor | None = self.options.pop(mask_name)
        self._converts_mask = mask_name == "src_mask"  # Paddle's own layers take ones and zeros too

    def read_token_mask(self) -> np.ndarray | None:
        """Returns which tokens are not padding, as bool [batch, tokens], or None if the mask is no padding mask."""
        batch, tokens = self.hidden.shape[:2]
        if self.mask is None:
            return np.ones((batch, tokens), bool)
        values = to_array(self.mask, "attention_mask")
        if values.shape != (batch, 1, 1, tokens):
            return None
        values = values.reshape(batch, tokens)
        if values.dtype.kind != "f" and self._converts_mask:
            return values != 0 if only_hides_padding(values) else None
        bias = values.astype(np.float64) - values.max(1, keepdims=True)
        visible = bias == 0
        return visible if (visible | (bias <= _MAX_PADDING_BIAS)).all() else None

    def read_attention_bias(self) -> np.ndarray:
        """Returns the mask as the host adds it to the attention scores: float32 [batch, heads or 1, tokens, tokens]."""
        batch, tokens = self.hidden.shape[:2]
        values = to_array(self.mask, "attention_mask")
        bias = values.astype(np.float32)
        if values.dtype.kind != "f" and self._converts_mask:
            bias = (bias - 1) * _PADDLE_MASK_SCALE
        heads = values.shape[-3] if values.ndim > 2 else 1
        try:
            return np.ascontiguousarray(np.broadcast_to(bias, (batch, heads, tokens, tokens)))
        except ValueError:
            shape = list(values.shape)
            raise ValueError(f"an attention_mask of shape {shape} does not fit {batch} × {tokens} tokens") from None

    def make_result(self, output: paddle.Tensor) -> object:
        """Wraps the last block's `output` as the host's encoder would return it.

        Any other part of that return value, such as the KV cache, is lazy: the host computes it only if it is read.
        """
        class_name = type(self._encoder).__name__
        if class_name == "MPNetEncoder":
            layer_outputs = _LayerOutputs(lambda: self._run_host()[0])
            layer_outputs.last = output
            return layer_outputs, LazyTuple(lambda: self._run_host()[1])
        # The host passes `use_cache` as an attribute.
        present = LazyTuple(self._compute_cache) if getattr(self._encoder, "_use_cache", False) else None
        if self.options.get("return_dict"):
            return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=output, past_key_values=present)
        if present is not None:
            return output, present
        return (output,) if class_name == "XLMRobertaEncoder" else output

    def _run_host(self) -> Any:
        return type(self._encoder).forward(self._encoder, self.hidden, self.mask)

    def _compute_cache(self) -> tuple:
        self._encoder._use_cache = True
        _, cache = self._run_host()
        return cache


class _LayerOutputs(LazyTuple):
    """The output of every block, as MPNet's encoder returns them.

    MPNet itself reads only the `last` output, which is stored. Reading any other runs the host's blocks.
    """

    last: paddle.Tensor

    def __getitem__(self, index: Any) -> Any:
        return self.last if index == -1 else super().__getitem__(index)


def _encoder_forward(encoder: Layer, *args: Any, **kwargs: Any) -> object:
    """Runs the blocks on the fused path, or through the host's own `forward` if that path cannot serve the call."""
    fusion = get_fusion(encoder)
    if has_users_forward(fusion, encoder):
        return type(encoder).forward(encoder, *args, **kwargs)
    call = EncoderCall(encoder, *args, **kwargs)

    route = route_call(fusion, call.options, {"return_dict"}, call.hidden)
    if route.stack is None:
        fusion.note_path(route.fallback_reason)
        return type(encoder).forward(encoder, *args, **kwargs)
    hidden = to_array(call.hidden, "the encoder's input", integers=False)
    if hidden.ndim != 3 or not hidden.size:
        raise ValueError(f"the encoder's input must have shape [batch, tokens, width], not {list(hidden.shape)}")
    visible = call.read_token_mask()
    bias = call.read_attention_bias() if visible is None else None
    packing = Packing(np.ones(hidden.shape[:2], bool) if visible is None else visible)
    rows = run_encoder(fusion.transformer, route.stack, packing.pack(hidden), packing, bias)
    fusion.note_path(None)
    return call.make_result(to_tensor(packing.unpack(fusion.transformer.final_norm(rows))))


class _HostTrial(NamedTuple):
    """The record of one trial `call` of the host's `forward`.

    Attributes:
        embeddings: The input that the host gave its blocks.
        visible: Which tokens the host's mask left visible, or None if that mask hides more than padding.
        final: The noise that stood in for the blocks' output.
        outputs: What the host computed from that noise.
    """

    call: Arguments
    embeddings: np.ndarray
    visible: np.ndarray | None
    final: np.ndarray
    outputs: tuple


def _find_array_forward(transformer: Transformer, owner: Layer) -> ArrayForward | None:
    """Returns a replacement for the owner's `forward` that works on NumPy arrays, or None if none passes the trials.

    The `owner` is the model or its base model. Its task head is found by trying each of the heads that it may have.
    """
    heads = [head for head in _list_possible_heads(transformer, owner) if has_plain_layers(owner, head)]
    if not heads:
        return None
    try:
        trials = [_run_trial(transformer, owner, call) for call in _make_trial_calls(transformer, owner)]
        ids = trials[0].call["input_ids"].numpy()
        pad_ids = tuple(set(ids[~np.asarray(trials[0].visible)].tolist()))
        if not all(_embeddings_match(transformer, trial, pad_ids) for trial in trials):
            return None
        gives_cache = isinstance(trials[0].outputs[-1], LazyTuple)
        head = next((head for head in heads if _head_matches(owner, head, trials[0], gives_cache)), None)
    except Exception:  # a family with other inputs or other embeddings may raise anything
        return None
    return ArrayForward(head, pad_ids, gives_cache, config_options(owner)) if head else None


def _make_trial_calls(transformer: Transformer, owner: Layer) -> list[Arguments]:
    """Returns two calls: one with token ids alone, among them every usual pad id, and one with all usual inputs."""
    text = transformer.trial_ids()
    ids = np.stack([text, text[::-1]])
    ids[0, -3:] = 0, 1, owner.config.pad_token_id or 0
    inputs = {
        "input_ids": ids,
        "token_type_ids": ids % max(1, getattr(owner.config, "type_vocab_size", 1)),
        "position_ids": ids % len(text),
        "attention_mask": ids % 2,
    }
    parameters = inspect.signature(type(owner).forward).parameters
    return [{"input_ids": to_tensor(ids)}, {name: to_tensor(inputs[name]) for name in inputs if name in parameters}]


def _run_trial(transformer: Transformer, owner: Layer, call: Arguments) -> _HostTrial:
    """Runs the host's `forward` with noise in place of its blocks, whose quantization error would blur the trial."""
    seen: dict[str, Any] = {}

    def skip_blocks(*args: Any, **kwargs: Any) -> object:
        inner = EncoderCall(transformer.blocks_parent, *args, **kwargs)
        if any(is_set(value) for name, value in inner.options.items() if name != "return_dict"):
            raise NotFusable("the config asks the blocks for more than their output")
        final = np.random.default_rng(0).standard_normal(inner.hidden.shape, np.float32)
        seen.update(embeddings=inner.hidden.numpy(), visible=inner.read_token_mask(), final=final)
        return inner.make_result(paddle.to_tensor(final))

    base = transformer.base
    forwards: dict[Layer, Callable] = {transformer.blocks_parent: skip_blocks, base: partial(type(base).forward, base)}
    with evaluating(owner), without_hooks(owner), replacing_forward(forwards):
        output = type(owner).forward(owner, **{name: tensor.clone() for name, tensor in call.items()})
    return _HostTrial(call, **seen, outputs=output if isinstance(output, tuple) else (output,))


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    error = np.linalg.norm(actual - expected) if actual.shape == expected.shape else np.inf
    return bool(error <= _TOLERANCE * np.linalg.norm(expected))


def _embeddings_match(transformer: Transformer, trial: _HostTrial, pad_ids: tuple[int, ...]) -> bool:
    """Returns whether our code on arrays computes the embeddings and the mask that the host gave its blocks."""
    tokens = read_tokens(trial.call)
    packing = Packing(np.ones(tokens.ids.shape, bool))
    if trial.visible is None or not np.array_equal(visible_tokens(pad_ids, tokens, trial.call), trial.visible):
        return False
    return _is_close(packing.unpack(embed_packed(transformer, tokens, packing)), trial.embeddings)


def _head_matches(owner: Layer, head: EncoderHead, trial: _HostTrial, gives_cache: bool) -> bool:
    """Returns whether this head computes the host's outputs from the trial's final hidden states."""
    expected = trial.outputs[:-1] if gives_cache else trial.outputs
    if [output is None for output in head] != [tensor is None for tensor in expected]:
        return False
    packing = Packing(np.ones(trial.final.shape[:2], bool))
    rows = packing.pack(trial.final)
    pairs = zip(head, expected, strict=True)
    return all(_is_close(output.compute(owner, rows, packing), tensor.numpy()) for output, tensor in pairs if output)


def _relu(rows: np.ndarray) -> np.ndarray:
    return np.maximum(rows, 0)


def _gelu(rows: np.ndarray) -> np.ndarray:
    return paddle.nn.functional.gelu(to_tensor(rows)).numpy()


def _sigmoid(rows: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -rows))


def _list_possible_heads(transformer: Transformer, owner: Layer) -> Iterator[EncoderHead]:
    """Yields what the `forward` of the model, or of its base model, may compute from the final states."""
    class_name = type(owner).__name__
    first_column = itemgetter(np.s_[:, 0])
    if owner is transformer.base:
        yield HeadOutput(), HeadOutput(("pooler.dense", np.tanh), is_pooled=True)
        yield HeadOutput(), HeadOutput(("pooler.dense",), is_pooled=True)
        yield HeadOutput(), None
        yield (HeadOutput(),)
    elif class_name.endswith("ForSequenceClassification"):
        yield (HeadOutput((f"{transformer.base_path}.pooler.dense", np.tanh, "classifier"), is_pooled=True),)
        yield (HeadOutput(("pre_classifier", _relu, "classifier"), is_pooled=True),)
        for activation in (np.tanh, _gelu):
            yield (HeadOutput(("classifier.dense", activation, "classifier.out_proj"), is_pooled=True),)
    elif class_name.endswith("ForTokenClassification"):
        yield (HeadOutput(("classifier",)),)
    elif class_name.endswith("ForQuestionAnswering"):
        for layer in ("classifier", "qa_outputs"):
            yield HeadOutput((layer, first_column)), HeadOutput((layer, itemgetter(np.s_[:, 1])))
    elif class_name in ("UIE", "UIEM"):
        yield HeadOutput(("linear_start", _sigmoid, first_column)), HeadOutput(("linear_end", _sigmoid, first_column))
