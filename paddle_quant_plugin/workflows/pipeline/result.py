"""A quantized pipeline: its ready config, and what the report says of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...evaluation.report import Report, Size, Speed
from ...evaluation.speed import ONCE_MORE, samples_per_second
from ...evaluation.tasks import Answer
from ...kernels.threads import thread_count
from ...manifest import PipelineManifest, installed_versions
from ...recipe import Recipe, recipe_record
from ..backend import NotComparable, ReloadedModel, Solution, Timing
from ..static.samples import GraphSample
from .config import PIPELINE_CONFIG, PipelineConfig, StagePath, folder_name, ready_config, stage_name
from .recording import Pipeline

_TIMED_PAGES = 8
_BASELINE = "the float pipeline"
_SECRETS = ("api_key", "ak", "sk", "access_token")  # of a language model's service, or of a server's storage
_YOUR_KEY = "YOUR_KEY"


def measurable(answer: Answer | None) -> Answer:
    if answer is None:
        raise NotComparable("Each stage was checked, but there is no measure for this pipeline's own results.")
    return answer


@dataclass
class QuantizedStages(Solution):
    """The stages that were quantized, each into a folder that will lie in `target`."""

    config: PipelineConfig
    recipe: Recipe
    target: Path
    reports: dict[StagePath, Report]
    notes: list[str]

    def ready_config(self, folder: Path) -> PipelineConfig:
        engines = {folder_name(path): report.engine for path, report in self.reports.items()}
        return ready_config(self.config, folder, engines)

    def write(self, folder: Path) -> None:
        config = self.ready_config(self.target)
        if _hide_secrets(config):
            self.notes.append(f"{PIPELINE_CONFIG} holds none of your keys. Put them back where it says {_YOUR_KEY}.")
        (folder / PIPELINE_CONFIG).write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")
        stages = list(map(folder_name, self.reports))
        PipelineManifest(recipe=recipe_record(self.recipe), stages=stages, versions=installed_versions()).write(folder)


def _hide_secrets(config: PipelineConfig) -> int:
    """Returns how many it has replaced. PaddleX's own configs have a key's name in place of its value."""
    secrets = [name for name in _SECRETS if config.get(name) not in (None, "", name)]
    config |= dict.fromkeys(secrets, _YOUR_KEY)
    return len(secrets) + sum(_hide_secrets(value) for value in config.values() if isinstance(value, dict))


def _notes_of(stage: Report) -> list[str]:
    notes = []
    widened = sum(layer.bits > 8 for layer in stage.per_layer.values())
    if stage.recipe["scheme"] == "w8a8" and widened > len(stage.per_layer) / 2:
        notes.append(f"To stay close to float, {widened} of its {len(stage.per_layer)} layers compute in float.")
    if stage.verdict and stage.verdict.loss == "serious":
        notes.append("Judged by itself, its loss is serious.")
    return notes + stage.notes


class PipelineResult(ReloadedModel[GraphSample]):
    _pipeline: Pipeline

    def __init__(self, stages: QuantizedStages, folder: Path, float_pipeline: Pipeline) -> None:
        self._stages = stages
        self._folder = folder
        self._float_pipeline = float_pipeline

    def facts(self) -> Report:
        reports = {stage_name(path): report for path, report in self._stages.reports.items()}
        quantized_bytes = sum(report.size.bytes for report in reports.values())
        float_bytes = sum(report.size.float_bytes or 0 for report in reports.values())
        stage_notes = [f"{name}: {note}" for name, report in reports.items() for note in _notes_of(report)]
        return Report(
            source=self._stages.config.get("pipeline_name"),
            recipe=self._recipe_record(),
            calibration=None,
            layers={},
            per_layer={},
            float_layers={},
            size=Size.of(quantized_bytes, float_bytes),
            notes=self._stages.notes + stage_notes,
            private_notes=[f"{name}: {note}" for name, report in reports.items() for note in report.private_notes],
            stages=reports,
        )

    def _recipe_record(self) -> dict[str, Any]:
        """As a stage records it, at best a calibrated one. One that could not be converted has another scheme."""
        reports = sorted(self._stages.reports.values(), key=lambda report: not report.calibration)
        records = [report.recipe for report in reports]
        scheme = recipe_record(self._stages.recipe)["scheme"]
        return next((record for record in records if record["scheme"] == scheme), records[0])

    def load(self) -> None:
        self._pipeline = type(self._float_pipeline)(self._stages.ready_config(self._folder))

    def answer(self, sample: GraphSample) -> Answer:
        return measurable(self._pipeline.answer(sample))

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        pipelines = {_BASELINE: self._float_pipeline.predict, "quantized": self._pipeline.predict}
        rates = samples_per_second(pipelines, samples[:_TIMED_PAGES], ONCE_MORE)
        speed = Speed.of_samples(thread_count(), _BASELINE, rates["quantized"], rates[_BASELINE])
        speed.sample_shape = list(samples[0].load().shape[:2])
        speed.baselines = {_BASELINE: rates[_BASELINE]}
        return Timing(speed)
