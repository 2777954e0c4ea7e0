"""The two backends of quantization-aware training: one finishes a saved QAT checkpoint, and one is the `qat` command.

To finish a checkpoint is to convert it to integer weights with its learned scales. Its plan is the manifest that gives
each layer's format.
"""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from paddle.nn import Layer

from ...checkpoints.assemble import disassemble
from ...checkpoints.lazy_tensors import LazyTensor
from ...datasets.samples import TokenSample, summarize_samples
from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.report import Report, TrainingSummary
from ...manifest import Manifest, installed_versions
from ...nn.state import get_state
from ...nn.tensors import fill, move
from ...nn.trainable import FROZEN_QUANTIZER, is_training_state
from ...numerics.weight import Grid
from ...plugin_api import Location
from ...recipe import Recipe, has_budget, make_recipe, recipe_record, run_key
from ...runtime.devices import default_device
from ...runtime.threads import paddle_threads
from ..backend import Job, Solution, StoredModel, Workspace
from ..commands import quantize_to_folder
from ..data import DataSplits, Purpose, SampleReader, read_samples
from ..dynamic.adapter import get_adapter
from ..dynamic.backend import DynamicBackend
from ..dynamic.building import write_folder
from ..dynamic.source import Checkpoint, ModelSource
from ..dynamic.text_runner import BUILT_IN_CALIBRATION, TextRunner
from .distillation import collect_gradient_moments
from .loop import Trainer, TrainingSettings
from .prepare import Preparation, convert_prepared, plan_for_training, prepare, trainable_recipe

# These decide what the learned scales mean. The other options only chose where training began.
_FORMAT_OPTIONS = ("scheme", "group_size", "symmetric", "rotate", "include", "exclude", "bits", "static_activations")

_MAX_SAMPLES = 100_000
_UNTRAINABLE_TASKS = (
    tasks.FEATURES,
    tasks.INFORMATION_EXTRACTION,
    tasks.RANKING,
    tasks.TEXT_EMBEDDING,
    tasks.TEXT_TO_TEXT,
)


@dataclass
class TrainedSolution(Solution):
    """A model that was trained and converted, and can be written as a quantized folder."""

    model: Layer
    source: ModelSource

    def write(self, folder: Path) -> None:
        manifest = get_state(self.model).manifest
        write_folder(folder, get_adapter(self.model), manifest, disassemble(self.model), self.source.companions)


def record_training(manifest: Manifest) -> None:
    """Notes in the manifest that the model was trained, and drops the layers' errors, which predate the training."""
    manifest.errors = {}
    manifest.recipe["algorithm"] += ", then QAT"


class QATBackend(DynamicBackend):
    """A backend whose scales come from training, and not from the sequence's calibration data."""

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        """Returns a reader of the evaluation data alone. Any calibration before training reads its data separately."""
        recipe = make_recipe(self.recipe, algorithm="rtn", static_activations=False)
        return self.streams.runner.reader(recipe, self.source.tokenizer())


@dataclass(frozen=True)
class LearnedScales:
    """What a QAT checkpoint holds besides the float model. `plan` is None unless it was saved with the checkpoint."""

    source: str
    tensors: Mapping[str, LazyTensor]
    plan: Manifest | None

    def recipe(self) -> Recipe | None:
        """Returns the options that the checkpoint was trained with, if it has a plan."""
        if self.plan is None:
            return None
        return make_recipe({name: value for name, value in self.plan.recipe.items() if name in _FORMAT_OPTIONS})

    def plan_for(self, model: Layer, recipe: Recipe) -> Manifest:
        """Returns the plan to finish the model by. Refuses a recipe under which the scales would mean other things."""
        if has_budget(recipe):
            raise QuantizationError(f"{self.source} is a QAT checkpoint, whose bits are fixed. Leave the budget out.")
        if self.plan is None:
            return plan_for_training(model, make_recipe(trainable_recipe(recipe, static=False), algorithm="rtn"))
        asked = recipe_record(recipe)
        for name in _FORMAT_OPTIONS:
            if asked.get(name) != self.plan.recipe.get(name):
                raise QuantizationError(
                    f"{self.source} is a QAT checkpoint that was trained with {name} {self.plan.recipe.get(name)}. "
                    f"Leave {name} out, or quantize the float model."
                )
        return self.plan.model_copy(deep=True, update={"versions": installed_versions()})

    def finish(self, source: ModelSource, recipe: Recipe) -> Layer:
        """Returns the checkpoint's model with integer weights, as `convert` would have after training."""
        model = source.open_float().load_all()
        manifest = self.plan_for(model, recipe)
        preparation = Preparation(model, recipe, manifest)
        frozen = [name for name in manifest.layers if f"{name}.{FROZEN_QUANTIZER}.log_scales" in self.tensors]
        preparation.make_trainable({name: self._read_grid(f"{name}.{FROZEN_QUANTIZER}") for name in frozen})
        preparation.create_fusion_table()
        self._load_into(model)
        record_training(manifest)
        finished = convert_prepared(model)
        get_state(finished).companions = source.companions
        return finished

    def _read_grid(self, quantizer: str) -> Grid:
        log_scales, zeros = (self.tensors[f"{quantizer}.{name}"].read() for name in ("log_scales", "zero_points"))
        return Grid(np.exp(log_scales.astype(np.float32)), zeros.astype(np.uint8))

    def _load_into(self, model: Layer) -> None:
        """Loads the learned scales into a prepared model, and refuses those of another recipe."""
        own = {name: tensor for name, tensor in model.state_dict().items() if is_training_state(name)}
        for name in sorted(own.keys() | self.tensors.keys()):
            if not self._fits(name, own):
                raise QuantizationError(
                    f"{self.source} is a QAT checkpoint, and its {name} does not fit this recipe. "
                    "Give the scheme and the options that prepare_qat was given."
                )
        for name, tensor in own.items():
            tensor.set_value(self.tensors[name].read().astype(np.float32))

    def _fits(self, name: str, own: Mapping[str, Layer]) -> bool:
        """Returns whether the checkpoint and the prepared model's tensors (`own`) both have `name`, in one format."""
        if name not in own or name not in self.tensors or self.tensors[name].shape != tuple(own[name].shape):
            return False
        if not name.endswith(".zero_points"):
            return True
        # The zero points show the bits, and whether the grid is symmetric.
        stored, planned = self.tensors[name].read(), own[name].numpy()
        return (stored.max() < 16) == (planned.max() < 16) and (np.ptp(stored) == 0) == (np.ptp(planned) == 0)


class FinishingBackend(QATBackend):
    """The backend that converts a saved QAT checkpoint with its learned scales."""

    def __init__(self, source: ModelSource, recipe: Recipe, scratch: Path, learned: LearnedScales) -> None:
        super().__init__(source, recipe, scratch)
        self._learned = learned

    def plan(self) -> None:
        """Refuses a recipe that does not match the checkpoint."""
        self._learned.plan_for(self.float_model.model, self.recipe)

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        model = self._learned.finish(self.source, self.recipe)
        get_state(model).manifest.source = self.source.provenance() | {"fingerprint": self.fingerprint()}
        return TrainedSolution(model, self.source)

    def solve_on_other_rank(self, data: DataSplits, job: Job) -> None:
        """Does nothing, since the first rank does all the work."""

    def annotate(self, report: Report) -> None:
        report.notes.append(
            "It was finished with the scales that its training learned, and is compared with its own unrounded weights."
        )


@dataclass(frozen=True)
class TrainingData:
    """Where the training samples come from, and how many to take. Without a `source`, it is the built-in text."""

    source: str | None
    count: int | None


def train_to_folder(
    location: Location, recipe: Recipe, job: Job, data: TrainingData, settings: TrainingSettings
) -> Report | None:
    """Trains a model, writes the quantized folder, and returns its report. Every rank but the first returns None."""
    return quantize_to_folder(
        location, trainable_recipe(recipe, static=False), job, partial(_open_for_training, data, settings)
    )


def _open_for_training(
    data: TrainingData, settings: TrainingSettings, model: StoredModel, recipe: Recipe, scratch: Path
) -> DynamicBackend:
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
        self, source: ModelSource, recipe: Recipe, scratch: Path, data: TrainingData, settings: TrainingSettings
    ) -> None:
        super().__init__(source, recipe, scratch)
        self._data = data
        self._settings = settings

    def plan(self) -> None:
        if self.streams.runner.task in _UNTRAINABLE_TASKS:
            model_class = type(self.float_model.model).__name__
            raise QuantizationError(f"qat trains classifiers and language models, and this is a {model_class}.")
        self.source.fetch_tokenizer(self._scratch)

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        preparation = self._train(workspace.job, workspace.resume / "training.safetensors")
        move(preparation.model, "cpu")
        record_training(preparation.manifest)
        return TrainedSolution(preparation.convert(), self.source)

    def solve_on_other_rank(self, data: DataSplits, job: Job) -> None:
        """Takes part in data-parallel training, on a rank other than the first."""
        self._train(job, None)

    def annotate(self, report: Report) -> None:
        report.training = self._summary
        report.recipe["calib"] = self.recipe.calib or self._data.source or report.recipe["calib"]

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.target

    def _train(self, job: Job, resume_point: Path | None) -> Preparation:
        """Trains a fresh copy of the model, and returns its `Preparation`. Only the first rank has a `resume_point`."""
        fingerprint = self.fingerprint()
        model = self.source.spare_model()  # the backend's own model stays in float, for the evaluation
        for name, tensor in model.state_dict().items():
            if name in self.float_model.tensors:
                fill(tensor, self.float_model.read(name))
        runner = get_adapter(model).runner()
        assert isinstance(runner, TextRunner)
        tokenizer = self.source.tokenizer()
        samples = self._read_training_samples(runner, tokenizer)
        teacher = copy.deepcopy(model) if self._settings.distill else None

        calib = self.recipe.calib or self._data.source or BUILT_IN_CALIBRATION
        find_gradients = None
        # No gradients for a language model: its output depends on all directions of a layer's output, and the
        # gradients' Gram matrices would not fit in memory.
        if teacher is not None and not self.streams.is_language_model:
            find_gradients = partial(collect_gradient_moments, teacher, runner, samples, self.recipe.seed)
        preparation = prepare(model, make_recipe(self.recipe, calib=calib), tokenizer, find_gradients)
        preparation.manifest.source = self.source.provenance() | {"fingerprint": fingerprint}
        labels = [str(sample.label) for sample in samples]
        # The resume key omits the learning rate, so that a run that diverged can resume at a lower rate.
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
        reader = runner.reader(make_recipe(self.recipe, calib=self._data.source), tokenizer)
        samples = read_samples(reader, Purpose.CALIBRATION, self._data.count or _MAX_SAMPLES)
        needs_labels = not self._settings.distill and runner.task is not tasks.LANGUAGE_MODEL
        if needs_labels and None in map(runner.text_model.label_class, samples):
            raise QuantizationError(
                "--no-distill needs a classifier, and a label on every training sample. Leave it out."
            )
        return samples
