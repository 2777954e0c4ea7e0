"""PaddleNLP's vocabulary heads that are layers of one product, but no plain `nn.Linear`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle.nn import Layer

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
_OUR_HEAD = ("paddle_quant_plugin.nn.vocabulary_head", "VocabularyHead")


def is_output_head(layer: Layer) -> bool:
    kind = type(layer)
    if (kind.__module__, kind.__name__) in (_TRANSPOSED_LINEAR, _OUR_HEAD):
        return True
    is_head_class = kind.__module__.startswith("paddlenlp.") and kind.__name__ in _LANGUAGE_MODEL_HEADS
    return is_head_class and [name for name, value in layer._parameters.items() if value is not None] == ["weight"]


def head_is_transposed(head: Layer) -> bool:
    """Whether its weight is [vocabulary, width]."""
    kind = type(head)
    if kind.__name__ == "GemmaLMHead":
        return bool(head.config.tie_word_embeddings)
    if kind.__name__ == "CausalLMHead" or (kind.__module__, kind.__name__) == _TRANSPOSED_LINEAR:
        return True
    return bool(getattr(head, "transpose_y", False))
