"""Keeps the state of a model in training that has done best on held-out data."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.nn.functional import cross_entropy

from ...evaluation.tasks import LANGUAGE_MODEL
from ...nn.surgery import evaluating
from ...recipe import Recipe
from ..data import Purpose, read_samples
from ..dynamic.adapter import get_adapter
from ..dynamic.runner import call_model, find_labels
from ..dynamic.text_runner import TextRunner
from .distillation import distillation_loss, extract_logits
from .losses import label_losses, split_into_passes

_log = logging.getLogger(__name__)
_LEAST_INTERVAL = 25  # training batches between two checks
_STEPS_PER_BATCH = 3  # more held-out batches are checked more seldom, so that they take a small share of the time


class BestState:
    """The best values of some tensors so far.

    Attributes:
        losses: The held-out loss at each step that was considered.
        values: The tensors' values at the best of those steps.
    """

    def __init__(self, tensors: Mapping[str, paddle.Tensor]) -> None:
        self.losses: dict[int, float] = {}
        self.values: dict[str, np.ndarray] = {}
        self._tensors = tensors

    @property
    def step(self) -> int:
        """Returns the best step, or the earliest of equals."""
        return min(self.losses, key=self.losses.__getitem__)

    def consider(self, step: int, loss: float) -> None:
        """Keeps the tensors' present values, if their `loss` is the least so far."""
        _log.info("After %d steps, the held-out loss is %.5f.", step, loss)
        self.losses[step] = math.inf if math.isnan(loss) else loss
        if self.step == step:
            self.values = {name: tensor.numpy() for name, tensor in self._tensors.items()}

    def restore(self) -> None:
        for name, values in self.values.items():
            self._tensors[name].set_value(values)


class HeldOutCheck:
    """Scores a model that is trained in a user's own loop on the recipe's `eval` data, now and then.

    The score is the cross-entropy if every sample has a class label, and else the distance from the float model. A
    language model's next tokens are its labels, unless it is distilled.
    """

    def __init__(self, model: Layer, float_model: Layer, recipe: Recipe, tokenizer: Any, distills: bool) -> None:
        self._model = model
        self._float_model = float_model
        self._best = BestState(model.state_dict())
        self._steps = 0
        runner = get_adapter(model).runner()
        samples = read_samples(runner.reader(recipe, tokenizer), Purpose.EVALUATION, recipe.eval_samples)
        if not isinstance(runner, TextRunner):
            self._batches = [each.inputs for each in samples]
            self._has_labels = all(find_labels(model, batch) is not None for batch in self._batches)
            return
        self._batches = list(split_into_passes(samples))
        has_classes = None not in map(runner.text_model.label_class, samples)
        self._has_labels = not distills if runner.task is LANGUAGE_MODEL else has_classes

    def count_step(self) -> None:
        """Notes that the model is about to run on a training batch."""
        interval = max(_LEAST_INTERVAL, _STEPS_PER_BATCH * len(self._batches))
        if self._steps % interval == 0 and self._steps not in self._best.losses:
            self.check()
        self._steps += 1

    def check(self) -> None:
        with evaluating(self._model), evaluating(self._float_model):
            self._best.consider(self._steps, float(np.mean([float(self._loss(batch)) for batch in self._batches])))

    def restore_best(self) -> int:
        """Checks the model once more, gives it the best state that it has had, and returns that state's step."""
        self._steps = max(self._steps, 1)  # a checkpoint may have been loaded since the check of the start
        self.check()
        self._best.restore()
        if self._best.losses[self._best.step] < self._best.losses[self._steps]:
            _log.warning("The model did best on `eval` after %d training batches, so that is kept.", self._best.step)
        return self._best.step

    def _loss(self, batch: Any) -> paddle.Tensor:
        model = self._model
        runner = get_adapter(model).runner()
        if isinstance(runner, TextRunner) and self._has_labels:
            return label_losses(runner, batch).mean()
        inputs = runner.padded(batch) if isinstance(runner, TextRunner) else batch
        logits = extract_logits(call_model(model, inputs), model)
        if self._has_labels:
            return cross_entropy(logits, paddle.to_tensor(find_labels(model, batch), "int64"))
        mask = paddle.to_tensor(inputs["attention_mask"]) if isinstance(runner, TextRunner) else None
        return distillation_loss(logits, extract_logits(call_model(self._float_model, inputs), model), mask)
