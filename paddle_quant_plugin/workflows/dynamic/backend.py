"""The backend of dynamic models. Its result is written to a folder or, by `in_memory`, built in place."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import cast

from ... import plugins
from ...calibration.moments import Moments
from ...datasets.samples import TokenSample, summarize_samples
from ...evaluation.fidelity import Reference
from ...evaluation.tasks import Answer
from ...kernels.memory import release_unused
from ...manifest import CalibrationFacts, Manifest
from ...numerics.weight import MIDDLE_BITS
from ...recipe import Recipe, as_recipe, has_budget, needs_calibration
from ...result_files import CONFIG_NAME
from ...runtime.ranks import Ranks
from ..backend import Backend, Job, Promotable, Solution, Workspace
from ..data import DataSplits, SampleReader
from .building import build_model, write_folder
from .plan import int8_cache_error, plan
from .promotions import (
    Promotion,
    apply_promotions,
    measure_kl_effects,
    promoted_bits,
    rank_promotions,
    select_affordable,
)
from .reference import open_reference
from .result import DynamicResult
from .runner import Runner
from .solve import ModelSolver
from .source import Checkpoint, ModelSource
from .streams import Streams
from .text_runner import TextRunner


def resolve_without_data(recipe: Recipe) -> Recipe:
    """Turns the algorithm `auto` into round-to-nearest, unless data or another option asks for more."""
    plain = as_recipe(recipe, algorithm="rtn")
    return plain if recipe.algorithm == "auto" and recipe.calib is None and not needs_calibration(plain) else recipe


class DynamicBackend(Backend):
    """The steps of the quantization sequence, for a `paddle.nn.Layer` in memory or in a host's files."""

    manifest: Manifest

    def __init__(self, origin: ModelSource, recipe: Recipe, scratch: Path) -> None:
        self.origin = origin
        self.recipe = recipe
        self.float_model = origin.open_float()
        self.streams = self._open_streams()
        self.gradients: Mapping[str, Moments] = {}  # for two-sided GPTQ; only training has the memory to find them
        self._scratch = scratch

    def _open_streams(self) -> Streams:
        return Streams(self.float_model, self.recipe.memory_budget, self.origin.companions)

    def source_files(self) -> Iterable[Path]:
        return self.origin.source_files()

    def output_names(self) -> Iterable[str]:
        return [CONFIG_NAME, *(name.partition("/")[0] for name in self.origin.companions)]

    def files_left_out(self) -> list[str]:
        return self.origin.files_left_out()

    def spare(self, names: Collection[str]) -> None:
        self.origin.leave_out(names)

    def plan(self) -> None:
        if self.writes_files or needs_calibration(self.recipe):
            self.origin.fetch_tokenizer(self._scratch)
        notes = []
        if not self.origin.has_tokenizer() and resolve_without_data(self.recipe) is not self.recipe:
            self.recipe = resolve_without_data(self.recipe)
            notes.append("The model has no tokenizer to read calibration text with, so it was rounded to nearest.")
        if self.recipe.calib is not None and not needs_calibration(self.recipe):
            notes.append("The calibration data went unused, because this recipe needs none.")
        self.manifest = plan(self.streams.adapter, self.recipe, is_language_model=self.streams.is_language_model)
        self.manifest.notes += notes

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        origin = self._checkpoint_at(result_folder) if result_folder else self.origin
        return self.streams.runner.reader(self.recipe, origin.tokenizer())

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        """Solves the model, and keeps the finished blocks in the workspace, where a later run can resume from them."""
        # In memory there is nothing to resume, but a budget keeps a float copy of each layer.
        folder = workspace.resume if self.writes_files or has_budget(self.recipe) else None
        return DynamicSolution(self, self._make_solver(data, workspace.job.ranks, workspace.scratch, folder))

    def assist(self, data: DataSplits, job: Job) -> None:
        solver = self._make_solver(data, job.ranks, self._scratch, None)
        solver.solve()
        if solver.needs_second_solve:
            solver.solve_again(None)

    def _make_solver(self, data: DataSplits, ranks: Ranks, scratch: Path, folder: Path | None) -> ModelSolver:
        """Records the source and the data in the manifest, and returns the solver that will fill in the rest."""
        release_unused()  # tokenizing leaves over 100 bytes a character in the heap
        manifest = self.manifest
        samples = data.calibration
        manifest.source = self.origin.provenance() | {"fingerprint": self.fingerprint()}
        manifest.notes += data.notes
        if samples:
            manifest.calibration = self._describe(samples)
        plugins.kernels()  # says so now if it is the slow path
        if manifest.kv_cache and self.streams.transformer is None:
            raise int8_cache_error(self.streams.why_not_fused)
        is_draft = has_budget(self.recipe)
        return ModelSolver(
            self.streams, self.recipe, manifest, samples, ranks, scratch, folder, self.gradients, is_draft
        )

    def _describe(self, samples: Sequence) -> CalibrationFacts | None:
        """Returns what the manifest says of the calibration data, which is nothing for a caller's own batches."""
        return cast(CalibrationFacts, summarize_samples(samples)) if isinstance(samples[0], TokenSample) else None

    def source_identity(self) -> object:
        return self.origin.identity()

    def reload(self, folder: Path) -> DynamicResult:
        return DynamicResult(self._checkpoint_at(folder), self.streams, self.origin.weight_bytes)

    def _checkpoint_at(self, folder: Path) -> Checkpoint:
        """Opens a result as the source's host does. Only a model that came from files has a result in files."""
        return cast(Checkpoint, self.origin).at(folder)

    def reference(self, samples: Sequence, scratch: Path | None) -> Reference:
        return open_reference(self.streams, samples, scratch)

    def fingerprint(self) -> str:
        return self.float_model.fingerprint()

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.job.work_dir  # as it was given, which is how from_pretrained takes it too


class DynamicSolution(Promotable):
    """A dynamic model, solved as this is made. `contents` are its manifest and tensors, with the current promotions."""

    def __init__(self, backend: DynamicBackend, solver: ModelSolver) -> None:
        self._backend = backend
        self._solver = solver
        self._store = solver.solve()
        self.contents = apply_promotions(backend.manifest, self._store.tensors, [])
        self._promotions = self._find_promotions() if has_budget(backend.recipe) else []
        self.counts = range(len(self._promotions) + 1)

    def _find_promotions(self) -> list[Promotion]:
        """Ranks the promotions that keep the result smaller than its source, and at least one layer quantized."""
        backend = self._backend
        is_language_model = backend.streams.is_language_model
        if is_language_model:
            self._store.sensitivities = measure_kl_effects(
                cast(TextRunner, self._build_trial()), self._store.tensors, self._solver.samples, backend.recipe.seed
            )
        # Decoding takes as long as reading the weights. In any other model, 5 and 6 bits would be slower than 8.
        widths = (*MIDDLE_BITS, 8) if is_language_model else (8,)
        ranked = rank_promotions(backend.manifest, self._store, backend.streams.adapter.tables(), widths)
        source_bytes = backend.origin.weight_bytes
        limit = source_bytes if backend.recipe.max_size is None else min(backend.recipe.max_size, source_bytes)
        return select_affordable(ranked[:-1], limit - self.contents.file_bytes())

    def promote(self, count: int) -> dict[str, str]:
        promotions = self._promotions[:count]
        self.contents = apply_promotions(self._backend.manifest, self._store.tensors, promotions)
        return {layer: f"{bits} bits" if bits else "float" for layer, bits in promoted_bits(promotions).items()}

    def settle(self) -> None:
        if self._solver.needs_second_solve:
            self.contents = self._solver.solve_again(self.contents.manifest)

    def _build_trial(self) -> Runner:
        """Builds a model of the current contents, and returns its runner."""
        return self._backend.streams.runner_of(build_model(self._backend.origin.spare_model(), self.contents))

    def trial(self) -> Callable[[object], Answer]:
        return self._build_trial().answer

    def reference(self, samples: Sequence) -> Reference:
        return self._backend.reference(samples, self._solver.scratch)

    def write(self, folder: Path) -> None:
        backend = self._backend
        tensors = ({name: stored.read()} for name, stored in self.contents.tensors.items())
        write_folder(folder, backend.streams.adapter, self.contents.manifest, tensors, backend.origin.companions)
