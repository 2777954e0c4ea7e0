"""Finishes a checkpoint that was saved in a user's own training loop: converts it with the scales that it has learned.

Its plan is the manifest that gives each layer's format.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from paddle.nn import Layer

from ...checkpoints.assemble import disassemble
from ...checkpoints.lazy_tensors import LazyTensor
from ...errors import QuantizationError
from ...evaluation.report import Report
from ...manifest import Manifest, installed_versions
from ...nn.state import get_state
from ...nn.trainable import FROZEN_QUANTIZER, is_training_state
from ...numerics.weight import Grid
from ...recipe import Recipe, has_budget, make_recipe, recipe_record
from ..backend import Job, Solution, Workspace
from ..data import DataSplits, SampleReader
from ..dynamic.adapter import get_adapter
from ..dynamic.backend import DynamicBackend
from ..dynamic.building import write_folder
from ..dynamic.source import ModelSource
from .prepare import Preparation, convert_prepared, plan_for_training, trainable_recipe

# These decide what the learned scales mean. The other options only chose where training began.
_FORMAT_OPTIONS = ("scheme", "group_size", "symmetric", "rotate", "include", "exclude", "bits", "static_activations")


@dataclass
class TrainedSolution(Solution):
    """A model that was trained and converted, and can be written as a quantized folder."""

    model: Layer
    source: ModelSource

    def write(self, folder: Path) -> None:
        manifest = get_state(self.model).manifest
        write_folder(folder, get_adapter(self.model), manifest, disassemble(self.model), self.source.companions)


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


class FinishingBackend(DynamicBackend):
    """The backend that converts a saved QAT checkpoint with its learned scales."""

    def __init__(self, source: ModelSource, recipe: Recipe, scratch: Path, learned: LearnedScales) -> None:
        super().__init__(source, recipe, scratch)
        self._learned = learned

    def plan(self) -> None:
        """Refuses a recipe that does not match the checkpoint."""
        self._learned.plan_for(self.float_model.model, self.recipe)

    def reader(self, result_folder: Path | None = None) -> SampleReader:
        """Returns a reader of the evaluation data alone, since the scales come from training."""
        recipe = make_recipe(self.recipe, algorithm="rtn", static_activations=False)
        return self.streams.runner.reader(recipe, self.source.tokenizer())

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
