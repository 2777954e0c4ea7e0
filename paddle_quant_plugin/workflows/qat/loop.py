"""The training loop of the `qat` command, and the checkpoint from which it resumes."""

import contextlib
import json
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ...checkpoints.weight_files import save_atomically
from ...datasets.samples import TokenSample
from ...errors import UnfinishedError
from ...runtime.progress import track
from ...runtime.ranks import Ranks
from .held_out import BestState
from .losses import split_into_passes

_log = logging.getLogger(__name__)
_SORTED_BATCHES = 16  # samples are sorted by length within pools of this many batches
_WARM_UP_SHARE = 0.1
_CHECKS = 4  # on the held-out samples, besides that of the start
# Every step's gradient is cut to this length. So no batch with clipped outliers outweighs the others.
_GRADIENT_NORM = 1e-3
_OPTIMIZER_KEY = re.compile(r"(?P<name>.+)_(?P<kind>moment\d|beta\d_pow_acc)_0")
_BEST = "best"

Batch = Sequence[TokenSample]


@dataclass(frozen=True)
class TrainingSettings:
    """The training options of `qat`. `steps` overrides `epochs`, and `save_steps` is the interval of checkpoints."""

    train: str | None
    train_samples: int | None
    epochs: int
    steps: int | None
    batch_size: int | None
    learning_rate: float
    distill: bool
    save_steps: int


class Checkpointing(NamedTuple):
    """Where the first rank keeps its checkpoint. Only a run with the same `identity` resumes from it."""

    path: Path | None
    identity: str


def schedule_batches(samples: Sequence[TokenSample], size: int, settings: TrainingSettings, seed: int) -> list[Batch]:
    """Returns each step's samples. The batches are shuffled, and of like length to save padding."""
    random = np.random.default_rng(seed)
    pool = size * _SORTED_BATCHES
    steps = settings.steps or settings.epochs * math.ceil(len(samples) / size)
    batches: list[Batch] = []
    while len(batches) < steps:
        order = [samples[index] for index in random.permutation(len(samples))]
        for start in range(0, len(order), pool):
            order[start : start + pool] = sorted(order[start : start + pool], key=lambda sample: len(sample.ids))
        batches += [order[start : start + size] for start in random.permutation(range(0, len(order), size))]
    return batches[:steps]


def _share_of_peak_rate(step: int, steps: int) -> float:
    """Returns a step's learning rate as a share of the peak: a linear warm-up, and then a linear decay."""
    warm_up = max(1, round(_WARM_UP_SHARE * steps))
    return min((step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))


class Trainer:
    """Trains some parameters by the `losses` of a batch's rows, and leaves them as they were best on held-out samples.

    Dropout stays off, as in deployment, so a resumed run repeats an uninterrupted run.
    """

    def __init__(
        self, parameters: Mapping[str, paddle.Tensor], losses: Callable[[Batch], paddle.Tensor], ranks: Ranks
    ) -> None:
        self.best = BestState(parameters)
        self._parameters = parameters
        self._losses = losses
        self._ranks = ranks
        for name, parameter in parameters.items():
            parameter.name = name  # the optimizer's state is keyed by this name, which must match after a resume
        clip = paddle.nn.ClipGradByGlobalNorm(_GRADIENT_NORM)
        self._optimizer = paddle.optimizer.Adam(
            beta2=0.99, epsilon=1e-12, parameters=list(parameters.values()), grad_clip=clip
        )

    def run(
        self, batches: Sequence[Batch], held_out: Batch, settings: TrainingSettings, saving: Checkpointing
    ) -> float:
        """Takes a step for each batch, and returns the last one's loss."""
        with paddle.utils.unique_name.guard():  # or the names of the optimizer's state depend on earlier runs
            saved_step = self._restore(saving)
            for step in track(range(saved_step or 0, len(batches)), "Training"):
                loss = self._backward(batches[step])
                if not math.isfinite(loss):
                    raise _divergence_error(loss, step, saved_step)
                _log.info("Step %d: loss %.5f", step + 1, loss)
                if step % math.ceil(len(batches) / _CHECKS) == 0:
                    self.best.consider(step, self._mean_loss(held_out))
                if step % settings.save_steps == 0:  # its loss has just shown the model to be sound
                    saved_step = step
                    self._save(saving, step)
                self._optimizer.set_lr(settings.learning_rate * _share_of_peak_rate(step, len(batches)))
                self._optimizer.step()
        self.best.consider(len(batches), self._mean_loss(held_out))
        self.best.restore()
        return loss

    def _save(self, saving: Checkpointing, step: int) -> None:
        """Writes the parameters by name, and their best values and the optimizer's state under `name:kind`."""
        if saving.path is None:
            return
        tensors = {name: parameter.numpy() for name, parameter in self._parameters.items()}
        tensors |= {f"{name}:{_BEST}": values for name, values in self.best.values.items()}
        for key, tensor in self._optimizer.state_dict().items():
            tensors[_OPTIMIZER_KEY.sub(r"\g<name>:\g<kind>", key)] = tensor.numpy()
        saving.path.parent.mkdir(exist_ok=True)
        facts = {"identity": saving.identity, "step": str(step), "losses": json.dumps(list(self.best.losses.items()))}
        save_atomically(tensors, saving.path, facts)

    def _restore(self, saving: Checkpointing) -> int | None:
        """Loads the first rank's checkpoint on every rank, and returns its step, or None if this run has none."""
        saved = None
        if saving.path:
            with contextlib.suppress(OSError, SafetensorError), safe_open(saving.path, "np") as file:
                if file.metadata()["identity"] == saving.identity:
                    saved = file.metadata(), load_file(saving.path)
        saved = self._ranks.broadcast(saved)
        if saved is None:
            return None
        facts, tensors = saved
        self.best.losses = dict(json.loads(facts["losses"]))
        optimizer_state = {}
        for key, values in tensors.items():
            name, _, kind = key.partition(":")
            if kind == _BEST:
                self.best.values[name] = values
            elif kind:
                optimizer_state[f"{name}_{kind}_0"] = paddle.to_tensor(values)
            else:
                self._parameters[name].set_value(values)
        if optimizer_state:
            self._optimizer.set_state_dict(optimizer_state)
            _log.warning("Resumed from step %s of an interrupted run.", facts["step"])
        return int(facts["step"])

    def _backward(self, batch: Batch) -> float:
        """Computes a batch's gradients, summed over the ranks, and returns its loss."""
        self._optimizer.clear_grad(set_to_zero=False)
        loss = self._mean_loss(batch, with_gradients=True)
        if self._ranks.size > 1:
            for parameter in self._parameters.values():
                gradient = np.zeros(parameter.shape, np.float32) if parameter.grad is None else parameter.grad.numpy()
                parameter.grad = paddle.to_tensor(self._ranks.sum(gradient))
        return loss

    def _mean_loss(self, samples: Batch, with_gradients: bool = False) -> float:
        """Returns the mean loss of the samples' rows. Each rank takes a share of the samples."""
        totals = np.zeros(2)
        for group in split_into_passes(samples[self._ranks.rank :: self._ranks.size]):
            with paddle.set_grad_enabled(with_gradients):
                losses = self._losses(group)
                total = losses.sum()
                if with_gradients:
                    total.backward()
            totals += (float(total), len(losses))
        loss, rows = self._ranks.sum(totals)
        return float(loss / rows)


def _divergence_error(loss: float, step: int, saved_step: int | None) -> UnfinishedError:
    if saved_step is None:
        return UnfinishedError(f"The loss is {loss} on the first batch. Check the model and the data.")
    return UnfinishedError(
        f"The loss is {loss} at step {step + 1}, so training stopped. The checkpoint of step {saved_step} is kept. "
        "Run again with a lower --learning-rate to resume from it."
    )
