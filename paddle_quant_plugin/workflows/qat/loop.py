"""The training loop of the verb `qat`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.nn.functional import cross_entropy

from ...datasets.samples import TokenSample
from ...errors import UnfinishedError
from ...evaluation.report import TrainingSummary
from ...evaluation.tasks import LANGUAGE_MODEL
from ...nn.fake_quant import is_learned_scale
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from ..dynamic.text_runner import TextRunner
from .distillation import CLASSIFIER_TEMPERATURE, distillation_loss, logits_of
from .resume_point import ResumePoint

_log = logging.getLogger(__name__)
_SCALE_RATE = 20.0  # times the weights' rate, since a scale's is relative
_DISTILLED_CLASSIFIER_SCALE_RATE = 5.0  # a higher one undoes the rounding that its start has chosen
_SORTED_BATCHES = 16
_WARM_UP_SHARE = 0.1
_IGNORED = -100  # the target that `cross_entropy` skips


@dataclass(frozen=True)
class Training:
    epochs: int
    steps: int | None
    batch_size: int
    learning_rate: float
    distill: bool
    save_steps: int


def _schedule(samples: Sequence[TokenSample], settings: Training, seed: int) -> list[list[int]]:
    """Shuffled batches of samples of like length, which saves padding."""
    random = np.random.default_rng(seed)
    size = settings.batch_size
    pool = size * _SORTED_BATCHES
    steps = settings.steps or settings.epochs * math.ceil(len(samples) / size)
    batches: list[list[int]] = []
    while len(batches) < steps:
        order = random.permutation(len(samples)).tolist()
        for start in range(0, len(order), pool):
            order[start : start + pool] = sorted(order[start : start + pool], key=lambda place: len(samples[place].ids))
        batches += [order[start : start + size] for start in random.permutation(range(0, len(order), size))]
    return batches[:steps]


def _share_of_peak_rate(step: int, steps: int) -> float:
    """It rises in a line, and then falls in one."""
    warm_up = max(1, round(_WARM_UP_SHARE * steps))
    return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


class Trainer:
    """Dropout stays off, as it is in the model to deploy. So a resumed run repeats an unbroken one exactly."""

    def __init__(self, runner: TextRunner, teacher: Layer | None, ranks: Ranks) -> None:
        self._runner = runner
        self._model = runner.model
        self._teacher = teacher
        self._ranks = ranks
        distills_classifier = teacher is not None and runner.task is not LANGUAGE_MODEL
        self._temperature = CLASSIFIER_TEMPERATURE if distills_classifier else 1.0
        scale_rate = _DISTILLED_CLASSIFIER_SCALE_RATE if distills_classifier else _SCALE_RATE
        self._parameters = {name: each for name, each in self._model.named_parameters() if not each.stop_gradient}
        for name, parameter in self._parameters.items():
            parameter.name = name  # the optimizer's state goes by it, and must in another process too
            parameter.optimize_attr = {"learning_rate": scale_rate if is_learned_scale(name) else 1.0}
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        self._optimizer = paddle.optimizer.Adam(parameters=list(self._parameters.values()), grad_clip=clip)

    def run(
        self, samples: Sequence[TokenSample], settings: Training, seed: int, path: Path | None, identity: str
    ) -> TrainingSummary:
        """The first rank keeps a checkpoint at `path`, from which a run of the same `identity` resumes."""
        batches = _schedule(samples, settings, seed)
        resume_point = ResumePoint(path, identity, self._parameters, self._optimizer)
        with paddle.utils.unique_name.guard():  # or the names of the optimizer's state depend on earlier runs
            for step in track(range(resume_point.restore(self._ranks), len(batches)), "Training"):
                loss = self._backward([samples[place] for place in batches[step]])
                if not math.isfinite(loss):
                    raise _diverged(loss, step, resume_point.step)
                _log.info("Step %d: loss %.5f", step + 1, loss)
                if step % settings.save_steps == 0:  # its loss has just shown the model to be sound
                    resume_point.save(step)
                self._optimizer.set_lr(settings.learning_rate * _share_of_peak_rate(step, len(batches)))
                self._optimizer.step()
        kind = "cross-entropy" if self._teacher is None else "distillation"
        return TrainingSummary(steps=len(batches), samples=len(samples), loss=kind, last_loss=loss)

    def _backward(self, batch: Sequence[TokenSample]) -> float:
        """Each rank takes its share of the batch, and the gradients are summed. Returns the loss."""
        own_samples = batch[self._ranks.rank :: self._ranks.size]
        own_loss = 0.0
        self._optimizer.clear_grad(set_to_zero=False)
        if own_samples:
            with paddle.enable_grad():
                loss = self._loss(own_samples) * (len(own_samples) / len(batch))
                loss.backward()
            own_loss = float(loss)
        if self._ranks.size > 1:
            for parameter in self._parameters.values():
                gradient = np.zeros(parameter.shape, np.float32) if parameter.grad is None else parameter.grad.numpy()
                parameter.grad = paddle.to_tensor(self._ranks.sum(gradient))
        return float(self._ranks.sum(np.array([own_loss]))[0])

    def _loss(self, samples: Sequence[TokenSample]) -> paddle.Tensor:
        inputs = {name: paddle.to_tensor(array) for name, array in self._runner.padded(samples).items()}
        mask = inputs["attention_mask"]
        logits = logits_of(self._model(**inputs), self._model)
        if self._teacher is not None:
            with paddle.no_grad():
                exact = logits_of(self._teacher(**inputs), self._model)
            return distillation_loss(logits, exact, mask, self._temperature)
        if self._runner.task is LANGUAGE_MODEL:
            targets = paddle.where(mask[:, 1:] == 1, inputs["input_ids"][:, 1:], paddle.full([1], _IGNORED, "int64"))
            return cross_entropy(logits[:, :-1], targets)
        return cross_entropy(logits, paddle.to_tensor(list(map(self._runner.text_model.class_of, samples))))


def _diverged(loss: float, step: int, saved_step: int | None) -> UnfinishedError:
    if saved_step is None:
        return UnfinishedError(f"The loss is {loss} on the first batch. Check the model and the data.")
    return UnfinishedError(
        f"The loss is {loss} at step {step + 1}, so training stopped. The checkpoint of step {saved_step} is kept. "
        "Run again with a lower --learning-rate to resume from it."
    )
