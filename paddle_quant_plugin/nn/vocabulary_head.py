"""An output head as a layer, for models that compute their logits by a bare matmul, which could not be swapped out.

Such a head shares its weight with the layer that owned the parameter, the holder. Unless the holder is an embedding, it
no longer computes with the parameter, which is then said to be lent to the head.
"""

from typing import NamedTuple

import paddle
from paddle.nn import Layer

_LENT = "_paddle_quant_lent"

_LANGUAGE_MODEL_HEADS = (
    "CausalLMHead",
    "DeepseekV2LMHead",
    "GPTLMHead",
    "GemmaLMHead",
    "JambaLMHead",
    "Linear_wo_bias",
    "LlamaLMHead",
    "MistralLMHead",
    "MixtralLMHead",
    "QWenLMHead",
    "Qwen2LMHead",
    "Qwen2MoeLMHead",
)
_TRANSPOSED_LINEAR = ("paddlenlp.layers.linear", "Linear")  # the head of BERT, ERNIE and RoBERTa

HEAD = "vocabulary_head"


class VocabularyHead(Layer):
    """An output head, whose `weight` is [vocabulary, width] if `transpose_y`, and else [width, vocabulary]."""

    def __init__(self, weight: paddle.Tensor, bias: paddle.Tensor | None = None, transpose_y: bool = True) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.transpose_y = transpose_y

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        logits = paddle.matmul(hidden, self.weight, transpose_y=self.transpose_y)
        return logits if self.bias is None else logits + self.bias


class _DroppedParameter(NamedTuple):
    """The shape and type of a parameter whose values are gone."""

    shape: list[int]

    @property
    def dtype(self) -> paddle.dtype:
        return paddle.float32


def lend_parameter(holder: Layer, name: str) -> None:
    """Marks a parameter as used only by a head. The holder keeps it so that its name in checkpoints stays the same."""
    vars(holder)[_LENT] = name


def lent_name(holder: Layer) -> str | None:
    """Returns the name of the parameter that this layer has lent to a head, if any."""
    return vars(holder).get(_LENT)


def _lent_parameters(model: Layer) -> list[tuple[Layer, str]]:
    """Returns the holder and the name of each lent parameter that has not been dropped."""
    names = {holder: lent_name(holder) for holder in model.sublayers(include_self=True)}
    return [(holder, name) for holder, name in names.items() if name and name in holder._parameters]


def drop_replaced_weights(model: Layer) -> None:
    """Frees the lent parameters whose heads have been quantized. Each leaves a stand-in with its shape and type."""
    in_use = {id(layer.weight) for layer in model.sublayers() if isinstance(layer, VocabularyHead)}
    for holder, name in _lent_parameters(model):
        if id(holder._parameters[name]) not in in_use:
            vars(holder)[name] = _DroppedParameter(list(holder._parameters.pop(name).shape))


def is_output_head(layer: Layer) -> bool:
    """Returns whether the layer is an output head that does one matmul to the vocabulary, but is no `nn.Linear`."""
    kind = type(layer)
    if kind is VocabularyHead or (kind.__module__, kind.__name__) == _TRANSPOSED_LINEAR:
        return True
    is_head_class = kind.__module__.startswith(("paddlenlp.", "paddlex.")) and kind.__name__ in _LANGUAGE_MODEL_HEADS
    return is_head_class and [name for name, value in layer._parameters.items() if value is not None] == ["weight"]


def is_transposed_head(layer: Layer) -> bool:
    """Returns whether the layer is an output head whose weight is [vocabulary, width]."""
    if not is_output_head(layer):
        return False
    if type(layer).__name__ == "GemmaLMHead":
        return bool(layer.config.tie_word_embeddings)
    return type(layer).__name__ in ("CausalLMHead", "Linear") or bool(getattr(layer, "transpose_y", False))


def tie_heads_to_embedding(model: Layer) -> None:
    """Replaces each lent parameter with the input embedding's weight, as Hugging Face's transformers ties them."""
    heads = [layer for layer in model.sublayers() if isinstance(layer, VocabularyHead)]
    for holder, name in _lent_parameters(model):
        table = model.get_input_embeddings().weight
        for head in heads:
            if head.weight is holder._parameters[name]:
                head.weight = table
        holder._parameters[name] = table
