"""The backend of `qat`: what `quantize` does, on far more data and with two-sided GPTQ, and then training of scales."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import paddle

from ...calibration.moments import Moments
from ...calibration.solved_tensors import to_lazy_tensors
from ...calibration.stream import Spill
from ...checkpoints import encoding
from ...checkpoints.assemble import make_reader
from ...checkpoints.lazy_tensors import QuantizedState
from ...datasets.samples import TokenSample, draw_samples, summarize_samples, take_samples
from ...errors import QuantizationError
from ...evaluation import tasks
from ...evaluation.report import Report, TrainingSummary
from ...kernels.memory import keeping_freed_memory
from ...nn.tunable import TunableModel
from ...recipe import Recipe, has_loss_limit, make_recipe, needs_calibration, run_key
from ...runtime.devices import default_device
from ..backend import Job, ReloadedModel, Solution, StoredModel, Workspace
from ..data import DataSplits, Purpose, SampleReader, keep_apart, read_samples
from ..dynamic.backend import DynamicBackend, DynamicSolution
from ..dynamic.building import accelerate, build_model
from ..dynamic.in_memory import InMemoryBackend
from ..dynamic.solve import uses_asymmetric_calibration
from ..dynamic.source import Checkpoint, ModelSource
from ..dynamic.text_runner import CALIBRATION_TOKENS, TextRunner
from .gradients import choose_layers, collect_gradient_moments
from .loop import Batch, Checkpointing, Trainer, TrainingSettings, schedule_batches
from .losses import PASS_TOKENS, Teacher, label_losses
from .prepare import record_training

_log = logging.getLogger(__name__)
_MAX_SAMPLES = 100_000
_MAX_CALIBRATION_TOKENS = 262_144
_HELD_OUT_TOKENS = 8192
_HOLD_OUT_EVERY = 8  # at most every eighth sample is held out
_BATCH_SIZE = 16

# Multiples of the learning rate. Scales change in relative terms, and so do norms and biases.
_WEIGHT_SCALE_RATE = 15
_INPUT_SCALE_RATE = 500  # calibration chooses these without regard to the answer, so they have far to go
_VECTOR_RATE = 25
_LEAST_VECTOR_SIZE = 0.01  # lets a bias of zeros learn

_UNTRAINABLE_TASKS = (
    tasks.FEATURES,
    tasks.INFORMATION_EXTRACTION,
    tasks.RANKING,
    tasks.TEXT_EMBEDDING,
    tasks.TEXT_TO_TEXT,
)


def open_for_training(settings: TrainingSettings, model: StoredModel, recipe: Recipe, scratch: Path) -> DynamicBackend:
    """Returns the backend that trains a stored model, and refuses a model that cannot be trained."""
    if not isinstance(model, Checkpoint):
        raise QuantizationError("A static model cannot be trained here. Use `quantize`, or prepare_qat on its layer.")
    if model.is_in_training():
        raise QuantizationError(
            f"{model.name} is a QAT checkpoint. Finish it with `quantize`, or resume your own loop."
        )
    return _TrainingBackend(model, recipe, scratch, settings)


class _TrainingBackend(DynamicBackend):
    """Trains the solution before it is stored. To the sequence, all training samples are calibration data."""

    _training: list[TokenSample]
    _held_out: list[TokenSample]
    _summary: TrainingSummary

    def __init__(self, source: ModelSource, recipe: Recipe, scratch: Path, settings: TrainingSettings) -> None:
        super().__init__(source, make_recipe(recipe, calib=recipe.calib or settings.train), scratch)
        self._settings = replace(settings, train=settings.train or recipe.calib)
        self._runner = cast(TextRunner, self.streams.runner)

    def plan(self) -> None:
        if self._runner.task in _UNTRAINABLE_TASKS:
            raise QuantizationError(
                "qat trains language models, classifiers, taggers and question answerers. "
                f"This model's task is {self._runner.task.name}, so use `quantize`."
            )
        super().plan()
        if not self.manifest.layers:
            raise QuantizationError("qat trains quantized weights, so it takes a scheme such as w8a8 or w4a16.")

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        count = self._settings.train_samples or _MAX_SAMPLES
        recipe = make_recipe(self.recipe, algorithm="gptq", calib=self._settings.train, calib_samples=count)
        return self._runner.reader(recipe, self.source.tokenizer())

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        return super().solve(self._prepare_solve(data, workspace.job), workspace)

    def solve_on_other_rank(self, data: DataSplits, job: Job) -> None:
        super().solve_on_other_rank(self._prepare_solve(data, job), job)
        manifest, arrays = cast(tuple, job.ranks.broadcast(None))
        self._train(QuantizedState(manifest, to_lazy_tensors(arrays)), job, self._scratch, None)

    def store(self, solution: Solution, workspace: Workspace) -> ReloadedModel:
        assert isinstance(solution, DynamicSolution)
        solution.release_other_ranks()
        start = solution.contents
        job = workspace.job
        if job.ranks.size > 1:
            job.ranks.broadcast((start.manifest, {name: each.read() for name, each in start.tensors.items()}))
        learned = self._train(start, job, workspace.scratch, workspace.resume / "training.safetensors")
        if self._summary.kept_step:
            start.tensors |= to_lazy_tensors(learned)
            record_training(start.manifest)
        solution.write(workspace.output)
        return self.reload(workspace.output)

    def annotate(self, report: Report) -> None:
        report.training = self._summary

    def _prepare_solve(self, data: DataSplits, job: Job) -> DataSplits:
        """Holds out samples, measures the gradients for two-sided GPTQ, and returns the data to calibrate on."""
        self._require_labels(data.calibration)
        self._training, self._held_out = _hold_out(data.calibration, self.recipe.seed)
        job.ranks.require_same(run_key(self.recipe, [self.fingerprint(), summarize_samples(data.calibration)]))
        if uses_asymmetric_calibration(self.recipe, self.manifest):
            self.gradients = self._measure_gradients(job)
        return replace(data, calibration=self._choose_calibration(data) if needs_calibration(self.recipe) else [])

    def _require_labels(self, samples: Sequence[TokenSample]) -> None:
        if self._settings.distill or self.streams.is_language_model:
            return
        if self._runner.task is not tasks.SEQUENCE_CLASSIFICATION:
            raise QuantizationError(
                "--no-distill trains only language models and single-label classifiers. Leave it out."
            )
        if None in map(self._runner.text_model.label_class, samples):
            raise QuantizationError(
                "--no-distill needs one label on every training sample. Add those, or leave it out."
            )

    def _choose_calibration(self, data: DataSplits) -> list[TokenSample]:
        """Returns many more samples than `quantize` takes. Held-out ones are taken only to have no fewer."""
        recipe = self.recipe
        reader = self._runner.reader(recipe, self.source.tokenizer())
        samples = data.calibration
        if recipe.calib != self._settings.train:
            samples = read_samples(reader, Purpose.CALIBRATION, recipe.calib_samples or _MAX_SAMPLES)
            samples = keep_apart(reader, samples, data.evaluation if has_loss_limit(recipe) else [])
        unseen = itertools.filterfalse(reader.seen_in(self._held_out), samples)
        taken = take_samples(unseen, recipe.calib_samples, _MAX_CALIBRATION_TOKENS, _MAX_SAMPLES)
        usual = take_samples(iter(samples), recipe.calib_samples, CALIBRATION_TOKENS, _MAX_SAMPLES)
        if len(taken) >= len(usual):
            return taken
        _log.warning(
            "The held-out samples are needed to calibrate too, which favours the start over any training. "
            "Give over 20,000 tokens, or this may gain nothing over `quantize`."
        )
        return usual

    def _measure_gradients(self, job: Job) -> dict[str, Moments]:
        """Follows the gradients through an 8-bit model, which takes half the memory of the float one."""
        names = choose_layers(self.manifest, self.recipe.memory_budget)
        if not names:
            return {}
        contents = InMemoryBackend(self.source, Recipe(scheme="w8a16", algorithm="rtn"), self._scratch).run()
        runner = self._build(contents, job.device)
        with default_device(job.device), keeping_freed_memory():
            return collect_gradient_moments(runner, self.manifest, names, self._training, self.recipe.seed, job.ranks)

    def _build(self, contents: QuantizedState, device: str) -> TextRunner:
        """Builds a quantized model on the device, with a float KV cache, and returns its runner."""
        manifest = contents.manifest.model_copy(update={"kv_cache": {}})
        model = build_model(self.source.spare_model(), QuantizedState(manifest, contents.tensors))
        return cast(TextRunner, self.streams.make_runner(model if device == "cpu" else accelerate(model, device)))

    def _schedule(self, ranks: int) -> list[Batch]:
        """Returns the batches. A language model learns from every token, and so needs few samples in each."""
        size = _BATCH_SIZE
        if self.streams.is_language_model:
            size = max(ranks, round(PASS_TOKENS / np.mean([len(sample.ids) for sample in self._training])))
        return schedule_batches(self._training, self._settings.batch_size or size, self._settings, self.recipe.seed)

    def _train(self, start: QuantizedState, job: Job, scratch: Path, checkpoint: Path | None) -> encoding.Tensors:
        """Trains a model from `start`, and returns the stored tensors that have changed."""
        settings = self._settings
        ranks = job.ranks
        batches = self._schedule(ranks.size)
        # The identity omits the learning rate, so that a run that diverged can resume at a lower rate.
        options = asdict(settings) | {"train": None, "learning_rate": None, "save_steps": None}
        data = summarize_samples(self._training), [str(sample.label) for sample in self._training]
        manifest = start.manifest
        identity = run_key(self.recipe, [self.fingerprint(), data, options, manifest.calibration, manifest.layers])
        ranks.require_same(identity)

        with contextlib.closing(Spill(self.recipe.memory_budget, scratch)) as spill:
            losses = label_losses
            if settings.distill:
                own = {
                    each.key: each for batch in (*batches, self._held_out) for each in batch[ranks.rank :: ranks.size]
                }
                losses = Teacher(self.streams, list(own.values()), spill, scratch).losses
            runner = self._build(start, job.device)
            with default_device(job.device), keeping_freed_memory():
                tunable = TunableModel(runner.model)
                parameters = _choose_parameters(tunable, settings.distill)
                trainer = Trainer(parameters, partial(losses, runner), ranks)
                last_loss = trainer.run(batches, self._held_out, settings, Checkpointing(checkpoint, identity))

        best = trainer.best
        self._summary = TrainingSummary(
            steps=len(batches),
            samples=len(self._training),
            loss="distillation" if settings.distill else "cross-entropy",
            last_loss=last_loss,
            held_out_samples=len(self._held_out),
            held_out_losses=best.losses,
            kept_step=best.step,
        )
        return _encode_learned(tunable, start)


def _hold_out(samples: Sequence[TokenSample], seed: int) -> tuple[list[TokenSample], list[TokenSample]]:
    """Returns the samples to train on, and a random few to hold out."""
    held_out = draw_samples(samples, _HELD_OUT_TOKENS, max(1, len(samples) // _HOLD_OUT_EVERY), seed)
    keys = {sample.key for sample in held_out}
    training = [sample for sample in samples if sample.key not in keys]
    if not training:
        raise QuantizationError("qat holds some samples out, and then none is left to train on. Give more text.")
    return training, held_out


def _choose_parameters(tunable: TunableModel, distills: bool) -> dict[str, paddle.Tensor]:
    """Returns the scales, norms and biases by name, each with its rate. Labels train the float layers too."""
    rated: dict[str, tuple[paddle.Tensor, float]] = {}
    rated |= {f"{name}.log_scales": (each.log_scales, _WEIGHT_SCALE_RATE) for name, each in tunable.weights.items()}
    rated |= {f"{name}.log_step": (each.log_step, _INPUT_SCALE_RATE) for name, each in tunable.input_quantizers.items()}
    for name, parameter in tunable.model.named_parameters():
        if parameter.ndim == 1:
            rated[name] = parameter, _VECTOR_RATE * max(float(parameter.square().mean().sqrt()), _LEAST_VECTOR_SIZE)
        elif not distills:
            rated[name] = parameter, 1
    for parameter, rate in rated.values():
        parameter.stop_gradient = False
        parameter.optimize_attr = {"learning_rate": float(rate)}
    return {name: parameter for name, (parameter, _) in rated.items()}


def _encode_learned(tunable: TunableModel, start: QuantizedState) -> encoding.Tensors:
    """Returns what was learned, as the tensors that replace those of the `start`."""
    state = tunable.model.state_dict()
    tensors = {name: each.numpy() for name, each in state.items() if name in start.tensors and not each.stop_gradient}
    read = make_reader(tunable.model, start.tensors)
    for name, weight in tunable.weights.items():
        spec = start.manifest.layers[name]
        stored = encoding.encode(name, spec, weight.with_learned_scales(encoding.decode(name, spec, read)))
        scales = encoding.weight_name(name) + encoding.SCALES
        tensors[scales] = stored[scales]
    for name, quantizer in tunable.input_quantizers.items():
        tensors[encoding.input_scale_name(name)] = np.array([quantizer.grid().step], np.float32)
    return tensors
