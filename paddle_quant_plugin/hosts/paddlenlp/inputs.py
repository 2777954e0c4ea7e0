"""Token samples as the arguments of a PaddleNLP model."""

import inspect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import paddle
from paddle.nn import Layer

from ...datasets.samples import TokenSample
from ...nn.tensors import to_tensor
from ...workflows.dynamic.runner import call

_CHOICES = 2


def has_decoder(model: Layer) -> bool:
    """Whether it is an encoder-decoder."""
    return "decoder_input_ids" in inspect.signature(type(model).forward).parameters


def token_tensors(samples: Sequence[TokenSample]) -> dict[str, paddle.Tensor]:
    """For samples of one length."""
    tensors = {"input_ids": to_tensor(np.stack([sample.ids for sample in samples]))}
    segments = np.stack([sample.segments for sample in samples])
    if segments.any():
        tensors["token_type_ids"] = to_tensor(segments)
    return tensors


def call_on_tokens(model: Layer, samples: Sequence[TokenSample], with_mask: bool) -> object:
    """Without a mask, a model hides its padding token wherever it stands. But not every family takes a plain one."""
    if reads_end_token(model):
        samples = [_with_end_token(sample, model.config.eos_token_id) for sample in samples]
    tensors = token_tensors(samples)
    if with_mask:
        tensors["attention_mask"] = paddle.ones_like(tensors["input_ids"])
    taken = inspect.signature(type(model).forward).parameters
    if "omask_positions" in taken:
        tensors = _with_options(tensors)
    elif is_prefix_model(model):
        tensors |= prefix_inputs(tensors["input_ids"])
    elif chooses(model):
        count = getattr(model, "num_choices", _CHOICES)
        tensors = {name: paddle.stack([tensor] * count, axis=1) for name, tensor in tensors.items()}
    elif has_decoder(model):
        tensors["decoder_input_ids"] = to_tensor(np.stack([_decoder_input(model, sample) for sample in samples]))
    return call(model, tensors)


def reads_end_token(model: Layer) -> bool:
    """BART's classifier does, and fails on noise that has none, or on a batch whose rows have unlike counts."""
    return has_decoder(model) and type(model).__name__.endswith("SequenceClassification")


def _with_end_token(sample: TokenSample, end_id: int) -> TokenSample:
    return sample if end_id in sample.ids else replace(sample, ids=np.append(sample.ids[:-1], end_id))


def is_prefix_model(model: Layer) -> bool:
    """An encoder that writes, under a mask that its caller builds. It fails without positions and segments, too."""
    return model.config.model_type in ("unimo", "unified_transformer")


def _positions_of(ids: paddle.Tensor) -> paddle.Tensor:
    batch, tokens = ids.shape
    return to_tensor(np.tile(np.arange(tokens, dtype=np.int64), (batch, 1)))


def prefix_inputs(ids: paddle.Tensor) -> dict[str, paddle.Tensor]:
    """With which each token sees those before it."""
    batch, tokens = ids.shape
    return {
        "token_type_ids": paddle.zeros_like(ids),
        "position_ids": _positions_of(ids),
        "attention_mask": paddle.triu(paddle.full([batch, 1, tokens, tokens], -1e4), 1),
    }


def generation_inputs(model: Layer, ids: paddle.Tensor) -> dict[str, object]:
    """What `generate` needs besides the `ids` of one prompt."""
    if is_prefix_model(model):
        return {**prefix_inputs(ids)}
    inputs: dict[str, object] = {"attention_mask": paddle.ones_like(ids)}
    if has_decoder(model):
        inputs |= {"decoder_start_token_id": _start_id(model), "use_cache": True}
    return inputs


def chooses(model: Layer) -> bool:
    """Whether it takes several texts for each sample."""
    return any(kind.__name__.endswith("MultipleChoice") for kind in type(model).__mro__)


def masks_itself(model: Layer) -> bool:
    """UIE-M is trained and run without a mask, and then hides its first token, whose id it takes for padding."""
    return any(kind.__name__ == "UIEM" for kind in type(model).__mro__)


def _start_id(model: Layer) -> int:
    """The token that an encoder-decoder's output follows."""
    config = model.config
    return next((each for each in (config.decoder_start_token_id, config.bos_token_id) if each is not None), 0)


def _decoder_input(model: Layer, sample: TokenSample) -> np.ndarray:
    """Without a target, the decoder repeats the text, as it does in BART's classifiers."""
    target = sample.ids if sample.target is None else sample.target
    return np.concatenate([[_start_id(model)], target[:-1]])


def _with_options(tensors: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """UTC scores some positions, where its prompt has the options, against another. Here they are a text's first."""
    ids = tensors["input_ids"]
    batch, tokens = ids.shape
    options = np.minimum(np.arange(1, 1 + _CHOICES, dtype=np.int64), tokens - 1)
    defaults = {
        "token_type_ids": paddle.zeros_like(ids),
        "position_ids": _positions_of(ids),
        "attention_mask": paddle.ones_like(ids),
        "omask_positions": to_tensor(np.tile(options, (batch, 1))),
        "cls_positions": to_tensor(np.zeros(batch, np.int64)),
    }
    return defaults | tensors


def padded(samples: Sequence[TokenSample], pad_id: int) -> dict[str, np.ndarray]:
    shape = (len(samples), max(len(sample.ids) for sample in samples))
    ids = np.full(shape, pad_id, np.int64)
    segments = np.zeros(shape, np.int64)
    mask = np.zeros(shape, np.int64)
    for row, sample in enumerate(samples):
        tokens = slice(len(sample.ids))
        ids[row, tokens] = sample.ids
        segments[row, tokens] = sample.segments
        mask[row, tokens] = 1
    arrays = {"input_ids": ids, "attention_mask": mask}
    if segments.any():
        arrays["token_type_ids"] = segments
    return arrays
