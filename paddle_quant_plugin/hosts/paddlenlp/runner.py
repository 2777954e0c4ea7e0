"""Finds the task of a PaddleNLP text model, and calls it on token samples with the inputs that its family needs."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer

from ...calibration.stream import SampleBatch
from ...datasets.samples import TokenSample
from ...evaluation import tasks
from ...evaluation.tasks import Task
from ...importers.companions import read_class_names
from ...importers.sentence_modules import read_sentence_head
from ...importers.tokenizer import Tokenizer
from ...nn.fused.transformer import Transformer
from ...nn.tensors import to_tensor
from ...workflows.dynamic.runner import call_model
from ...workflows.dynamic.text_model import TextModel, marks_entities
from ...workflows.dynamic.text_runner import TextRunner

_TASKS = {  # by the end of the class's name
    "CausalLM": tasks.LANGUAGE_MODEL,
    "LMHeadModel": tasks.LANGUAGE_MODEL,
    "SequenceClassification": tasks.SEQUENCE_CLASSIFICATION,
    "TokenClassification": tasks.TOKEN_CLASSIFICATION,
    "WordtagModel": tasks.TOKEN_CLASSIFICATION,
    "MaskedLM": tasks.TOKEN_CLASSIFICATION,
    "QuestionAnswering": tasks.SPAN_EXTRACTION,
    "UIE": tasks.INFORMATION_EXTRACTION,
    "UIEM": tasks.INFORMATION_EXTRACTION,
}
# Prefix language models, whose caller must build the attention mask. They also fail without positions and token types.
_PREFIX_MODELS = ("unimo", "unified_transformer")
_DEFAULT_CHOICES = 2


def find_class_task(model_class: type[Layer]) -> Task:
    """Returns the task that the class's name implies. A user's subclass has the task of its base class."""
    names = [base.__name__ for base in model_class.__mro__]
    return next((task for name in names for suffix, task in _TASKS.items() if name.endswith(suffix)), tasks.FEATURES)


def find_task(model: Layer) -> Task:
    """Returns the task of the model's class, refined by its config."""
    task = find_class_task(type(model))
    config = model.config
    if task is tasks.SEQUENCE_CLASSIFICATION:
        if config.num_labels == 1:
            return tasks.RANKING
        by_problem = {"multi_label_classification": tasks.MULTI_LABEL, "regression": tasks.FEATURES}
        return by_problem.get(str(config.problem_type), task)
    is_tagger = task is tasks.TOKEN_CLASSIFICATION and not type(model).__name__.endswith("MaskedLM")
    if is_tagger and marks_entities(read_class_names(model, {}).values()):
        return tasks.ENTITIES
    generates = has_decoder(model) and config.is_encoder_decoder and model.can_generate()
    return tasks.TEXT_TO_TEXT if task is tasks.FEATURES and generates and model.base_model is not model else task


def has_decoder(model: Layer) -> bool:
    """Returns whether the model is an encoder-decoder."""
    return "decoder_input_ids" in inspect.signature(type(model).forward).parameters


def is_multiple_choice(model: Layer) -> bool:
    return any(base.__name__.endswith("MultipleChoice") for base in type(model).__mro__)


def must_run_without_mask(model: Layer) -> bool:
    """Returns whether the model must be called without an attention mask.

    UIE-M is trained without one, and the mask that it then builds for itself hides its first token.
    """
    return any(base.__name__ == "UIEM" for base in type(model).__mro__)


def _reads_end_token(model: Layer) -> bool:
    """Returns whether the model classifies by its end token, as BART's classifier does.

    Such a model fails unless all rows have the same number of end tokens, and at least one.
    """
    return has_decoder(model) and type(model).__name__.endswith("SequenceClassification")


def describe_text_model(model: Layer, transformer: Transformer | None, companions: Mapping[str, Path]) -> TextModel:
    """Returns what calibration and evaluation need to know about the model, such as its task and context limit.

    `transformer` describes the model's blocks, if our fused kernels support them. `companions` are its tokenizer and
    config files, by name.
    """
    config = model.config
    task = find_task(model)
    pool = read_sentence_head(companions)
    if pool and task is tasks.FEATURES and model.base_model is model:
        task = tasks.TEXT_EMBEDDING
    causal = task is tasks.LANGUAGE_MODEL
    context_limit = getattr(config, "max_position_embeddings", None)
    if transformer:
        causal = transformer.table.causal and task is not tasks.TEXT_EMBEDDING
        context_limit = transformer.dimensions.context_limit
    return TextModel(
        task=task,
        causal=causal,
        vocabulary=config.vocab_size,
        context_limit=None if context_limit == -1 else context_limit,  # XLNet writes -1 for no limit
        pad_id=config.pad_token_id,
        ends_with_pad=causal and config.pad_token_id == config.eos_token_id,
        has_token_types=not causal and getattr(config, "type_vocab_size", 0) > 1,
        class_count=config.num_labels,
        class_names=read_class_names(model, companions),
        predicts_tokens=task in (tasks.LANGUAGE_MODEL, tasks.TEXT_TO_TEXT) or type(model).__name__.endswith("MaskedLM"),
        pool=pool,
    )


class PaddleNLPRunner(TextRunner):
    """Calls a PaddleNLP text model on samples, for calibration and evaluation.

    If `takes_mask` is set, the model is known to accept an attention mask of ones and zeros, and is given one.
    """

    def __init__(self, model: Layer, text_model: TextModel, takes_mask: bool) -> None:
        super().__init__(model, text_model)
        self._takes_mask = takes_mask

    def tokenizer(self, given: Any) -> Tokenizer:
        """Returns `given`, which may be a PaddleNLP tokenizer, as our `Tokenizer`."""
        return given if isinstance(given, Tokenizer) else Tokenizer(host=given)

    def call(self, samples: Sequence[TokenSample]) -> object:
        return call_on_tokens(self.model, samples, self._takes_mask)

    def batches(self, samples: Sequence[TokenSample]) -> list[SampleBatch]:
        """Groups the samples into batches. A model that classifies by its end token gets one sample in each."""
        if _reads_end_token(self.model):
            return [SampleBatch([index], partial(self.run, [sample])) for index, sample in enumerate(samples)]
        return super().batches(samples)

    def padded(self, samples: Sequence[TokenSample]) -> dict[str, np.ndarray]:
        """Returns the model's arguments for samples of any lengths, padded on the right."""
        return _pad_samples(samples, self.text_model.pad_id or 0)

    def call_generate(self, prompt: np.ndarray, **options: Any) -> np.ndarray:
        """Returns the new tokens that PaddleNLP's `generate` gives for one prompt, with one beam and these options."""
        ids = to_tensor(prompt[None].copy())
        inputs: dict[str, Any] = {"attention_mask": paddle.ones_like(ids)}
        if self.model.config.model_type in _PREFIX_MODELS:
            inputs = _make_prefix_inputs(ids)
        elif has_decoder(self.model):
            inputs |= {"decoder_start_token_id": _find_start_id(self.model), "use_cache": True}
        new_ids, _ = self.model.generate(ids, **inputs, max_length=0, num_beams=1, **options)
        return new_ids.numpy()[0]


def call_on_tokens(model: Layer, samples: Sequence[TokenSample], with_mask: bool) -> object:
    """Calls the model on samples of one length, and adds the extra inputs that its family needs.

    If `with_mask` is set, it gets an attention mask of ones and zeros, which not every family accepts. Without a mask,
    a model hides its pad token wherever that occurs.
    """
    if _reads_end_token(model):
        samples = [_ensure_end_token(sample, model.config.eos_token_id) for sample in samples]
    tensors = {name: to_tensor(array) for name, array in _pad_samples(samples, pad_id=0).items()}
    if not with_mask:
        del tensors["attention_mask"]
    if "omask_positions" in inspect.signature(type(model).forward).parameters:
        tensors = _make_utc_inputs(tensors["input_ids"]) | tensors
    elif model.config.model_type in _PREFIX_MODELS:
        tensors |= _make_prefix_inputs(tensors["input_ids"])
    elif is_multiple_choice(model):
        count = getattr(model, "num_choices", _DEFAULT_CHOICES)
        tensors = {name: paddle.stack([tensor] * count, axis=1) for name, tensor in tensors.items()}
    elif has_decoder(model):
        # Without a target, the decoder repeats the text, as it does in BART's classifiers.
        targets = [sample.ids if sample.target is None else sample.target for sample in samples]
        shifted = [np.concatenate([[_find_start_id(model)], target[:-1]]) for target in targets]
        tensors["decoder_input_ids"] = to_tensor(np.stack(shifted))
    return call_model(model, tensors)


def _pad_samples(samples: Sequence[TokenSample], pad_id: int) -> dict[str, np.ndarray]:
    """Returns the samples as a batch that is padded on the right. It has token types only if some are not 0."""
    shape = (len(samples), max(len(sample.ids) for sample in samples))
    ids = np.full(shape, pad_id, np.int64)
    token_type_ids = np.zeros(shape, np.int64)
    mask = np.zeros(shape, np.int64)
    for row, sample in enumerate(samples):
        tokens = slice(len(sample.ids))
        ids[row, tokens] = sample.ids
        token_type_ids[row, tokens] = sample.token_type_ids
        mask[row, tokens] = 1
    arrays = {"input_ids": ids, "attention_mask": mask}
    if token_type_ids.any():
        arrays["token_type_ids"] = token_type_ids
    return arrays


def _ensure_end_token(sample: TokenSample, end_id: int) -> TokenSample:
    return sample if end_id in sample.ids else replace(sample, ids=np.append(sample.ids[:-1], end_id))


def _find_start_id(model: Layer) -> int:
    """Returns the token with which an encoder-decoder's decoder starts."""
    config = model.config
    return next((each for each in (config.decoder_start_token_id, config.bos_token_id) if each is not None), 0)


def _make_prefix_inputs(ids: paddle.Tensor) -> dict[str, paddle.Tensor]:
    """Returns token types, positions and a causal mask, for one of the `_PREFIX_MODELS`."""
    batch, tokens = ids.shape
    return {
        "token_type_ids": paddle.zeros_like(ids),
        "position_ids": to_tensor(np.tile(np.arange(tokens, dtype=np.int64), (batch, 1))),
        "attention_mask": paddle.triu(paddle.full([batch, 1, tokens, tokens], -1e4), 1),
    }


def _make_utc_inputs(ids: paddle.Tensor) -> dict[str, paddle.Tensor]:
    """Returns default inputs for UTC, a zero-shot classifier that scores the labels listed in its prompt.

    The first tokens stand in for those labels.
    """
    batch, tokens = ids.shape
    options = np.minimum(np.arange(1, 1 + _DEFAULT_CHOICES, dtype=np.int64), tokens - 1)
    return {
        "token_type_ids": paddle.zeros_like(ids),
        "position_ids": to_tensor(np.tile(np.arange(tokens, dtype=np.int64), (batch, 1))),
        "attention_mask": paddle.ones_like(ids),
        "omask_positions": to_tensor(np.tile(options, (batch, 1))),
        "cls_positions": to_tensor(np.zeros(batch, np.int64)),
    }
