"""Quantizes one stage of a pipeline into a folder of its own."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import replace

from ...errors import QuantizationError
from ...evaluation.report import Report
from ...graphs.files import NotConvertible, UnfitGraph
from ...recipe import as_recipe
from ...workflows.backend import Backend, Workspace
from ...workflows.data import Data, choose_data
from ...workflows.quantize import fill_folder
from ...workflows.static.backend import needs_data
from ...workflows.static.samples import GraphSample
from .images import turned
from .pipeline_config import StagePath, folder_name, stage_name
from .stage_plan import StagePlan
from .static_model import PaddleXBackend


@contextlib.contextmanager
def naming(path: StagePath) -> Iterator[None]:
    """Meanwhile, an error says which stage it is about."""
    try:
        yield
    except QuantizationError as error:
        error.args = (f"{stage_name(path)}: {error}",)
        raise


def quantize_or_fall_back(
    backend: PaddleXBackend, recorded: Data[GraphSample], workspace: Workspace, path: StagePath, plan: StagePlan
) -> Report | None:
    """A Paddle program that has no sound ONNX form is stored in w8a16. Any other unfit model stays in float."""
    try:
        return _quantize_static_model(backend, recorded, workspace, path)
    except UnfitGraph as error:
        shutil.rmtree(workspace.output / folder_name(path))
        if backend.files.is_onnx or not (needs_data(backend.recipe) and isinstance(error, NotConvertible)):
            plan.leave_in_float(path, error.cause)
            return None
        cause = error.cause
    backend.recipe = as_recipe(backend.recipe, scheme="w8a16", algorithm="auto", static_activations=False)
    report = quantize_or_fall_back(backend, recorded, workspace, path, plan)
    if report:
        plan.notes.append(f"{stage_name(path)} is stored in w8a16, which is no faster: {cause}.")
    return report


def _quantize_static_model(
    backend: PaddleXBackend, recorded: Data[GraphSample], workspace: Workspace, path: StagePath
) -> Report:
    calibration = turned(recorded.calibration, backend.role)
    evaluation = turned(recorded.evaluation, backend.role)
    data = replace(recorded, calibration=calibration, search=calibration, evaluation=evaluation)
    if not (calibration or evaluation):
        backend.recipe = as_recipe(backend.recipe, calib=None, eval=None)
        data = choose_data(backend.reader(), workspace.job.verify)
    return fill_stage(backend, data, workspace, path)


def fill_stage(backend: Backend, data: Data[GraphSample], workspace: Workspace, path: StagePath) -> Report:
    name = folder_name(path)
    (workspace.output / name).mkdir()
    job = replace(workspace.job, invocation=None)  # the pipeline's report says what to try next
    own = replace(workspace, job=job, target=workspace.target / name, output=workspace.output / name)
    return fill_folder(backend, data, own)
