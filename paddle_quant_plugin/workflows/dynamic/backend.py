"""The steps that quantize a dynamic-graph (eager) model, including a model of a library that a plugin adds.

To promote a layer is to give it more bits, or to leave it in float, so as to meet the budget: the user's limit on loss
or size. The result is the quantized model's folder. The host is the library that the model belongs to.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from paddle.nn import Layer

from ... import plugins
from ...calibration.moments import Moments
from ...checkpoints.lazy_tensors import LazyTensor, QuantizedState
from ...checkpoints.weight_files import Weights
from ...datasets.samples import TokenSample, summarize_samples
from ...errors import QuantizationError
from ...evaluation.fidelity import Reference
from ...evaluation.report import Speed, count_widths
from ...evaluation.tasks import TEXT_TO_TEXT, Answer
from ...importers.state_dicts import match_state_dict
from ...kernels.memory import release_unused
from ...manifest import CalibrationFacts, Manifest
from ...nn.tensors import flatten_outputs, release
from ...plugin_api import Host
from ...recipe import Recipe, has_budget, has_loss_limit, is_auto, make_recipe, needs_calibration
from ...result_files import CONFIG_NAME, MANIFEST_NAME, has_manifest
from ...runtime.checksums import digest_arrays, digest_json
from ...runtime.model_folders import licence_and_card, needed_files
from ...runtime.ranks import Ranks
from ..backend import Backend, Job, Promotable, ReloadedModel, Solution, Step, Workspace
from ..data import DataSplits, SampleReader
from .auto import allowed_bits, resolve_auto
from .building import build_model, write_folder
from .plan import ConvolutionPolicy, int8_cache_error, plan_layers
from .promotions import (
    Promotion,
    apply_promotions,
    computes_in_float,
    measure_effects,
    promoted_bits,
    rank_promotions,
    select_affordable,
)
from .result import DynamicResult, time_alone
from .runner import BatchReader, BatchRunner, Runner, UserBatch
from .size_floor import require_reachable_size
from .solve import ModelSolver
from .source import Checkpoint, ModelSource
from .streams import StreamFactory, open_reference
from .text_runner import TextRunner
from .view import view_planned_layer


def resolve_without_data(recipe: Recipe) -> Recipe:
    """Turns the algorithm `auto` into round-to-nearest, unless data or another option asks for more."""
    plain = make_recipe(recipe, algorithm="rtn")
    return plain if recipe.algorithm == "auto" and recipe.calib is None and not needs_calibration(plain) else recipe


class DynamicBackend(Backend):
    """The steps of the quantization sequence, for a `paddle.nn.Layer` in memory or in a host's files."""

    manifest: Manifest
    convolutions: ConvolutionPolicy | None = None  # in place of the default, for the start of training

    def __init__(self, source: ModelSource, recipe: Recipe, scratch: Path) -> None:
        self.source = source
        self.recipe = recipe
        self.float_model = source.open_float()
        self.streams = self._open_streams()
        self.gradients: Mapping[str, Moments] = {}  # for two-sided GPTQ, which only `qat` takes the time for
        self._scratch = scratch

    def _open_streams(self) -> StreamFactory:
        """Returns the object that takes samples through the float model, one transformer block at a time."""
        return StreamFactory(self.float_model, self.recipe.memory_budget, self.source.companions)

    def source_files(self) -> Iterable[Path]:
        return self.source.source_files()

    def output_names(self) -> Iterable[str]:
        return [CONFIG_NAME, *(name.partition("/")[0] for name in self.source.companions)]

    def files_left_out(self) -> list[str]:
        return self.source.files_left_out()

    def avoid_files(self, names: Collection[str]) -> None:
        self.source.leave_out(names)

    def plan(self) -> None:
        """Sets `manifest`, which gives each layer a format or a reason to stay in float."""
        if self.writes_files or needs_calibration(self.recipe):
            self.source.fetch_tokenizer(self._scratch)
        self.recipe = resolve_auto(self.recipe, self.streams.is_language_model)
        notes = []
        if not self.source.has_tokenizer() and resolve_without_data(self.recipe) is not self.recipe:
            self.recipe = resolve_without_data(self.recipe)
            notes.append("The model has no tokenizer to read calibration text with, so it was rounded to nearest.")
        if self.recipe.calib is not None and not needs_calibration(self.recipe):
            notes.append("The calibration data went unused, because this recipe needs none.")
        self.manifest = plan_layers(
            self.streams.adapter, self.recipe, self.convolutions, self.streams.is_language_model
        )
        self.manifest.notes += notes
        if self.recipe.export_to:
            layers = {name: view_planned_layer(spec) for name, spec in self.manifest.layers.items()}
            plugins.lookup("exporters", self.recipe.export_to).check(self.float_model.model, layers)
        require_reachable_size(self.manifest, self.float_model, self.recipe, self.source.weight_bytes)

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        source = self._checkpoint_at(result_folder) if result_folder else self.source
        return self.streams.runner.reader(self.recipe, source.tokenizer())

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        """Solves the model, and keeps the finished blocks in the workspace, where a later run can resume from them."""
        # In memory there is nothing to resume, but a budget needs the folder for a float copy of each layer.
        folder = workspace.resume if self.writes_files or has_budget(self.recipe) else None
        return DynamicSolution(self, self._make_solver(data, workspace.job.ranks, workspace.scratch, folder))

    def solve_on_other_rank(self, data: DataSplits, job: Job) -> None:
        """Takes part in the first rank's solves, on any other distributed rank."""
        solver = self._make_solver(data, job.ranks, self._scratch, None)
        solver.solve()
        while solver.needs_second_solve and solver.solve_again(None):
            pass

    def _make_solver(self, data: DataSplits, ranks: Ranks, scratch: Path, folder: Path | None) -> ModelSolver:
        """Records the source and the data in the manifest, and returns the solver that will fill in the rest."""
        release_unused()  # tokenizing leaves over 100 bytes a character in the heap
        manifest = self.manifest
        samples = data.calibration
        manifest.source = self.source.provenance() | {"fingerprint": self.fingerprint()}
        manifest.notes += data.notes
        if samples:
            manifest.calibration = self._describe_calibration(samples)
        plugins.kernels()  # warns now if only the slow NumPy kernels are available
        if manifest.kv_cache and self.streams.transformer is None:
            raise int8_cache_error(self.streams.why_not_fused)
        may_promote = has_budget(self.recipe) and len(allowed_bits(self.recipe)) > 1
        return ModelSolver(
            *(self.streams, self.recipe, manifest, samples, ranks, scratch, folder, self.gradients),
            keeps_float_copies=may_promote,
            finds_sensitivities=may_promote and not self.ranks_by_gradients,
            is_draft=may_promote and not has_loss_limit(self.recipe),
        )

    @property
    def ranks_by_gradients(self) -> bool:
        """Returns whether backward passes can find each layer's effect on the output, the embedding's included."""
        runner = self.streams.runner
        is_encoder = isinstance(runner, TextRunner) and runner.task is not TEXT_TO_TEXT and self.streams.transformer
        return self.streams.is_language_model or bool(is_encoder)

    def _describe_calibration(self, samples: Sequence) -> CalibrationFacts | None:
        """Returns what the manifest says of the calibration data, which is nothing for a caller's own batches."""
        return cast(CalibrationFacts, summarize_samples(samples)) if isinstance(samples[0], TokenSample) else None

    def source_identity(self) -> object:
        return self.source.identity()

    def store(self, solution: Solution, workspace: Workspace) -> ReloadedModel:
        if isinstance(solution, DynamicSolution):
            solution.release_other_ranks()
        return super().store(solution, workspace)

    def reload(self, folder: Path) -> DynamicResult:
        return DynamicResult(self._checkpoint_at(folder), self.streams, self.source.weight_bytes)

    def _checkpoint_at(self, folder: Path) -> Checkpoint:
        """Opens a result through the source's host. Only a source that is a `Checkpoint` has its result in files."""
        return cast(Checkpoint, self.source).at(folder)

    def reference(self, samples: Sequence, scratch: Path | None) -> Reference:
        return open_reference(self.streams, samples, scratch)

    def fingerprint(self) -> str:
        return self.float_model.fingerprint()

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.job.work_dir  # as it was given, which is how from_pretrained takes it too


class DynamicSolution(Promotable):
    """A solved dynamic-graph model. The constructor runs the solver.

    `contents` holds the manifest and the tensors, with the current promotions applied.
    """

    def __init__(self, backend: DynamicBackend, solver: ModelSolver) -> None:
        self._backend = backend
        self._solver = solver
        self._store = solver.solve()
        self.contents = apply_promotions(backend.manifest, self._store.tensors, [])
        self._solved = {} if solver.is_draft and solver.needs_second_solve else {0: self.contents}

    @functools.cached_property
    def _ranked(self) -> list[Promotion]:
        """Returns every promotion, the best first. It is called while `contents` is still the plain model."""
        backend = self._backend
        if not self._solver.keeps_float_copies:
            return []
        if backend.ranks_by_gradients:
            self._store.sensitivities = measure_effects(
                cast(TextRunner, self._build_trial()), self._store.tensors, self._solver.samples, backend.recipe.seed
            )
        streams = backend.streams
        widths = allowed_bits(backend.recipe)
        return rank_promotions(
            backend.manifest, self._store, streams.adapter.tables(), streams.is_language_model, widths
        )

    @functools.cached_property
    def _promotions(self) -> list[Promotion]:
        """Returns the promotions that keep the result smaller than its source, and at least one layer quantized."""
        backend = self._backend
        promotions = self._ranked[:-1]
        if is_auto(backend.recipe):  # It computes in float only for a loss that 8 bits everywhere cannot meet.
            slow = [each for each in promotions if computes_in_float(each, backend.manifest)]
            promotions = [each for each in promotions if each not in slow] + slow * has_loss_limit(backend.recipe)
        limit = min(backend.recipe.max_size or math.inf, backend.source.weight_bytes)
        return select_affordable(promotions, limit - self.contents.file_bytes())

    @functools.cached_property
    def steps(self) -> list[Step]:
        plain = Step(sum(each.removed_error for each in self._ranked), self.contents.file_bytes())

        def take(step: Step, promotion: Promotion) -> Step:
            return Step(max(0, step.error - promotion.removed_error), step.cost + promotion.added_bytes)

        return list(itertools.accumulate(self._promotions, take, initial=plain))

    def promote(self, step: int) -> dict[str, str]:
        promotions = self._promotions[:step] if step else []
        if step not in self._solved:
            contents = apply_promotions(self._backend.manifest, self._store.tensors, promotions)
            if self._solver.needs_second_solve:
                contents = cast(QuantizedState, self._solver.solve_again(contents.manifest))
                self._solved[step] = contents
        self.contents = self._solved.get(step) or contents
        return {layer: f"{bits} bits" if bits else "float" for layer, bits in promoted_bits(promotions).items()}

    def release_other_ranks(self) -> None:
        """Tells the other ranks of a distributed job that no further solve will come."""
        if self._solver.needs_second_solve:
            self._solver.solve_again(None)

    def describe(self) -> tuple[dict[str, int], int]:
        layers = self.contents.manifest.layers
        in_float = len(self._backend.manifest.layers) - len(layers)
        return count_widths((spec.format.bits for spec in layers.values()), in_float), self.contents.file_bytes()

    def _build_trial(self) -> Runner:
        """Builds a model of the current contents, and returns its runner."""
        return self._backend.streams.make_runner(build_model(self._backend.source.spare_model(), self.contents))

    def trial(self) -> Callable[[object], Answer]:
        return self._build_trial().answer

    def reference(self, samples: Sequence) -> Reference:
        return self._backend.reference(samples, self._solver.scratch)

    def write(self, folder: Path) -> None:
        backend = self._backend
        tensors = ({name: stored.read()} for name, stored in self.contents.tensors.items())
        write_folder(folder, backend.streams.adapter, self.contents.manifest, tensors, backend.source.companions)


class _PluginBackend(DynamicBackend):
    """The backend of a `PluginCheckpoint`, whose data the plugin's `Host` reads."""

    def __init__(self, checkpoint: "PluginCheckpoint", recipe: Recipe, scratch: Path) -> None:
        super().__init__(checkpoint, resolve_without_data(recipe), scratch)
        self.streams.adapter.keeps_convolutions = True
        self._checkpoint = checkpoint

    def reader(self, result_folder: Path | None = None) -> BatchReader:
        return BatchReader(self.recipe, self._checkpoint.read_batches)

    def _describe_calibration(self, samples: Sequence[UserBatch]) -> CalibrationFacts:
        """Digests the batches' arrays, so that a run on other data does not resume this one."""
        digests = [digest_arrays(*flatten_outputs(batch.inputs)) for batch in samples]
        return {"samples": sum(batch.size for batch in samples), "fingerprint": digest_json(digests)}


class PluginCheckpoint(Checkpoint):
    """A model's folder, which a plugin's `Host` knows how to build."""

    def __init__(self, host: Host, folder: Path) -> None:
        self.host = host
        self.name = os.path.abspath(folder.expanduser())
        folder = Path(self.name)
        weights = needed_files(folder, ["*.safetensors"]) or needed_files(folder, ["*.pdparams"])
        if not weights:
            raise QuantizationError(f"{folder} has no .safetensors or .pdparams file. Give the model's folder.")
        self.weights = list(weights.values())
        self.companions = needed_files(folder, host.companions) | licence_and_card(folder)
        self.manifest = folder / MANIFEST_NAME if has_manifest(folder) else None

    def at(self, folder: Path) -> "PluginCheckpoint":
        return PluginCheckpoint(self.host, folder)

    def open(self, recipe: Recipe, scratch: Path) -> Backend:
        return _PluginBackend(self, recipe, scratch)

    def time_alone(self, recipe: Recipe) -> Speed:
        return time_alone(BatchRunner(self.load()), BatchReader(recipe, self.read_batches))

    def provenance(self) -> dict[str, Any]:
        return {"name": self.name, "host": self.host.name}

    def read_batches(self, path: str) -> Iterator[object]:
        """Yields the batches that the host reads from a value of `--calib` or `--eval`."""
        try:
            yield from self.host.read_batches(path)
        except QuantizationError:
            raise
        except Exception as error:  # whatever the plugin's reader raises
            raise QuantizationError(f"The host {self.host.name} cannot read {path}: {error}") from None

    def build_skeleton(self, weights: Weights) -> Layer:
        model = self.host.build(Path(self.name))
        model.eval()
        for parameter in model.parameters():
            release(parameter)
        return model

    def match_tensors(self, model: Layer, weights: Weights) -> dict[str, LazyTensor]:
        return match_state_dict(model, weights.tensors, transposed=False, source=self.name)
