"""Gives a layer to the vocabulary heads that PaddleNLP computes as a bare product.

Most do so in the midst of a forward method, between a model and its loss. That method is called with a view of the
model, in which the weight is a placeholder. A patch on Paddle's products turns one with a placeholder into a call of
the new layer.
"""

import logging
from collections.abc import Callable, Container, Iterator
from types import FunctionType
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.nn import Layer

from ...nn.fused.change_detection import is_users
from ...nn.layers import QuantizedLayer
from ...nn.surgery import has_override, override, own_method, sublayer
from ...nn.tensors import to_tensor
from ...nn.vocabulary_head import HEAD, VocabularyHead, lend, lent_name
from ..patches import VOCABULARY_HEADS
from ..patching import apply_on_first_use

_log = logging.getLogger(__name__)
_WEIGHT_OF_CLASS = {
    **dict.fromkeys(
        (
            "BartForConditionalGeneration",
            "BlenderbotForCausalLM",
            "BlenderbotForConditionalGeneration",
            "BlenderbotSmallForCausalLM",
            "BlenderbotSmallForConditionalGeneration",
            "MBartForConditionalGeneration",
            "PegasusForConditionalGeneration",
        ),
        "lm_head_weight",
    ),
    **dict.fromkeys(
        (
            "BloomLMHead",
            "ChatGLMHead",
            "ChineseBertLMPredictionHead",
            "GAUAlphaLMPredictionHead",
            "LukeLMHead",
            "MPNetLMHead",
            "MegatronBertLMPredictionHead",
            "NeZhaLMPredictionHead",
            "OPTLMHead",
            "RoFormerLMPredictionHead",
            "RoFormerv2LMPredictionHead",
            "UNIMOLMHead",
            "UnifiedTransformerLMHead",
            "XLNetLMHeadModel",
        ),
        "decoder_weight",
    ),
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
# These keep the product in a lambda, under this name.
_LAMBDA_OF_CLASS = {"XLMRobertaLMHead": "decoder", "XLMPredLayer": "proj", "MambaForCausalLM": "lm_head"}


def _host_class(layer: Layer, names: Container[str]) -> type[Layer] | None:
    """The one of these that the layer's class is, or derives from."""
    kinds = (kind for kind in type(layer).__mro__ if kind.__module__.startswith("paddlenlp."))
    return next((kind for kind in kinds if kind.__name__ in names), None)


def _weight_path(owner: Layer) -> str:
    kind = _host_class(owner, _WEIGHT_OF_CLASS)
    assert kind
    return _WEIGHT_OF_CLASS[kind.__name__]


def _weight_place(owner: Layer) -> tuple[Layer, str]:
    """Returns the layer that holds the weight of the owner's bare product, and its name there."""
    path, _, name = _weight_path(owner).rpartition(".")
    return sublayer(owner, path), name


def expose_heads(model: Layer) -> None:
    """The model computes what it did, and its tensors keep their names. Calling this again does no harm."""
    for layer in model.sublayers(include_self=True):
        _replace_lambda(model, layer)
        _add_head(layer)
        if HEAD in layer._sub_layers and _has_hosts_forward(layer):
            override(layer, "forward", _forward)


def _has_hosts_forward(owner: Layer) -> bool:
    kind = _host_class(owner, _WEIGHT_OF_CLASS)
    forward = type(owner).forward
    is_inherited = kind is not None and forward is kind.forward
    return is_inherited and not (own_method(owner, "forward") or is_users(forward, ("paddlenlp",)))


def _replace_lambda(model: Layer, layer: Layer) -> None:
    kind = _host_class(layer, _LAMBDA_OF_CLASS)
    name = kind and _LAMBDA_OF_CLASS[kind.__name__]
    if name and isinstance(vars(layer).get(name), FunctionType):
        del vars(layer)[name]
        layer.add_sublayer(name, VocabularyHead(model.get_input_embeddings().weight, layer._parameters.get("bias")))


def _add_head(owner: Layer) -> None:
    if HEAD in owner._sub_layers or not _host_class(owner, _WEIGHT_OF_CLASS):
        return
    holder, name = _weight_place(owner)
    if not isinstance(holder, paddle.nn.Embedding):
        lend(holder, name)
    elif not owner._sub_layers.keys().isdisjoint(_UNTIED_HEADS):
        return
    is_transposed = _host_class(owner, ["Chatglmv2LMHead"]) is None
    owner.add_sublayer(HEAD, VocabularyHead(holder._parameters[name], transpose_y=is_transposed))


def _owners(model: Layer) -> Iterator[Layer]:
    return (layer for layer in model.sublayers(include_self=True) if HEAD in layer._sub_layers)


def unused_heads(model: Layer) -> list[Layer]:
    """Those whose owners have a forward of the user's, which ends in the host's bare product."""
    return [owner._sub_layers[HEAD] for owner in _owners(model) if not has_override(owner, "forward")]


def restore_float_weights(model: Layer, everywhere: bool = False) -> None:
    """Gives the host's own code a float copy of each quantized head's weight, where that code is going to run."""
    for owner in _owners(model):
        head = owner._sub_layers[HEAD]
        holder, name = _weight_place(owner)
        if not isinstance(head, QuantizedLayer) or lent_name(holder) != name:
            continue
        if not (everywhere or head in unused_heads(model)):
            continue
        if not everywhere:
            _log.warning("A %s has a forward of its own, so its vocabulary head runs in float.", type(owner).__name__)
        values = head.matrix().unpack().dequantize()
        weight = EagerParamBase.from_tensor(to_tensor(values.T if head.spec.transposed else values), trainable=False)
        vars(holder).pop(name, None)
        holder.add_parameter(name, weight)


class _Placeholder:
    """Stands for a head's weight, and answers what the hosts ask of that on their way to the product."""

    is_distributed = False

    def __init__(self, head: Layer) -> None:
        self.head = head

    @property
    def T(self) -> "_Placeholder":
        return self

    def cast(self, dtype: object) -> "_Placeholder":
        return self


class _View:
    """Stands for a layer, but gives the `placeholder` at the end of the attributes in `path`."""

    def __init__(self, layer: Layer, path: list[str], placeholder: _Placeholder) -> None:
        vars(self).update(_layer=layer, _path=path, _placeholder=placeholder)

    def __getattr__(self, name: str) -> Any:
        first, *rest = self._path
        if name == first:
            return _View(getattr(self._layer, name), rest, self._placeholder) if rest else self._placeholder
        if name == "get_input_embeddings":  # ELECTRA's generator reaches its weight this way
            return lambda: _View(self._layer.get_input_embeddings(), self._path[-1:], self._placeholder)
        return getattr(self._layer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._layer, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return self._layer(*args, **kwargs)


def _forward(owner: Layer, *args: Any, **kwargs: Any) -> object:
    forward = type(owner).forward
    if is_users(forward, ("paddlenlp",)):
        raise TypeError(f"{forward.__qualname__} was patched after the model was built; load the model again")
    apply_on_first_use(VOCABULARY_HEADS)
    view = _View(owner, _weight_path(owner).split("."), _Placeholder(owner._sub_layers[HEAD]))
    return forward(view, *args, **kwargs)


def calling_heads(original: Callable) -> Callable:
    def product(*args: Any, **kwargs: Any) -> object:
        if len(args) > 1 and type(args[1]) is _Placeholder:
            return args[1].head(args[0])
        return original(*args, **kwargs)

    return product
