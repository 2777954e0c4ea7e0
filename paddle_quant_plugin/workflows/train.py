"""The verb `qat`: the one sequence, with a dynamic model that is solved by training."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from paddle.nn import Layer

from ..datasets.samples import TokenSample, summarize_samples
from ..errors import QuantizationError
from ..evaluation import tasks
from ..evaluation.report import Report, TrainingSummary
from ..host import Location
from ..nn.tensors import fill, move
from ..recipe import Recipe, as_recipe, run_key
from ..runtime.devices import default_device
from ..runtime.threads import paddle_threads
from .backend import Job, Solution, StoredModel, Workspace
from .data import DataSplits, Purpose, read_samples
from .dynamic.adapter import adapter_of
from .dynamic.backend import DynamicBackend
from .dynamic.source import Checkpoint, ModelSource
from .dynamic.text_reader import BUILT_IN_CALIBRATION
from .dynamic.text_runner import TextRunner
from .qat.checkpoints import QATBackend, Trained, record_training
from .qat.gradients import gradient_moments
from .qat.loop import Trainer, Training
from .qat.preparation import Preparation, trainable_recipe
from .qat.prepare import prepare
from .verbs import quantize_to_folder

_MOST_SAMPLES = 100_000
_UNTRAINED_TASKS = (
    tasks.FEATURES,
    tasks.INFORMATION_EXTRACTION,
    tasks.RANKING,
    tasks.TEXT_EMBEDDING,
    tasks.TEXT_TO_TEXT,
)


@dataclass(frozen=True)
class TrainingData:
    """Without a `source`, it is the built-in text."""

    source: str | None
    count: int | None


def train_to_folder(
    location: Location, recipe: Recipe, job: Job, data: TrainingData, settings: Training
) -> Report | None:
    """Returns the report; on every rank but the first, nothing."""
    return quantize_to_folder(location, trainable_recipe(recipe, static=False), job, partial(_open, data, settings))


def _open(data: TrainingData, settings: Training, model: StoredModel, recipe: Recipe, scratch: Path) -> DynamicBackend:
    if not isinstance(model, Checkpoint):
        raise QuantizationError("A static model cannot be trained here. Use `quantize`, or prepare_qat on its layer.")
    if model.is_in_training():
        raise QuantizationError(
            f"{model.name} is a QAT checkpoint. Finish it with `quantize`, or resume your own loop."
        )
    return _TrainingBackend(model, recipe, scratch, data, settings)


class _TrainingBackend(QATBackend):
    _summary: TrainingSummary

    def __init__(
        self, origin: ModelSource, recipe: Recipe, scratch: Path, data: TrainingData, settings: Training
    ) -> None:
        super().__init__(origin, recipe, scratch)
        self._data = data
        self._settings = settings

    def plan(self) -> None:
        if self.streams.runner.task in _UNTRAINED_TASKS:
            model_class = type(self.float_model.model).__name__
            raise QuantizationError(f"qat trains classifiers and language models, and this is a {model_class}.")
        self.origin.fetch_tokenizer(self._scratch)

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        preparation = self._train(workspace.job, workspace.resume / "training.safetensors")
        move(preparation.model, "cpu")
        record_training(preparation.manifest)
        return Trained(preparation.convert(), self.origin)

    def assist(self, data: DataSplits, job: Job) -> None:
        self._train(job, None)

    def annotate(self, report: Report) -> None:
        report.training = self._summary
        report.recipe["calib"] = self.recipe.calib or self._data.source or report.recipe["calib"]

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target

    def _train(self, job: Job, resume_point: Path | None) -> Preparation:
        fingerprint = self.fingerprint()
        model = self._whole_model()
        runner = adapter_of(model).runner()
        assert isinstance(runner, TextRunner)
        tokenizer = self.origin.tokenizer()
        samples = self._training_samples(runner, tokenizer)
        teacher = copy.deepcopy(model) if self._settings.distill else None

        calib = self.recipe.calib or self._data.source or BUILT_IN_CALIBRATION
        find_gradients = None
        # A language model's answer depends on all directions, and their moments would not fit in memory.
        if teacher is not None and not self.streams.is_language_model:
            find_gradients = partial(gradient_moments, teacher, runner, samples, self.recipe.seed)
        preparation = prepare(model, as_recipe(self.recipe, calib=calib), tokenizer, find_gradients)
        preparation.manifest.source = self.origin.provenance() | {"fingerprint": fingerprint}
        identity = self._training_identity(fingerprint, samples, preparation)
        job.ranks.require_same(identity)

        move(model, job.device)
        if teacher is not None:
            move(teacher, job.device)
        with paddle_threads(), default_device(job.device):
            trainer = Trainer(runner, teacher, job.ranks)
            self._summary = trainer.run(samples, self._settings, self.recipe.seed, resume_point, identity)
        return preparation

    def _whole_model(self) -> Layer:
        """Another than the backend's own, which stays float for the proof."""
        model = self.origin.spare_model()
        for name, tensor in model.state_dict().items():
            if name in self.float_model.tensors:
                fill(tensor, self.float_model.read(name))
        return model

    def _training_samples(self, runner: TextRunner, tokenizer: object) -> list[TokenSample]:
        reader = runner.reader(as_recipe(self.recipe, calib=self._data.source), tokenizer)
        samples = read_samples(reader, Purpose.CALIBRATION, self._data.count or _MOST_SAMPLES)
        needs_labels = not self._settings.distill and runner.task is not tasks.LANGUAGE_MODEL
        if needs_labels and None in map(runner.text_model.class_of, samples):
            raise QuantizationError(
                "--no-distill needs a classifier, and a label on every training sample. Leave it out."
            )
        return samples

    def _training_identity(self, fingerprint: str, samples: Sequence[TokenSample], preparation: Preparation) -> str:
        """A run that diverged resumes at another learning rate."""
        facts = [
            fingerprint,
            summarize_samples(samples),
            [str(sample.label) for sample in samples],
            asdict(self._settings) | {"learning_rate": None, "save_steps": None},
            preparation.manifest.calibration,
        ]
        return run_key(self.recipe, facts)
