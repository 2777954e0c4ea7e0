"""A solved pipeline. A stage is one of its models.

A limit on the loss applies to the pipeline's own results. So the stages that those depend on stay open, which means
solved but not written, and one search promotes the layers of them all.
"""

import functools
import heapq
import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from ...evaluation.fidelity import Reference
from ...evaluation.report import Report
from ...evaluation.tasks import Answer
from ...manifest import PipelineManifest, installed_versions
from ...recipe import Recipe, recipe_record
from ..backend import Promotable, Solution, Step, Workspace
from ..static.samples import GraphSample
from .config import PIPELINE_CONFIG, PipelineConfig, StagePath, folder_name, naming_stage, point_at_results, stage_name
from .result import QuantizedPipeline
from .stages import OpenStage, Pipeline

_SECRET_KEYS = ("api_key", "ak", "sk", "access_token")  # of a language model's service, or of a server's storage
_PLACEHOLDER = "YOUR_KEY"
_TINY = 1e-30


@dataclass
class PipelineSolution(Solution):
    """The `reports` of the stages that are written, and the `open_stages`. `config` still names the float models."""

    config: PipelineConfig
    recipe: Recipe
    float_pipeline: Pipeline
    workspace: Workspace
    reports: dict[StagePath, Report]
    open_stages: dict[StagePath, OpenStage]
    notes: list[str]

    def _point_at_written(self, folder: Path) -> PipelineConfig:
        engines = {folder_name(path): report.engine for path, report in self.reports.items()}
        return point_at_results(self.config, folder, engines)

    def write(self, folder: Path) -> None:
        """Writes the open stages, the config without its secrets, and the manifest."""
        for path in list(self.open_stages):
            with naming_stage(path):
                self.reports[path] = self.open_stages.pop(path).finish(self.workspace, path)
        config = self._point_at_written(self.workspace.target)
        if _hide_secrets(config):
            self.notes.append(f"{PIPELINE_CONFIG} holds none of your keys. Put them back where it says {_PLACEHOLDER}.")
        (folder / PIPELINE_CONFIG).write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")
        stages = list(map(folder_name, self.reports))
        PipelineManifest(recipe=recipe_record(self.recipe), stages=stages, versions=installed_versions()).write(folder)

    def reload(self, folder: Path) -> QuantizedPipeline:
        scheme = recipe_record(self.recipe)["scheme"]
        return QuantizedPipeline(self._point_at_written(folder), scheme, self.float_pipeline, self.reports, self.notes)


class _StageStep(NamedTuple):
    """One step of a stage. It removes a share of that stage's `error`, and adds a share of its `cost`."""

    path: StagePath
    error: float
    cost: float


def _list_steps(path: StagePath, steps: Sequence[Step]) -> Iterator[_StageStep]:
    plain = steps[0]
    for before, after in itertools.pairwise(steps):
        removed = (before.error - after.error) / max(plain.error, _TINY)
        yield _StageStep(path, removed, (after.cost - before.cost) / plain.cost)


class PromotablePipeline(PipelineSolution, Promotable[GraphSample]):
    """A pipeline with open stages. Their errors are in different units, so each stage counts for as much as another."""

    @functools.cached_property
    def _stage_steps(self) -> list[_StageStep]:
        each_stage = [_list_steps(path, stage.solution.steps) for path, stage in self.open_stages.items()]
        return list(heapq.merge(*each_stage, key=lambda step: step.cost / max(step.error, _TINY)))

    @functools.cached_property
    def steps(self) -> list[Step]:
        def take(total: Step, step: _StageStep) -> Step:
            return Step(max(0, total.error - step.error), total.cost + step.cost)

        plain = Step(error=len(self.open_stages), cost=len(self.open_stages))
        return list(itertools.accumulate(self._stage_steps, take, initial=plain))

    def promote(self, step: int) -> list[str]:
        # The plain step must not rank the layers, since a pipeline that passes never needs that.
        taken = Counter(each.path for each in self._stage_steps[:step]) if step else Counter()
        return [
            f"{stage_name(path)}: {layer}"
            for path, stage in self.open_stages.items()
            for layer in stage.solution.promote(taken[path])
        ]

    def describe(self) -> tuple[dict[str, int], int]:
        widths: Counter[str] = Counter()
        size = sum(report.size.bytes for report in self.reports.values())
        for stage in self.open_stages.values():
            stage_widths, stage_size = stage.solution.describe()
            widths.update(stage_widths)
            size += stage_size
        return dict(widths), size

    def trial(self) -> Callable[[GraphSample], Answer]:
        """Writes the open stages for now, so that the trial runs exactly as the result will."""
        folder = Path(tempfile.mkdtemp(dir=self.workspace.scratch))
        engines = {}
        for path, stage in self.open_stages.items():
            (folder / folder_name(path)).mkdir()
            stage.solution.write(folder / folder_name(path))
            engines[folder_name(path)] = stage.solution.quantizer.engine.name
        config = point_at_results(self._point_at_written(self.workspace.output), folder, engines)
        return type(self.float_pipeline)(config).answer

    def reference(self, samples: Sequence[GraphSample]) -> Reference[GraphSample]:
        return Reference(samples, self.float_pipeline.float_answer)


def _hide_secrets(config: PipelineConfig) -> int:
    """Replaces the secrets in a config, and counts them.

    A value that equals its key's name is no secret: PaddleX's own configs use that as a placeholder.
    """
    secrets = [name for name in _SECRET_KEYS if config.get(name) not in (None, "", name)]
    config |= dict.fromkeys(secrets, _PLACEHOLDER)
    return len(secrets) + sum(_hide_secrets(value) for value in config.values() if isinstance(value, dict))
