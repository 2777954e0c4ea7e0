"""Runs PaddleNLP's text models. A model's class names its task."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from paddle.nn import Layer

from ...calibration.batches import SampleBatch
from ...datasets.samples import TokenSample
from ...evaluation import tasks
from ...evaluation.tasks import Task
from ...importers.companions import class_names, names_in_config
from ...importers.sentence_transformers import pooling_of
from ...importers.tokenizer import Tokenizer
from ...nn.fused.transformer import Transformer
from ...nn.tensors import to_tensor
from ...workflows.dynamic.text_answers import marks_entities
from ...workflows.dynamic.text_model import TextModel
from ...workflows.dynamic.text_runner import TextRunner
from .inputs import call_on_tokens, generation_inputs, has_decoder, padded, reads_end_token

_TASKS = {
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


def task_of_class(model_class: type[Layer]) -> Task:
    """A user's subclass has the task of the class that it derives from."""
    names = [kind.__name__ for kind in model_class.__mro__]
    return next((task for name in names for suffix, task in _TASKS.items() if name.endswith(suffix)), tasks.FEATURES)


def task_of(model: Layer) -> Task:
    task = task_of_class(type(model))
    config = model.config
    if task is tasks.SEQUENCE_CLASSIFICATION and config.num_labels == 1:
        return tasks.RANKING
    if task is tasks.SEQUENCE_CLASSIFICATION and config.problem_type == "multi_label_classification":
        return tasks.MULTI_LABEL
    if task is tasks.SEQUENCE_CLASSIFICATION and config.problem_type == "regression":
        return tasks.FEATURES
    is_tagger = task is tasks.TOKEN_CLASSIFICATION and not _is_masked_lm(model)
    if is_tagger and marks_entities(names_in_config(model).values()):
        return tasks.ENTITIES
    writes = has_decoder(model) and config.is_encoder_decoder and model.can_generate()
    if task is tasks.FEATURES and writes and model.base_model is not model:
        return tasks.TEXT_TO_TEXT
    return task


def _is_masked_lm(model: Layer) -> bool:
    return type(model).__name__.endswith("MaskedLM")


def describe_text_model(model: Layer, transformer: Transformer | None, companions: Mapping[str, Path]) -> TextModel:
    config = model.config
    task = task_of(model)
    pool = pooling_of(companions)
    if pool and task is tasks.FEATURES and model.base_model is model:
        task = tasks.TEXT_EMBEDDING
    causal = task is tasks.LANGUAGE_MODEL
    context_limit = getattr(config, "max_position_embeddings", None)
    if context_limit == -1:  # XLNet's word for no limit
        context_limit = None
    if transformer:
        causal = transformer.table.causal and task is not tasks.TEXT_EMBEDDING
        context_limit = transformer.dimensions.context_limit
    return TextModel(
        task=task,
        causal=causal,
        vocabulary=config.vocab_size,
        context_limit=context_limit,
        pad_id=config.pad_token_id,
        ends_with_pad=causal and config.pad_token_id == config.eos_token_id,
        takes_segments=not causal and getattr(config, "type_vocab_size", 0) > 1,
        class_count=config.num_labels,
        class_names=class_names(model, companions),
        predicts_tokens=task in (tasks.LANGUAGE_MODEL, tasks.TEXT_TO_TEXT) or _is_masked_lm(model),
        pool=pool,
    )


class PaddleNLPRunner(TextRunner):
    def __init__(self, model: Layer, text_model: TextModel, takes_plain_mask: bool) -> None:
        super().__init__(model, text_model)
        self._takes_plain_mask = takes_plain_mask

    def tokenizer(self, given: Any) -> Tokenizer:
        return given if isinstance(given, Tokenizer) else Tokenizer(host=given)

    def call(self, samples: Sequence[TokenSample]) -> object:
        return call_on_tokens(self.model, samples, self._takes_plain_mask)

    def batches(self, samples: Sequence[TokenSample]) -> list[SampleBatch]:
        if reads_end_token(self.model):
            return [SampleBatch([place], partial(self.run, [sample])) for place, sample in enumerate(samples)]
        return super().batches(samples)

    def padded(self, samples: Sequence[TokenSample]) -> dict[str, np.ndarray]:
        return padded(samples, self.text_model.pad_id or 0)

    def call_generate(self, prompt: np.ndarray, **options: Any) -> np.ndarray:
        ids = to_tensor(prompt[None].copy())
        new_ids, _ = self.model.generate(
            ids, **generation_inputs(self.model, ids), max_length=0, num_beams=1, **options
        )
        return new_ids.numpy()[0]
