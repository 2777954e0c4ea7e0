"""Gives a layer to each vocabulary head (LM head) that PaddleNLP computes as a bare matmul, so it can be quantized.

Most such matmuls are in the middle of a layer's `forward`, between the model and its loss. That layer is the *owner*.
Its `forward` is called with a proxy as `self`, in which the weight is a placeholder. A patch on Paddle's matmul turns a
product with a placeholder into a call of the new layer.
"""

import logging
from collections.abc import Callable, Container, Iterator
from types import FunctionType
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.nn import Layer

from ...nn.fused.change_detection import is_users_function
from ...nn.layers import QuantizedLayer
from ...nn.surgery import has_override, override, sublayer, users_instance_method
from ...nn.tensors import to_tensor
from ...nn.vocabulary_head import HEAD, VocabularyHead, lend_parameter, lent_name
from ..patches import VOCABULARY_HEADS
from ..patching import apply_on_first_use

_log = logging.getLogger(__name__)
# The path of the matmul's weight within each class of owner.
_WEIGHT_PATHS = {
    "BartForConditionalGeneration": "lm_head_weight",
    "BlenderbotForCausalLM": "lm_head_weight",
    "BlenderbotForConditionalGeneration": "lm_head_weight",
    "BlenderbotSmallForCausalLM": "lm_head_weight",
    "BlenderbotSmallForConditionalGeneration": "lm_head_weight",
    "MBartForConditionalGeneration": "lm_head_weight",
    "PegasusForConditionalGeneration": "lm_head_weight",
    "BloomLMHead": "decoder_weight",
    "ChatGLMHead": "decoder_weight",
    "ChineseBertLMPredictionHead": "decoder_weight",
    "GAUAlphaLMPredictionHead": "decoder_weight",
    "LukeLMHead": "decoder_weight",
    "MPNetLMHead": "decoder_weight",
    "MegatronBertLMPredictionHead": "decoder_weight",
    "NeZhaLMPredictionHead": "decoder_weight",
    "OPTLMHead": "decoder_weight",
    "RoFormerLMPredictionHead": "decoder_weight",
    "RoFormerv2LMPredictionHead": "decoder_weight",
    "UNIMOLMHead": "decoder_weight",
    "UnifiedTransformerLMHead": "decoder_weight",
    "XLNetLMHeadModel": "decoder_weight",
    "BigBirdLMPredictionHead": "decoder.weight",
    "Chatglmv2LMHead": "weight",
    "ConvBertGenerator": "convbert.embeddings.word_embeddings.weight",
    "ElectraGenerator": "electra.embeddings.word_embeddings.weight",
    "ErnieCodeForConditionalGeneration": "ErnieCode.shared.weight",
    "FNetLMPredictionHead": "decoder.weight",
    "FunnelForMaskedLM": "lm_head.weight",
    "GLMModel": "word_embeddings.weight",
    "MT5ForConditionalGeneration": "mt5.shared.weight",
    "T5ForConditionalGeneration": "t5.shared.weight",
}
_UNTIED_HEADS = ("lm_head", "generator_lm_head")  # a model with one of these never multiplies by its embedding
# These classes keep the matmul in a lambda, under this name.
_LAMBDA_NAMES = {"XLMRobertaLMHead": "decoder", "XLMPredLayer": "proj", "MambaForCausalLM": "lm_head"}


def _find_host_class(layer: Layer, names: Container[str]) -> type[Layer] | None:
    """Returns the PaddleNLP class with one of these names that the layer is an instance of, if there is one."""
    bases = (base for base in type(layer).__mro__ if base.__module__.startswith("paddlenlp."))
    return next((base for base in bases if base.__name__ in names), None)


def _find_weight_path(owner: Layer) -> str:
    host_class = _find_host_class(owner, _WEIGHT_PATHS)
    assert host_class
    return _WEIGHT_PATHS[host_class.__name__]


def _find_weight(owner: Layer) -> tuple[Layer, str]:
    """Returns the layer that holds the weight of the owner's bare matmul, and the weight's name there."""
    path, _, name = _find_weight_path(owner).rpartition(".")
    return sublayer(owner, path), name


def expose_heads(model: Layer) -> None:
    """Adds the heads' layers. The model's outputs and tensor names stay as they are, and a second call does nothing."""
    for layer in model.sublayers(include_self=True):
        _replace_lambda(model, layer)
        _add_head(layer)
        if HEAD in layer._sub_layers and _has_unmodified_forward(layer):
            override(layer, "forward", _forward_with_placeholder)


def _has_unmodified_forward(owner: Layer) -> bool:
    """Returns whether the owner runs PaddleNLP's own `forward`, which no user has overridden or patched."""
    host_class = _find_host_class(owner, _WEIGHT_PATHS)
    forward = type(owner).forward
    is_inherited = host_class is not None and forward is host_class.forward
    return is_inherited and not (users_instance_method(owner, "forward") or is_users_function(forward, ("paddlenlp",)))


def _replace_lambda(model: Layer, layer: Layer) -> None:
    """Replaces a lambda in which the layer keeps its matmul with a head that is tied to the embedding."""
    host_class = _find_host_class(layer, _LAMBDA_NAMES)
    name = host_class and _LAMBDA_NAMES[host_class.__name__]
    if name and isinstance(vars(layer).get(name), FunctionType):
        del vars(layer)[name]
        layer.add_sublayer(name, VocabularyHead(model.get_input_embeddings().weight, layer._parameters.get("bias")))


def _add_head(owner: Layer) -> None:
    """Gives an owner of a bare matmul a head that shares its weight. Any other layer is left as it is."""
    if HEAD in owner._sub_layers or not _find_host_class(owner, _WEIGHT_PATHS):
        return
    holder, name = _find_weight(owner)
    if not isinstance(holder, paddle.nn.Embedding):
        lend_parameter(holder, name)
    elif not owner._sub_layers.keys().isdisjoint(_UNTIED_HEADS):
        return
    is_transposed = _find_host_class(owner, ["Chatglmv2LMHead"]) is None
    owner.add_sublayer(HEAD, VocabularyHead(holder._parameters[name], transpose_y=is_transposed))


def _find_owners(model: Layer) -> Iterator[Layer]:
    return (layer for layer in model.sublayers(include_self=True) if HEAD in layer._sub_layers)


def find_unused_heads(model: Layer) -> list[Layer]:
    """Returns the heads that we added but that are never called, because their owner has a user's own `forward`.

    Such a `forward` gets no proxy. It calls PaddleNLP's code, which multiplies by the weight directly.
    """
    return [owner._sub_layers[HEAD] for owner in _find_owners(model) if not has_override(owner, "forward")]


def restore_float_weights(model: Layer, everywhere: bool = False) -> None:
    """Puts a dequantized copy of a quantized head's weight back where PaddleNLP's own code will read it.

    That code runs in an owner with a user's own `forward`. If `everywhere` is set, as for an export, it runs in every
    owner. A head that reads the embedding table directly has no weight of its own to restore.
    """
    for owner in _find_owners(model):
        head = owner._sub_layers[HEAD]
        holder, name = _find_weight(owner)
        host_code_runs = everywhere or not has_override(owner, "forward")
        if not (host_code_runs and isinstance(head, QuantizedLayer) and lent_name(holder) == name):
            continue
        if not everywhere:
            _log.warning("A %s has a forward of its own, so its vocabulary head runs in float.", type(owner).__name__)
        values = head.matrix().unpack().dequantize()
        weight = EagerParamBase.from_tensor(to_tensor(values.T if head.spec.transposed else values), trainable=False)
        vars(holder).pop(name, None)
        holder.add_parameter(name, weight)


class _Placeholder:
    """A stand-in for a head's weight, with the few members that PaddleNLP uses before the matmul."""

    is_distributed = False

    def __init__(self, head: Layer) -> None:
        self.head = head

    @property
    def T(self) -> "_Placeholder":
        return self

    def cast(self, dtype: object) -> "_Placeholder":
        return self


class _LayerProxy:
    """A proxy for a layer, in which the chain of attributes in `path` leads to the `placeholder`."""

    def __init__(self, layer: Layer, path: list[str], placeholder: _Placeholder) -> None:
        vars(self).update(_layer=layer, _path=path, _placeholder=placeholder)

    def __getattr__(self, name: str) -> Any:
        first, *rest = self._path
        if name == first:
            return _LayerProxy(getattr(self._layer, name), rest, self._placeholder) if rest else self._placeholder
        if name == "get_input_embeddings":  # ELECTRA's generator reaches its weight this way
            return lambda: _LayerProxy(self._layer.get_input_embeddings(), self._path[-1:], self._placeholder)
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._layer, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return self._layer(*args, **kwargs)


def _forward_with_placeholder(owner: Layer, *args: Any, **kwargs: Any) -> object:
    """Replaces an owner's `forward`. It runs PaddleNLP's code on a proxy, so that the matmul calls the head's layer."""
    forward = type(owner).forward
    if is_users_function(forward, ("paddlenlp",)):
        raise TypeError(f"{forward.__qualname__} was patched after the model was built; load the model again")
    apply_on_first_use(VOCABULARY_HEADS)
    proxy = _LayerProxy(owner, _find_weight_path(owner).split("."), _Placeholder(owner._sub_layers[HEAD]))
    return forward(proxy, *args, **kwargs)


def wrap_matmul(original: Callable) -> Callable:
    """Returns a matmul that calls the head's layer if the second operand is a placeholder."""

    def product(*args: Any, **kwargs: Any) -> object:
        if len(args) > 1 and type(args[1]) is _Placeholder:
            return args[1].head(args[0])
        return original(*args, **kwargs)

    return product
