"""A document model as a stage of a pipeline, quantized on the crops that the pipeline cuts for it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ....recipe import Recipe, as_recipe, needs_calibration
from ....workflows.backend import Backend
from ....workflows.data import Data, Purpose, choose_data
from ....workflows.static.samples import GraphSample
from ..images import spread
from ..model_config import name_in
from ..model_files import existing_folder, name_mismatch, official_folder
from ..recording import Stage
from .checkpoint import DocumentCheckpoint
from .crops import USUAL_COUNTS, usual_share


def checkpoint_of(stage: Stage) -> DocumentCheckpoint:
    folder = existing_folder(stage.name, stage.options.get("model_dir") or official_folder(stage.name))
    name = name_in(folder)
    if name != stage.name:
        raise name_mismatch(folder, name, stage.name)
    return DocumentCheckpoint(folder, stage.name)


def _planned(checkpoint: DocumentCheckpoint, recipe: Recipe, scratch: Path) -> Backend:
    backend = checkpoint.open(recipe, scratch)
    backend.plan()
    return backend


def on_crops(
    checkpoint: DocumentCheckpoint, recipe: Recipe, crops: Data[GraphSample], scratch: Path, verify: bool
) -> tuple[Backend, Data[GraphSample]]:
    """`crops` are all that were recorded. The built-in pages stand in for any that the user's pages did not give."""
    calibration = _share(crops.calibration, recipe.calib_samples, Purpose.CALIBRATION)
    evaluation = _share(crops.evaluation, recipe.eval_samples, Purpose.EVALUATION)
    if recipe.calib is not None and calibration:
        if not needs_calibration(recipe):
            calibration = []
        data = replace(crops, calibration=calibration, search=calibration, evaluation=evaluation)
        return _planned(checkpoint, recipe, scratch), data

    backend = _planned(checkpoint, as_recipe(recipe, calib=None, eval=None), scratch)
    data = choose_data(backend.reader(), verify)
    if recipe.calib is not None:
        data.notes[:] = ["No sample page reached it, so it was quantized on the built-in pages."]
    if recipe.eval is not None and evaluation:
        data = replace(data, evaluation=evaluation, source=crops.source, wording=crops.wording, is_built_in=False)
    return backend, data


def _share(crops: Sequence[GraphSample], asked: int | None, purpose: Purpose) -> list[GraphSample]:
    count = asked or USUAL_COUNTS[purpose]
    chosen = [crops[place] for place in spread(len(crops), count)]
    return chosen if asked else usual_share(chosen, count)
