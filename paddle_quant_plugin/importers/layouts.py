"""Tells Paddle's layout of a checkpoint from Hugging Face's, and refuses one that does not fit its model."""

import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle.nn import Layer

from ..checkpoints.lazy_tensors import LazyTensor
from ..checkpoints.weight_files import Weights
from ..errors import QuantizationError
from .folder_kinds import ModelConfig
from .hugging_face.config import mark_as_in_transformers
from .hugging_face.validation import require_same_head, require_understood
from .tensor_names import match

_BODY_PARAMETER = re.compile(r"(\.\d+\.|\bembeddings\.).*\.(weight|bias)$")
_NEVER_READ = (
    ".attn.bias",  # GPT-2's causal mask
    ".EncDecAttention.relative_attention_bias.weight",  # in the first T5 checkpoints; transformers drops it too
)


@dataclass(frozen=True)
class _Reading:
    """A checkpoint as it reads in one layout.

    Attributes:
        tensors: By the model's names, in its own layout.
        missing: The parameters that it has no tensor for.
        misshapen: Those whose tensors have another shape.
        unused_keys: Of the tensors that no parameter takes.
    """

    hugging_face: bool
    tensors: dict[str, LazyTensor]
    missing: list[str]
    misshapen: list[str]
    unused_keys: list[str]

    @property
    def misfits(self) -> int:
        return len(self.missing) + len(self.misshapen)


def _read_as(model: Layer, weights: Weights, hugging_face: bool) -> _Reading:
    matching = match(model, weights.tensors, hugging_face)
    tensors = {name: found.tensor(weights) for name, found in matching.matches.items()}
    missing = []
    misshapen = []
    for name, tensor in model.state_dict().items():
        shape = tuple(tensor.shape)
        if name in tensors:
            if tensors[name].shape != shape:
                misshapen.append(name)
        elif _is_unused_pooler(model, name):
            tensors[name] = LazyTensor(shape, partial(np.zeros, shape, np.float32))
        elif isinstance(tensor, paddle.base.framework.EagerParamBase):  # a buffer is computed, and may be missing
            missing.append(name)
    return _Reading(hugging_face, tensors, missing, misshapen, matching.unused_keys)


def _is_unused_pooler(model: Layer, name: str) -> bool:
    """PaddleNLP gives every BERT a pooler, and Hugging Face only those that read it."""
    reads_pooler = type(model).__name__.endswith(("SequenceClassification", "MultipleChoice"))
    return "pooler." in name and not reads_pooler


def _written_by_transformers(weights: Weights, config: ModelConfig) -> bool | None:
    """By the files' own word, and then by the config's. None if neither says."""
    if weights.framework in ("pt", "pd"):
        return weights.framework == "pt"
    if "paddlenlp_version" in config:
        return False
    if "transformers_version" in config:
        return True
    return False if weights.framework == "np" else None  # as PaddleNLP marks its safetensors


def _likeliest_reading(model: Layer, weights: Weights, config: ModelConfig, source: str) -> _Reading:
    """Names and shapes decide where they can. Both layouts fit where the names are the same and all matrices square."""
    as_paddle = _read_as(model, weights, hugging_face=False)
    by_transformers = _written_by_transformers(weights, config)
    if weights.framework == "pd" or (by_transformers is False and not as_paddle.misfits):
        return as_paddle
    as_hugging_face = _read_as(model, weights, hugging_face=True)
    if as_paddle.misfits and as_hugging_face.misfits and by_transformers is not None:
        return as_hugging_face if by_transformers else as_paddle
    if as_paddle.misfits or as_hugging_face.misfits:
        return min(as_paddle, as_hugging_face, key=lambda reading: reading.misfits)
    if by_transformers is None:
        raise QuantizationError(
            f"The tensors of {source} fit both Paddle's layout and Hugging Face's, and no file says which it is. "
            "Save the model again with save_pretrained."
        )
    return as_hugging_face


def matched_tensors(model: Layer, weights: Weights, config: ModelConfig, source: str) -> dict[str, LazyTensor]:
    """The tensors of the skeleton `model` by name, in its own layout. It is set up to compute what their source does.

    Args:
        config: The checkpoint's, with the caller's changes.
        source: What messages call the checkpoint.
    """
    reading = _likeliest_reading(model, weights, config, source)
    if reading.hugging_face:
        require_understood(config, type(model.config))
        require_same_head(config, model)
        mark_as_in_transformers(model, config)
    _require_fit(model, reading, weights, source)
    return reading.tensors


def _require_fit(model: Layer, reading: _Reading, weights: Weights, source: str) -> None:
    model_class = type(model).__name__
    left_over = [key for key in reading.unused_keys if _changes_the_output(key, weights.tensors[key])]
    if reading.hugging_face and left_over:
        raise QuantizationError(
            f"paddle-quant-plugin cannot read a {model_class} from this Hugging Face checkpoint: it knows no place for "
            f"{left_over[0]} in PaddleNLP's class. {source} itself may well be sound."
        )
    if reading.misshapen:
        name = reading.misshapen[0]
        raise QuantizationError(
            f"{name} has shape {list(reading.tensors[name].shape)} in {source}, and {model.state_dict()[name].shape} "
            f"in the {model_class} that PaddleNLP builds from its config. "
            "Either the config is another model's, or PaddleNLP lacks this form of the model."
        )
    if reading.missing:
        raise _missing(reading, model_class, source)
    if left_over:
        raise QuantizationError(
            f"{source} holds {left_over[0]}, for which the {model_class} of its config has no place, so it would run "
            "wrong. If a class of your own saved it, load it with that class, and call paddle_quant_plugin.quantize."
        )


def _missing(reading: _Reading, model_class: str, source: str) -> QuantizationError:
    name = reading.missing[0]
    if reading.hugging_face and reading.unused_keys:
        return QuantizationError(
            f"paddle-quant-plugin finds no tensor for {name} of a {model_class} in {source}, and no place for its "
            f"{reading.unused_keys[0]}. Either another class saved it, or we lack Hugging Face's names for this one."
        )
    if reading.hugging_face:
        return QuantizationError(
            f"paddle-quant-plugin finds no tensor for {name} of a {model_class} in {source}. "
            "Either another class saved it, or we lack Hugging Face's names for this one."
        )
    return QuantizationError(
        f"{source} has no tensor for {name}, which a {model_class} needs. Load it with the class that saved it."
    )


def _changes_the_output(key: str, stored: LazyTensor) -> bool:
    """Of a tensor that no parameter took. One outside the blocks and embeddings is of a head that this class lacks."""
    if not _BODY_PARAMETER.search(key) or key.endswith(_NEVER_READ):
        return False
    if key.endswith("_proj.bias"):  # PaddleNLP gives a merged LoRA layer a bias of zeros
        return bool(stored.read().any())
    return True
