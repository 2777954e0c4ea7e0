"""A whole sequence classifier on arrays.

On a short sentence, the host's operators around the blocks would take a quarter of the time. And since the head reads
the first token alone, the last block need finish no other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from .. import plugins
from ..kernels.interface import Pass
from ..kernels.portable import normalize
from .calls import by_name, unsupported
from .family import Family, sublayer
from .layers import QuantizedLinear, has_hooks, is_plain, look_up, matrix_of
from .tensors import to_array, to_tensor, view

# The hidden layer of each head, its activation, and the output layer.
HEADS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray], str]] = {
    "BertForSequenceClassification": ("bert.pooler.dense", np.tanh, "classifier"),
    "ErnieForSequenceClassification": ("ernie.pooler.dense", np.tanh, "classifier"),
    "RobertaForSequenceClassification": ("classifier.dense", np.tanh, "classifier.out_proj"),
    "DistilBertForSequenceClassification": ("pre_classifier", lambda x: np.maximum(x, 0), "classifier"),
}
_ARGUMENTS = {"input_ids", "token_type_ids", "attention_mask"}


def _embed(family: Family, ids: np.ndarray, segments: np.ndarray) -> np.ndarray:
    embeddings = sublayer(family.base, family.architecture.embedding)
    parts, positions = embeddings._sub_layers, np.arange(ids.shape[1])
    if family.architecture.positions_follow_padding:
        real = ids != embeddings.padding_idx
        positions = real.cumsum(1) * real + embeddings.padding_idx
    hidden = look_up(parts["word_embeddings"], ids) + look_up(parts["position_embeddings"], positions)
    if "token_type_embeddings" in parts:
        hidden += look_up(parts["token_type_embeddings"], segments)
    if "task_type_embeddings" in parts:
        hidden += look_up(parts["task_type_embeddings"], np.array([embeddings.task_id]))
    norm = parts["layer_norm"]
    return normalize(family.norm(norm, view(norm.weight), view(norm.bias)), hidden)


def _is_untouched(layer: paddle.nn.Layer, blocks: paddle.nn.Layer) -> bool:
    """No hook would miss its call, and nothing wants gradients, outside the blocks."""
    wants_gradients = any(each is not None and not each.stop_gradient for each in layer._parameters.values())
    if has_hooks(layer) or layer.training or (wants_gradients and paddle.is_grad_enabled()):
        return False
    return all(child is blocks or _is_untouched(child, blocks) for child in layer._sub_layers.values())


def classifier_forward(model: paddle.nn.Layer, *args: Any, **kwargs: Any) -> Any:
    fusion, call, config = model.base_model._fusion, by_name(model, args, kwargs), model.config
    family, (dense, activation, output) = fusion.family, HEADS[type(model).__name__]
    head, mask, segments = (
        [sublayer(model, dense), sublayer(model, output)],
        call["attention_mask"],
        call.get("token_type_ids"),
    )
    if (
        unsupported(call, _ARGUMENTS, None)
        or any(
            getattr(config, name) for name in ("return_dict", "output_hidden_states", "output_attentions", "use_cache")
        )
        or getattr(config, "pool_act", "tanh") != "tanh"
        or any(each is not None and each.shape != call["input_ids"].shape for each in (mask, segments))
        or not all(isinstance(each, QuantizedLinear) or is_plain(each, paddle.nn.Linear) for each in head)
        or not _is_untouched(model, family.blocks)
        or isinstance(stack := fusion.stack(), str)
    ):
        return type(model).forward(model, *args, **kwargs)
    ids = to_array(call["input_ids"], "input_ids", True)
    if ids.ndim != 2 or not ids.size:
        raise ValueError(f"input_ids must have shape [batch, tokens], not {list(ids.shape)}")
    hidden = _embed(family, ids, np.zeros(1, int) if segments is None else to_array(segments, "token_type_ids", True))
    visible = ids != config.pad_token_id if mask is None else to_array(mask, "attention_mask") != 0
    cache = stack.new_cache(fusion.cache_formats, len(ids), ids.shape[1], transient=True)
    first, matmul = stack.run(Pass(hidden, cache, mask=visible, only_token=0))[:, 0], plugins.kernels().matmul
    return to_tensor(matmul(matrix_of(head[1]), activation(matmul(matrix_of(head[0]), first))))
