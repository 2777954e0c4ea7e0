"""The training loop of the `qat` command, and the checkpoint from which it resumes."""

import contextlib
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
from paddle.nn import Layer
from paddle.nn.functional import cross_entropy
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ...checkpoints.weight_files import save_atomically
from ...datasets.samples import TokenSample
from ...errors import UnfinishedError
from ...evaluation.report import TrainingSummary
from ...evaluation.tasks import LANGUAGE_MODEL
from ...nn.fake_quant import is_learned_scale
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from ..dynamic.text_runner import TextRunner
from .distillation import CLASSIFIER_TEMPERATURE, distillation_loss, extract_logits

_log = logging.getLogger(__name__)
_SCALE_RATE = 20.0  # the scales' learning rate as a multiple of the weights', since a scale changes in relative terms
_DISTILLED_CLASSIFIER_SCALE_RATE = 5.0  # a higher rate undoes the rounding that calibration has chosen
_SORTED_BATCHES = 16  # samples are sorted by length within pools of this many batches
_WARM_UP_SHARE = 0.1
_OPTIMIZER_KEY = re.compile(r"(?P<name>.+)_(?P<kind>moment\d|beta\d_pow_acc)_0")
_IGNORED = -100  # the target that `cross_entropy` skips


@dataclass(frozen=True)
class TrainingSettings:
    """The training options of `qat`. `steps` overrides `epochs`, and `save_steps` is the interval of checkpoints."""

    epochs: int
    steps: int | None
    batch_size: int
    learning_rate: float
    distill: bool
    save_steps: int


def _schedule_batches(samples: Sequence[TokenSample], settings: TrainingSettings, seed: int) -> list[list[int]]:
    """Returns the indices of each step's samples. The batches are shuffled, and of like length to save padding."""
    random = np.random.default_rng(seed)
    size = settings.batch_size
    pool = size * _SORTED_BATCHES
    steps = settings.steps or settings.epochs * math.ceil(len(samples) / size)
    batches: list[list[int]] = []
    while len(batches) < steps:
        order = random.permutation(len(samples)).tolist()
        for start in range(0, len(order), pool):
            order[start : start + pool] = sorted(order[start : start + pool], key=lambda index: len(samples[index].ids))
        batches += [order[start : start + size] for start in random.permutation(range(0, len(order), size))]
    return batches[:steps]


def _share_of_peak_rate(step: int, steps: int) -> float:
    """Returns a step's learning rate as a share of the peak: a linear warm-up, and then a linear decay."""
    warm_up = max(1, round(_WARM_UP_SHARE * steps))
    return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


class Trainer:
    """The trainer of a text model. With a `teacher`, the loss is distillation, and else cross-entropy.

    Dropout stays off, as in deployment, so a resumed run repeats an uninterrupted run.
    """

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
            parameter.name = name  # the optimizer's state is keyed by this name, which must match after a resume
            parameter.optimize_attr = {"learning_rate": scale_rate if is_learned_scale(name) else 1.0}
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        self._optimizer = paddle.optimizer.Adam(parameters=list(self._parameters.values()), grad_clip=clip)

    def run(
        self, samples: Sequence[TokenSample], settings: TrainingSettings, seed: int, path: Path | None, identity: str
    ) -> TrainingSummary:
        """Trains on the samples.

        The first rank keeps a checkpoint at `path`, from which only a run with the same `identity` resumes.
        """
        batches = _schedule_batches(samples, settings, seed)
        with paddle.utils.unique_name.guard():  # or the names of the optimizer's state depend on earlier runs
            saved_step = self._restore(path, identity)
            for step in track(range(saved_step or 0, len(batches)), "Training"):
                loss = self._backward([samples[index] for index in batches[step]])
                if not math.isfinite(loss):
                    raise _divergence_error(loss, step, saved_step)
                _log.info("Step %d: loss %.5f", step + 1, loss)
                if step % settings.save_steps == 0:  # its loss has just shown the model to be sound
                    saved_step = step
                    if path:
                        self._save(path, identity, step)
                self._optimizer.set_lr(settings.learning_rate * _share_of_peak_rate(step, len(batches)))
                self._optimizer.step()
        kind = "cross-entropy" if self._teacher is None else "distillation"
        return TrainingSummary(steps=len(batches), samples=len(samples), loss=kind, last_loss=loss)

    def _save(self, path: Path, identity: str, step: int) -> None:
        """Writes a checkpoint: the parameters by name, and the optimizer's state under `name:kind`."""
        tensors = {name: parameter.numpy() for name, parameter in self._parameters.items()}
        for key, tensor in self._optimizer.state_dict().items():
            tensors[_OPTIMIZER_KEY.sub(r"\g<name>:\g<kind>", key)] = tensor.numpy()
        path.parent.mkdir(exist_ok=True)
        save_atomically(tensors, path, {"identity": identity, "step": str(step)})

    def _restore(self, path: Path | None, identity: str) -> int | None:
        """Loads the first rank's checkpoint on every rank, and returns its step, or None if this run has none."""
        saved = None
        if path:
            with contextlib.suppress(OSError, SafetensorError), safe_open(path, "np") as file:
                if file.metadata()["identity"] == identity:
                    saved = int(file.metadata()["step"]), load_file(path)
        saved = self._ranks.broadcast(saved)
        if saved is None:
            return None
        step, tensors = saved
        optimizer_state = {}
        for key, values in tensors.items():
            name, _, kind = key.partition(":")
            if kind:
                optimizer_state[f"{name}_{kind}_0"] = paddle.to_tensor(values)
            else:
                self._parameters[name].set_value(values)
        if optimizer_state:
            self._optimizer.set_state_dict(optimizer_state)
            _log.warning("Resumed from step %d of an interrupted run.", step)
        return step

    def _backward(self, batch: Sequence[TokenSample]) -> float:
        """Computes a batch's gradients, and returns its loss. Each rank takes a share, and the gradients are summed."""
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
        logits = extract_logits(self._model(**inputs), self._model)
        if self._teacher is not None:
            with paddle.no_grad():
                reference = extract_logits(self._teacher(**inputs), self._model)
            return distillation_loss(logits, reference, mask, self._temperature)
        if self._runner.task is LANGUAGE_MODEL:
            targets = paddle.where(mask[:, 1:] == 1, inputs["input_ids"][:, 1:], paddle.full([1], _IGNORED, "int64"))
            return cross_entropy(logits[:, :-1], targets)
        return cross_entropy(logits, paddle.to_tensor(list(map(self._runner.text_model.label_class, samples))))


def _divergence_error(loss: float, step: int, saved_step: int | None) -> UnfinishedError:
    if saved_step is None:
        return UnfinishedError(f"The loss is {loss} on the first batch. Check the model and the data.")
    return UnfinishedError(
        f"The loss is {loss} at step {step + 1}, so training stopped. The checkpoint of step {saved_step} is kept. "
        "Run again with a lower --learning-rate to resume from it."
    )
