"""The backend of dynamic models. Its result is written to a folder or, by `in_memory`, built in place."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

from ... import plugins
from ...calibration.moments import Moments
from ...calibration.parts import Parts
from ...checkpoints.lazy_tensors import QuantizedState
from ...datasets.samples import TokenSample, summarize_samples
from ...evaluation.fidelity import Reference
from ...kernels.memory import release_unused
from ...manifest import CalibrationFacts, Manifest
from ...recipe import Recipe, as_recipe, has_budget, needs_calibration, run_key
from ...result_files import CONFIG_NAME
from ...runtime.ranks import Ranks
from ..backend import Backend, Job, Solution, Workspace
from ..data import DataSplits, SampleReader
from .building import build_model
from .plan import no_int8_cache, plan
from .promotions import promoted_contents
from .reference import open_reference
from .result import DynamicResult
from .sensitivity import effects_on_kl
from .solution import DynamicSolution
from .solve import Solver, streams_fused, uses_asymmetric_calibration
from .source import Checkpoint, ModelSource
from .streams import Streams
from .text_runner import TextRunner

# These change what is read, checked or chosen afterwards, and no finished block.
_NOT_IDENTITY = (
    "encoding",
    "eval_samples",
    "eval_seqlen",
    "label_column",
    "max_drop",
    "max_size",
    "memory_budget",
)


def without_data(recipe: Recipe) -> Recipe:
    """`auto` as round-to-nearest, unless data or another option asks for more."""
    plain = as_recipe(recipe, algorithm="rtn")
    return plain if recipe.algorithm == "auto" and recipe.calib is None and not needs_calibration(plain) else recipe


class DynamicBackend(Backend):
    manifest: Manifest

    def __init__(self, origin: ModelSource, recipe: Recipe, scratch: Path) -> None:
        self.origin = origin
        self.recipe = recipe
        self.float_model = origin.open_float()
        self.streams = self._open_streams()
        self.gradients: Mapping[str, Moments] = {}  # which only training has the memory to find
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
        if not self.origin.has_tokenizer() and without_data(self.recipe) is not self.recipe:
            self.recipe = without_data(self.recipe)
            notes.append("The model has no tokenizer to read calibration text with, so it was rounded to nearest.")
        if self.recipe.calib is not None and not needs_calibration(self.recipe):
            notes.append("The calibration data went unused, because this recipe needs none.")
        self.manifest = plan(self.streams.adapter, self.recipe, is_language_model=self.streams.is_language_model)
        self.manifest.notes += notes

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        origin = self._checkpoint_at(result_folder) if result_folder else self.origin
        return self.streams.runner.reader(self.recipe, origin.tokenizer())

    def solve(self, data: DataSplits, workspace: Workspace) -> Solution:
        """Keeps the finished blocks in the workspace, where a later run can resume from them."""
        # In memory there is nothing to resume, but a budget keeps a float copy of each layer.
        folder = workspace.resume if self.writes_files or has_budget(self.recipe) else None
        ranks = workspace.job.ranks
        notes = self.manifest.notes + data.notes
        parts = self._run_solver(folder, data, ranks, workspace.scratch)
        solve_again = None
        if has_budget(self.recipe) and self.streams.is_language_model:
            parts.sensitivities = self._effects_on_kl(parts, data)
        if self._solves_twice:
            solve_again = partial(self._solve_again, folder, data, ranks, workspace.scratch, notes)
        reference = partial(self.reference, scratch=workspace.scratch)
        return DynamicSolution(self.origin, self.streams, self.recipe, self.manifest, parts, reference, solve_again)

    def assist(self, data: DataSplits, job: Job) -> None:
        self._run_solver(None, data, job.ranks, self._scratch)
        if self._solves_twice:
            self._solve_again(None, data, job.ranks, self._scratch, [], None)

    def _run_solver(self, folder: Path | None, data: DataSplits, ranks: Ranks, scratch: Path) -> Parts:
        release_unused()  # tokenizing leaves over 100 bytes a character in the heap
        self.manifest.source = self.origin.provenance() | {"fingerprint": self.fingerprint()}
        self.manifest.notes += data.notes
        if data.calibration:
            self.manifest.calibration = self._describe(data.calibration)
        plugins.kernels()  # says so now if it is the slow path
        if self.manifest.kv_cache and self.streams.transformer is None:
            raise no_int8_cache(self.streams.why_not_fused)

        key = self._resume_key(data)
        ranks.require_same(key)
        parts = Parts(folder, key)
        is_draft = has_budget(self.recipe)
        solver = Solver(self.streams, self.recipe, self.manifest, parts, ranks, scratch, self.gradients, is_draft)
        solver.run(data.calibration)
        return parts

    def _solve_again(
        self,
        folder: Path | None,
        data: DataSplits,
        ranks: Ranks,
        scratch: Path,
        notes: list[str],
        promoted: Manifest | None,
    ) -> QuantizedState:
        """Solves in the formats that a budget has chosen. Only the first rank is given those, as `promoted`."""
        manifest = cast(Manifest, ranks.broadcast(promoted)).model_copy(update={"notes": list(notes), "errors": {}})
        parts = Parts(folder and folder / "final", self._resume_key(data, manifest.layers))
        Solver(self.streams, self.recipe, manifest, parts, ranks, scratch, self.gradients).run(data.calibration)
        return QuantizedState(manifest, parts.tensors)

    def _resume_key(self, data: DataSplits, formats: object = None) -> str:
        """Returns a key that is equal for two runs only if their finished blocks are interchangeable."""
        manifest = self.manifest
        adapter = self.streams.adapter
        facts = [
            has_budget(self.recipe),
            manifest.source["fingerprint"],
            manifest.calibration,
            adapter.settings(),
            formats,
        ]
        if data.calibration and not streams_fused(self.streams, manifest):
            facts += [adapter.tables(), manifest.layers]  # there the head is a block too, and `max_size` narrows it
        return run_key(self.recipe, facts, _NOT_IDENTITY)

    def source_identity(self) -> object:
        return self.origin.identity()

    @property
    def _solves_twice(self) -> bool:
        return has_budget(self.recipe) and uses_asymmetric_calibration(self.recipe, self.manifest)

    def _effects_on_kl(self, parts: Parts, data: DataSplits) -> dict[str, float]:
        draft = build_model(self.origin.spare_model(), promoted_contents(self.manifest, parts.tensors, []))
        runner = cast(TextRunner, self.streams.runner_of(draft))
        return effects_on_kl(runner, parts.tensors, data.calibration, self.recipe.seed)

    def _describe(self, samples: Sequence) -> CalibrationFacts | None:
        """Of a caller's own batches, nothing is known."""
        return cast(CalibrationFacts, summarize_samples(samples)) if isinstance(samples[0], TokenSample) else None

    def reload(self, folder: Path) -> DynamicResult:
        return DynamicResult(self._checkpoint_at(folder), self.streams, self.origin.weight_bytes)

    def _checkpoint_at(self, folder: Path) -> Checkpoint:
        """Only a model that came from files has a result in files."""
        return cast(Checkpoint, self.origin).at(folder)

    def reference(self, samples: Sequence, scratch: Path | None) -> Reference:
        return open_reference(self.streams, samples, scratch)

    def fingerprint(self) -> str:
        return self.float_model.fingerprint()

    def path_to_load(self, workspace: Workspace) -> Path:
        return workspace.job.work_dir  # as it was given, which is how from_pretrained takes it too
