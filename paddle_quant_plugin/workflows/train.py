"""The `qat` command: the quantization sequence, for a dynamic model that is solved by training."""

import copy
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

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
from .qat.checkpoints import QATBackend, TrainedSolution, record_training
from .qat.distillation import collect_gradient_moments
from .qat.loop import Trainer, Training
from .qat.preparation import Preparation, trainable_recipe
from .qat.prepare import prepare
from .verbs import quantize_to_folder

_MAX_SAMPLES = 100_000
_UNTRAINED_TASKS = (
    tasks.FEATURES,
    tasks.INFORMATION_EXTRACTION,
    tasks.RANKING,
    tasks.TEXT_EMBEDDING,
    tasks.TEXT_TO_TEXT,
)


@dataclass(frozen=True)
class TrainingData:
    """Where the training samples come from, and how many to take. Without a `source`, it is the built-in text."""

    source: str | None
    count: int | None


def train_to_folder(
    location: Location, recipe: Recipe, job: Job, data: TrainingData, settings: Training
) -> Report | None:
    """Trains a model, writes the result, and returns its report. Every rank but the first returns None."""
    return quantize_to_folder(location, trainable_recipe(recipe, static=False), job, partial(_open, data, settings))


def _open(data: TrainingData, settings: Training, model: StoredModel, recipe: Recipe, scratch: Path) -> DynamicBackend:
    """Returns the backend that trains a stored model, and refuses a model that cannot be trained."""
    if not isinstance(model, Checkpoint):
        raise QuantizationError("A static model cannot be trained here. Use `quantize`, or prepare_qat on its layer.")
    if model.is_in_training():
        raise QuantizationError(
            f"{model.name} is a QAT checkpoint. Finish it with `quantize`, or resume your own loop."
        )
    return _TrainingBackend(model, recipe, scratch, data, settings)


class _TrainingBackend(QATBackend):
    """The backend whose solve is quantization-aware training."""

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
        return TrainedSolution(preparation.convert(), self.origin)

    def assist(self, data: DataSplits, job: Job) -> None:
        self._train(job, None)

    def annotate(self, report: Report) -> None:
        report.training = self._summary
        report.recipe["calib"] = self.recipe.calib or self._data.source or report.recipe["calib"]

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target

    def _train(self, job: Job, resume_point: Path | None) -> Preparation:
        """Trains a fresh copy of the model, and returns its preparation. Only the first rank has a `resume_point`."""
        fingerprint = self.fingerprint()
        model = self.origin.spare_model()  # the backend's own stays float, for the evaluation
        for name, tensor in model.state_dict().items():
            if name in self.float_model.tensors:
                fill(tensor, self.float_model.read(name))
        runner = adapter_of(model).runner()
        assert isinstance(runner, TextRunner)
        tokenizer = self.origin.tokenizer()
        samples = self._read_training_samples(runner, tokenizer)
        teacher = copy.deepcopy(model) if self._settings.distill else None

        calib = self.recipe.calib or self._data.source or BUILT_IN_CALIBRATION
        find_gradients = None
        # A language model's answer depends on all directions, and their moments would not fit in memory.
        if teacher is not None and not self.streams.is_language_model:
            find_gradients = partial(collect_gradient_moments, teacher, runner, samples, self.recipe.seed)
        preparation = prepare(model, as_recipe(self.recipe, calib=calib), tokenizer, find_gradients)
        preparation.manifest.source = self.origin.provenance() | {"fingerprint": fingerprint}
        labels = [str(sample.label) for sample in samples]
        # A run that diverged resumes at another learning rate.
        settings = asdict(self._settings) | {"learning_rate": None, "save_steps": None}
        facts = [fingerprint, summarize_samples(samples), labels, settings, preparation.manifest.calibration]
        identity = run_key(self.recipe, facts)
        job.ranks.require_same(identity)

        move(model, job.device)
        if teacher is not None:
            move(teacher, job.device)
        with paddle_threads(), default_device(job.device):
            trainer = Trainer(runner, teacher, job.ranks)
            self._summary = trainer.run(samples, self._settings, self.recipe.seed, resume_point, identity)
        return preparation

    def _read_training_samples(self, runner: TextRunner, tokenizer: object) -> list[TokenSample]:
        reader = runner.reader(as_recipe(self.recipe, calib=self._data.source), tokenizer)
        samples = read_samples(reader, Purpose.CALIBRATION, self._data.count or _MAX_SAMPLES)
        needs_labels = not self._settings.distill and runner.task is not tasks.LANGUAGE_MODEL
        if needs_labels and None in map(runner.text_model.class_of, samples):
            raise QuantizationError(
                "--no-distill needs a classifier, and a label on every training sample. Leave it out."
            )
        return samples
