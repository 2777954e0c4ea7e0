"""What a pipeline's recipe means for each of its stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...errors import QuantizationError
from ...graphs.files import GraphFiles
from ...recipe import Recipe
from ..keyword import KEY
from ..static.backend import static_scheme
from ..static.images import wants_built_in_pages
from .config import PipelineConfig, StagePath, recipe_of, stage_name, walk
from .recording import Stage

_OPTIONS_WITHOUT_DATA = ("scheme", "algorithm", "group_size", "symmetric")


@dataclass
class StagePlan:
    """`static` stages and `documents` models are quantized with the pipeline.

    The others get the `keys` that they would have on their own.
    """

    static: dict[StagePath, GraphFiles] = field(default_factory=dict)
    documents: list[StagePath] = field(default_factory=list)
    keys: dict[StagePath, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def leave_in_float(self, path: StagePath, reason: str) -> None:
        self.keys[path] = False
        self.notes.append(f"{stage_name(path)} stays in float: {reason}.")

    @property
    def has_dynamic_stage(self) -> bool:
        return bool(self.documents) or any(self.keys.values())


def options_without_data(recipe: Recipe) -> dict[str, Any]:
    """Returns the key of a dynamic model that is quantized on each load."""
    return recipe.model_dump(mode="json", include=set(_OPTIONS_WITHOUT_DATA))


def _has_own_key(config: PipelineConfig, root: StagePath, stage: StagePath) -> bool:
    parts_above = [part for path, part in walk(config, root) if path != root and stage[: len(path)] == path]
    return any(part.get(KEY) is False or recipe_of(part) for part in parts_above)


def _why_unavailable(stage: Stage) -> str | None:
    """A model that the pipeline may never use need not be there."""
    if not stage.is_deferred:
        return None
    try:
        return None if stage.files else "it is built at its first use, and is no static model"
    except QuantizationError:
        return "it is built at its first use, and its files cannot be had now"


def _refusal_of_static_models(recipe: Recipe) -> QuantizationError | None:
    try:
        static_scheme(recipe)
    except QuantizationError as error:
        return error
    return None


def plan_stages(
    config: PipelineConfig, root: StagePath, stages: Mapping[StagePath, Stage], recipe: Recipe
) -> StagePlan:
    """A module with a `quantize:` key of its own, false included, is left to that key."""
    plan = StagePlan()
    refusal = _refusal_of_static_models(recipe)
    for path, stage in stages.items():
        if _has_own_key(config, root, path):
            continue
        stage.choose_edition(recipe)
        if stage.is_remote:
            plan.notes.append(f"{stage_name(path)} runs on a server, so it is left as it is.")
        elif reason := _why_unavailable(stage):
            plan.leave_in_float(path, reason)
        elif stage.is_document_model:
            plan.documents.append(path)
        elif stage.files is None:
            plan.keys[path] = options_without_data(recipe)
            plan.notes.append(f"{stage_name(path)} is a dynamic model, so it is quantized on each load, without data.")
        elif refusal:
            plan.leave_in_float(path, "it is a static model, which this recipe does not suit")
        elif wants_built_in_pages(recipe) and not stage.role.suits_built_in_pages:
            plan.leave_in_float(path, "the built-in pages do not suit it, so give calib")
        else:
            plan.static[path] = stage.files
    if refusal and not plan.has_dynamic_stage:
        raise refusal
    return plan
