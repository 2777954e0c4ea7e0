"""A quantized pipeline: a folder with a config, and with a folder for each quantized model (a stage)."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from ...errors import QuantizationError
from ...evaluation.report import Report, Size, Speed
from ...evaluation.speed import samples_per_second
from ...evaluation.tasks import Answer, Task
from ...kernels.memory import release_unused
from ...kernels.threads import thread_count
from ...manifest import BaseManifest, read_manifest
from ...result_files import MANIFEST_NAME
from ..backend import ReloadedModel, Timing
from ..static.samples import GraphSample
from ..static.solution import PROMOTED_TO_FLOAT
from .config import PIPELINE_CONFIG, PipelineConfig, StagePath, folder_name, relocate_stages, stage_name, walk
from .stages import Pipeline

_TIMED_PAGES = 3
_BASELINE = "the float pipeline"


def read_result_config(folder: Path) -> PipelineConfig:
    """Returns a result's config, which names the stages' folders where they now are."""
    path = folder / PIPELINE_CONFIG
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise QuantizationError(f"{path} is damaged. Restore it.")
    relocate_stages(config, str(path))
    return config


def point_at_sources(config: PipelineConfig, folder: Path, stages: Sequence[str]) -> None:
    """Changes a result's config to name the float models that its `stages` were made from."""
    for path, part in walk(config):
        if folder_name(path) in stages:
            source = Path(
                str(read_manifest(folder / folder_name(path) / MANIFEST_NAME, BaseManifest).source.get("name"))
            )
            part["model_dir"] = str(source if source.is_dir() else source.parent)
            part["engine"] = "onnxruntime" if source.suffix == ".onnx" else None


def describe_pipeline(name: str | None, scheme: str, stages: Mapping[str, Report]) -> Report:
    """Returns the part of a pipeline's report that its stages' reports give."""
    quantized_bytes = sum(report.size.bytes for report in stages.values())
    float_bytes = sum(report.size.float_bytes or 0 for report in stages.values())
    # The recipe is reported as a stage records it, preferably a calibrated stage that kept the scheme.
    records = [report.recipe for report in sorted(stages.values(), key=lambda report: not report.calibration)]
    return Report(
        source=name,
        recipe=next((record for record in records if record["scheme"] == scheme), records[0]),
        calibration=None,
        layers={},
        per_layer={},
        float_layers={},
        size=Size.from_bytes(quantized_bytes, float_bytes or None),
        notes=[f"{name}: {note}" for name, report in stages.items() for note in _list_stage_notes(report)],
        private_notes=[f"{name}: {note}" for name, report in stages.items() for note in report.private_notes],
        stages=dict(stages),
    )


def _list_stage_notes(stage: Report) -> list[str]:
    """Returns what the pipeline's report says about one stage."""
    notes = []
    widened = sum(layer.bits > 8 for layer in stage.per_layer.values()) if stage.recipe["scheme"] != "w16" else 0
    left = sum(reason == PROMOTED_TO_FLOAT for reason in stage.float_layers.values())
    total = len(stage.per_layer) + left
    if left or widened > total / 2:
        notes.append(f"To stay close to float, {widened + left} of its {total} layers compute in float.")
    if stage.verdict and stage.verdict.loss == "serious":
        notes.append("Evaluated by itself, its loss is serious.")
    return notes + stage.notes


def time_pipeline(pipeline: Pipeline, pages: Sequence[GraphSample]) -> Speed:
    rate = samples_per_second({"": pipeline.predict}, pages[:_TIMED_PAGES])[""]
    speed = Speed.of_samples(thread_count(), rate)
    speed.sample_shape = list(pages[0].load().shape[:2])
    return speed


@dataclass
class QuantizedPipeline(ReloadedModel[GraphSample]):
    """A pipeline whose stages have been quantized and evaluated, each by itself.

    Attributes:
        config: The pipeline's config, which names the quantized stages.
        reports: The report of each of those.
    """

    config: PipelineConfig
    scheme: str
    float_pipeline: Pipeline
    reports: dict[StagePath, Report]
    notes: list[str]

    def facts(self) -> Report:
        stages = {stage_name(path): report for path, report in self.reports.items()}
        report = describe_pipeline(self.config.get("pipeline_name"), self.scheme, stages)
        report.notes = self.notes + report.notes
        return report

    def load(self) -> None:
        self._pipeline = type(self.float_pipeline)(self.config)

    def answer(self, sample: GraphSample) -> Answer:
        return self._pipeline.answer(sample)

    def stages_beside(self, task: Task) -> Mapping[str, Report]:
        """Returns the stages that find a page's layout, tables or formulas, which its text does not show."""
        stages = self.float_pipeline.stages
        return {
            stage_name(path): report
            for path, report in self.reports.items()
            if not stages[path].shows_in(task) and report.verdict and report.verdict.harm
        }

    def time(self, samples: Sequence[GraphSample]) -> Timing:
        """Times one pipeline after the other, so that both are never in memory at once."""
        speed = time_pipeline(self._pipeline, samples)
        del self._pipeline
        gc.collect()  # PaddleX's predictors refer to themselves
        release_unused()
        float_speed = time_pipeline(self.float_pipeline, samples)
        self.float_pipeline.unload()
        speed = speed.compare_with(_BASELINE, float_speed)
        speed.baselines = {_BASELINE: float_speed.samples_per_second or 0}
        return Timing(speed)
