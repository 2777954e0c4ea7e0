"""A whole sequence classifier on arrays.

On a short sentence, the host's operators around the blocks would take a quarter of the time. And since the head reads
the first token alone, the last block need finish no other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.nn import Layer

from ... import plugins
from ...kernels.interface import Pass
from ...nn.fused.text import TextTransformer
from ...nn.fused.transformer import Transformer
from ...nn.layers import QuantizedLinear, is_plain, look_up, matrix_of
from ...nn.state import fusion_of
from ...nn.surgery import evaluating, sublayer, without_hooks
from ...nn.tensors import to_array, to_tensor
from ..calls import Arguments, by_name, route_of
from .unread_cache import UnreadCache

_SUPPORTED = {"input_ids", "token_type_ids", "attention_mask"}
_OTHER_OUTPUTS = ("return_dict", "output_hidden_states", "output_attentions")


class _Head(NamedTuple):
    """With `gives_cache`, the model returns its keys and values after the logits if its config has `use_cache`."""

    hidden_layer: str
    activation: Callable[[np.ndarray], np.ndarray]
    output_layer: str
    gives_cache: bool = False


def _relu(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, 0)


_HEADS = {
    "BertForSequenceClassification": _Head("bert.pooler.dense", np.tanh, "classifier", gives_cache=True),
    "ErnieForSequenceClassification": _Head("ernie.pooler.dense", np.tanh, "classifier"),
    "RobertaForSequenceClassification": _Head("classifier.dense", np.tanh, "classifier.out_proj"),
    "DistilBertForSequenceClassification": _Head("pre_classifier", _relu, "classifier"),
}


def computes_the_same(transformer: Transformer) -> bool:
    """Whether the model is one of the host's own classifiers, whose embedding is what `_embed` computes."""
    kind = type(transformer.model)
    is_known = kind.__module__.startswith("paddlenlp.") and kind.__name__ in _HEADS
    if not (is_known and isinstance(transformer, TextTransformer)):
        return False
    sample = transformer.trial_tokens()
    with evaluating(transformer.base), without_hooks(transformer.base):
        expected = transformer.embed([sample])
    return np.allclose(_embed(transformer, sample.ids[None], sample.segments[None]), expected, rtol=1e-3, atol=1e-3)


def _embed(transformer: Transformer, ids: np.ndarray, segments: np.ndarray) -> np.ndarray:
    embeddings = sublayer(transformer.base, transformer.table.embedding)
    parts = embeddings._sub_layers
    positions = np.arange(ids.shape[1])
    if transformer.table.positions_follow_padding:
        is_real = ids != embeddings.padding_idx
        positions = is_real.cumsum(1) * is_real + embeddings.padding_idx
    hidden = look_up(parts["word_embeddings"], ids) + look_up(parts["position_embeddings"], positions)
    if "token_type_embeddings" in parts:
        hidden += look_up(parts["token_type_embeddings"], segments)
    if "task_type_embeddings" in parts:
        hidden += look_up(parts["task_type_embeddings"], np.array([embeddings.task_id]))
    return transformer.normalize(parts["layer_norm"], hidden)


def _is_plain_call(transformer: Transformer, call: Arguments, head_layers: list[Layer]) -> bool:
    model = transformer.model
    per_token = [call[name] for name in ("attention_mask", "token_type_ids") if call.get(name) is not None]
    return (
        not any(getattr(model.config, name) for name in _OTHER_OUTPUTS)
        and getattr(model.config, "pool_act", "tanh") == "tanh"
        and all(tensor.shape == call["input_ids"].shape for tensor in per_token)
        and all(isinstance(layer, QuantizedLinear) or is_plain(layer, paddle.nn.Linear) for layer in head_layers)
    )


def classifier_forward(model: Layer, *args: Any, **kwargs: Any) -> object:
    fusion = fusion_of(model)
    transformer = fusion.transformer
    if not fusion.may_skip_surroundings():
        return type(model).forward(model, *args, **kwargs)
    call = by_name(model, args, kwargs)
    head = _HEADS[type(model).__name__]
    hidden_layer = sublayer(model, head.hidden_layer)
    output_layer = sublayer(model, head.output_layer)
    stack = route_of(fusion, call, _SUPPORTED).stack
    if stack is None or not _is_plain_call(transformer, call, [hidden_layer, output_layer]):
        return type(model).forward(model, *args, **kwargs)

    ids = to_array(call["input_ids"], "input_ids", integers=True)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must have shape [batch, tokens], not {list(ids.shape)}")
    segments = np.zeros(1, int)
    if call.get("token_type_ids") is not None:
        segments = to_array(call["token_type_ids"], "token_type_ids", integers=True)
    visible = ids != model.config.pad_token_id
    if call["attention_mask"] is not None:
        visible = to_array(call["attention_mask"], "attention_mask") != 0

    hidden = _embed(transformer, ids, segments)
    cache = stack.new_cache(fusion.cache_formats, len(ids), ids.shape[1], transient=True)
    first_tokens = stack.run(Pass(hidden, cache, mask=visible, only_token=0))[:, 0]
    matmul = plugins.kernels().matmul
    pooled = head.activation(matmul(matrix_of(hidden_layer), first_tokens))
    logits = to_tensor(matmul(matrix_of(output_layer), pooled))
    fusion.note_path(None)
    if not (head.gives_cache and model.config.use_cache):
        return logits
    inputs = {name: call[name].clone() for name in _SUPPORTED if call.get(name) is not None}
    return logits, UnreadCache(lambda: type(model).forward(model, **inputs)[1])
